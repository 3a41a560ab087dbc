"""Users' ids and rows, checked."""

from collections.abc import Iterator, Set, ValuesView
from typing import Any, NamedTuple

import numpy as np
import xxhash

from pserver_proto.errors import InvalidArgumentError
from pserver_proto.model.table_specs import TableSpec
from pserver_proto.model.tensors import FLOAT32, INT64, Array, DType, require_finite
from trainer_client.arrays.conversion import (
    as_array,
    cast,
    is_missing,
    require_compressible,
    require_unmasked,
)


class Rows(NamedTuple):
    """A table's gradient: integer `ids` of any shape, and `values` of shape `ids.shape + (dim,)`.

    The values of a repeated id are summed.
    """

    ids: Any
    values: Any


def hash_ids(values: Any) -> Array:
    """int64 ids for strings or bytes, in an array of the same shape.

    An id is the XXH3-64 hash, with seed 0, of the bytes or of the string's UTF-8.
    """
    require_unmasked(values, "the values for hash_ids")
    items = np.array([*values] if isinstance(values, Iterator | Set) else values, object)
    ids = np.empty(items.size, np.uint64)
    try:
        ids[:] = [
            xxhash.xxh3_64_intdigest(item if isinstance(item, bytes) else str.encode(item))
            for item in items.flat
        ]
    except (TypeError, UnicodeEncodeError):
        raise InvalidArgumentError(f"hash_ids takes strings or bytes, {_misfit(items)}") from None
    return ids.view(INT64).reshape(items.shape)


def _misfit(items: Array) -> str:
    for index, item in enumerate(items.flat):
        if is_missing(item) or (isinstance(item, float | np.floating) and np.isnan(item)):
            return f"but has a missing value (null: {item}) at flat index {index}; drop or fill it"
        if not isinstance(item, str | bytes):
            return f"not the {type(item).__name__} {item!r:.40} at flat index {index}"
    return "but one of these strings is not valid Unicode"


def as_ids(value: Any, table: str) -> Array:
    """Contiguous int64 of the same shape. An unsigned id keeps its 64 bits."""
    if type(value) is np.ndarray and value.dtype == INT64 and value.flags.c_contiguous:
        return value
    what = f"the ids for table {table}"
    try:
        ids = as_array(value, what, if_text="; hash_ids makes ids of strings")
    except InvalidArgumentError:
        if isinstance(value, Set | Iterator | ValuesView):
            raise InvalidArgumentError(
                f"{what} must be a list or an array, not a {type(value).__name__}; pass list(ids)"
            ) from None
        _exact_ids(value, what)  # names an integer that is too large
        raise
    if ids.dtype.kind not in "iu" and ids.size:  # NumPy makes floats of an empty list
        if (exact := _exact_ids(value, what)) is not None:
            return exact
        if (gaps := np.flatnonzero(np.isnan(ids))).size:  # a column with a gap becomes floats
            raise InvalidArgumentError(
                f"{what} have a missing value (null or NaN) at flat index {gaps[0]}; "
                "drop or fill it"
            )
        hint = "; give all columns one integer type" if hasattr(value, "columns") else ""
        raise InvalidArgumentError(f"{what} must be 64-bit integers, not {ids.dtype}{hint}")
    return ids.astype(INT64, order="C", copy=False)


def _exact_ids(value: Any, what: str) -> Array | None:
    """For integers that share no NumPy type, such as -1 and 2**63. None for any other value."""
    if not isinstance(value, list | tuple | range) and str(getattr(value, "dtype", "")) != "object":
        return None
    require_unmasked(value, what)
    try:
        items = np.array(value, object)
    except (ValueError, TypeError, RuntimeError):
        return None
    if not all(type(item) is int or isinstance(item, np.integer) for item in items.flat):
        return None
    numbers = [int(item) for item in items.flat]
    for index, number in enumerate(numbers):
        if not -(1 << 63) <= number < 1 << 64:
            raise InvalidArgumentError(
                f"{what} must be from -2**63 to 2**64 - 1, but the one at flat index {index} does "
                "not fit in 64 bits; hash_ids makes ids of such numbers' strings"
            ) from None
    return np.array([n % (1 << 64) for n in numbers], np.uint64).view(INT64).reshape(items.shape)


def shaped_rows(ids: Any, values: Any, spec: TableSpec, what: str) -> Rows:
    """Flat ids, and a contiguous row of float32 for each."""
    ids = as_ids(ids, spec.name)
    due = (*ids.shape, spec.dim)
    if type(values) is not np.ndarray or values.shape != due or values.dtype != FLOAT32:
        what = f"the {what} of table {spec.name}"
        values = as_array(values, what)
        if values.shape != due and (ids.size or values.shape != (0,)):
            raise InvalidArgumentError(
                f"{what} must have shape {due}, for ids of shape {ids.shape} and a width of "
                f"{spec.dim}, not {values.shape}"
            )
        values = cast(values, FLOAT32, what)
    return Rows(ids.ravel(), values.ravel().reshape(-1, spec.dim))


def require_sendable(values: Array, what: str, compression: DType | None) -> None:
    if compression is None:
        require_finite(values.reshape(-1), what)
    else:
        require_compressible(values.reshape(-1), compression, what)


def as_rows(ids: Any, values: Any, spec: TableSpec, what: str) -> Rows:
    """`shaped_rows`, all finite."""
    rows = shaped_rows(ids, values, spec, what)
    require_sendable(rows.values, f"the {what} of table {spec.name}", None)
    return rows
