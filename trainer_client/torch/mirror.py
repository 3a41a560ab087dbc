"""A model's tensors under their names on the server: filled by pulls, and watched for edits."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

import torch
from torch import nn

from pserver_optimizers import Optimizer
from pserver_proto.errors import InvalidArgumentError, StateError
from pserver_proto.model.specs import ParameterSpec
from pserver_proto.model.tensors import Array
from trainer_client.operations.edits import Edit
from trainer_client.params import Params, WatchedOut
from trainer_client.torch.embeddings import Lookup
from trainer_client.torch.gpu_copies import Uploads, is_on_gpu, to_arrays
from trainer_client.torch.tensors import (
    are_identical,
    differences,
    digest,
    numpy_type,
    to_array,
    which_are_identical,
)

_COMPILED, _CHECKPOINTED = "_orig_mod", "_checkpoint_wrapped_module"  # wrappers' only children


class Entry:
    """One parameter or buffer.

    Torch counts a version for each edit in place, except those through `.data`. Only a search finds
    these: it compares the tensor with a copy, or one that was always frozen with a digest.
    """

    def __init__(self, path: str, owner: nn.Module, attribute: str) -> None:
        self.name, self.path = path.replace(f"{_CHECKPOINTED}.", ""), path
        self.owner, self._attribute = owner, attribute
        self.is_parameter = attribute in owner._parameters
        self.is_watched = False
        self.was_edited = False  # ever
        self._holder = owner._parameters if self.is_parameter else owner._buffers
        self._shape = None if torch.nn.parameter.is_lazy(self.tensor) else self.tensor.shape
        self._version = 0, 0
        self._seen: torch.Tensor | None = None  # kept, so that its address is not used again
        self._copy: torch.Tensor | None = None
        self._digest = 0
        self._staging: torch.Tensor | None = None

    @property
    def tensor(self) -> torch.Tensor:
        """Looked up each time, since modules may replace their buffers."""
        holder, attribute = self._holder, self._attribute
        tensor = holder[attribute] if attribute in holder else None  # noqa: SIM401 (TorchScript's has no get)
        if tensor is None:
            raise StateError(
                f"{self.name} has left the model, whose tensors are fixed when the job starts; "
                "prune or parametrize it before wrapping"
            )
        return tensor

    @property
    def is_frozen(self) -> bool:
        tensor = self.tensor
        return self.is_parameter and not tensor.requires_grad and tensor.grad is None

    def spec(self, optimizer: Optimizer | None = None) -> ParameterSpec:
        dtype = numpy_type(self.tensor, self.name)
        return ParameterSpec(self.name, dtype, tuple(self.tensor.shape), optimizer)

    def values(self) -> Array:
        return to_array(self._readable())

    def _readable(self) -> torch.Tensor:
        """A buffer is copied, since its module could not resize one that NumPy has viewed."""
        tensor = self.tensor
        return tensor if self.is_parameter or not tensor.is_cpu else tensor.clone()

    def destination(self) -> Array:
        """The array for a pull to fill: the tensor, or host memory that `receive` copies from."""
        tensor = self.tensor
        if tensor.is_cpu and tensor.is_contiguous() and self.is_parameter:
            self._staging = None
            return to_array(tensor)
        if self._staging is None or self._staging.dtype != tensor.dtype:
            self._staging = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        return to_array(self._staging)

    def receive(self) -> None:
        if self._staging is None:
            return
        tensor = self.tensor
        if 0 not in tensor.stride():
            tensor.data.copy_(self._staging)
        elif not are_identical(self._staging, tensor):  # it was expanded, and has no room
            tensor.data = self._staging.to(tensor.device, copy=True)

    def outdate_graphs(self) -> None:
        """Autograd then refuses a graph with the old weights, as it does after a local step."""
        if not self.tensor.is_inference():
            torch.autograd.graph.increment_version(self.tensor)

    def mark(self) -> None:
        """Record that the tensor now equals the job's value, and watch it from here."""
        tensor, copy = self.tensor.detach(), self._copy
        if copy is None and self.is_frozen:
            self._digest = digest(tensor)
        elif copy is not None and (copy.dtype, copy.device) == (tensor.dtype, tensor.device):
            copy.copy_(tensor)
        else:
            with torch.inference_mode(False):
                self._copy = tensor.clone()
        self._note_version()
        self.is_watched = True

    def unwatch(self) -> None:
        """Until the next `mark`, a change is no edit."""
        self.is_watched, self._copy = False, None

    def _require_shape(self) -> None:
        if (shape := self.tensor.shape) != self._shape:
            raise StateError(
                f"{self.name} has changed its shape from {tuple(self._shape or ())} to "
                f"{tuple(shape)}, but the model's tensors are fixed when the job starts. "
                "If a forward pass resizes it, run one before wrapping"
            )

    def edit(self) -> Edit | None:
        """None if it is not known which values have changed."""
        if self._copy is None:
            return None
        return Edit(self.values(), differences(self.tensor, self._copy))

    def _note_version(self) -> None:
        self._seen = self.tensor
        self._version = _version_of(self._seen)


Search = Callable[[Entry], bool]  # which entries to search for edits that torch has not counted


def _version_of(tensor: torch.Tensor) -> tuple[int, int]:
    return tensor.data_ptr(), 0 if tensor.is_inference() else tensor._version


class Mirror:
    """Holds what `state_dict` holds, and the model's lookups. A tied tensor has its first name."""

    def __init__(self, model: nn.Module) -> None:
        if not isinstance(model, nn.Module):
            raise InvalidArgumentError(f"model must be an nn.Module, not {type(model).__name__}")
        self.model, self._all = model, list(_entries(model))
        tied: dict[int, list[Entry]] = {}
        for entry in self._all:
            tied.setdefault(id(entry.tensor), []).append(entry)
        self.entries = [first for first, *_ in tied.values()]
        names = [{name for e in same for name in (e.name, e.path)} for same in tied.values()]
        self.ties = [sorted(same) for same in names if len(same) > 1]
        """All the names under which a file may hold each tensor that has several."""
        self.lookups = [module for module in model.modules() if isinstance(module, Lookup)]
        self.table_weights: dict[str, list[str]] = {}
        """By table, the names that its weight would have with nn.Embedding."""
        for prefix, module in _modules(model, ""):
            if isinstance(module, Lookup):
                name = f"{prefix}weight".replace(f"{_CHECKPOINTED}.", "")
                self.table_weights.setdefault(module.name, []).append(name)

    def adopt_names(self, held: Collection[str]) -> None:
        """A job that release 0.1.0 began has the checkpoint wrapper in its names."""
        for entry in self.entries:
            if entry.path in held:
                entry.name = entry.path

    def find_new_tensors(self) -> list[str]:
        """Those that have come since: under a new name, or in a module that replaced another."""
        known = {(entry.path, id(entry.owner)) for entry in self._all}
        tensors = {id(entry.tensor) for entry in self.entries}
        return [
            entry.name
            for entry in _entries(self.model)
            if (entry.path, id(entry.owner)) not in known and id(entry.tensor) not in tensors
        ]


def changed(entries: Sequence[Entry]) -> list[Entry]:
    """Search for those that differ from their mark, or have none."""
    for entry in entries:
        entry._require_shape()
    copied = {e: (e.tensor, e._copy) for e in entries if e._copy is not None}
    same = dict(zip(copied, which_are_identical([*copied.values()]), strict=True))
    same |= {e: e.is_watched and digest(e.tensor) == e._digest for e in entries if e not in same}
    return [entry for entry in entries if not same[entry]]


def edited(entries: Iterable[Entry], search: Search) -> list[Entry]:
    suspects = [
        entry
        for entry in entries
        if entry.is_watched and (search(entry) or _version_of(entry.tensor) != entry._version)
    ]
    found = changed(suspects)
    for entry in found:
        entry.was_edited = True
    for entry in set(suspects).difference(found):
        entry._note_version()
    return found


def values_of(entries: Iterable[Entry]) -> dict[str, Array]:
    return to_arrays({entry.name: entry._readable() for entry in entries})


def fill(entries: Sequence[Entry], pull: Callable[[dict[str, Array]], Params]) -> Params:
    """`pull` is given the `out` of a Client's call."""
    on_gpu = {e.name: t for e in entries if is_on_gpu(t := e.tensor) and 0 not in t.stride()}
    uploads = Uploads(on_gpu)
    out = {e.name: uploads.arrays[e.name] if e.name in on_gpu else e.destination() for e in entries}
    params = pull(WatchedOut(out, uploads.note_arrival) if on_gpu else out)
    uploads.finish()
    for entry in entries:
        if entry.name not in on_gpu:
            entry.receive()
    return params


def _entries(model: nn.Module) -> Iterator[Entry]:
    for prefix, module in _modules(model, ""):
        tensors = [*module._parameters.items(), *module._buffers.items()]
        for attribute, tensor in () if isinstance(module, Lookup) else tensors:
            if tensor is not None and attribute not in module._non_persistent_buffers_set:
                yield Entry(prefix + attribute, module, attribute)


def _modules(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    while isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        module = module.module
    yield prefix, module
    for name, child in () if isinstance(module, Lookup) else module._modules.items():
        if child is not None:
            yield from _modules(child, prefix if name == _COMPILED else f"{prefix}{name}.")
