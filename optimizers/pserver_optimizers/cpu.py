"""The host as a device. LLVM is loaded when the first kernel is needed."""

import struct
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from pserver_optimizers import llvm_source
from pserver_optimizers.arena import Arena
from pserver_optimizers.device import Addends, Device
from pserver_optimizers.dtypes import BFLOAT16, FLOAT16, FLOAT32, WORKING, Array, DType
from pserver_optimizers.symbols import Program, trace

# Sums and casts are programs too. KEEP changes nothing: with `echo`, it casts the weights out.
ADD = trace(lambda w, g, state, c: w + g, checked=False)
ASSIGN = trace(lambda w, g, state, c: g, checked=False)
SUM = trace(lambda w, g, state, c: state.first + g, ("first",), checked=False)
KEEP = trace(lambda w, g, state, c: w, checked=False)

BRIEF_VALUES = 1 << 14  # a kernel on fewer values is quicker than releasing the GIL


class Kernel(NamedTuple):
    pack: Callable[..., bytes]  # makes the last argument of a call: its numbers, as bytes
    brief: Callable[..., int]  # keeps the GIL, since getting it back can take milliseconds
    long: Callable[..., int]  # releases the GIL


def build_kernel(program: Program, source: str, arrays: int) -> Kernel:
    """`source` defines a function named "kernel", as llvm_source describes."""
    from pserver_optimizers import jit

    pack = struct.Struct(f"3q{program.coefficients}d").pack
    return Kernel(pack, *jit.compile_function(source, "kernel", arrays))


def _wire_types(dtype: DType) -> set[DType]:
    """The types that kernels read and write beside arrays of `dtype`. NumPy casts any other."""
    from pserver_optimizers import jit

    return {dtype, FLOAT32, BFLOAT16, *([FLOAT16] if jit.CONVERTS_FLOAT16 else [])}


class Cpu(Device):
    """A device whose buffers are NumPy arrays, of any type."""

    name = "cpu"

    def __init__(self) -> None:
        self._kernels: dict[tuple[Program, DType], dict[DType, Kernel]] = {}
        self._compiling = threading.Lock()
        # Buffers that may stay unused share no huge page with the others, and so take no memory.
        self._arenas = {True: Arena(), False: Arena()}

    def reserve(self, size: int) -> object:
        return None  # the system grants memory when it is first written

    def compile(self, programs: Iterable[Program], dtype: DType) -> None:
        if dtype in WORKING:
            for program in (*programs, ADD, ASSIGN, KEEP):
                if (program, dtype) not in self._kernels:
                    self._compile(program, dtype)

    def _compile(self, program: Program, dtype: DType) -> dict[DType, Kernel]:
        arrays = 3 + len(program.states)
        with self._compiling:
            if (program, dtype) not in self._kernels:
                kernels = {}
                for wire in _wire_types(dtype):
                    source = llvm_source.dense("kernel", program, dtype, wire)
                    kernels[wire] = build_kernel(program, source, arrays)
                self._kernels[program, dtype] = kernels
        return self._kernels[program, dtype]

    def allocate(self, dtype: DType, size: int, used: Sequence[bool]) -> list[Array]:
        return [self._arenas[use].zeros(dtype, size, stream) for stream, use in enumerate(used)]

    def write(self, buffer: Array, start: int, values: Array) -> None:
        if values.dtype != buffer.dtype and buffer.dtype in WORKING:
            self.launch(ASSIGN, (buffer,), start, values, (1.0,), False)
        else:
            buffer[start : start + len(values)] = values

    def read(self, buffer: Array, start: int, out: Array) -> None:
        if out.dtype != buffer.dtype and buffer.dtype in WORKING:
            self.launch(KEEP, (buffer,), start, out, (1.0,), True)
        else:
            out[:] = buffer[start : start + len(out)]

    def launch(
        self,
        program: Program,
        buffers: Sequence[Array],
        start: int,
        gradient: Array,
        coefficients: Sequence[float],
        echo: bool,
        addends: Addends = (),
        overflow: threading.Event | None = None,
    ) -> None:
        dtype, size, flags = buffers[0].dtype, gradient.size, gradient.flags
        if echo and not flags.writeable:
            raise ValueError("the array that receives the new weights is read-only")
        kernels = self._kernels.get((program, dtype)) or self._compile(program, dtype)
        kernel = kernels.get(gradient.dtype)
        if kernel and flags.c_contiguous:
            call = kernel.brief if size < BRIEF_VALUES else kernel.long
            numbers = kernel.pack(start, size, echo, *coefficients)
            if call(*buffers, gradient, addends, numbers) and overflow:
                overflow.set()
            return
        assert not addends, "addends need a contiguous gradient of the buffers' type"
        with np.errstate(all="ignore"):  # kernels do not warn either
            plain = gradient.astype(dtype, order="C")
            self.launch(program, buffers, start, plain, coefficients, echo, (), overflow)
            if echo:
                gradient[...] = plain

    def preview(
        self,
        program: Program,
        buffers: Sequence[Array],
        start: int,
        gradient: Array,
        coefficients: Sequence[float],
    ) -> None:
        """Its kernel is compiled at the first use, so that jobs without overlap never pay."""
        self.launch(program.preview, buffers, start, gradient, coefficients, True)


HOST = Cpu()
