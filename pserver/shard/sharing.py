"""How threads reach a Job's queues, and wait for them."""

import time
from collections.abc import Callable
from typing import TypeVar

from pserver.logic.job import Job
from pserver.logic.queues import NO_QUEUES, SavedQueues
from pserver.logic.tasks import Roster
from pserver.shard.journal import Journal
from pserver.shard.updates import Updates
from pserver_proto import tasks_pb2 as pb

T = TypeVar("T")


class Sharing(Updates):
    """The part of SharedJob that serves the Take and Share RPCs."""

    def __init__(self, job: Job, journal: Journal) -> None:
        super().__init__(job, journal)
        self.restored_queues = NO_QUEUES
        self._requests = 0  # grows whenever a request may have changed a queue

    def take(self, request: pb.TakeRequest, timeout: float) -> pb.TakeResponse:
        def attempt(roster: Roster) -> tuple[pb.TakeResponse, bool]:
            response = self._job.queues.take(request, roster)
            return response, response.state != response.WAIT or response.holds_up_round

        return self._until_answered(request.caller.trainer, attempt, timeout)

    def share(self, request: pb.ShareRequest, timeout: float) -> pb.ShareResponse:
        job = self._job

        def attempt(roster: Roster) -> tuple[pb.ShareResponse, bool]:
            loader = job.queues.loader(request.name)
            loader.propose(roster.caller.id, request.seed)
            if request.needs_seed:
                loader.choose_seed(roster, is_sync=job.policy.mode == "sync")
            started = job.progress() is not None
            response = pb.ShareResponse(seed=loader.seed, trainers=roster.trainers, started=started)
            return response, loader.seed is not None or not request.needs_seed

        return self._until_answered(request.caller.trainer, attempt, timeout)

    def _until_answered(
        self, trainer: str, attempt: Callable[[Roster], tuple[T, bool]], timeout: float
    ) -> T:
        """Repeat `attempt` after each change that it may depend on, until its answer is final."""
        job, deadline = self._job, time.monotonic() + timeout
        with self._editing():
            job.require_initialized()
            member = job.member(trainer)

            def situation() -> object:
                return self._requests, job.version, job.roster(member)

            answer, is_final = attempt(job.roster(member))
            self._requests += 1
            while not is_final:
                self._monitor.wake()
                seen = situation()
                if not self._monitor.wait(
                    lambda: situation() != seen,  # noqa: B023
                    deadline - time.monotonic(),
                ):
                    break
                member.require_present()
                answer, is_final = attempt(job.roster(member))
                self._requests += is_final
            return answer

    def copy_queues(self) -> SavedQueues:
        with self._lock:
            return self._job.queues.save()

    def restore_queues(self, saved: SavedQueues) -> None:
        with self._editing() as job:
            job.queues.restore(saved)
            self.restored_queues = saved

    def await_reports(self, round: int, seconds: float) -> None:
        """Give trainers this long to say which batches their pushes before `round` carried."""
        with self._lock:
            self._monitor.wait(lambda: self._job.queues.is_reported(round), seconds)
