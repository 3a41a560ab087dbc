"""A trainer's side of the queues on shard 0. tasks.proto is the contract."""

import itertools
import os
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from typing import Any

from pserver_proto import tasks_pb2 as pb
from pserver_proto.errors import EvictedError, PServerError
from pserver_proto.limits import MAX_TASKS_AT_ONCE
from pserver_proto.net.deadline import Deadline, persist
from trainer_client.cluster.shards import Shards
from trainer_client.membership.heartbeater import Heartbeater
from trainer_client.membership.trainer import Trainer
from trainer_client.transport.link import POLL_SECONDS, RETRY_SECONDS

Request = pb.TakeRequest
Response = pb.TakeResponse

_ATTEMPT_SECONDS = 5.0
_LEAVE_SECONDS = 5.0  # short, since a loop is also left when the program is interrupted


class Queues:
    """`turn` gives the client's lock, which no wait for a task holds. `abstain` pushes nothing
    with weight 0, and `catch_up` refreshes an adapter's model."""

    def __init__(
        self,
        shards: Shards,
        trainer: Trainer,
        turn: Callable[[], AbstractContextManager[object]],
        abstain: Callable[[], object],
        catch_up: Callable[[], None],
    ) -> None:
        self.shards, self.trainer = shards, trainer
        self.hand_numbers, self.loader_numbers = itertools.count(1), itertools.count(1)
        self._turn, self._abstain, self.catch_up = turn, abstain, catch_up
        self._pid = os.getpid()

    @property
    def is_usable(self) -> bool:
        return os.getpid() == self._pid and not self.shards.closed.is_set()

    def tasks(self, name: str, count: int) -> Iterator[int]:
        while True:
            hand = Hand(self, Request(name=name, count=count))
            try:
                while hand.take(may_wait=True):
                    yield hand.tasks.popleft().number
                    hand.finish(1)
            finally:
                hand.leave(kept=None)
            if not hand.is_lost:
                return

    def share(self, name: str, seed: int, *, needs_seed: bool) -> pb.ShareResponse:
        deadline = self.shards.deadline()
        while True:
            member = self.member()
            request = pb.ShareRequest(name=name, seed=seed, needs_seed=needs_seed)
            try:
                response: pb.ShareResponse = self.call(member, "Share", request, deadline)
            except EvictedError as error:
                self.recover(member, error)
                continue
            if response.HasField("seed") or not needs_seed:
                return response
            member.link.check_wait(deadline, f"waits for the first trainer to share {name}")

    def member(self) -> Heartbeater:
        """The trainer's present identity on shard 0."""
        with self._turn():
            self.shards.through_resizes(self.trainer.ensure_joined)
            return self.trainer.first_heartbeater

    def recover(self, member: Heartbeater, error: EvictedError) -> None:
        with self._turn():
            if self.trainer.has_identity(member):
                self.trainer.recover(error)

    def call(self, member: Heartbeater, method: str, request: Any, deadline: Deadline) -> Any:
        """Each attempt names the boot that last accepted the identity, as a lane's header does."""

        def attempt() -> Any:
            member.require_alive()
            caller, wait = request.caller, deadline.remaining(POLL_SECONDS)
            caller.trainer, caller.boot, caller.wait_seconds = member.trainer, member.boot_id, wait
            timeout = deadline.remaining(_ATTEMPT_SECONDS) + POLL_SECONDS
            with member.link.noticing_resizes():
                return member.link.channel.call(method, request, timeout)

        return self.shards.through_resizes(lambda: persist(attempt, deadline, RETRY_SECONDS))

    def sit_out(self) -> None:
        """Let the other trainers take the round without this one."""
        with self._turn():
            if self.trainer.policy.mode == "sync":
                self._abstain()
            else:
                self.trainer.skip_round()


class Hand:
    """The tasks that one loop holds, under one identity. `queue` has the fields that name it.

    Once it `is_lost`, by an eviction or a rollback, the shard counts none of them as taken.
    """

    def __init__(self, queues: Queues, queue: Request) -> None:
        self.tasks: deque[pb.Task] = deque()  # those that the caller has yet to use
        self.received = self.finished = 0
        self.has_ended = self.is_lost = self._failed = False
        self.last = Response()
        self._queues, self._trainer, self._queue = queues, queues.trainer, queue
        self._number, self._member = next(queues.hand_numbers), queues.member()
        self._dropped_pushes = self._trainer.dropped_pushes

    def finish(self, count: int, *, failed: bool = False) -> None:
        """The next request reports these tasks. If a push was dropped since the last were
        finished, they are not done, and go back."""
        dropped, self._dropped_pushes = self._dropped_pushes, self._trainer.dropped_pushes
        self._failed |= failed or dropped != self._dropped_pushes
        self.finished += count

    def take(self, *, may_wait: bool) -> bool:
        """Whether `tasks` has one. A caller that holds unfinished tasks must not wait for
        others' to come back, since they may be waiting for its own."""
        queues, action = self._queues, Request.TAKE if may_wait else Request.TAKE_OR_END
        deadline, progress, is_behind = queues.shards.deadline(), None, False
        version = self._member.version
        while not (self.tasks or self.has_ended or self.is_lost):
            self._send(action, deadline, want=1)
            if self.last.state != Response.WAIT or self.is_lost:
                break
            if self.last.holds_up_round:
                queues.sit_out()
            before, progress = progress, (self.last.remaining, self._member.version)
            if self.last.holds_up_round or progress != before:
                deadline.restart()
            is_behind |= self.last.holds_up_round or self._member.version != version
            deadline.check(lambda: f"{self._queue.name} waits for {self.last.waiting_for}")
        if is_behind or self._trainer.stale:
            queues.catch_up()
        return bool(self.tasks)

    def poll(self, want: int) -> None:
        """Report the trainer's round, and take up to `want` tasks if there are any just now."""
        want = 0 if self.has_ended else min(max(want, 0), MAX_TASKS_AT_ONCE)
        self._send(Request.POLL, self._queues.shards.deadline(), want)

    def leave(self, *, kept: int | None) -> None:
        """Give back all but the first `kept` tasks. With None, it is as if the loop had never run.

        A loop may be left by the garbage collector, so this raises nothing, and takes the
        client's lock only to follow a resize.
        """
        if self.has_ended or self.is_lost or not self._queues.is_usable:
            return
        self.has_ended, self.received = True, self.finished if kept is None else kept
        self.tasks.clear()
        request = self._request(Request.CANCEL if kept is None else Request.LEAVE)
        with suppress(PServerError):
            self._queues.call(self._member, "Take", request, Deadline(_LEAVE_SECONDS))

    def _send(self, action: "Request.Action", deadline: Deadline, want: int) -> None:
        if not self.is_lost and self._trainer.has_identity(self._member):
            request = self._request(action, want)
            try:
                self.last = self._queues.call(self._member, "Take", request, deadline)
            except EvictedError as error:
                self._queues.recover(self._member, error)
            else:
                if self.last.state != Response.LOST:
                    self._failed = False
                    self.tasks.extend(self.last.tasks)
                    self.received += len(self.last.tasks)
                    self.has_ended |= self.last.state == Response.END
                    return
        self.is_lost = True
        self.tasks.clear()

    def _request(self, action: "Request.Action", want: int = 0) -> Request:
        request = Request(
            hand=self._number,
            received=self.received,
            finished=self.finished,
            round=self._trainer.round,
            action=action,
            want=want,
            failed=self._failed,
        )
        request.MergeFrom(self._queue)
        return request
