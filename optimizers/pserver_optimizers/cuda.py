"""An NVIDIA GPU, through CuPy. CUDA's current device is per thread, so every entry sets it."""

from typing import Any

import cupy
import numpy as np

from pserver_optimizers import c_source
from pserver_optimizers.accelerator import STAGING_BYTES, Accelerator, Queue
from pserver_optimizers.dtypes import DType
from pserver_optimizers.symbols import Program

OPTIONS = ("--fmad=false",)  # round as the CPU does; memory bandwidth limits the speed anyway
_BLOCK_THREADS = 256


class _Stream(Queue):
    def __init__(self, gpu: Any, gradient: Any) -> None:
        gpu.use()
        self._gpu, self.gradient = gpu, gradient
        self._stream = cupy.cuda.Stream(non_blocking=True)
        self._pinned = cupy.cuda.alloc_pinned_memory(STAGING_BYTES)
        self.staging = np.frombuffer(self._pinned, np.uint8, STAGING_BYTES)

    def upload(self, memory: Any, offset: int, size: int) -> None:
        self._gpu.use()
        (memory.data + offset).copy_from_host_async(self._pinned.ptr, size, self._stream)

    def download(self, memory: Any, offset: int, size: int) -> None:
        self._gpu.use()
        (memory.data + offset).copy_to_host_async(self._pinned.ptr, size, self._stream)

    def run(self, kernel: Any, memories: list[Any], scalars: list[Any], threads: int) -> None:
        self._gpu.use()
        with self._stream:
            kernel((-(-threads // _BLOCK_THREADS),), (_BLOCK_THREADS,), (*memories, *scalars))

    def wait(self) -> None:
        self._gpu.use()
        self._stream.synchronize()


class Cuda(Accelerator):
    def __init__(self, index: int) -> None:
        count = cupy.cuda.runtime.getDeviceCount()
        if index >= count:
            raise ValueError(f"this machine shows {count} CUDA devices, numbered from 0")
        self._gpu = cupy.cuda.Device(index)
        model = cupy.cuda.runtime.getDeviceProperties(index)["name"].decode()
        self.name = f"cuda:{index} ({model})"
        super().__init__()

    def reserve(self, size: int) -> object:
        # CuPy's pool keeps what is freed, so the weights later get this very memory.
        return self._new_memory(size)

    def _new_queue(self) -> Queue:
        return _Stream(self._gpu, self._new_memory(STAGING_BYTES))

    def _new_memory(self, size: int) -> Any:
        self._gpu.use()
        memory = cupy.empty(size, np.uint8)  # CuPy's OutOfMemoryError is a MemoryError
        self._gpu.synchronize()  # a stream may still be using this memory for its last owner
        return memory

    def _build(self, program: Program, dtype: DType) -> Any:
        self._gpu.use()
        source = c_source.kernel_source(program, dtype, c_source.CUDA)
        kernel = cupy.RawKernel(source, c_source.KERNEL_NAME, options=OPTIONS)
        kernel.compile()
        return kernel
