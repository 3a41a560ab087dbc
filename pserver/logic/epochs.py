"""A shared loader: a queue of batches for each epoch. tasks.proto is the contract."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from pserver.logic.members import Image, Member
from pserver.logic.tasks import Hand, Queue, Request, Response, Roster, SavedQueue, Task, may_open
from pserver_proto.errors import InvalidArgumentError

_RESERVED = 0  # the number of a hand that its trainer has yet to open


class SavedEpoch(NamedTuple):
    number: int
    checksum: int
    has_ended: bool
    queue: SavedQueue


class SavedLoader(NamedTuple):
    seed: int
    begun: int
    epochs: tuple[SavedEpoch, ...]


class Epoch(Queue):
    """The first trainer to enter reserves a hand for each of the others, so the batches that
    each gets in lockstep do not depend on who is quickest."""

    def __init__(self, number: int, count: int, checksum: int, users: Collection[str]) -> None:
        super().__init__(count, number)
        self.checksum, self._users = checksum, users
        self.has_begun = False  # a trainer has done more than look at its first batches
        self.has_ended = False  # a trainer has found it empty, so lockstep gets no further row
        self._is_lockstep = False
        self._rows = 0
        self._gone: set[str] = set()  # trainers that have come to its end, or left it early

    def drawing(self) -> list[Hand]:
        return [hand for hand in self.hands.values() if not hand.has_ended]

    def _opened(self) -> list[Hand]:
        return [hand for key, hand in self.hands.items() if key[1] != _RESERVED]

    @property
    def is_over(self) -> bool:
        return bool(self._gone) and not self.drawing()

    def take(self, request: Request, roster: Roster) -> Response:
        if self._is_lockstep:  # a trainer that pushes without entering is not using the loader
            for key, hand in list(self.hands.items()):
                if key[1] == _RESERVED and hand.member.round > hand.round:
                    self.release(key[0])
        response = super().take(request, roster)
        self.has_begun |= bool(request.finished or self._gone)
        return response

    def release(self, trainer: str) -> None:
        """Give back the batches that are reserved for it."""
        if hand := self.hands.pop((trainer, _RESERVED), None):
            self.give_back(hand.tasks)

    def _enter(self, key: tuple[str, int], request: Request, roster: Roster) -> Response | None:
        caller, lockstep, others = roster.caller, request.epoch.lockstep, self.drawing()
        if caller.id in self._gone or self.is_over:
            return Response(state=Response.END)
        if not others:
            if lockstep and not (roster.is_complete or roster.awaits_caller):
                return Response(state=Response.WAIT, waiting_for="all trainers to join")
            self._open(lockstep, roster)
        if lockstep != self._is_lockstep:
            raise InvalidArgumentError(
                "only some trainers of this sync job have local_seconds; give it to all or none"
            )
        hand = self.hands.pop((caller.id, _RESERVED), None)
        if hand is None and lockstep:
            ahead = max(others, key=lambda other: other.round)
            if ahead.round < request.round and not roster.awaits_caller:
                return Response(
                    state=Response.WAIT, waiting_for=f"{ahead.member.name} to finish its step"
                )
            hand = Hand(caller, request.round, ahead.first_row + ahead.finished)
            hand.tasks.extend(self._next_or_filler(0) for _ in range(hand.first_row, self._rows))
        self.hands[key] = hand or Hand(caller, request.round)
        return None

    def _open(self, lockstep: bool, roster: Roster) -> None:
        self._is_lockstep, self._rows, self.has_ended = lockstep, 0, False
        for member in roster.members.values():
            if member is roster.caller or (
                member.is_trainer and (lockstep or member.id in self._users)
            ):
                self.hands[member.id, _RESERVED] = Hand(member, member.round)

    def _leave(self, key: tuple[str, int], request: Request) -> None:
        hand = self.hands[key]
        if request.action == Request.CANCEL and not (hand.finished or hand.has_ended):
            self.release(key[0])
            self.hands[key[0], _RESERVED] = self.hands.pop(key)
            if not self._is_lockstep:  # there, it keeps its batches for the trainer's next loop
                self.give_back(hand.tasks)
                hand.tasks.clear()
            return
        before = self.waiting
        super()._leave(key, request)
        self._end(hand)
        self.has_ended &= self.waiting == before  # or what it gave back would count as late

    def _deal(self, hand: Hand, missing: int, roster: Roster) -> None:
        if not self._is_lockstep:
            super()._deal(hand, missing, roster)
            return
        hands = sorted(self.drawing(), key=lambda each: (each.member.seniority, each.member.id))
        for _ in range(missing):
            if self.has_ended or not self.waiting:
                return
            self._rows += 1
            for place, each in enumerate(hands):
                each.tasks.append(self._next_or_filler(place))

    def _next_or_filler(self, place: int) -> Task:
        if self.waiting:
            return self._next()
        return Task(self.epoch, place % max(1, self.count), filler=True)

    def _awaited_by(self, hand: Hand) -> list[Hand]:
        return [] if self._is_lockstep and self.has_ended else super()._awaited_by(hand)

    def _end(self, hand: Hand) -> None:
        hand.has_ended = True
        self.has_ended |= not self.waiting
        self._gone.add(hand.member.id)

    def drop(self, trainer: str, *, finished: bool) -> None:
        """A trainer that fails must not end the epoch: neither by leaving its loop on the way
        out, nor by being the last one in it."""
        opened = [hand for hand in self._opened() if hand.member.id == trainer]
        super().drop(trainer, finished=finished)
        if not finished:
            self._gone.discard(trainer)
            if not (self.has_ended or all(hand.has_ended for hand in opened)):
                self._gone.clear()

    @property
    def late(self) -> int:
        """How many batches have come back that only a later epoch can deal."""
        is_closed = self.has_ended and (self._is_lockstep or not self.drawing())
        return self.waiting if is_closed else 0

    def pass_on(self, later: "Epoch") -> None:
        later.give_back([self._next() for _ in range(self.late)])

    def is_reported(self, round: int) -> bool:
        """Whether its trainers have said which batches their pushes before `round` carried."""
        return all(hand.round >= round for hand in self._opened() if hand.tasks)

    def image(self) -> Image:
        progress = self.has_begun, self.has_ended, self._is_lockstep, self._rows
        own = {"checksum": self.checksum, "progress": progress, "gone": [*self._gone]}
        return super().image() | own

    def take_over(self, image: Image, members: Mapping[str, Member]) -> None:
        super().take_over(image, members)
        self.has_begun, self.has_ended, self._is_lockstep, self._rows = image["progress"]
        self._gone = set(image["gone"])


class Loader:
    def __init__(self, name: str) -> None:
        self.name = name
        self.seed: int | None = None
        self._proposals: dict[str, int] = {}  # of seeds, from each trainer that uses the loader
        self._begun = 0  # each epoch before this one is over, unless it is in `epochs`
        self.epochs: dict[int, Epoch] = {}

    def propose(self, trainer: str, seed: int) -> None:
        self._proposals[trainer] = seed

    def choose_seed(self, roster: Roster, *, is_sync: bool) -> None:
        """A sync job waits for its longest-serving trainer, so that a run can be repeated."""
        if self.seed is not None:
            return
        trainers = [member for member in roster.members.values() if member.is_trainer]
        first = min(trainers, key=lambda member: (member.seniority, member.id))
        if roster.is_complete and first.id in self._proposals:
            self.seed = self._proposals[first.id]
        elif roster.awaits_caller or not is_sync:
            self.seed = self._proposals[roster.caller.id]

    def take(self, request: Request, roster: Roster) -> Response:
        number, caller = request.epoch.number, roster.caller.id
        epoch = self.epochs.get(number)
        is_known = epoch is not None and (caller, request.hand) in epoch.hands
        if self.seed is None or not (is_known or may_open(request)):
            return Response(state=Response.LOST)
        if epoch is None and number < self._begun:
            return Response(state=Response.END)
        if epoch is None or not (epoch.has_begun or epoch.hands):
            epoch = Epoch(number, request.count, request.epoch.checksum, self._proposals.keys())
            epoch.restore(SavedQueue(epoch.count, min(request.epoch.done, epoch.count), ()))
            self.epochs[number] = epoch
        if not epoch.is_over:
            self._require_same(epoch, request)
        for earlier in self.epochs.values():
            if earlier.epoch < number:
                if request.finished:
                    earlier.release(caller)
                if epoch.has_begun and not (epoch.has_ended or epoch.is_over):
                    earlier.pass_on(epoch)
        response = epoch.take(request, roster)
        response.late = epoch.late
        if epoch.has_begun:
            self._begun = max(self._begun, number + 1)
        self.epochs = {n: each for n, each in self.epochs.items() if not self._is_past(each)}
        return response

    def _is_past(self, epoch: Epoch) -> bool:
        """Whether a later epoch has begun, and this one has nothing left to give."""
        return epoch.epoch + 1 < self._begun and not (epoch.hands or epoch.late)

    def _require_same(self, epoch: Epoch, request: Request) -> None:
        what = f"epoch {epoch.epoch} of {self.name}"
        if request.count != epoch.count:
            raise InvalidArgumentError(
                f"{what} has {request.count} batches here, but {epoch.count} in the job. All "
                "trainers must share the same loaders in the same order. To change the data of a "
                "resumed job, begin a later epoch with set_epoch"
            )
        if request.epoch.checksum != epoch.checksum:
            raise InvalidArgumentError(
                f"{what} has other batches here than in the job. Give all trainers the same "
                "sampler. If it has a random generator of its own, seed that in its set_epoch"
            )

    def drop(self, trainer: str, *, finished: bool) -> None:
        self._proposals.pop(trainer, None)
        for epoch in self.epochs.values():
            epoch.drop(trainer, finished=finished)

    def save(self) -> SavedLoader | None:
        if self.seed is None:
            return None
        kept = [
            SavedEpoch(number, epoch.checksum, epoch.has_ended, epoch.save())
            for number, epoch in sorted(self.epochs.items())
            if epoch.has_begun and (epoch.remaining() if epoch.has_ended else not epoch.is_over)
        ]
        return SavedLoader(self.seed, self._begun, tuple(kept))

    def restore(self, saved: SavedLoader) -> None:
        self.seed, self._begun = saved.seed, saved.begun
        for number, checksum, has_ended, queue in saved.epochs:
            epoch = self.epochs[number] = Epoch(
                number, queue.size, checksum, self._proposals.keys()
            )
            epoch.has_begun, epoch.has_ended = True, has_ended
            epoch.restore(queue)

    def image(self) -> Image:
        epochs = [(number, epoch.image()) for number, epoch in self.epochs.items()]
        return self.seed, self._proposals.copy(), self._begun, epochs

    def take_over(self, image: Image, members: Mapping[str, Member]) -> None:
        self.seed, self._proposals, self._begun, epochs = image
        for number, own in epochs:
            epoch = Epoch(number, own["count"], own["checksum"], self._proposals.keys())
            epoch.take_over(own, members)
            self.epochs[number] = epoch
