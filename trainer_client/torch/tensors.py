"""Tensors as NumPy arrays and back, sharing memory wherever they can."""

import ctypes
import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar, cast

import numpy as np
import torch
import xxhash

from pserver_proto.errors import InvalidArgumentError
from pserver_proto.model.tensors import BFLOAT16, BYTE, DTYPES, Array, DType

_NUMPY_TYPES = {getattr(torch, dtype.name): dtype for dtype in DTYPES}
_memcmp = ctypes.CDLL(None).memcmp
_memcmp.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

_dispatch_of = operator.attrgetter("__torch_dispatch__")

_Function = TypeVar("_Function", bound=Callable[..., Any])


def never_compiled(function: _Function) -> _Function:
    """torch.compile would trace into the client, whose NumPy and sockets it cannot follow."""
    return cast(_Function, torch.compiler.disable(function))  # type: ignore[no-untyped-call]


def numpy_type(tensor: torch.Tensor, name: str) -> DType:
    """Refuses a tensor that no shard can hold."""
    if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
        problem = "has no values yet; run a forward pass or load the weights first"
    elif _dispatch_of(type(tensor)) is not _dispatch_of(torch.Tensor):
        problem = (
            f"is a {type(tensor).__name__}, which keeps its values in a form of its own; "
            "the server holds only plain tensors"
        )
    elif tensor.layout != torch.strided or tensor.dtype not in _NUMPY_TYPES:
        kind = tensor.dtype if tensor.layout == torch.strided else tensor.layout
        problem = f"is {kind}, which the server cannot hold"
    else:
        return _NUMPY_TYPES[tensor.dtype]
    raise InvalidArgumentError(f"{name} {problem}")


def require_apart(tensors: Mapping[str, torch.Tensor]) -> None:
    """Refuse parameters that share memory: torch applies both updates, but a pull keeps one."""
    spans = sorted(
        (str(tensor.device), tensor.data_ptr(), tensor.nbytes, name)
        for name, tensor in tensors.items()
        if _fills_its_span(tensor)
    )
    neighbours = itertools.pairwise(spans)
    for (device, start, size, name), (other_device, other_start, _, other) in neighbours:
        if device == other_device and other_start < start + size:
            raise InvalidArgumentError(
                f"{name} and {other} share memory, but the server would train them apart; "
                "tie them as one Parameter, and transpose or slice that in forward"
            )


def _fills_its_span(tensor: torch.Tensor) -> bool:
    if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta or tensor.layout != torch.strided:
        return False
    last = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return 0 <= last < tensor.numel()


def to_array(tensor: torch.Tensor) -> Array:
    """A view of a dense CPU tensor, and a copy of any other."""
    if tensor.is_sparse:
        tensor = tensor.to_dense()
    if tensor.dtype == torch.bfloat16:
        array: Array = to_array(tensor.detach().view(torch.int16)).view(BFLOAT16)
        return array
    return tensor.numpy(force=True)


def to_tensor(array: Array) -> torch.Tensor:
    if array.dtype == BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def digest(tensor: torch.Tensor) -> int:
    return xxhash.xxh3_64_intdigest(_bits(tensor).view(BYTE).data)


def are_identical(tensor: torch.Tensor, other: torch.Tensor) -> bool:
    """Bit for bit, so that a NaN equals itself."""
    if tensor.dtype != other.dtype:
        return False
    if tensor.is_cpu and other.is_cpu:  # torch compares one value at a time
        first, second, size = tensor.contiguous(), other.contiguous(), tensor.nbytes
        return size == other.nbytes and not _memcmp(first.data_ptr(), second.data_ptr(), size)
    return torch.equal(_as_integers(tensor), _as_integers(other).to(tensor.device))


def which_are_identical(pairs: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> list[bool]:
    """`are_identical` for pairs of one shape each, with one wait for each device."""
    verdicts: dict[int, bool] = {}
    on_devices: dict[torch.device, dict[int, torch.Tensor]] = {}
    for number, (tensor, other) in enumerate(pairs):
        if tensor.is_cpu or (tensor.device, tensor.dtype) != (other.device, other.dtype):
            verdicts[number] = are_identical(tensor, other)
        else:
            flag = (_as_integers(tensor) == _as_integers(other)).all()
            on_devices.setdefault(tensor.device, {})[number] = flag
    for flags in on_devices.values():
        verdicts.update(zip(flags, torch.stack([*flags.values()]).tolist(), strict=True))
    return [verdicts[number] for number in range(len(pairs))]


def differences(tensor: torch.Tensor, other: torch.Tensor) -> Array:
    """A flat mask of the values that are not identical."""
    mask: Array = _bits(tensor) != _bits(other.to(tensor.dtype))
    return mask


def _as_integers(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().view(_INTEGERS[tensor.element_size()])


def _bits(tensor: torch.Tensor) -> Array:
    """Not by `.numpy()`, after which torch can never resize the tensor."""
    return np.from_dlpack(_as_integers(tensor).cpu()).ravel()
