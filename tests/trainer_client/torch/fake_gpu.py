"""A stand-in for a GPU, as a device of PyTorch's own. It cannot be removed from a process again.

Its tensors are not on the host as far as torch knows. It counts copies and waits, and forgives less
than a GPU does: a download leaves NaN until it is waited for, and its stream must be up to date.
"""

import ctypes
import threading
import weakref
from collections import Counter
from contextlib import contextmanager

import torch
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import (
    _DummyBackendModule,
    _setup_privateuseone_for_python_backend,
)

from trainer_client.torch import gpu_copies

NAME = "fake"
counts = Counter()

aten = torch.ops.aten
_AS_ON_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_kept = []  # torch owns neither the device's memory nor its kernels
_pinned = weakref.WeakValueDictionary()  # by address


class Event:
    def __init__(self, copies):
        self._copies = copies

    def synchronize(self):
        counts["waits"] += 1
        for copy in self._copies:
            if copy:
                host, values = copy
                host.copy_(values)
                copy.clear()


class Stream:
    def __init__(self, device=None):
        self.launches = self.awaited = 0  # its own, and those of the main stream
        self.copies = []

    def wait_stream(self, other):
        self.awaited = other.launches

    def record_event(self):
        return Event([*filter(None, self.copies)])


_main = Stream()


class Current(threading.local):
    stream = _main


_current = Current()


class Backend(_DummyBackendModule):
    Stream = Stream

    def current_stream(self, device):
        return _current.stream

    @contextmanager
    def stream(self, stream):
        before, _current.stream = _current.stream, stream
        yield
        _current.stream = before


def _is_fake(value):
    return torch.is_tensor(value) and value.device.type == NAME


def _on_host(value):
    """The same memory, as a CPU tensor."""
    if isinstance(value, torch.device):
        return torch.device("cpu")
    if not _is_fake(value):
        return value
    if not value.numel():
        return torch.empty(value.shape, dtype=value.dtype)
    storage = value.untyped_storage()
    memory = (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())
    flat = torch.frombuffer(memory, dtype=value.dtype)
    return flat.as_strided(value.shape, value.stride(), value.storage_offset())


def _on_device(host):
    """The same memory, as a tensor of the stand-in."""
    _kept.append(memory := host.untyped_storage())
    storage = torch._C._construct_storage_from_data_pointer(
        memory.data_ptr(), torch.device(NAME, 0), memory.nbytes()
    )
    tensor = torch._C._acc.create_empty_tensor((0,), host.dtype)
    layout = host.storage_offset(), host.shape, host.stride()
    return aten.set_.source_Storage_storage_offset.redispatch(_AS_ON_CPU, tensor, storage, *layout)


def _launch():
    stream = _current.stream
    assert stream is _main or stream.awaited == _main.launches, "the stream may read too early"
    stream.launches += 1


def _kernel(operation, *arguments, **named):
    _launch()
    given = [value for value in tree_leaves((arguments, named)) if torch.is_tensor(value)]
    assert all(_is_fake(t) or not t.ndim for t in given), f"{operation} mixes devices"
    views = {id(tensor): _on_host(tensor) for tensor in given}
    arguments, named = tree_map(lambda v: views.get(id(v), _on_host(v)), (arguments, named))
    originals = {id(views[id(tensor)]): tensor for tensor in given}

    def back(result):
        if not torch.is_tensor(result):
            counts["waits"] += result is not None  # a number or a truth value
            return result
        if (original := originals.get(id(result))) is None:
            return _on_device(result)
        if original.shape != result.shape:  # an `out` that was resized
            original.data = _on_device(result)
        return original

    return tree_map(back, operation(*arguments, **named))


def _copy(source, target, non_blocking=False):
    _launch()
    values, place = _on_host(source), _on_host(target)
    if _is_fake(source) != _is_fake(target):
        counts["downloads" if _is_fake(source) else "uploads"] += 1
        host = target if _is_fake(source) else source
        if not (non_blocking and host.untyped_storage().data_ptr() in _pinned):
            counts["waits"] += 1
        elif host is target:
            _current.stream.copies.append([place, values.clone()])
            place.view(torch.uint8).fill_(0xFF)
            return target
    place.copy_(values)
    return target


def _empty(*arguments, pin_memory=False, plain=torch.empty, **named):
    tensor = plain(*arguments, **named)
    if pin_memory:
        _pinned[tensor.data_ptr()] = tensor
    return tensor


def install():
    """The adapter then takes the device for CUDA."""
    _setup_privateuseone_for_python_backend(NAME, Backend())
    _kept.extend([own := torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")])
    _kept[-1].fallback(_kernel, "PrivateUse1")
    own.impl("_copy_from", _copy, "PrivateUse1")
    for view in aten.as_strided.default, aten.view.default, aten._reshape_alias.default:
        own.impl(view, lambda *rest, view=view: view.redispatch(_AS_ON_CPU, *rest), "PrivateUse1")
    torch.empty, gpu_copies.GPU = _empty, NAME
