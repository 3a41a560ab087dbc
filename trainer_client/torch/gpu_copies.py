"""Copies between the host and a CUDA GPU: a bucket of tensors at a time, through pinned memory.

Torch keeps freed pinned memory, and hands it out again only once its copies have ended.
"""

import functools
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from pserver_proto.model.placement import SLAB_BYTES
from pserver_proto.model.tensors import Array
from trainer_client.plans import Piece
from trainer_client.torch.tensors import to_array

GPU = "cuda"


def is_on_gpu(tensor: torch.Tensor) -> bool:
    return not tensor.is_cpu and tensor.device.type == GPU and tensor.layout == torch.strided


class _Bucket:
    """Tensors of one device and type, end to end: a slab's worth, or a single larger one."""

    def __init__(self) -> None:
        self.names: list[str] = []
        self.tensors: list[torch.Tensor] = []
        self.size = 0  # in values

    def add(self, name: str, tensor: torch.Tensor) -> None:
        self.names.append(name)
        self.tensors.append(tensor.data)
        self.size += tensor.numel()

    def has_room(self, tensor: torch.Tensor) -> bool:
        return (self.size + tensor.numel()) * tensor.element_size() <= SLAB_BYTES

    @functools.cached_property
    def host(self) -> torch.Tensor:
        return torch.empty(self.size, dtype=self.tensors[0].dtype, device="cpu", pin_memory=True)

    def arrays(self) -> dict[str, Array]:
        flat, start, arrays = to_array(self.host), 0, {}
        for name, tensor in zip(self.names, self.tensors, strict=True):
            arrays[name] = flat[start : (start := start + tensor.numel())].reshape(tensor.shape)
        return arrays

    def download(self) -> Any:
        """Start it on a stream of its own, so that later kernels run meanwhile. Returns the event
        of its end."""
        device, gpu = self.tensors[0].device, torch.get_device_module(GPU)
        stream = _download_stream(device)
        stream.wait_stream(gpu.current_stream(device))
        with gpu.stream(stream):
            flats = [tensor.reshape(-1) for tensor in self.tensors]
            self.host.copy_(torch.cat(flats) if flats[1:] else flats[0], non_blocking=True)
        return stream.record_event()

    def upload(self) -> None:
        """Start it on the current stream, whose later kernels then see the new values."""
        if len(self.tensors) == 1:  # it may be too large for a second copy on the GPU
            self.tensors[0].copy_(self.host.view(self.tensors[0].shape), non_blocking=True)
            return
        flat = self.host.to(self.tensors[0].device, non_blocking=True)
        parts = torch.split(flat, [tensor.numel() for tensor in self.tensors])
        for tensor, part in zip(self.tensors, parts, strict=True):
            tensor.copy_(part.view(tensor.shape))


@functools.cache
def _download_stream(device: torch.device) -> Any:
    return torch.get_device_module(GPU).Stream(device)


class _Packer:
    def __init__(self) -> None:
        self.open: dict[tuple[torch.device, torch.dtype], _Bucket] = {}

    def add(self, name: str, tensor: torch.Tensor) -> list[_Bucket]:
        """Returns the buckets that are now full."""
        kind, full = (tensor.device, tensor.dtype), []
        if kind in self.open and not self.open[kind].has_room(tensor):
            full.append(self.open.pop(kind))
        self.open.setdefault(kind, _Bucket()).add(name, tensor)
        if tensor.nbytes >= SLAB_BYTES:
            full.append(self.open.pop(kind))
        return full


def _pack(tensors: Iterable[tuple[str, torch.Tensor]]) -> list[_Bucket]:
    packer = _Packer()
    return [*(full for pair in tensors for full in packer.add(*pair)), *packer.open.values()]


def to_arrays(tensors: Mapping[str, torch.Tensor]) -> dict[str, Array]:
    """`to_array` for each, with one wait for each GPU."""
    buckets = _pack(pair for pair in tensors.items() if is_on_gpu(pair[1]))
    last_events = {bucket.tensors[0].device: bucket.download() for bucket in buckets}
    copies = {name: array for bucket in buckets for name, array in bucket.arrays().items()}
    for event in last_events.values():
        event.synchronize()
    return {name: copies[name] if name in copies else to_array(t) for name, t in tensors.items()}


class Downloads:
    """`to_array` for tensors that come one by one, while kernels are still making the next."""

    def __init__(self) -> None:
        self._packer = _Packer()
        self._started: deque[tuple[_Bucket, Any]] = deque()

    def add(self, name: str, tensor: torch.Tensor) -> dict[str, Array]:
        """Returns those that have reached the host. It waits only for a bucket that a full one
        follows, so that the GPU always has work; the last ones are never returned."""
        if not is_on_gpu(tensor):
            return {name: to_array(tensor)}
        self._started += [(full, full.download()) for full in self._packer.add(name, tensor)]
        arrived: dict[str, Array] = {}
        while len(self._started) > 1:
            bucket, event = self._started.popleft()
            event.synchronize()
            arrived |= bucket.arrays()
        return arrived


class Uploads:
    """`arrays` for a pull to fill. Each bucket goes to its tensors as soon as it is full."""

    def __init__(self, tensors: Mapping[str, torch.Tensor]) -> None:
        buckets = _pack(sorted(tensors.items()))  # shards answer in the order of the names
        self.arrays = {name: a for bucket in buckets for name, a in bucket.arrays().items()}
        self._homes = {name: bucket for bucket in buckets for name in bucket.names}
        self._missing = {bucket: bucket.size for bucket in buckets}
        self._arrived: set[Piece] = set()

    def note_arrival(self, pieces: list[Piece]) -> None:
        """A retry may bring a piece again, with other values."""
        own = {piece for piece in pieces if piece[0] in self._homes}
        for name, start, stop in own - self._arrived:
            self._missing[self._homes[name]] -= stop - start
        self._arrived |= own
        for bucket in {self._homes[name] for name, _, _ in own}:
            if not self._missing[bucket]:
                bucket.upload()

    def finish(self) -> None:
        """After a pull that has succeeded, whether or not it told of arrivals."""
        for bucket, missing in self._missing.items():
            if missing:
                bucket.upload()
