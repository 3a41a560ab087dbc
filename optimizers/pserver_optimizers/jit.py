"""LLVM source turned into functions that Python can call. Importing this module loads LLVM.

The source is already vectorised, so only code generation runs. That takes milliseconds, and no
cache on disk is needed.
"""

import ctypes
import platform
from collections.abc import Callable
from typing import Any

import llvmlite.binding as llvm

llvm.initialize_native_target()
llvm.initialize_native_asmprinter()

_CPU = llvm.get_host_cpu_name()
try:
    _FEATURES = llvm.get_host_cpu_features().flatten()
except RuntimeError:  # LLVM then infers the features from the CPU's name
    _FEATURES = ""

# Without float16 instructions, LLVM would call routines that this process may lack.
CONVERTS_FLOAT16 = "+f16c" in _FEATURES or platform.machine().lower() in ("aarch64", "arm64")

_engines: list[object] = []  # kept for ever, since they own the machine code


def compile_function(source: str, name: str, arrays: int) -> list[Callable[..., int]]:
    """Two ways to call the function: one that keeps the GIL, and one that releases it.

    Raises OSError if the system forbids this process to generate code.
    """
    llvm.check_jit_execution()
    module = llvm.parse_assembly(source, llvm.create_context())
    module.triple = llvm.get_process_triple()
    module.verify()
    target = llvm.Target.from_triple(module.triple)
    machine = target.create_target_machine(cpu=_CPU, features=_FEATURES, opt=1, jit=True)
    engine = llvm.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    _engines.append(engine)
    address = engine.get_function_address(name)
    types: list[Any] = [*[ctypes.py_object] * arrays, ctypes.c_char_p]
    return [kind(ctypes.c_int, *types)(address) for kind in (ctypes.PYFUNCTYPE, ctypes.CFUNCTYPE)]
