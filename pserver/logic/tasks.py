"""One queue of tasks, and the hands that hold them. tasks.proto is the contract."""

import heapq
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from pserver.logic.members import Image, Member
from pserver_proto import tasks_pb2 as pb
from pserver_proto.errors import InvalidArgumentError

Request = pb.TakeRequest
Response = pb.TakeResponse
LEAVING = Request.LEAVE, Request.CANCEL


def may_open(request: Request) -> bool:
    """Whether it can be the first of its hand."""
    return not request.received and request.action not in LEAVING


class Task(NamedTuple):
    epoch: int
    number: int
    filler: bool = False


class Roster(NamedTuple):
    """What a queue knows of the job during one request."""

    caller: Member
    members: Mapping[str, Member]
    trainers: int
    is_complete: bool  # all trainers that the job waits for have joined, and have their seniority
    awaits_caller: bool  # other trainers have pushed, and wait for the caller


class SavedQueue(NamedTuple):
    """A queue in a checkpoint. The tasks from `fresh` on, and those in `open`, are not done."""

    size: int
    fresh: int
    open: tuple[tuple[int, int], ...]  # each with its epoch first


@dataclass(eq=False)
class Hand:
    member: Member
    round: int  # it has reported what its pushes before this round carried
    first_row: int = 0
    finished: int = 0
    tasks: deque[Task] = field(default_factory=deque)  # those after the finished ones
    has_ended: bool = False

    @property
    def dealt(self) -> int:
        return self.finished + len(self.tasks)

    def open_tasks(self) -> list[Task]:
        return [task for task in self.tasks if not task.filler]


class Queue:
    """Gives each task to whoever asks first, the lowest number first."""

    def __init__(self, count: int, epoch: int = 0) -> None:
        self.count, self.epoch = count, epoch
        self.hands: dict[tuple[str, int], Hand] = {}  # by trainer and the hand's number
        self._fresh = 0  # the first task that has never been dealt
        self._returned: list[Task] = []  # a heap

    @property
    def waiting(self) -> int:
        """How many tasks are neither done nor in a hand."""
        return self.count - self._fresh + len(self._returned)

    def take(self, request: Request, roster: Roster) -> Response:
        key = roster.caller.id, request.hand
        if key not in self.hands:
            if not may_open(request):
                return Response(state=Response.LOST)
            if refusal := self._enter(key, request, roster):
                return refusal
        hand = self.hands[key]
        self._finish(hand, request)
        if request.action in LEAVING:
            self._leave(key, request)
            response = Response(state=Response.END)
        else:
            response = self._serve(hand, request, roster)
        if hand.has_ended and not hand.tasks:
            self.hands.pop(key, None)
        return response

    def _enter(self, key: tuple[str, int], request: Request, roster: Roster) -> Response | None:
        """Open the hand, or answer why not."""
        self.hands[key] = Hand(roster.caller, request.round)
        return None

    def _finish(self, hand: Hand, request: Request) -> None:
        if request.finished > request.received or (
            request.received > hand.dealt and not hand.has_ended
        ):
            raise InvalidArgumentError("a hand has finished or received tasks that it never got")
        hand.round = max(hand.round, request.round)
        finished = [
            hand.tasks.popleft() for _ in range(min(request.finished, hand.dealt) - hand.finished)
        ]
        hand.finished += len(finished)
        if request.failed:
            self.give_back(finished)

    def _leave(self, key: tuple[str, int], request: Request) -> None:
        hand = self.hands[key]
        kept = request.received if request.action == Request.LEAVE else 0
        while hand.tasks and hand.dealt > kept:
            self.give_back([hand.tasks.pop()])
        hand.has_ended = True

    def _serve(self, hand: Hand, request: Request, roster: Roster) -> Response:
        if not hand.has_ended and (missing := request.received + request.want - hand.dealt) > 0:
            self._deal(hand, missing, roster)
        first = max(0, request.received - hand.finished)
        tasks = [pb.Task(**t._asdict()) for t in islice(hand.tasks, first, first + request.want)]
        if tasks or request.action == Request.POLL:
            return Response(state=Response.OPEN, tasks=tasks)
        if request.action == Request.TAKE and (holders := self._awaited_by(hand)):
            names = ", ".join(sorted({holder.member.name for holder in holders}))
            return Response(
                state=Response.WAIT,
                waiting_for=f"{names} to finish the last tasks",
                remaining=self.remaining(),
            )
        self._end(hand)
        return Response(state=Response.END)

    def _deal(self, hand: Hand, missing: int, roster: Roster) -> None:
        """Near the end a hand gets fewer than it asks for, so that the trainers end together."""
        fair = -(-self.waiting // (2 * roster.trainers))
        hand.tasks.extend(self._next() for _ in range(min(missing, fair)))

    def _next(self) -> Task:
        if self._returned:
            return heapq.heappop(self._returned)
        self._fresh += 1
        return Task(self.epoch, self._fresh - 1)

    def _awaited_by(self, hand: Hand) -> list[Hand]:
        """The hands whose tasks this one would take if they came back."""
        if hand.has_ended:
            return []
        others = [other for other in self.hands.values() if other is not hand]
        return [other for other in others if not other.has_ended and other.open_tasks()]

    def _end(self, hand: Hand) -> None:
        hand.has_ended = True

    def give_back(self, tasks: Iterable[Task]) -> None:
        for task in tasks:
            if not task.filler:
                heapq.heappush(self._returned, task)

    def drop(self, trainer: str, *, finished: bool) -> None:
        for key in [key for key in self.hands if key[0] == trainer]:
            self.give_back(self.hands.pop(key).tasks)

    def remaining(self) -> int:
        return self.waiting + sum(len(hand.open_tasks()) for hand in self.hands.values())

    def save(self) -> SavedQueue:
        held = [task for hand in self.hands.values() for task in hand.open_tasks()]
        open_tasks = tuple([(task.epoch, task.number) for task in sorted(self._returned + held)])
        return SavedQueue(self.count, self._fresh, open_tasks)

    def restore(self, saved: SavedQueue) -> None:
        self._fresh = saved.fresh
        self.give_back(Task(*pair) for pair in saved.open)

    def image(self) -> Image:
        hands = [
            (*key, hand.round, hand.first_row, hand.finished, hand.has_ended, [*hand.tasks])
            for key, hand in self.hands.items()
        ]
        return {
            "count": self.count,
            "fresh": self._fresh,
            "returned": [*self._returned],
            "hands": hands,
        }

    def take_over(self, image: Image, members: Mapping[str, Member]) -> None:
        self._fresh, self._returned = image["fresh"], [Task(*task) for task in image["returned"]]
        for trainer, number, round, first_row, finished, has_ended, tasks in image["hands"]:
            held = deque(Task(*task) for task in tasks)
            hand = Hand(members[trainer], round, first_row, finished, held, has_ended)
            self.hands[trainer, number] = hand
