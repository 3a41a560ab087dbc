"""A trainer's part of a shared loader: its epochs, and its batches on their way to a push."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from pserver_proto import tasks_pb2 as pb
from pserver_proto.errors import StateError
from trainer_client import adapters
from trainer_client.cluster.losses import warn
from trainer_client.operations.tasks import Hand
from trainer_client.torch.cautions import caution
from trainer_client.torch.look_ahead import LookAhead
from trainer_client.torch.optimizer import DistributedOptimizer
from trainer_client.torch.orders import Order, Orders

_KEPT_ORDERS = 2


class Batch(NamedTuple):
    hand: Hand
    is_filler: bool

    @property
    def counts(self) -> bool:
        return not (self.is_filler or self.hand.is_lost)


class Loop:
    """One `for` over the loader. `has_more`, `draw` and `hand_over` serve its batches."""

    def __init__(self, split: "Split", epoch: int, done: int) -> None:
        self.epoch, self._split, self._done = epoch, split, done
        self.hand: Hand | None = None
        self.has_stepped = self.is_closed = False
        self._drawn: deque[Batch] = deque()  # the DataLoader's workers are loading these

    def has_more(self) -> bool:
        """Call it when all that was drawn has been handed over. It may wait for other trainers."""
        self._require_open()
        if self._drawn:
            raise StateError("this loader does not yield each batch of its sampler, as share needs")
        while True:
            if self.hand is None or self.hand.is_lost:
                self.hand = self._split.open_hand(self.epoch, self._done)
            has_task = self.hand.take(may_wait=self._split.may_wait)
            if not self.hand.is_lost:
                return has_task

    def draw(self) -> Iterator[Any]:
        """The indices of batches, while the hand can get one without waiting."""
        hand = self.hand
        assert hand
        while not (hand.is_lost or self.is_closed):
            if not hand.tasks:
                hand.poll(1)
            if not hand.tasks:
                return
            task = hand.tasks.popleft()
            self._drawn.append(Batch(hand, task.filler))
            yield self._split.order(task.epoch).batches[task.number]

    def hand_over(self, *, may_skip: bool) -> bool:
        """The oldest batch that was drawn is loaded. Whether the program is to get it."""
        self._require_open()
        if not self._drawn:
            raise StateError(
                "this loader does not get its batches from its sampler, as share needs"
            )
        batch = self._drawn.popleft()
        if may_skip and batch.hand.is_lost:
            return False
        self._split.note_fetched(batch)
        return True

    def _require_open(self) -> None:
        if self.is_closed:
            raise StateError(
                "this iterator of a shared loader was closed when a later one took its place; "
                "use one at a time"
            )


class Split:
    """A batch is fetched by the program, then stepped on, and done once a push has carried it.

    While it has a loop or such a batch, this is a StepListener of the optimizer. `ahead` is how
    many batches the program fetches beyond those of its next step, if that is known.
    """

    def __init__(
        self, orders: Orders, optimizer: DistributedOptimizer, ahead: int | None = None
    ) -> None:
        self.optimizer, self._orders = optimizer, orders
        self._queues = adapters.queues(optimizer.client, "share")
        self._number = next(self._queues.loader_numbers)
        self._name = f"shared loader {self._number}"
        trainer = self._queues.trainer
        self.is_lockstep = trainer.policy.mode == "sync" and not optimizer._steps_by_clock
        self._seed = orders.own_seed()
        self._known: dict[tuple[int, int], Order] = {}  # by seed and epoch
        self._next_epoch = 0
        self._named_epoch: int | None = None
        self._last_epoch: int | None = None  # of the last loop that counted
        self._last_look: tuple[int, int] | None = None  # its epoch, and the trainer's round
        self._has_idle_pass = False  # a loop has run to its end with no step, and none has followed
        self._loops: list[Loop] = []
        self._fetched: deque[Batch] = deque()
        self._stepped: list[Batch] = []
        self._new: list[Batch] = []  # fetched since the last step
        self._look_ahead = LookAhead(ahead)
        self._step_counts = True
        self._was_discarded = False
        self._stated_length = 0
        self._has_fetched = self._has_skipped = False  # a batch, and an epoch that was over
        self._trainers = 1
        self._count_trainers()  # which declares the loader, and proposes the seed

    def __len__(self) -> int:
        return -(-len(self._orders) // self.trainers)

    @property
    def trainers(self) -> int:
        hand = self._loops[-1].hand if self._loops else None
        known = hand.last.trainers if hand and self._queues.trainer.round else 0
        return known or self._count_trainers()

    def state_length(self) -> int:
        """`len` for the program, which may plan a schedule by the first."""
        length = len(self)
        self._stated_length = self._stated_length or length
        return length

    def _check_length(self) -> None:
        if self._stated_length and self.is_lockstep and len(self) != self._stated_length:
            caution(
                f"an epoch now has {len(self)} steps where len(loader) was {self._stated_length}, "
                "since the number of trainers has changed. If a schedule's total rests on that, "
                "end the loop at that total"
            )

    def _count_trainers(self) -> int:
        if self._queues.is_usable:
            reply = self._queues.share(self._name, self._seed, needs_seed=False)
            self._trainers = max(
                reply.trainers, 0 if reply.started else self._queues.trainer.quorum
            )
        return self._trainers

    # Loops

    def set_epoch(self, epoch: int) -> None:
        self._named_epoch = epoch

    def skip_to_epoch(self, epoch: int) -> None:
        self._next_epoch = max(self._next_epoch, epoch)

    @contextmanager
    def loop(self, *, knows_fetches: bool, done: int = 0) -> Iterator[Loop]:
        """Without `knows_fetches`, batches count as fetched once their indices are drawn.

        If it is the epoch's first loop in the job, all pass over the first `done` batches.
        """
        for unused in [loop for loop in self._loops if not loop.has_stepped]:
            self._close(unused)
        if self._fetched and (self._look_ahead.has_drained or self._has_idle_pass):
            # No step is left that could be for these alone, so they are no look-ahead.
            self._stepped += self._fetched
            self._fetched.clear()
            self._look_ahead.forget()
        self._check_length()
        loop = Loop(self, self._choose_epoch(), done)
        self._loops.append(loop)
        if self not in self.optimizer._listeners:
            self.optimizer._listeners.append(self)
        groups = self.optimizer.param_groups
        self._look_ahead.begin_loop(tensor for group in groups for tensor in group["params"])
        try:
            yield loop
            if knows_fetches and not loop.has_stepped:  # an evaluation, or one step's batches
                self._look_ahead.stop()
                self._has_idle_pass = True
        finally:
            self._close(loop)
        if len(self._orders) and not (self._has_fetched or self._has_skipped or done):
            self._has_skipped = True
            warn(
                f"epoch {loop.epoch} of {self._name} is over in this job, so its loop is empty, as "
                "is that of any other such epoch. If the script resumes from a later epoch, name "
                "that with loader.set_epoch. To train from the start, start new shards, with an "
                "empty checkpoint folder"
            )
        if not (loop.has_stepped or torch.is_grad_enabled()) and self.trainers > 1:
            caution(
                "an evaluation over a shared loader sees only this trainer's part of the data, and "
                "uses up an epoch of the job. Evaluate on a loader that is not shared"
            )

    def _choose_epoch(self) -> int:
        named = [e for e in (self._named_epoch, self._orders.named_epoch()) if e is not None]
        epoch = named[0] if named else self._next_epoch
        if self._last_epoch is not None and epoch <= self._last_epoch:
            warn(
                f"this loop is empty, since set_epoch has gone back to epoch {epoch} and an "
                f"earlier `for` was epoch {self._last_epoch}. Give each `for` a higher number"
            )
        self._named_epoch, self._next_epoch = None, epoch + 1
        return epoch

    def open_hand(self, epoch: int, done: int) -> Hand:
        self._seed = self._queues.share(self._name, self._seed, needs_seed=True).seed
        batches, checksum = self.order(epoch)
        terms = pb.Epoch(number=epoch, checksum=checksum, lockstep=self.is_lockstep, done=done)
        return Hand(self._queues, pb.TakeRequest(name=self._name, count=len(batches), epoch=terms))

    def order(self, epoch: int) -> Order:
        if (key := (self._seed, epoch)) not in self._known:
            if len(self._known) >= _KEPT_ORDERS:
                del self._known[min(self._known, key=lambda known: known[1])]
            self._known[key] = self._orders.draw(self._seed, self._number, epoch)
        return self._known[key]

    def _close(self, loop: Loop) -> None:
        if loop.is_closed:
            return
        loop.is_closed, hand = True, loop.hand
        self._loops.remove(loop)
        self._step_counts = True
        if has_counted := loop.has_stepped or (hand and hand.has_ended):
            self._last_epoch = max(loop.epoch, self._last_epoch or 0)
        elif self._next_epoch == loop.epoch + 1:
            self._next_epoch = loop.epoch
        if hand and not hand.has_ended:
            self._fetched = deque(batch for batch in self._fetched if batch.hand is not hand)
            self._new = [batch for batch in self._new if batch.hand is not hand]
            kept = hand.finished + sum(batch.hand is hand for batch in self._stepped)
            hand.leave(kept=kept if loop.has_stepped else None)
        self._stop_listening_if_idle()
        if not (has_counted or self._loops):
            self._note_look(loop.epoch)

    def _note_look(self, epoch: int) -> None:
        last, self._last_look = self._last_look, (epoch, self._queues.trainer.round)
        if last and last[0] == epoch and last != self._last_look:
            caution(
                "next(iter(loader)) gives the same first batch of a shared loader each time, since "
                "its iterator is gone before the step. Keep one iterator, or use a `for`"
            )

    # Batches

    @property
    def holds_batches(self) -> bool:
        return bool(self._fetched or self._stepped)

    @property
    def may_wait(self) -> bool:
        """Not while it has batches of any loader, since their holder may be waiting for these."""
        others = [each for each in self.optimizer._listeners if each is not self]
        return not (self.holds_batches or any(isinstance(each, Split) for each in others))

    def note_fetched(self, batch: Batch) -> None:
        self._fetched.append(batch)
        self._new.append(batch)
        self._has_fetched = True

    def before_step(self) -> bool:
        """A step that follows no new batch, as a GAN's second does, counts if the last one did."""
        new, self._new, self._has_idle_pass = self._new, [], False
        if new:
            hands = {batch.hand for batch in new}
            for idle in [loop for loop in self._loops[:-1] if loop.hand not in hands]:
                self._close(idle)  # the program has dropped its iterator, but keeps it alive
        for loop in self._loops:
            loop.has_stepped = True
        count = self._look_ahead.take(len(self._fetched), len(new), has_more=bool(self._loops))
        if batches := [self._fetched.popleft() for _ in range(count)]:
            self._stepped += batches
            # With the new ones, a wrong guess at the look-ahead costs no real batch its step.
            self._step_counts = any(batch.counts for batch in batches + new)
        return self._step_counts

    def after_discard(self) -> None:
        self._was_discarded = True

    def after_push(self) -> None:
        carried, self._stepped = self._stepped, []
        failed, self._was_discarded = self._was_discarded, False
        drawing = [loop.hand for loop in self._loops if loop.hand]
        hands = [batch.hand for batch in (*carried, *self._fetched)] + drawing
        self._stop_listening_if_idle()
        for hand in dict.fromkeys(hands):
            hand.finish(sum(batch.hand is hand for batch in carried), failed=failed)
            # One request reports this push and takes the batches of the next.
            hand.poll(len(carried) - len(hand.tasks))
            if hand.last.late and hand.has_ended and hand.finished == hand.received:
                warn(
                    f"{hand.last.late} batches of {self._name} came back from a lost trainer "
                    "after their epoch had ended. They are trained on only if another follows"
                )

    def _stop_listening_if_idle(self) -> None:
        if not (self._loops or self.holds_batches) and self in self.optimizer._listeners:
            self.optimizer._listeners.remove(self)
            self._look_ahead.stop()
            self._step_counts = True
