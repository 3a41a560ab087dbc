"""A client's life as a trainer: joining, the election, rounds, and joining again."""

import secrets
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from pserver_proto import service_pb2 as pb
from pserver_proto.errors import EvictedError, PServerError
from pserver_proto.lane_pb2 import Header, Request
from pserver_proto.lanes.payload import Call
from pserver_proto.model.specs import Policy
from pserver_proto.net.deadline import Deadline
from pserver_proto.wire.messages import Outcome, round_piece
from trainer_client.cluster.losses import warn
from trainer_client.cluster.shards import Shards
from trainer_client.membership.heartbeater import Heartbeater
from trainer_client.transport.exchange import ShardExchange, exchange
from trainer_client.transport.link import POLL_SECONDS, ResizedError

Run = Callable[[Sequence[ShardExchange]], None]

_RANK_0_SECONDS = 30.0  # how long an async or ssp trainer waits for rank 0
_TAKEOVER_SECONDS = 3.0
_EDITS = Request(header=Header(edits=True)).SerializeToString()
_CUT_SHORT = "the push was cut short, so each block has either all of its gradient or none"


class Trainer:
    """Not thread-safe. After an eviction or a failed push it joins again under a new identity."""

    def __init__(
        self, shards: Shards, name: str, policy: Policy, trainers: int, rank: int | None = None
    ) -> None:
        """With a `rank`, it leaves the initialisation to lower ones."""
        self.policy, self._rank = policy, rank
        self.initialiser_rank = 0  # as far as shard 0 knows
        self.stale = False  # it was evicted, and has pulled no weights since
        self.dropped_pushes = 0
        self._shards, self._name, self.quorum = shards, name, trainers
        self._identity = ""
        self._heartbeaters: list[Heartbeater] = []
        self._confirmation = pb.SeatRequest()
        self._confirmed = False
        self._round = self._known_version = 0
        self._remembered: dict[int, tuple[int, int]] = {}  # by shard: progress as last seen

    def begin(self) -> int:
        """Join. Returns the attempt under which to initialise, or 0 once another has."""
        deadline = self._shards.deadline()
        try:
            while True:
                try:
                    self._shards.describe(deadline)
                    self._join(deadline)
                    if attempt := self._stand_for_election(deadline):
                        return attempt
                    self._confirm_round()
                    return 0
                except EvictedError:
                    self.leave()
                    if not deadline.remaining():
                        raise
        except BaseException:
            self.leave()
            raise

    def _join(self, deadline: Deadline) -> None:
        if self._heartbeaters:
            return
        self._identity = secrets.token_hex(8)
        hello = pb.Heartbeat(
            trainer=self._identity,
            client=self._shards.client_id,
            name=self._name,
            policy=self.policy.to_proto(),
            trainers=self.quorum,
            rank=self._rank,
        )
        first, *others = self._shards.links
        self._shards.on_resize, follow = self._follow_layout, self._shards.follow_layout
        self._heartbeaters = [Heartbeater(link, hello, follow).start() for link in others]
        replies = [heartbeater.wait_until_joined(deadline) for heartbeater in self._heartbeaters]
        # Shard 0 comes last, so whoever counts towards its quorum counts everywhere.
        self._heartbeaters.insert(0, Heartbeater(first, hello, follow).start())
        replies.insert(0, self._heartbeaters[0].wait_until_joined(deadline))
        running = [reply.progress for reply in replies if reply.HasField("progress")]
        rounds = [reply.round for reply in replies]
        counts = [progress.trainers for progress in running]
        if self._remembered and not running:  # all have restarted, and only trainers know the rest
            rounds.append(self._round)
            counts = [trainers for _, trainers in self._remembered.values()]
        # With no other trainer to tell a restored shard the version, the other shards' stands in.
        self._known_version = min(p.version for p in running) if running and max(counts) == 1 else 0
        # A job's first trainers go by rank, so that sums and shared batches repeat from run to run.
        rank = None if counts else self._rank
        self._confirmation = pb.SeatRequest(
            trainer=self._identity,
            round=max(rounds),
            seniority=replies[0].seniority if rank is None else rank + 1,
            progress=pb.Progress(trainers=max(counts)) if counts else None,
        )

    def _stand_for_election(self, deadline: Deadline) -> int:
        link, is_sync = self._shards.links[0], self.policy.mode == "sync"
        patience = 0 if is_sync else deadline.remaining(2 * _RANK_0_SECONDS) / 2
        awaits_until = time.monotonic() + patience
        while True:
            request = pb.ElectRequest(
                trainer=self._identity,
                wait_seconds=deadline.remaining(POLL_SECONDS),
                awaits_rank_0=time.monotonic() < awaits_until,
            )
            reply = link.call("Elect", request, deadline)
            if reply.attempt or reply.initialized:
                self.initialiser_rank = (self._rank or 0) if reply.attempt else reply.rank
                return int(reply.attempt)
            link.check_wait(deadline, "waits for the initialiser")

    def _confirm_round(self) -> None:
        """Join if need be, and agree with all shards on the first round."""
        if self._confirmed:
            return
        policy, deadline = self._shards.catalog(wait=True).policy, self._shards.deadline()
        try:
            policy.require_same(self.policy)
            self._join(deadline)
            confirmation = self._confirmation
            confirmation.job, self._round = self._shards.links[0].job or "", confirmation.round
            for heartbeater in self._heartbeaters:
                if remembered := self._remembered.get(heartbeater.link.index):
                    heartbeater.note_progress(*remembered)
                if confirmation.HasField("progress"):
                    confirmation.progress.version = (
                        remembered[0] if remembered else self._known_version
                    )
                heartbeater.link.call("Seat", confirmation, deadline)
                heartbeater.round, heartbeater.confirmation = confirmation.round, confirmation
        except BaseException:
            self.leave()
            raise
        self._confirmed = self._shards.losses.is_author = True

    def ensure_joined(self) -> None:
        deadline = self._shards.deadline()
        while not self._confirmed:
            try:
                self._confirm_round()
            except EvictedError:
                if not deadline.remaining():
                    raise

    def _follow_layout(self, first_boots: Sequence[str]) -> None:
        self._remembered = {0: self._remembered[0]} if 0 in self._remembered else {}
        if not self._confirmed:  # some of the new shards may not know it
            self.leave()
            return
        first, *earlier = self._heartbeaters
        for heartbeater in earlier:
            heartbeater.stop()
        others = [*zip(self._shards.links, first_boots, strict=True)][1:]
        self._heartbeaters = [first, *(first.beside(*other, self._round) for other in others)]

    def resign(self) -> None:
        """Let another initialise. A restarted shard must still count this trainer as arrived."""
        self.leave()
        with suppress(PServerError, ResizedError):
            self._join(self._shards.deadline())
        self.leave()

    def leave(self, *, finished: bool = False) -> None:
        self._shards.free_lanes("the trainer left the job")
        heartbeaters, self._heartbeaters, self._confirmed = self._heartbeaters, [], False
        takeover = Deadline(_TAKEOVER_SECONDS)
        for heartbeater in heartbeaters:
            heartbeater.leave(takeover, finished=finished)
            if heartbeater.progress:
                self._remembered[heartbeater.link.index] = heartbeater.progress
        for heartbeater in heartbeaters if finished else ():
            self._shards.losses.check_boot(heartbeater.link, heartbeater.boot_id)

    @property
    def is_ready(self) -> bool:
        """Whether a push would start at once."""
        return self._confirmed and not self.stale

    @property
    def count(self) -> int:
        """How many trainers the job had, when shard 0 last said."""
        progress = self._heartbeaters[0].progress if self._heartbeaters else None
        return progress[1] if progress else 1

    @property
    def round(self) -> int:
        """The one that it pushes next."""
        return self._round

    @property
    def first_heartbeater(self) -> Heartbeater:
        return self._heartbeaters[0]

    def has_identity(self, heartbeater: Heartbeater) -> bool:
        return heartbeater in self._heartbeaters

    def part(self, shard: int, calls: list[Call] | None, announcement: bytes) -> ShardExchange:
        """One shard's part of an exchange in the present round."""
        heartbeater = self._heartbeaters[shard]
        header = partial(self._header, heartbeater, announcement)
        acknowledged = partial(self._acknowledged, heartbeater)
        return ShardExchange(heartbeater.link, calls, header, acknowledged)

    def push(self, send: Callable[[Run], object]) -> int | None:
        """`send` runs exchanges until every shard has ended the round. Returns the version, or None
        if the trainer had been evicted: its gradient is stale, and goes into no later round."""
        if not self._confirmed:
            self.ensure_joined()
        if self.stale:
            self.stale = False
            self.dropped_pushes += 1
            warn("a push was dropped, since it rests on weights from before the eviction")
            return None
        parts: list[ShardExchange] = []

        def run(more: Sequence[ShardExchange]) -> None:
            parts.extend(more)
            exchange(more, self._shards.deadline())

        try:
            for heartbeater in self._heartbeaters:
                heartbeater.require_alive()
            send(run)
            self._round += 1
        except EvictedError as error:
            self.dropped_pushes += 1
            fate = _CUT_SHORT if any(part.has_sent for part in parts) else "it was never sent"
            self._rejoin(f"{error}. Its push of round {self._round} was dropped ({fate})")
            return None
        except ResizedError:  # the push is on all shards or on none, and is repeated
            raise
        except BaseException as error:
            self.leave()  # or the other trainers would wait for the rest of the push
            if any(part.has_sent for part in parts):
                error.add_note(f"pserver: {_CUT_SHORT}")
            raise
        final = [part for part in parts if part.reply and part.reply.verdict is None]
        self._shards.report_losses(final)
        return min([part.reply.version for part in final if part.reply])

    def pull(self, calls: Sequence[list[Call]]) -> int:
        """In a sync job, this reads exactly the trainer's last round."""
        while (version := self._try_between_rounds(calls, b"")) is None:
            pass
        return version

    def edit(self, calls: Sequence[list[Call]]) -> bool:
        """Write values that rest on the trainer's last round. False if it had been evicted, since
        they would undo the rounds that it has missed."""
        return not self.stale and self._try_between_rounds(calls, _EDITS) is not None

    def _try_between_rounds(self, calls: Sequence[list[Call]], piece: bytes) -> int | None:
        """Returns the version, or None if the trainer had been evicted."""
        if not self._confirmed:
            self.ensure_joined()
        parts = [
            ShardExchange(heartbeater.link, own, partial(self._header, heartbeater, piece))
            for heartbeater, own in zip(self._heartbeaters, calls, strict=True)
            if own or (heartbeater.link.index == 0 and not any(calls))
        ]
        try:
            return self._shards.run(parts)
        except EvictedError as error:
            self.recover(error)
            return None

    def skip_round(self) -> None:
        """Go on to the next round of an ssp job without a push, which would count as an update."""
        shards = self._shards
        shards.through_resizes(self.ensure_joined)
        self._round += 1
        try:
            shards.through_resizes(
                lambda: shards.run([self.part(link.index, [], b"") for link in shards.links])
            )
        except EvictedError as error:
            self.recover(error)
        for heartbeater in self._heartbeaters:
            heartbeater.round = self._round

    def recover(self, error: EvictedError) -> None:
        """From an eviction that no push has met."""
        self.stale = True
        with suppress(ResizedError):  # its next call follows that, and joins
            self._rejoin(str(error))

    def _rejoin(self, news: str) -> None:
        self.leave()
        warn(f"{news}; joining again")
        self.ensure_joined()

    def _header(self, heartbeater: Heartbeater, announcement: bytes) -> bytes:
        heartbeater.require_alive()
        return round_piece(self._round) + heartbeater.header + announcement

    def _acknowledged(self, heartbeater: Heartbeater, reply: Outcome) -> None:
        if reply.verdict is None:
            heartbeater.round = self._round + 1
        heartbeater.note_progress(reply.version, reply.trainers)
