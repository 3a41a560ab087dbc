"""Copying with non-temporal stores, which go to memory without first reading it into the cache."""

import functools
import struct
from collections.abc import Callable

from pserver_optimizers.dtypes import Array

_LEAST_BYTES = 32 << 10  # below this, the call costs more than the stores save

# It takes NumPy arrays, whose first field is their data pointer. Only whole cache lines of the
# target can bypass the cache, so two ordinary stores cover its ends, and may overlap those lines.
_SOURCE = f"""
define i32 @copy(ptr %target, ptr %source, ptr %numbers) nounwind {{
entry:
  %size = load i64, ptr %numbers, align 1
  %to.field = getelementptr i8, ptr %target, i64 {object.__basicsize__}
  %from.field = getelementptr i8, ptr %source, i64 {object.__basicsize__}
  %to = load ptr, ptr %to.field
  %from = load ptr, ptr %from.field
  %head = load <8 x i64>, ptr %from, align 1
  store <8 x i64> %head, ptr %to, align 1
  %address = ptrtoint ptr %to to i64
  %negated = sub i64 0, %address
  %first = and i64 %negated, 63
  %last = sub i64 %size, 64
  br label %lines
lines:
  %at = phi i64 [%first, %entry], [%next, %lines]
  %line.to = getelementptr i8, ptr %to, i64 %at
  %line.from = getelementptr i8, ptr %from, i64 %at
  %ahead = getelementptr i8, ptr %line.from, i64 2048
  call void @llvm.prefetch.p0(ptr %ahead, i32 0, i32 3, i32 1)
  %line = load <8 x i64>, ptr %line.from, align 1
  store <8 x i64> %line, ptr %line.to, align 64, !nontemporal !0
  %next = add i64 %at, 64
  %fits = icmp sle i64 %next, %last
  br i1 %fits, label %lines, label %end
end:
  %tail.to = getelementptr i8, ptr %to, i64 %last
  %tail.from = getelementptr i8, ptr %from, i64 %last
  %tail = load <8 x i64>, ptr %tail.from, align 1
  store <8 x i64> %tail, ptr %tail.to, align 1
  fence seq_cst
  ret i32 0
}}
!0 = !{{i32 1}}
"""


@functools.cache
def _kernel() -> Callable[[Array, Array, bytes], int] | None:
    try:
        from pserver_optimizers import jit

        return jit.compile_function(_SOURCE, "copy", 2)[1]
    except OSError:  # the system forbids this process to generate code
        return None


def copy_past_cache(target: Array, source: Array) -> None:
    """`target[:] = source`, for flat arrays of numbers that do not overlap. It may load LLVM."""
    if (
        target.nbytes >= _LEAST_BYTES
        and (target.dtype, target.shape) == (source.dtype, source.shape)
        and target.flags.c_contiguous
        and target.flags.writeable
        and source.flags.c_contiguous
        and (kernel := _kernel())
    ):
        kernel(target, source, struct.pack("q", target.nbytes))
    else:
        target[:] = source
