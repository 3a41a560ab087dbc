"""Resizing the whole job. Shard 0 takes all shards through the steps, and commits."""

import logging
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from typing import Any

from pserver.checkpoints.calls import Caller, Calls
from pserver.discovery.layouts import JobLayout, Layouts
from pserver.discovery.peers import Peer
from pserver.resizing.participant import Participant
from pserver.resizing.room import require_room
from pserver_proto import resize_pb2 as pb
from pserver_proto.errors import OutdatedError, StateError, UnavailableError
from pserver_proto.model.specs import ParameterSpec, in_order
from pserver_proto.model.table_specs import TableSpec, newest
from pserver_proto.net.credentials import Credentials

log = logging.getLogger(__name__)

_JOIN_SECONDS = 30.0  # for spares to take their places
_SURVEY_SECONDS = 5.0
_STEP_SECONDS = 24 * 3600.0  # pings notice a dead shard long before
_POLL_SECONDS = 0.05
_TRIES = 3
_CATCH_UPS, _LITTLE_BYTES = 4, 8 << 20  # changed rows are sent again until so few are left


class Coordinator:
    """One resize. `peers` lists the present and the new shards, or raises UnavailableError.
    `check` raises if the resize is no longer wanted, and `stop_saving` keeps checkpoints away."""

    def __init__(
        self,
        layouts: Layouts,
        participant: Participant,
        credentials: Credentials,
        peers: Callable[[], list[Peer]],
        check: Callable[[], None],
        stop_saving: Callable[[], object],
    ) -> None:
        self.id, self._stop_saving = secrets.token_hex(8), stop_saving
        self._layouts, self._participant, self._check = layouts, participant, check
        self._peers, self._calls = peers, Calls(peers, credentials)

    def run(self, layout: JobLayout, shards: int) -> None:
        """Returns once it has committed. Whatever it raises, the record has the outcome."""
        self._require_own((layout := self._layouts.swap(layout.begun(self.id, shards))).pending)
        for tries_left in reversed(range(_TRIES)):
            try:
                peers = self._prepare(layout)
                break
            except OutdatedError as error:
                if not tries_left:
                    raise StateError(f"in each of {_TRIES} tries, {error}") from None
                log.warning("the resize starts again, since %s", error)
        self._check()
        self._require_own(self._layouts.swap(layout.resized(peers)).committed)

    def _require_own(self, resize: str) -> None:
        if resize != self.id:
            raise StateError("a shard has stopped, restarted or been taken over meanwhile")

    def _prepare(self, layout: JobLayout) -> list[tuple[str, str]]:
        """Returns the address and the boot id of each new shard."""
        peers, surveys = self._survey()
        plan = self._plan(layout, peers, surveys)
        with self._callers(peers) as callers:
            self._ask(callers, step="BEGIN", plan=plan)
            self._ask(callers, step="SEND")
            self._stop_saving()
            for _ in range(_CATCH_UPS):
                if max(r.sent_bytes for r in self._ask(callers, step="SEND")) < _LITTLE_BYTES:
                    break
            held = [reply.rounds for reply in self._ask(callers, step="HOLD")]
            trainers = dict(sorted(pair for each in held for pair in each.trainers.items()))
            rounds = pb.Rounds(round=max(each.round for each in held), trainers=trainers)
            self._ask(callers, step="DRAIN", rounds=rounds)
            endings = [reply.ending for reply in self._ask(callers, step="FREEZE")]
            steps = dict(sorted(pair for each in endings for pair in each.steps.items()))
            self._ask(
                callers, step="PREPARE", ending=pb.MoveEnding(job=endings[0].job, steps=steps)
            )
        return [(shard.address, shard.boot) for shard in plan.layout.shards]

    def _survey(self) -> tuple[list[Peer], list[pb.Survey]]:
        """Waits for the new shards. The peers then name the daemons that have answered."""
        end = time.monotonic() + _JOIN_SECONDS
        while True:
            try:
                with self._callers(peers := self._peers()) as callers:
                    request = pb.MoveRequest(resize=self.id, step="SURVEY")
                    surveys = [call("Move", request, _SURVEY_SECONDS).survey for call in callers]
                pairs = zip(peers, surveys, strict=True)
                return [peer._replace(boot_id=survey.boot) for peer, survey in pairs], surveys
            except UnavailableError:
                if time.monotonic() > end:
                    raise
            self._check()
            self._require_own(self._layouts.read().pending)
            time.sleep(_POLL_SECONDS)

    def _plan(self, layout: JobLayout, peers: list[Peer], surveys: list[pb.Survey]) -> pb.MovePlan:
        parameters = in_order(ParameterSpec.from_proto(p) for s in surveys for p in s.parameters)
        tables = newest(TableSpec.from_proto(table) for each in surveys for table in each.tables)
        require_room(surveys, layout.shards, layout.target, parameters.values(), tables)
        shards = [pb.Layout.Shard(address=str(p.address), boot=p.boot_id) for p in peers]
        return pb.MovePlan(
            resize=self.id,
            layout=pb.Layout(number=layout.number + 1, shards=shards[: layout.target]),
            parameters=[spec.to_proto() for spec in parameters.values()],
            tables=[spec.message for spec in tables.values()],
        )

    @contextmanager
    def _callers(self, peers: list[Peer]) -> Iterator[list[Caller]]:
        with self._calls.to(dict([*enumerate(peers)][1:])) as others:
            yield [lambda _, request, __: self._participant.answer(request), *others]

    def _ask(self, callers: Sequence[Caller], **fields: object) -> list[pb.MoveResponse]:
        """All at once. A failure ends the resize right away, since the others may be waiting."""
        self._check()
        request = pb.MoveRequest(resize=self.id, **fields)  # type: ignore[arg-type]
        with ThreadPoolExecutor(len(callers)) as pool:
            futures = [pool.submit(call, "Move", request, _STEP_SECONDS) for call in callers]
            try:
                while _is_running(futures):
                    self._check()
            except BaseException:
                with suppress(UnavailableError):
                    self._layouts.abort(self.id)
                raise
        return [future.result() for future in futures]


def _is_running(futures: list[Future[Any]]) -> bool:
    """It waits a moment, and raises any error but an OutdatedError."""
    done, running = wait(futures, _POLL_SECONDS)
    for future in done:
        with suppress(OutdatedError):
            future.result()
    return bool(running)
