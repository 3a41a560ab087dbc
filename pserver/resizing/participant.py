"""What every shard does for a resize: the steps of MoveRequest."""

import json
import threading
from collections.abc import Callable
from contextlib import ExitStack, closing

from pserver.logic.resizing import for_new_layout
from pserver.resizing.move import Move
from pserver.resizing.sending import Sender
from pserver.shard.shard import Shard
from pserver_proto import resize_pb2 as pb
from pserver_proto.errors import StateError, UnavailableError
from pserver_proto.machine.resources import usable_memory
from pserver_proto.net.addresses import parse_address
from pserver_proto.net.channels import Channel
from pserver_proto.net.credentials import Credentials

_ROUND_SECONDS = 300.0  # for rounds that have begun to end
_ARRIVAL_SECONDS = 20.0  # training may come to wait for one, so a silent shard fails the resize


class Participant:
    """`move` is one that a takeover has left open. `lacks_backups` says whether the shard has fewer
    in sync than it should."""

    def __init__(
        self,
        shard: Shard,
        credentials: Credentials,
        lacks_backups: Callable[[], bool],
        move: Move | None = None,
    ) -> None:
        self.move = move
        self._shard, self._job, self._credentials = shard, shard.job, credentials
        self._lacks_backups = lacks_backups
        self._sender: Sender | None = None  # a new shard has nothing to send
        self._undo = ExitStack()
        self._lock = threading.RLock()  # for beginning and ending, but not for a step that waits

    def answer(self, request: pb.MoveRequest) -> pb.MoveResponse:
        step, response = request.step, pb.MoveResponse()
        if self._job.stopping:
            raise StateError(f"{self._shard.place} is shutting down")
        if step == request.SURVEY:
            return pb.MoveResponse(survey=self._survey())
        if step == request.BEGIN:
            self._begin(request.plan)
            return response
        move, change = self._open(request.resize), self._shard.journal.apply
        if step == request.ARRIVE:
            change(move.arrive, request.arrival)
        elif step == request.PREPARE:
            with self._lock:
                change(self._open(move.id).prepare_move, request.ending)
            self._shard.confirm()  # shard 0 calls this with no RPC
        elif not (sender := self._sender):
            pass
        elif step == request.SEND:
            response.sent_bytes = self._send(move, sender, is_last=False)
        elif step == request.HOLD:
            response.rounds.CopyFrom(self._hold(move))
        elif step == request.DRAIN:
            self._job.drain(move.id, request.rounds.round, request.rounds.trainers, _ROUND_SECONDS)
        elif step == request.FREEZE:
            response.ending.CopyFrom(self._freeze(move, sender))
        return response

    def _open(self, resize: str) -> Move:
        if not (move := self.move) or move.id != resize:
            raise StateError(f"{self._shard.place} has given the resize up, or has restarted")
        return move

    def _survey(self) -> pb.Survey:
        shard = self._shard
        if not shard.job.has_model and self._lacks_backups():
            raise UnavailableError(f"{shard.place} waits for its backups")
        specs = [*(table.spec for table in shard.tables), *shard.tables.dropped.copy().values()]
        return pb.Survey(
            boot=shard.boot_id,
            parameters=[spec.to_proto() for spec in shard.parameters() or ()],
            tables=[spec.message for spec in specs],
            table_bytes={table.spec.name: table.stored_bytes for table in shard.tables},
            memory_bytes=shard.budget.used,
            memory_limit_bytes=shard.budget.limit,
            machine_bytes=usable_memory(),
        )

    def _begin(self, plan: pb.MovePlan) -> None:
        with self._lock:
            if self.move:
                self.end(self.move)
            self._shard.require_open()
            move = Move(self._shard, plan)
            self._job.change(move.begin_move)
            if self._job.has_model:
                self._sender = Sender(self._shard, len(plan.layout.shards), move.tables)
                self._undo.callback(self._sender.close)
            self.move = move

    def _send(self, move: Move, sender: Sender, *, is_last: bool) -> int:
        channels: dict[int, Channel] = {}

        def deliver(index: int, arrival: pb.Arrival) -> None:
            if index not in channels:
                peer = self._open(move.id).plan.layout.shards[index]
                channel = Channel(parse_address(peer.address), self._credentials, peer.boot)
                channels[index] = stack.enter_context(closing(channel))
            request = pb.MoveRequest(resize=self._open(move.id).id, step="ARRIVE", arrival=arrival)
            channels[index].call("Move", request, _ARRIVAL_SECONDS)

        with ExitStack() as stack:
            return sender.send(deliver, is_last=is_last)

    def _hold(self, move: Move) -> pb.Rounds:
        with self._lock:
            round, trainers = self._job.hold_for_resize(self._open(move.id).id)
            self._undo.callback(self._job.release_resize, move.id)
        return pb.Rounds(round=round, trainers=trainers)

    def _freeze(self, move: Move, sender: Sender) -> pb.MoveEnding:
        with self._lock:
            self._open(move.id)
            self._undo.enter_context(self._job.frozen())
        self._send(move, sender, is_last=True)
        ending = pb.MoveEnding(steps={table.spec.name: table.steps for table in self._shard.tables})
        if self._shard.place.shard == 0:
            ending.job = json.dumps(for_new_layout(self._job.current_images(), has_queues=False))
        return ending

    def end(self, move: Move, *, unless_prepared: bool = False) -> None:
        """Give it up, and go on as before it."""
        with self._lock:
            if move is self.move and not (unless_prepared and move.ending):
                self.move = self._sender = None
                self._undo.close()
                self._shard.journal.apply(move.end_move)
