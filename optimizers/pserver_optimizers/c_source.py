"""Programs printed as CUDA C and OpenCL C.

Either kernel is update(weights, *states, gradient, start, size, echo, store, *coefficients).
The arrays and the coefficients have one float type, and the rest are ints. It works with any number
of threads.

It sets gradient[size] to 1 if the program's `fits` is false for any value. With `echo`, it leaves
the new weights in the gradient, so that one copy fetches both. Without `store`, it changes neither
the weights nor the states.
"""

from typing import NamedTuple

from pserver_optimizers.dtypes import FLOAT32, DType
from pserver_optimizers.symbols import Program

KERNEL_NAME = "update"

_OPERATIONS = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "neg": "-{0}",
    "abs": "fabs({0})",
    "sqrt": "sqrt({0})",
    "where": "{0} ? {1} : {2}",
}
_CONDITIONS = {"greater": "{0} > {1}", "equal": "{0} == {1}", "blank": "{0} == 0 && !signbit({0})"}


class Dialect(NamedTuple):
    kernel: str
    pointer: str
    thread: str
    threads: str
    enable_double: str = ""


CUDA = Dialect(
    kernel='extern "C" __global__',
    pointer="{}* __restrict__",
    thread="blockIdx.x * blockDim.x + threadIdx.x",
    threads="gridDim.x * blockDim.x",
)
OPENCL = Dialect(
    kernel="__kernel",
    pointer="__global {}* restrict",
    thread="get_global_id(0)",
    threads="get_global_size(0)",
    enable_double="#pragma OPENCL EXTENSION cl_khr_fp64 : enable\n",
)


def kernel_source(program: Program, dtype: DType, dialect: Dialect) -> str:
    real, suffix = ("float", "f") if dtype == FLOAT32 else ("double", "")
    parameters = [
        *(f"{dialect.pointer.format(real)} a{n}" for n in range(1 + len(program.states))),
        f"{dialect.pointer.format(real)} gradient",
        "int start",
        "int size",
        "int echo",
        "int store",
        *(f"{real} c{n}" for n in range(program.coefficients)),
    ]
    body = []
    for number, (operation, operands, value) in enumerate(program.steps):
        leaves = {
            "array": f"a{value}[start + i]",
            "gradient": "gradient[i]",
            "coefficient": f"c{value}",
            "literal": f"{value!r}{suffix}",
        }
        expression = (leaves | _OPERATIONS | _CONDITIONS)[operation]
        kind = "bool" if operation in _CONDITIONS else real
        body.append(f"const {kind} v{number} = {expression.format(*(f'v{n}' for n in operands))};")
    body += [f"if (store) a{n}[start + i] = v{step};" for n, step in program.stores.items()]
    body.append(f"if (echo) gradient[i] = v{program.weight};")
    if program.fits is not None:
        body.append(f"if (!v{program.fits}) gradient[size] = 1;")
    return (
        ("" if dtype == FLOAT32 else dialect.enable_double)
        + f"{dialect.kernel} void {KERNEL_NAME}({', '.join(parameters)}) {{\n"
        + f"  for (int i = {dialect.thread}; i < size; i += {dialect.threads}) {{\n"
        + "".join(f"    {line}\n" for line in body)
        + "  }\n}\n"
    )
