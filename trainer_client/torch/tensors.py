"""Tensors as NumPy arrays and back, sharing memory wherever they can."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast

import numpy as np
import torch

from pserver_proto.errors import InvalidArgumentError
from pserver_proto.model.tensors import BFLOAT16, DTYPES, Array, DType

_NUMPY_TYPES = {getattr(torch, dtype.name): dtype for dtype in DTYPES}
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

_Function = TypeVar("_Function", bound=Callable[..., Any])


def never_compiled(function: _Function) -> _Function:
    """torch.compile would trace into the client, whose NumPy and sockets it cannot follow."""
    return cast(_Function, torch.compiler.disable(function))  # type: ignore[no-untyped-call]


def numpy_type(tensor: torch.Tensor, name: str) -> DType:
    """Refuses a tensor that no shard can hold."""
    if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
        problem = "has no values yet; run a forward pass or load the weights first"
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


def checksum(tensor: torch.Tensor) -> int:
    bits = tensor.detach().view(_INTEGERS[tensor.element_size()])
    return int(bits.sum(dtype=bits.dtype))  # it wraps; a wider type would copy the tensor
