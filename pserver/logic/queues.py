"""All of a job's queues and shared loaders, by name."""

from collections.abc import Mapping
from typing import NamedTuple

from pserver.logic.epochs import Loader, SavedLoader
from pserver.logic.members import Image, Member
from pserver.logic.tasks import LEAVING, Queue, Request, Response, Roster, SavedQueue
from pserver_proto.errors import ExhaustedError, InvalidArgumentError
from pserver_proto.limits import MAX_QUEUES


class SavedQueues(NamedTuple):
    tasks: dict[str, SavedQueue]
    loaders: dict[str, SavedLoader]


NO_QUEUES = SavedQueues({}, {})
_TASKS, _LOADER = "tasks", "loader"  # the kinds of images


class Queues:
    def __init__(self) -> None:
        self._tasks: dict[str, Queue] = {}
        self._loaders: dict[str, Loader] = {}
        # By trainer, the hands that it has left. A delayed request must not open one again.
        self._left: dict[str, set[int]] = {}
        self.changed: set[tuple[str, str]] = set()  # kinds and names, until `images` takes them

    def loader(self, name: str) -> Loader:
        """It is created if it is absent."""
        if name not in self._loaders:
            self._require_room()
            self._loaders[name] = Loader(name)
        self.changed.add((_LOADER, name))
        return self._loaders[name]

    def _queue(self, name: str, count: int) -> Queue:
        if name not in self._tasks:
            self._require_room()
            self._tasks[name] = Queue(count)
        queue = self._tasks[name]
        self.changed.add((_TASKS, name))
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
            for name in [name for name, queue in self._tasks.items() if queue.hands]:
                self._queue(name, self._tasks[name].count).drop(trainer, finished=finished)
        for name in self._loaders:
            self.loader(name).drop(trainer, finished=finished)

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

    def images(self, *, everything: bool) -> dict[str, Image]:
        """Of all queues, or of those that have changed since the last call."""
        kinds: dict[str, Mapping[str, Queue | Loader]] = {
            _TASKS: self._tasks,
            _LOADER: self._loaders,
        }
        chosen, self.changed = self.changed, set()
        if everything:
            chosen = {(kind, name) for kind, named in kinds.items() for name in named}
        return {f"{kind} {name}": kinds[kind][name].image() for kind, name in sorted(chosen)}

    def image(self) -> Image:
        """What `images` leaves out."""
        return {trainer: [*hands] for trainer, hands in self._left.items()}

    def take_over(
        self, image: Image, images: Mapping[str, Image], members: Mapping[str, Member]
    ) -> None:
        self._left = {trainer: set(hands) for trainer, hands in image.items()}
        for key, own in images.items():
            kind, _, name = key.partition(" ")
            if kind == _TASKS:
                self._queue(name, own["count"]).take_over(own, members)
            elif kind == _LOADER:
                self.loader(name).take_over(own, members)
