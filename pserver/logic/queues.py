"""All of a job's queues and shared loaders, by name."""

from typing import NamedTuple

from pserver.logic.epochs import Loader, SavedLoader
from pserver.logic.tasks import LEAVING, Queue, Request, Response, Roster, SavedQueue
from pserver_proto.errors import ExhaustedError, InvalidArgumentError
from pserver_proto.limits import MAX_QUEUES


class SavedQueues(NamedTuple):
    tasks: dict[str, SavedQueue]
    loaders: dict[str, SavedLoader]


NO_QUEUES = SavedQueues({}, {})


class Queues:
    def __init__(self) -> None:
        self._tasks: dict[str, Queue] = {}
        self._loaders: dict[str, Loader] = {}
        # By trainer, the hands that it has left. A delayed request must not open one again.
        self._left: dict[str, set[int]] = {}

    def loader(self, name: str) -> Loader:
        """It is created if it is absent."""
        if name not in self._loaders:
            self._require_room()
            self._loaders[name] = Loader(name)
        return self._loaders[name]

    def _queue(self, name: str, count: int) -> Queue:
        if name not in self._tasks:
            self._require_room()
            self._tasks[name] = Queue(count)
        queue = self._tasks[name]
        if queue.count != count:
            raise InvalidArgumentError(
                f"the queue {name!r} has a count of {queue.count}, not {count}; "
                "give other tasks another name"
            )
        return queue

    def _require_room(self) -> None:
        if len(self._tasks) + len(self._loaders) >= MAX_QUEUES:
            raise ExhaustedError(f"the job has reached the limit of {MAX_QUEUES} queues")

    def take(self, request: Request, roster: Roster) -> Response:
        left = self._left.setdefault(roster.caller.id, set())
        if request.action in LEAVING:
            left.add(request.hand)
        elif request.hand in left and not request.received:
            return Response(state=Response.LOST)
        if request.HasField("epoch"):
            response = self.loader(request.name).take(request, roster)
        else:
            response = self._queue(request.name, request.count).take(request, roster)
        response.trainers = roster.trainers
        response.holds_up_round = response.state == Response.WAIT and roster.awaits_caller
        return response

    def drop(self, trainer: str, *, finished: bool) -> None:
        if self._left.pop(trainer, None) is not None:
            for queue in self._tasks.values():
                queue.drop(trainer, finished=finished)
        for loader in self._loaders.values():
            loader.drop(trainer, finished=finished)

    def is_reported(self, round: int) -> bool:
        loaders = self._loaders.values()
        return all(e.is_reported(round) for loader in loaders for e in loader.epochs.values())

    def save(self) -> SavedQueues:
        return SavedQueues(
            {name: queue.save() for name, queue in self._tasks.items()},
            {name: saved for name, loader in self._loaders.items() if (saved := loader.save())},
        )

    def restore(self, saved: SavedQueues) -> None:
        for name, queue in saved.tasks.items():
            self._queue(name, queue.size).restore(queue)
        for name, loader in saved.loaders.items():
            self.loader(name).restore(loader)
