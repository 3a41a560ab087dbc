"""`share`: a DataLoader whose batches the job's trainers split between them."""

import weakref
from collections.abc import Generator, Iterator
from typing import Any, TypeVar

from torch.utils.data import DataLoader

from pserver_proto.errors import InvalidArgumentError
from pserver_proto.limits import MAX_TASKS
from trainer_client.arrays.arguments import number_in
from trainer_client.torch import accelerated
from trainer_client.torch.optimizer import DistributedOptimizer
from trainer_client.torch.orders import Orders
from trainer_client.torch.split import Loop, Split

T = TypeVar("T")

_shared: weakref.WeakKeyDictionary[DataLoader[Any], "SharedLoader[Any]"]
_shared = weakref.WeakKeyDictionary()


def share(loader: DataLoader[T], optimizer: DistributedOptimizer) -> "SharedLoader[T]":
    """A DataLoader that gives this trainer its part of `loader`'s batches.

    All trainers must share the same loaders, in the same order. A trainer's k-th `for` is the
    job's epoch k, and is empty if that is over. A batch is done once `optimizer` has pushed it,
    and those of a trainer that dies go to the others. In a sync job all trainers get as many
    batches: one that is short gets a filler, and a step on fillers alone has weight 0.
    """
    if not isinstance(loader, DataLoader):
        raise InvalidArgumentError(
            f"loader must be a DataLoader, not {type(loader).__name__}; "
            "to split any other work, use Client.tasks"
        )
    if isinstance(loader, SharedLoader) or isinstance(loader.batch_sampler, SharedBatches):
        raise InvalidArgumentError("this loader is shared already")
    wrapped: Any = optimizer
    while not hasattr(wrapped, "_listeners") and hasattr(wrapped, "optimizer"):
        wrapped = wrapped.optimizer  # as Accelerate and Lightning wrap it
    if not hasattr(wrapped, "_listeners"):
        raise InvalidArgumentError(
            f"optimizer must be a DistributedOptimizer, not {type(optimizer).__name__}; "
            "wrap it before you call share"
        )
    accelerated.require_no_process_group()
    accelerated.choose_main_process(wrapped)
    known = _shared.get(loader)
    if known is None or known._split.optimizer._listeners is not wrapped._listeners:
        known = _shared[loader] = SharedLoader(loader, Split(Orders(loader), wrapped))
    return known


class SharedLoader(DataLoader[T]):
    """It has the attributes and methods of the loader that it was made from, but for
    `batch_sampler`."""

    _split: Split
    _indices: "_Indices"
    _loader: DataLoader[T]  # a copy of that loader, which does the loading

    def __init__(self, loader: DataLoader[T], split: Split) -> None:
        own, indices = vars(self), _Indices(split)
        own.update(_split=split, _indices=indices, _loader=_with_indices(loader, indices))
        own["sampler"] = loader.sampler
        if loader.batch_sampler is not None:
            own["batch_sampler"] = SharedBatches(split, loader.batch_sampler)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._loader, name, value)

    def set_epoch(self, epoch: int) -> None:
        """Make the next `for` this epoch of the job. Those after it count on from there."""
        self._split.set_epoch(number_in(epoch, "epoch", 0, MAX_TASKS))
        if hasattr(self._loader, "set_epoch"):
            self._loader.set_epoch(epoch)

    def __len__(self) -> int:
        return self._split.state_length()

    def __iter__(self) -> Generator[T, None, str]:  # type: ignore[override]
        """What it returns is the text of the StopIteration that a bare `next` raises."""
        yield from self._batches()
        return (
            "the epoch has no batch left for this trainer, and an epoch that is over has none at "
            "all. To cycle, use `while True: yield from loader`. To look at a batch, use a loader "
            "that is not shared"
        )

    def _batches(self, done: int = 0) -> Generator[T, None, None]:
        with self._split.loop(knows_fetches=True, done=done) as loop:
            while loop.has_more():  # more than once only if batches have come back
                self._indices.loop = loop
                for batch in self._loader:
                    if loop.hand_over(may_skip=True):
                        yield batch

    def __getstate__(self) -> dict[str, Any]:
        raise TypeError("a shared loader cannot be copied or pickled; share a copy of the original")


class SharedBatches:
    """The `batch_sampler` of a shared loader, for frameworks that build their own loader on it."""

    def __init__(self, split: Split, original: object) -> None:
        self._split = split
        self.batch_size = getattr(original, "batch_size", None)
        self.drop_last = getattr(original, "drop_last", False)

    def set_epoch(self, epoch: int) -> None:
        """Accelerate calls it before each `for`, and counts only those that ran to their end."""
        self._split.skip_to_epoch(epoch)

    def __len__(self) -> int:
        return self._split.state_length()

    def __iter__(self) -> Iterator[Any]:
        with self._split.loop(knows_fetches=False) as loop:
            while loop.has_more():
                for indices in loop.draw():
                    loop.hand_over(may_skip=False)
                    yield indices


class _Indices:
    """The sampler of the loader that does the loading."""

    loop: Loop

    def __init__(self, split: Split) -> None:
        self._split = split

    def __len__(self) -> int:
        return len(self._split)

    def __iter__(self) -> Iterator[Any]:
        return self.loop.draw()


def _with_indices(loader: DataLoader[T], indices: _Indices) -> DataLoader[T]:
    """A copy, which keeps what a subclass adds. DataLoader lets nobody assign its sampler."""
    copy = object.__new__(type(loader))
    fields = vars(copy)
    fields.update(vars(loader))
    if "base_dataloader" in fields:  # Accelerate's loaders wrap a plain one
        fields["base_dataloader"] = _with_indices(fields["base_dataloader"], indices)
    else:
        sampler = "sampler" if loader.batch_sampler is None else "batch_sampler"
        fields.update({sampler: indices, "_iterator": None, "in_order": True})
    return copy
