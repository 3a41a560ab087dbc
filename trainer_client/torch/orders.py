"""The order of a loader's batches in each epoch, which is the same on all trainers."""

import random
import threading
import zlib
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from pserver_proto.errors import InvalidArgumentError

_USE_TASKS = "Cut the data into numbered parts, such as files, and take those from Client.tasks"
_drawing = threading.Lock()  # trainers in threads may share generators and samplers


class Order(NamedTuple):
    batches: list[Any]  # the indices of each
    checksum: int


class Orders:
    """Runs a loader's own sampler, with every generator that it may use seeded for the epoch."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        if isinstance(loader.dataset, IterableDataset):
            raise InvalidArgumentError(
                f"share cannot split an IterableDataset, whose batches have no index. {_USE_TASKS}"
            )
        self._source: Any = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        self._samplers = _nested(self._source)
        try:
            len(self)
        except TypeError:
            raise InvalidArgumentError(
                f"share cannot split a loader whose sampler has no len. {_USE_TASKS}"
            ) from None
        for sampler in self._samplers:
            parts = getattr(sampler, "num_replicas", getattr(sampler, "num_processes", 1))
            if parts != 1:
                raise InvalidArgumentError(
                    f"this loader's {type(sampler).__name__} already splits the data in {parts}; "
                    "give share a loader of all the data, such as one with shuffle=True"
                )
        generators = [getattr(sampler, "generator", None) for sampler in self._samplers]
        self._generators = [each for each in generators if isinstance(each, torch.Generator)]
        self._epochs = self._read_epochs()

    def __len__(self) -> int:
        return len(self._source)

    def own_seed(self) -> int:
        """What this trainer's program has seeded the loader with."""
        return (self._generators or [torch.default_generator])[0].initial_seed() % (1 << 63)

    def named_epoch(self) -> int | None:
        """The epoch that the program has given the sampler since this last looked."""
        before, self._epochs = self._epochs, self._read_epochs()
        changed = [new for old, new in zip(before, self._epochs, strict=True) if new != old]
        return changed[0] if changed else None

    def _read_epochs(self) -> list[int | None]:
        epochs = [getattr(s, "epoch", None) for s in self._samplers if hasattr(s, "set_epoch")]
        return [epoch if isinstance(epoch, int) else None for epoch in epochs]

    def draw(self, seed: int, loader_number: int, epoch: int) -> Order:
        """The program's own random numbers go on afterwards as if nothing had been drawn."""
        seeds = np.random.default_rng([seed, loader_number, epoch])
        with _drawing, ExitStack() as undo:
            for sampler in self._samplers:
                if hasattr(sampler, "set_epoch"):
                    sampler.set_epoch(epoch)
                if isinstance(own := getattr(sampler, "generator", False), torch.Generator | None):
                    undo.callback(setattr, sampler, "generator", own)
                    sampler.generator = torch.Generator().manual_seed(int(seeds.integers(1 << 32)))
            if not all(type(s).__module__.startswith("torch.") for s in self._samplers):
                _seed_global_generators(seeds, undo)
            # A sampler may fill one list again for each batch.
            batches = [each.copy() if isinstance(each, list) else each for each in self._source]
            self._epochs = self._read_epochs()
        return Order(batches, _checksum(batches))


def _seed_global_generators(seeds: np.random.Generator, undo: ExitStack) -> None:
    first, second, third = map(int, seeds.integers(1 << 32, size=3))
    undo.callback(random.setstate, random.getstate())
    undo.callback(np.random.set_state, np.random.get_state())
    undo.callback(torch.set_rng_state, torch.get_rng_state())
    random.seed(first)
    np.random.seed(second)
    torch.default_generator.manual_seed(third)


def _nested(sampler: Any) -> list[Any]:
    """The sampler and those that it wraps."""
    found = [sampler]
    for outer in found:
        for inner in (getattr(outer, "batch_sampler", None), getattr(outer, "sampler", None)):
            if inner is not None and not any(inner is known for known in found):
                found.append(inner)
    return found


def _checksum(batches: list[Any]) -> int:
    """Of the indices that are numbers. Other keys have no form that all processes agree on."""
    checksum = 0
    for batch in batches:
        with suppress(TypeError, ValueError, OverflowError):
            checksum = zlib.crc32(np.asarray(batch, np.int64).tobytes(), checksum)
    return checksum
