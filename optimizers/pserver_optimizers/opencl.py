"""Any OpenCL device, through PyOpenCL."""

import threading
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl

from pserver_optimizers import c_source
from pserver_optimizers.accelerator import STAGING_BYTES, Accelerator, Queue
from pserver_optimizers.dtypes import FLOAT32, FLOAT64, DType
from pserver_optimizers.symbols import Program

_GROUP_THREADS = 256
_MAX_GROUPS = 255  # PoCL would compile a kernel anew for a grid of 65535 threads or more
_USABLE_SHARE = 0.9  # of the device's memory; its driver needs some


class _Claim:
    """Reserved device memory, which counts as used until this object is collected."""


class _Memory(NamedTuple):
    buffer: Any
    claim: object


class _Kernel(NamedTuple):
    kernel: Any
    group_threads: int
    lock: threading.Lock  # a kernel's arguments are shared by all threads


class _CommandQueue(Queue):
    def __init__(self, context: Any, gradient: _Memory) -> None:
        self._queue, self.gradient = cl.CommandQueue(context), gradient
        self._pinned = cl.Buffer(context, cl.mem_flags.ALLOC_HOST_PTR, STAGING_BYTES)
        access = cl.map_flags.READ | cl.map_flags.WRITE
        self.staging, _ = cl.enqueue_map_buffer(
            self._queue, self._pinned, access, 0, (STAGING_BYTES,), np.uint8
        )
        self._events: list[Any] = []  # PyOpenCL waits for a copy if its event is dropped

    def upload(self, memory: _Memory, offset: int, size: int) -> None:
        self._copy(memory.buffer, self.staging[:size], dst_offset=offset)

    def download(self, memory: _Memory, offset: int, size: int) -> None:
        self._copy(self.staging[:size], memory.buffer, src_offset=offset)

    def _copy(self, target: Any, source: Any, **offset: int) -> None:
        self._submit(cl.enqueue_copy(self._queue, target, source, is_blocking=False, **offset))

    def run(self, kernel: _Kernel, memories: list[Any], scalars: list[Any], threads: int) -> None:
        group = kernel.group_threads
        grid = min(-(-threads // group), _MAX_GROUPS) * group
        with kernel.lock:
            for number, value in enumerate([*(memory.buffer for memory in memories), *scalars]):
                kernel.kernel.set_arg(number, value)
            self._submit(cl.enqueue_nd_range_kernel(self._queue, kernel.kernel, (grid,), (group,)))

    def _submit(self, event: Any) -> None:
        self._events.append(event)
        self._queue.flush()

    def wait(self) -> None:
        if self._events:
            events, self._events = self._events, []
            cl.wait_for_events(events)  # unlike finish(), it reports a command that failed


def _is_gpu(device: Any) -> bool:
    return bool(device.type & cl.device_type.GPU)


class OpenCl(Accelerator):
    """The GPU with the most compute units. With no GPU, any other device, unless `gpu_only`."""

    def __init__(self, *, gpu_only: bool) -> None:
        found = [device for platform in cl.get_platforms() for device in platform.get_devices()]
        found = [device for device in found if _is_gpu(device) or not gpu_only]
        if not found:
            raise ValueError(f"no OpenCL driver shows a {'GPU' if gpu_only else 'device'}")
        self._device = max(found, key=lambda device: (_is_gpu(device), device.max_compute_units))
        self._context = cl.Context([self._device])
        self.name = f"opencl ({self._device.name.strip()})"
        self._free = int(self._device.global_mem_size * _USABLE_SHARE)
        self._counting = threading.RLock()  # a claim may be collected while its thread holds this
        super().__init__()

    def computes_in(self, dtype: DType) -> bool:
        return dtype == FLOAT32 or (dtype == FLOAT64 and "cl_khr_fp64" in self._device.extensions)

    def reserve(self, size: int) -> object:
        """Free memory is counted here, since drivers allocate at first use: too late to refuse."""
        self._take(size)
        claim = _Claim()
        weakref.finalize(claim, self._take, -size)
        return claim

    def _take(self, size: int) -> None:
        with self._counting:
            if size > self._free:
                raise MemoryError(f"{self.name} has {self._free} bytes free, not {size}")
            self._free -= size

    def allocate(self, dtype: DType, size: int, used: Sequence[bool]) -> list[Any]:
        try:
            return super().allocate(dtype, size, used)
        except cl.MemoryError as error:  # which is not Python's MemoryError
            raise MemoryError(f"{self.name} is full: {error}") from None

    def _new_queue(self) -> Queue:
        return _CommandQueue(self._context, self._new_memory(STAGING_BYTES))

    def _new_memory(self, size: int) -> _Memory:
        claim = self.reserve(size)
        return _Memory(cl.Buffer(self._context, cl.mem_flags.READ_WRITE, size), claim)

    def _build(self, program: Program, dtype: DType) -> _Kernel:
        exact = self._device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
        options = ["-cl-fp32-correctly-rounded-divide-sqrt"] if exact else []
        source = c_source.kernel_source(program, dtype, c_source.OPENCL)
        built = cl.Program(self._context, source).build(options)
        kernel = cl.Kernel(built, c_source.KERNEL_NAME)
        limit = kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, self._device)
        return _Kernel(kernel, min(limit, _GROUP_THREADS), threading.Lock())
