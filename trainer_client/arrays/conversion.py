"""Converting users' arrays to the flat, contiguous ones that lanes move."""

import operator
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import numpy as np

from pserver_proto.errors import InvalidArgumentError
from pserver_proto.model import tensors
from pserver_proto.model.specs import ParameterSpec
from pserver_proto.model.tensors import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    FLOATS,
    HALVES,
    INT8,
    Array,
    DType,
)
from pserver_proto.wire import int8
from trainer_client.arrays import foreign

# The least magnitudes that round to infinity.
_OVERFLOWS: dict[DType, float] = {
    FLOAT16: 65520.0,
    BFLOAT16: 2.0**128 - 2.0**119,
    INT8: int8.LARGEST,
}

Form = tuple[DType, tuple[int, ...]]
_FORM = operator.attrgetter("dtype", "shape")

# What array libraries raise when they cannot hand an array over.
_REFUSALS = (ValueError, TypeError, RuntimeError, BufferError)


def as_array(value: Any, what: str, *, if_text: str = "") -> Array:
    """A host array of real numbers in native byte order. It shares memory where it can.

    `if_text` ends the error for strings.
    """
    if type(value) is np.ndarray and value.dtype.kind in "biuf" and value.dtype.isnative:
        return value
    require_unmasked(value, what)
    try:
        array = foreign.read(value) if foreign.is_foreign(value) else np.asarray(value)
        if array.dtype == object and array.ndim:  # as nullable columns and columns of lists give
            array = np.asarray(value := array.tolist())
    except MemoryError:
        raise
    except Exception as error:  # some libraries have error classes of their own
        raise InvalidArgumentError(f"{what} is not an array: {error}") from None
    if array.dtype.kind not in "biuf" and array.dtype not in FLOATS:
        held, is_text = _held_instead(array), any(isinstance(x, str | bytes) for x in array.flat)
        raise InvalidArgumentError(f"{what} must hold real numbers, not {held}{if_text * is_text}")
    if array.dtype.kind == "f" and isinstance(value, list | tuple):
        # NumPy makes floats of a list whose integers lie on both sides of 2**63.
        exact = np.array(value, object)
        if exact.size and all(type(item) is int and item >= 0 for item in exact.flat):
            return exact.astype(np.uint64)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def require_unmasked(value: Any, what: str) -> None:
    """NumPy's conversions drop a mask, and so uncover whatever lies under it."""
    parts = value if isinstance(value, list | tuple) else [value]
    has_masks = any(issubclass(kind, np.ma.MaskedArray) for kind in set(map(type, parts)))
    if has_masks and any(map(np.ma.is_masked, parts)):
        raise InvalidArgumentError(f"{what} has masked values; replace them with .filled(value)")


def is_missing(item: object) -> bool:
    return item is None or type(item).__name__ == "NAType"


def _held_instead(array: Array) -> str:
    for index, item in enumerate(array.flat if array.dtype == object else ()):
        if array.ndim and is_missing(item):
            return f"a missing value ({item}) at flat index {index}; drop or fill it"
        if not isinstance(item, int | float | np.number):
            return f"an object of type {type(item).__name__}"
    return str(array.dtype)


def cast(array: Array, dtype: DType, what: str) -> Array:
    """Flat and contiguous. Floats may round; all else must keep its exact value."""
    flat = array.ravel()
    if flat.dtype == dtype:
        return flat
    with np.errstate(all="ignore"):
        result = flat.astype(dtype)
        if dtype in FLOATS and (flat.dtype in FLOATS or flat.dtype.kind == "f"):
            if tensors.all_finite(result):
                return result
            kept = np.isfinite(result) == np.isfinite(flat)
        else:
            kept = (result.astype(flat.dtype) == flat) & ((result < 0) == (flat < 0))
    if not kept.all():
        raise InvalidArgumentError(
            f"{what} has the {flat.dtype} value {flat[np.argmin(kept)]}, which {dtype} cannot hold"
        )
    return result


def as_values(value: Any, spec: ParameterSpec, slot: str) -> Array:
    """New weights or optimizer state, checked."""
    what = f"the {slot or 'value'} of parameter {spec.name}"
    array = as_array(value, what)
    spec.check_shape(array.shape, slot or "new value")
    flat = cast(array, spec.slots[slot], what)
    spec.check_values(flat, slot)
    return spec.optimizer.imported_state(slot, flat) if spec.optimizer else flat


def as_gradient(value: Any, spec: ParameterSpec, compression: DType | None) -> Array:
    """A checked gradient. For a half type it is float32, unless it came as that half type."""
    if type(value) is np.ndarray and value.dtype == spec.dtype and value.shape == spec.shape:
        flat = value.ravel()
    else:
        what = f"the gradient of parameter {spec.name}"
        array = as_array(value, what)
        spec.check_shape(array.shape, "gradient")
        widen = spec.dtype in HALVES and array.dtype != spec.dtype
        flat = cast(array, FLOAT32 if widen else spec.dtype, what)
    if compression is None:
        if not tensors.all_finite(flat):
            tensors.require_finite(flat, f"the gradient of parameter {spec.name}")
    elif flat.dtype in FLOATS:
        require_compressible(flat, compression, f"the gradient of parameter {spec.name}")
    return flat


def plain_gradients(values: Collection[Any], forms: list[Form]) -> list[Array] | None:
    """`as_gradient` for many at once, with no Python code for each. It gives None unless all are
    finite NumPy arrays of just those forms."""
    if set(map(type, values)) != {np.ndarray} or list(map(_FORM, values)) != forms:
        return None
    flats = list(map(np.ndarray.ravel, values))
    return flats if tensors.surely_finite(flats) else None


def require_compressible(flat: Array, compression: DType, what: str) -> None:
    limit = _OVERFLOWS[compression]
    if flat.dtype not in HALVES and float(np.vdot(flat, flat)) < limit * limit / 4:
        return
    tensors.require_finite(flat, what)
    if flat.size and (largest := max(float(flat.max()), -float(flat.min()))) >= limit * (1 - 1e-7):
        raise InvalidArgumentError(
            f"{what} reaches {largest:g}, which is too large for {compression} compression"
        )


def as_destination(
    value: Any, spec: ParameterSpec
) -> tuple[Array, Array, Callable[[], None] | None]:
    """For an array in `out`: its memory, a flat array to pull into, and what must then be called
    if those two differ."""
    assign = None
    if not isinstance(value, np.ndarray):
        value, assign = _foreign_destination(value, f"out[{spec.name!r}]")
    elif type(value) is not np.ndarray:
        require_unmasked(value, f"out[{spec.name!r}]")
    flags = value.flags
    if value.shape != spec.shape:
        spec.check_shape(value.shape, "array in out")
    if not flags.writeable:
        raise InvalidArgumentError(f"out[{spec.name!r}] is read-only")
    if value.dtype == spec.dtype and flags.c_contiguous:
        return value, np.asarray(value).ravel(), partial(assign, value) if assign else None
    rounds = spec.dtype.kind in "iu" and spec.dtype.itemsize == 8 and value.dtype.kind == "f"
    if rounds or not np.can_cast(spec.dtype, value.dtype):
        raise InvalidArgumentError(
            f"parameter {spec.name} has type {spec.dtype}, which out's {value.dtype} cannot hold"
        )
    flat = np.empty(spec.size, spec.dtype)
    return value, flat, partial(assign or partial(np.copyto, value), flat.reshape(spec.shape))


def _foreign_destination(value: Any, what: str) -> tuple[Array, Callable[[Array], None] | None]:
    if not foreign.is_foreign(value):
        raise InvalidArgumentError(f"{what} must be an array, not {type(value).__name__}")
    try:
        array, assign = foreign.destination(value)
    except _REFUSALS as error:
        raise InvalidArgumentError(f"{what} cannot be written: {error}") from None
    if array.size and any(n > 1 and not s for n, s in zip(array.shape, array.strides, strict=True)):
        raise InvalidArgumentError(f"{what} is broadcast, so its elements share memory")
    return array, assign
