"""Which trainer writes a framework's checkpoints."""

import math
import re
from collections.abc import Callable
from time import monotonic
from typing import Any

from trainer_client import adapters
from trainer_client.arrays import arguments
from trainer_client.client import Client
from trainer_client.torch.optimizer import DistributedOptimizer

_POLL_SECONDS = 10.0  # one trainer may come as another goes, which leaves their number as it was


class Writer:
    """The writer is the job's trainer of the lowest $RANK, or without ranks the first to join.

    `on_change` is called with whether this trainer is the writer, at the start and on each change.
    """

    def __init__(self, on_change: Callable[[bool], None] = lambda _: None) -> None:
        self.is_this_trainer, self._on_change = not arguments.rank(), on_change
        self._trainers, self._next_poll = 0, 0.0
        on_change(self.is_this_trainer)

    def follow(self, optimizer: DistributedOptimizer) -> None:
        if arguments.rank() is None:
            self._ask(optimizer.client)
        if arguments.rank() != 0:
            for part in optimizer.parts:
                part.register_step_pre_hook(self._before_step)
                part.register_step_post_hook(self._after_step)

    def _before_step(self, optimizer: Any, *_: object) -> None:
        """After the last step, a writer that has finished would look like one that has died."""
        if self._trainers and monotonic() > self._next_poll:
            self._ask(optimizer.client)

    def _after_step(self, optimizer: Any, *_: object) -> None:
        if not self._trainers:
            self._trainers = adapters.quorum(optimizer.client)
        if self._trainers != (count := adapters.count_trainers(optimizer.client)):
            self._trainers = count
            self._ask(optimizer.client)

    def _ask(self, client: Client) -> None:
        names = [trainer["name"] for trainer in client.status()["trainers"]]
        self._next_poll = monotonic() + _POLL_SECONDS
        if (own := adapters.trainer_name(client)) in names:
            self.is_this_trainer = own == min(names, key=_rank_in)
            self._on_change(self.is_this_trainer)


def _rank_in(name: str) -> float:
    """The inverse of `arguments.default_name`."""
    found = re.fullmatch(r"trainer (\d+)", name)
    return int(found[1]) if found else math.inf
