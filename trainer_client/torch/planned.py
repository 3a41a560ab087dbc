"""A shared loader for frameworks, which fix the length of an epoch before they start."""

import math
import time
from collections.abc import Generator, Iterator
from itertools import islice
from typing import Any

from torch.utils.data import DataLoader

from pserver_proto.errors import StateError
from trainer_client import adapters
from trainer_client.arrays import arguments
from trainer_client.cluster.losses import warn
from trainer_client.torch.optimizer import DistributedOptimizer
from trainer_client.torch.orders import Orders
from trainer_client.torch.sharing import SharedLoader
from trainer_client.torch.split import Split

_JOIN_SECONDS = 30.0
_POLL_SECONDS = 0.05


class PlannedEpochs:
    """Each epoch gives a trainer as many batches as it would get with `trainers` in the job.

    So the framework's steps, schedule and checkpoints stay as planned, whoever comes and goes.
    Where the job's epoch ends sooner, fillers follow. Where it has more, `take_backlog` gives them.
    A step must use all batches that were fetched before it.
    """

    def __init__(self, loader: DataLoader[Any], trainers: int | None) -> None:
        self.loader, self._orders = loader, Orders(loader)
        self.trainers = arguments.trainer_count(trainers)
        self._batches: Generator[Any, None, None] | None = None  # of the job's epoch under way
        self._given = 0  # of this epoch's planned batches
        self._undealt = 0  # an estimate of the batches that no trainer has got yet
        self._fillers = _Fillers()

    def __len__(self) -> int:
        return math.ceil(len(self._orders) / self.trainers)

    def join(self, optimizer: DistributedOptimizer) -> None:
        """Call it before anything but `len`."""
        self._optimizer, client = optimizer, optimizer.client
        self._split = Split(self._orders, optimizer, ahead=0)
        self._shared = SharedLoader(self.loader, self._split)
        self._is_fresh = client.get_params([]).version == 0
        if self._is_fresh and not adapters.is_sync(client):  # or the first would end epochs alone
            deadline = time.monotonic() + _JOIN_SECONDS
            while len(client.status()["trainers"]) < self.trainers and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)

    def job_step(self, steps_in_epoch: int) -> int:
        """How far the job is, in a trainer's planned steps. 0 if it is new or steps by time."""
        if self._is_fresh or self._optimizer._steps_by_clock:
            return 0
        steps = self._optimizer.job_steps
        if self._split.is_lockstep:
            return steps
        return steps // self.trainers // steps_in_epoch * steps_in_epoch

    def first_step(self, own: int, steps_in_epoch: int) -> int:
        """Where a trainer goes on that is at step `own`, if the job is further."""
        if (step := self.job_step(steps_in_epoch)) <= own:
            return own
        if own == 0 and self._optimizer._run.follows_another:
            raise StateError(
                "this process has already trained in this job, so a second Trainer would skip its "
                f"first {step} steps. Give each Trainer a job of its own, with new shards"
            )
        warn(
            f"the job is under way, so this trainer goes on from step {step}; "
            "to train from the start, start new shards"
        )
        return step

    def epoch(self, number: int, done: int) -> Iterator[Any]:
        """The epoch's batches after the first `done`, which a job that is resumed passes over."""
        self.end_epoch()
        self._shared.set_epoch(number)
        batches = self._batches = self._shared._batches(done * self.trainers * self._is_fresh)
        self._given, self._undealt = done, len(self._orders) - done * self.trainers
        self._is_fresh = False
        for batch in islice(batches, len(self) - done):
            self._given += 1
            self._undealt -= self._split.trainers
            yield batch
        if missing := len(self) - self._given:
            warn(
                f"epoch {number} has no batch left for this trainer, since the job has had more "
                f"than its {self.trainers} trainers or was further. {missing} fillers follow, "
                "which change nothing. Set `trainers` or $WORLD_SIZE to the most that you expect"
            )
            self._optimizer._listeners.append(self._fillers)
            yield from islice(self.loader, missing)

    def take_backlog(self, per_step: int) -> list[Any]:
        """The further batches that the coming step needs, for the epoch to end as planned."""
        if self._batches is None or not self._split.is_lockstep:
            return []
        if not (left := len(self) - self._given):
            return list(self._batches)
        behind = max(0, math.ceil(self._undealt / self._split.trainers) - left)
        extra = list(islice(self._batches, math.ceil(behind / (math.ceil(left / per_step) + 1))))
        self._undealt -= len(extra) * self._split.trainers
        return extra

    def end_epoch(self) -> None:
        """Leave the job's epoch, and warn if its planned batches were too few."""
        if self._batches and self._given == len(self) and self._has_more(self._batches):
            warn(
                "an epoch has ended before all its batches were trained on, since its steps were "
                f"planned for {self.trainers} trainers. Replace a trainer that dies, or lower "
                "`trainers` or $WORLD_SIZE"
            )
        self.leave_epoch()

    def _has_more(self, batches: Iterator[Any]) -> bool:
        if self._split.is_lockstep:
            return any(True for _ in batches)
        return self._split.trainers < self.trainers and len(self._split) > len(self)

    def leave_epoch(self) -> None:
        batches, self._batches = self._batches, None
        if batches:
            batches.close()
            if self._fillers in self._optimizer._listeners:
                self._optimizer._listeners.remove(self._fillers)


class _Fillers:
    """A StepListener under which a step counts only if it has a batch of the job's epoch."""

    def before_step(self) -> bool:
        return False

    def after_push(self) -> None:
        pass

    def after_discard(self) -> None:
        pass
