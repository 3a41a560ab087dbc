"""Choosing where weights live and rules run. A device's library loads only if it is tried."""

import ctypes
import logging
import re
import sys
import time
from collections.abc import Callable

import numpy as np

from pserver_optimizers.cpu import HOST
from pserver_optimizers.device import Device
from pserver_optimizers.dtypes import FLOAT32
from pserver_optimizers.rules import Adam, Sum
from pserver_optimizers.weights import Weights

__all__ = ["Device", "open_device"]

log = logging.getLogger(__name__)

_SLAB_VALUES, _SLABS, _STEPS = 1 << 19, 16, 4  # with its state, more than most caches hold
_CLEAR_LEAD = 1.25  # which a GPU needs, since trainers may want it too
_CUDA_NEEDS = (
    "It needs an NVIDIA GPU with its driver, the CUDA toolkit, and "
    "`pip install 'pserver[cuda12]'` or `pip install 'pserver[cuda13]'`, to match that toolkit"
)
_OPENCL_NEEDS = (
    "It needs `pip install 'pserver[opencl]'` and an OpenCL driver: "
    "the GPU maker's, or PoCL for a CPU (`apt install pocl-opencl-icd`)"
)


class _UnusableError(Exception):
    pass


def open_device(name: str) -> Device:
    """Raises ValueError, saying what to do, if the device is unknown or unusable."""
    name = name.strip().lower()
    if name == "cpu":
        return HOST
    if name == "auto":
        return _best()
    if cuda := re.fullmatch(r"cuda(?::([0-9]{1,4}))?", name):
        opener, needs = (lambda: _cuda(int(cuda[1] or 0))), _CUDA_NEEDS
    elif name == "opencl":
        opener, needs = (lambda: _opencl(gpu_only=False)), _OPENCL_NEEDS
    else:
        raise ValueError(f"the device must be auto, cpu, cuda, cuda:N or opencl, not {name!r}")
    try:
        device = _proven(opener)
    except _UnusableError as error:
        raise ValueError(f"device {name} cannot be used: {error}. {needs}") from None
    log.info("weights live on %s", device.name)
    return device


def _best() -> Device:
    reasons = []
    device: Device = HOST
    for kind, opener in ("CUDA", _first_cuda), ("OpenCL", lambda: _opencl(gpu_only=True)):
        try:
            gpu = _proven(opener)
            there, here = _step_seconds(gpu), _step_seconds(HOST)
        except Exception as error:  # drivers have error classes of their own
            reasons.append(f"no {kind}: {str(error) or repr(error)}")
            continue
        times = f"{1000 * there:.1f} ms on {gpu.name}, and {1000 * here:.1f} ms on the CPU"
        reasons.append(f"a step takes {times}")
        device = gpu if there * _CLEAR_LEAD < here else HOST
        break
    log.info("device auto chose %s (%s)", device.name, "; ".join(reasons))
    return device


def _step_seconds(device: Device) -> float:
    """Of Adam, with the gradient from the host and the new weights back there, slab by slab."""
    rule, gradient, times = Adam(), np.empty(_SLAB_VALUES, FLOAT32), []
    slabs = [Weights(device, FLOAT32, rule, _SLAB_VALUES) for _ in range(_SLABS)]
    for count in range(_STEPS):
        started = time.perf_counter()
        for slab in slabs:
            gradient[:] = 1
            slab.update(0, gradient, 1.0, rule, count, echo=True)
        times.append(time.perf_counter() - started)
    return min(times)


def _proven(opener: Callable[[], Device]) -> Device:
    """Open a device and test it with a kernel, since drivers list devices that do not work."""
    values = np.arange(3, dtype=FLOAT32)
    try:
        device = opener()
        Weights(device, FLOAT32, Sum(), 3).update(0, values, 2.0, Sum(), 0, echo=True)
    except ModuleNotFoundError as error:
        raise _UnusableError(f"{error.name} is not installed") from None
    except Exception as error:
        raise _UnusableError(" ".join(str(error).split()) or repr(error)) from None
    if values.tolist() != [0, 2, 4]:
        raise _UnusableError(f"{device.name} gave a wrong result")
    return device


def _first_cuda() -> Device:
    _require_driver()  # first, since CuPy takes long to import
    return _cuda(0)


def _require_driver() -> None:
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        raise _UnusableError("there is no NVIDIA driver") from None


def _cuda(index: int) -> Device:
    from pserver_optimizers.cuda import Cuda

    _require_driver()  # or CUDA would say that it is too old
    return Cuda(index)


def _opencl(*, gpu_only: bool) -> Device:
    from pserver_optimizers.opencl import OpenCl

    return OpenCl(gpu_only=gpu_only)
