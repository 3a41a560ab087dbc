"""A device with memory of its own. All that CUDA and OpenCL have in common is here.

Buffers are cut into chunks. A chunk always uses the same queue, so its commands stay in order.
Neighbouring chunks and neighbouring allocations use different queues, so the copies of one overlap
the kernel of another. A call waits for the device only if it must return values.
"""

import itertools
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from pserver_optimizers.cpu import ADD, HOST
from pserver_optimizers.device import Addends, Device
from pserver_optimizers.dtypes import Array, DType
from pserver_optimizers.symbols import Program

CHUNK_BYTES = 2 << 20  # so that a shard's slab crosses the bus in one copy
STAGING_BYTES = CHUNK_BYTES + 8  # and one more value: the flag by which a kernel tells of overflow
_QUEUES_IN_A_PIPE = 2
_PIPES = 4


class Queue(ABC):
    """Commands that run in order, some time after they are given. Offsets and sizes are bytes."""

    staging: Array  # STAGING_BYTES of pinned host memory, where all copies start or end
    gradient: Any  # STAGING_BYTES of device memory
    is_busy = False  # whether it may still use `staging`
    # Where in `staging` the last kernel's flag will arrive, and the event to set if it is not 0.
    awaited: tuple[Array, threading.Event] | None = None

    @abstractmethod
    def upload(self, memory: Any, offset: int, size: int) -> None: ...

    @abstractmethod
    def download(self, memory: Any, offset: int, size: int) -> None: ...

    @abstractmethod
    def run(self, kernel: Any, memories: list[Any], scalars: list[Any], threads: int) -> None: ...

    @abstractmethod
    def wait(self) -> None: ...

    def finish(self) -> None:
        """Wait, and pass the last kernel's flag on. After that, `staging` is free."""
        if self.is_busy:
            self.wait()
            self.is_busy = False
        if self.awaited:
            (flag, overflow), self.awaited = self.awaited, None
            if flag[0]:
                overflow.set()


class _Pipe(NamedTuple):
    lock: threading.Lock
    queues: list[Queue]


class _Buffer(NamedTuple):
    dtype: DType
    pipe: _Pipe
    chunks: list[Any]


class _Part(NamedTuple):
    """The part of a host array that corresponds to one chunk."""

    queue: Queue
    chunk: int
    start: int  # within the chunk
    staged: Array
    host: Array

    @property
    def offset(self) -> int:
        return self.start * self.staged.itemsize


class Accelerator(Device):
    def __init__(self) -> None:
        self._kernels: dict[tuple[Program, DType], Any] = {}
        self._compiling = threading.Lock()
        self._pipes = [
            _Pipe(threading.Lock(), [self._new_queue() for _ in range(_QUEUES_IN_A_PIPE)])
            for _ in range(_PIPES)
        ]
        self._allocations = itertools.count()

    @abstractmethod
    def _new_queue(self) -> Queue: ...

    @abstractmethod
    def _new_memory(self, size: int) -> Any:
        """`size` bytes of uninitialised device memory. Raises MemoryError."""

    @abstractmethod
    def _build(self, program: Program, dtype: DType) -> Any: ...

    def compile(self, programs: Iterable[Program], dtype: DType) -> None:
        HOST.compile((), dtype)  # it converts half types on their way through the staging buffer
        for program in programs:
            self._kernel(program, dtype)

    def _kernel(self, program: Program, dtype: DType) -> Any:
        if (program, dtype) not in self._kernels:
            with self._compiling:
                if (program, dtype) not in self._kernels:
                    self._kernels[program, dtype] = self._build(program, dtype)
                    self._warm_up(program, dtype)
        return self._kernels[program, dtype]

    def _warm_up(self, program: Program, dtype: DType) -> None:
        """Run the kernel on no values, since drivers leave some compiling for the first launch."""
        lock, (queue, *_) = self._pipes[0]
        memories = [queue.gradient] * (2 + len(program.states))
        scalars = _scalars((0, 0, False, False), dtype, [0.0] * program.coefficients)
        with lock:
            queue.run(self._kernels[program, dtype], memories, scalars, 1)
            queue.wait()

    def allocate(self, dtype: DType, size: int, used: Sequence[bool]) -> list[_Buffer]:
        pipe = self._pipes[next(self._allocations) % _PIPES]
        total = size * dtype.itemsize
        sizes = [min(CHUNK_BYTES, total - offset) for offset in range(0, total, CHUNK_BYTES)]
        buffers = [_Buffer(dtype, pipe, list(map(self._new_memory, sizes))) for _ in used]
        for buffer in buffers:
            self.write(buffer, 0, np.broadcast_to(dtype.type(0), size))
        return buffers

    def write(self, buffer: _Buffer, start: int, values: Array) -> None:
        def begin(part: _Part) -> None:
            HOST.write(part.staged, 0, part.host)
            part.queue.upload(buffer.chunks[part.chunk], part.offset, part.staged.nbytes)

        _pipeline(buffer, start, values, begin, fetch=False)

    def read(self, buffer: _Buffer, start: int, out: Array) -> None:
        def begin(part: _Part) -> None:
            part.queue.download(buffer.chunks[part.chunk], part.offset, part.staged.nbytes)

        _pipeline(buffer, start, out, begin, fetch=True)

    def launch(
        self,
        program: Program,
        buffers: Sequence[_Buffer],
        start: int,
        gradient: Array,
        coefficients: Sequence[float],
        echo: bool,
        addends: Addends = (),
        overflow: threading.Event | None = None,
    ) -> None:
        for factor, addend in addends:  # on the host, so that only the sum crosses the bus
            HOST.launch(ADD, (gradient,), 0, addend, (factor,), False)
        self._run(program, buffers, start, gradient, coefficients, overflow, echo=echo, store=True)
        for _, addend in addends if echo else ():
            addend[:] = gradient

    def preview(
        self,
        program: Program,
        buffers: Sequence[_Buffer],
        start: int,
        gradient: Array,
        coefficients: Sequence[float],
    ) -> None:
        """It is the update's own kernel: a driver would take long to compile a second one, and
        might round otherwise in it."""
        self._run(program, buffers, start, gradient, coefficients, None, echo=True, store=False)

    def _run(
        self,
        program: Program,
        buffers: Sequence[_Buffer],
        start: int,
        gradient: Array,
        coefficients: Sequence[float],
        overflow: threading.Event | None,
        *,
        echo: bool,
        store: bool,
    ) -> None:
        dtype = buffers[0].dtype
        kernel = self._kernel(program, dtype)

        def begin(part: _Part) -> None:
            queue, size, flag_at = part.queue, len(part.host), part.staged.nbytes
            end = flag_at + dtype.itemsize
            HOST.write(part.staged, 0, part.host)
            queue.staging[flag_at:end] = 0
            queue.upload(queue.gradient, 0, end)
            memories = [*(buffer.chunks[part.chunk] for buffer in buffers), queue.gradient]
            scalars = _scalars((part.start, size, echo, store), dtype, coefficients)
            queue.run(kernel, memories, scalars, size)
            first = 0 if echo else flag_at
            queue.download(queue.gradient, first, end - first)
            if overflow:
                queue.awaited = queue.staging[flag_at - first : end - first].view(dtype), overflow

        _pipeline(buffers[0], start, gradient, begin, fetch=echo)


def _scalars(integers: Sequence[int], dtype: DType, coefficients: Sequence[float]) -> list[Any]:
    """A kernel's scalar arguments in their exact types, because no driver converts them."""
    return [*map(np.int32, integers), *map(dtype.type, coefficients)]


def _pipeline(
    buffer: _Buffer, start: int, host: Array, begin: Callable[[_Part], None], *, fetch: bool
) -> None:
    """Call `begin` for each chunk that `host` covers. With `fetch`, copy what it downloads."""
    if fetch and not host.flags.writeable:
        raise ValueError("the array that receives the new weights is read-only")
    lock, queues = buffer.pipe
    itemsize = buffer.dtype.itemsize
    parts, done = [], 0
    while done < len(host):
        chunk, within = divmod(start + done, CHUNK_BYTES // itemsize)
        values = host[done : done + CHUNK_BYTES // itemsize - within]
        queue = queues[chunk % len(queues)]
        staged = queue.staging[: len(values) * itemsize].view(buffer.dtype)
        parts.append(_Part(queue, chunk, within, staged, values))
        done += len(values)
    with lock:
        for first in range(0, len(parts), len(queues)):
            in_flight = parts[first : first + len(queues)]
            for part in in_flight:
                part.queue.finish()
                part.queue.is_busy = True
                begin(part)
            for part in in_flight if fetch else ():
                part.queue.finish()
                HOST.read(part.staged, 0, part.host)
