"""A stand-in for CuPy that runs the real kernel source as C++, and forgives less than a GPU does.

- A stream does its work only when it is waited for, so a buffer that is reused too soon shows.
- A kernel's arguments must have exactly the declared types.
- The current device is per thread, and must own every stream and array that is used.
- New memory holds NaN and lies between guards. Copies must stay in bounds and use pinned memory.
"""

import ctypes
import re
import subprocess
import threading
import weakref
from collections import Counter
from types import SimpleNamespace

import numpy as np

GUARD = 4096
SCALARS = {"int": np.int32, "float": np.float32, "double": np.float64}

# What NVRTC declares by itself, and a grid as two loops.
PRELUDE = """
#define __global__
static thread_local struct { unsigned x; } blockIdx, blockDim, threadIdx, gridDim;
static float sqrt(float x) { return __builtin_sqrtf(x); }
static double sqrt(double x) { return __builtin_sqrt(x); }
static float fabs(float x) { return __builtin_fabsf(x); }
static double fabs(double x) { return __builtin_fabs(x); }
#define signbit __builtin_signbit
"""
LAUNCHER = """
extern "C" void launch(unsigned blocks, unsigned threads, %s) {
  gridDim.x = blocks, blockDim.x = threads;
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x)
    for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x) %s(%s);
}
"""


class OutOfMemoryError(MemoryError):
    pass


class Current(threading.local):
    device = 0
    stream = None


class FakeCupy:
    """A machine with two GPUs of `capacity` bytes in all. It goes into sys.modules as it is."""

    def __init__(self, build_directory, capacity=1 << 30):
        self.build_directory, self.free = build_directory, capacity
        self.current, self.counts = Current(), Counter()
        self.streams, self.pinned, self.compiled = [], [], []
        self.cuda = SimpleNamespace(
            Device=lambda index: Device(self, index),
            Stream=lambda *, non_blocking: Stream(self),
            alloc_pinned_memory=self._pin,
            runtime=SimpleNamespace(
                getDeviceCount=lambda: 2, getDeviceProperties=lambda index: {"name": b"Fake"}
            ),
        )

    def _pin(self, size):
        self.pinned.append(Pinned(size))
        return self.pinned[-1]

    def empty(self, shape, dtype):
        size = shape * np.dtype(dtype).itemsize
        if size > self.free:
            raise OutOfMemoryError(f"Out of memory allocating {size} bytes")
        array = DeviceArray(self, size)
        self._take(size)
        weakref.finalize(array, self._take, -size)
        return array

    def _take(self, size):
        self.free -= size

    def RawKernel(self, code, name, options=()):
        return RawKernel(self, code, name)

    def require_current(self, *things):
        assert {thing.device for thing in things} == {self.current.device}, "wrong current device"


class Device:
    def __init__(self, cupy, index):
        self._cupy, self._index = cupy, index

    def use(self):
        self._cupy.current.device = self._index

    def synchronize(self):
        for stream in self._cupy.streams:
            stream.synchronize()


class Stream:
    def __init__(self, cupy):
        self._cupy, self.device = cupy, cupy.current.device
        self.pending, self._lock = [], threading.Lock()
        cupy.streams.append(self)

    def __enter__(self):
        self._cupy.current.stream = self

    def __exit__(self, *_):
        self._cupy.current.stream = None

    def synchronize(self):
        self._cupy.counts["waits"] += 1
        with self._lock:
            while self.pending:
                self.pending.pop(0)()


class Pinned(bytearray):
    @property
    def ptr(self):
        return np.frombuffer(self, np.uint8).ctypes.data


class DeviceArray:
    def __init__(self, cupy, size):
        self.cupy, self.size, self.device = cupy, size, cupy.current.device
        self._memory = np.full(size + 2 * GUARD, 0xFF, np.uint8)
        self.address = self._memory.ctypes.data + GUARD

    @property
    def data(self):
        return Pointer(self, 0)

    def check_guards(self):
        assert self._memory[:GUARD].min() == self._memory[-GUARD:].min() == 0xFF, "out of bounds"


class Pointer:
    def __init__(self, array, offset):
        assert type(offset) is int
        self._array, self._offset = array, offset

    def __add__(self, offset):
        return Pointer(self._array, self._offset + offset)

    def _address(self, host, size, stream):
        array = self._array
        array.cupy.require_current(array, stream)
        array.cupy.counts["copies"] += 1
        assert type(host) is type(size) is int
        assert 0 <= self._offset <= array.size - size, "the copy leaves its allocation"
        assert any(p.ptr <= host <= p.ptr + len(p) - size for p in array.cupy.pinned), "not pinned"
        return lambda: array.address + self._offset

    def copy_from_host_async(self, mem, size, stream):
        address = self._address(mem, size, stream)
        stream.pending.append(lambda: ctypes.memmove(address(), mem, size))

    def copy_to_host_async(self, mem, size, stream):
        address = self._address(mem, size, stream)
        stream.pending.append(lambda: ctypes.memmove(mem, address(), size))


class RawKernel:
    def __init__(self, cupy, code, name):
        self._cupy, self._code, self._name = cupy, code, name
        declaration = re.search(rf'extern "C" __global__ void {name}\((.*?)\)', code)
        self._parameters = declaration[1].split(", ")

    def compile(self):
        self.device = self._cupy.current.device
        names = ", ".join(parameter.split()[-1] for parameter in self._parameters)
        source = PRELUDE + self._code + LAUNCHER % (", ".join(self._parameters), self._name, names)
        self._cupy.compiled.append(self._code)
        path = self._cupy.build_directory / f"kernel{len(self._cupy.compiled)}.so"
        strict = ["-Werror", "-Wdouble-promotion", "-Wfloat-conversion", "-ffp-contract=off"]
        subprocess.run(
            ["g++", "-xc++", "-", "-shared", "-fPIC", "-fno-math-errno", *strict, "-o", path],
            input=source.encode(),
            check=True,
        )
        self._launch = ctypes.CDLL(str(path)).launch

    def __call__(self, grid, block, args):
        (blocks,), (threads,), stream = grid, block, self._cupy.current.stream
        assert type(blocks) is type(threads) is int and blocks > 0 and 0 < threads <= 1024
        assert stream, "the default stream does not wait for the copies"
        assert type(args) is tuple
        arrays, raw = [], []
        for parameter, value in zip(self._parameters, args, strict=True):
            if "*" in parameter:
                assert type(value) is DeviceArray, f"{parameter} got {value!r}"
                arrays.append(value)
                raw.append(ctypes.c_void_p(value.address))
            else:
                assert type(value) is SCALARS[parameter.split()[0]], f"{parameter} got {value!r}"
                raw.append(np.ctypeslib.as_ctypes_type(value.dtype)(value))
        self._cupy.require_current(self, stream, *arrays)

        def run():
            self._launch(blocks, threads, *raw)
            for array in arrays:
                array.check_guards()

        stream.pending.append(run)
