"""A model's tensors under their names on the server: filled by pulls, and watched for edits."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import nn
from torch.nn.modules.batchnorm import _NormBase

from pserver_optimizers import Optimizer
from pserver_proto.errors import StateError
from pserver_proto.model.specs import ParameterSpec
from pserver_proto.model.tensors import Array
from trainer_client.params import Params
from trainer_client.torch.embeddings import Lookup
from trainer_client.torch.tensors import checksum, numpy_type, to_array

_AUDITED_PULLS = 10


class Entry:
    """One parameter or buffer."""

    def __init__(self, name: str, owner: nn.Module, attribute: str) -> None:
        self.name = name
        self.is_parameter = attribute in owner._parameters
        self._holder = owner._parameters if self.is_parameter else owner._buffers
        self._attribute = attribute
        self._mark: tuple[int, int] | None = None
        self._marked: torch.Tensor | None = None  # kept, so that its address is not used again
        self._checksum: int | None = None
        self._staging: torch.Tensor | None = None
        # Whether it is known to change without counting a version, as BatchNorm's statistics do.
        self._edited_unseen = isinstance(owner, _NormBase) and not self.is_parameter

    @property
    def tensor(self) -> torch.Tensor:
        """Looked up each time, since modules may replace their buffers."""
        tensor = self._holder.get(self._attribute)
        if tensor is None:
            raise StateError(
                f"{self.name} has left the model, whose tensors are fixed when the job starts; "
                "prune or parametrize it before wrapping"
            )
        return tensor

    def spec(self, optimizer: Optimizer | None = None) -> ParameterSpec:
        dtype = numpy_type(self.tensor, self.name)
        return ParameterSpec(self.name, dtype, tuple(self.tensor.shape), optimizer)

    def destination(self) -> Array:
        """The array for a pull to fill: the tensor, or host memory that `receive` copies from."""
        tensor = self.tensor
        if tensor.is_cpu and tensor.is_contiguous():
            self._staging = None
            return to_array(tensor)
        if self._staging is None or self._staging.dtype != tensor.dtype:
            self._staging = torch.empty(
                tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=tensor.is_cuda
            )
        return to_array(self._staging)

    def receive(self) -> None:
        if self._staging is not None:
            self.tensor.data.copy_(self._staging)

    def mark(self, *, audit: bool) -> None:
        """Record that the tensor now equals the server's value."""
        tensor = self._marked = self.tensor
        self._mark = _mark_of(tensor)
        self._checksum = checksum(tensor) if audit or self._edited_unseen else None

    def has_changed(self, *, audit: bool) -> bool:
        tensor = self.tensor
        if _mark_of(tensor) != self._mark:
            return True
        if (audit or self._edited_unseen) and checksum(tensor) != self._checksum:
            self._edited_unseen = True
            return True
        return False


def _mark_of(tensor: torch.Tensor) -> tuple[int, int]:
    return tensor.data_ptr(), 0 if tensor.is_inference() else tensor._version


class Mirror:
    """Holds what `state_dict` holds, and the model's lookups. A tied tensor has its first name.

    Torch counts a version for each edit in place, except those through `.data`. Finding these costs
    a checksum, so it is taken for the first few pulls, and after that only where it found one.
    """

    def __init__(self, model: nn.Module) -> None:
        entries: dict[int, list[Entry]] = {}
        for entry in _entries(model, ""):
            entries.setdefault(id(entry.tensor), []).append(entry)
        self.entries = [tied[0] for tied in entries.values()]
        self.ties = [[entry.name for entry in tied] for tied in entries.values() if tied[1:]]
        self.lookups = [module for module in model.modules() if isinstance(module, Lookup)]
        self._pulls = 0

    def fill(self, entries: Sequence[Entry], pull: Callable[[dict[str, Array]], Params]) -> Params:
        """`pull` is given the `out` of a Client's call."""
        params = pull({entry.name: entry.destination() for entry in entries})
        for entry in entries:
            entry.receive()
            # Autograd then refuses a graph with the old weights, as it does after a local step.
            torch.autograd.graph.increment_version(entry.tensor)  # PyTorch 2.4 takes no list
        self._pulls += 1
        return params

    def mark(self, entries: Iterable[Entry]) -> None:
        audit = self._pulls <= _AUDITED_PULLS
        for entry in entries:
            entry.mark(audit=audit)

    def changed(self, entries: Iterable[Entry]) -> list[Entry]:
        audit = self._pulls <= _AUDITED_PULLS
        return [entry for entry in entries if entry.has_changed(audit=audit)]


def _entries(module: nn.Module, prefix: str) -> Iterator[Entry]:
    while isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        module = module.module
    if isinstance(module, Lookup):
        return
    for attribute, tensor in [*module._parameters.items(), *module._buffers.items()]:
        if tensor is not None and attribute not in module._non_persistent_buffers_set:
            yield Entry(prefix + attribute, module, attribute)
    for name, child in module._modules.items():
        if child is not None:
            compiled = name == "_orig_mod"  # torch.compile's wrapper
            yield from _entries(child, prefix if compiled else f"{prefix}{name}.")
