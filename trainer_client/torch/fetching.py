"""Fetching the rows for many modules in one lookup, as tensors whose gradients reach handles."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from pserver_proto.errors import InvalidArgumentError
from pserver_proto.model.tensors import FLOAT32, INT64, Array
from trainer_client import adapters
from trainer_client.torch.handle import Handle, RowPath, kernels, track
from trainer_client.torch.tensors import to_array


class Wanted(NamedTuple):
    table: str
    ids: Any
    padding: int | None
    source: adapters.Source
    creates: bool
    handle: Handle | None  # if the rows need a gradient
    expands: bool  # whether to give a row for each of `ids`, and not for each distinct one


class Found(NamedTuple):
    rows: torch.Tensor  # float32, on the host
    numbers: Array  # see row_kernels


def fetch(all_wanted: Sequence[Wanted]) -> list[Found]:
    row_kernels, numbered = kernels(), []
    for wanted in all_wanted:
        flat, padding = _flat_ids(wanted), wanted.padding
        distinct, numbers = np.empty_like(flat), np.empty_like(flat)
        count = row_kernels.number(flat, padding is not None, padding or 0, distinct, numbers)
        numbered.append((distinct[:count], numbers))
    outputs, paths = _look_up(all_wanted, [distinct for distinct, _ in numbered]), {}
    for k, (wanted, (distinct, numbers)) in enumerate(zip(all_wanted, numbered, strict=True)):
        if wanted.expands:
            rows, dim = outputs[k], outputs[k].shape[1]
            outputs[k] = np.empty((*wanted.ids.shape, dim), FLOAT32)
            row_kernels.expand(rows, numbers, outputs[k].reshape(-1, dim))
        if wanted.handle is not None:
            paths[k] = RowPath(wanted.handle, distinct, numbers if wanted.expands else None)
    tracked = dict(zip(paths, track([outputs[k] for k in paths], [*paths.values()]), strict=True))
    return [
        Found(tracked[k] if k in tracked else torch.from_numpy(outputs[k]), numbers)
        for k, (_, numbers) in enumerate(numbered)
    ]


def _flat_ids(wanted: Wanted) -> Array:
    ids = wanted.ids
    if not isinstance(ids, torch.Tensor) or (array := to_array(ids)).dtype.kind not in "iu":
        found = (
            f", not {ids.dtype}"
            if torch.is_tensor(ids)
            else f" in a tensor, not {type(ids).__name__}"
        )
        raise InvalidArgumentError(f"ids of table {wanted.table} must be integers{found}")
    return array.astype(INT64, copy=False).ravel()


def _look_up(all_wanted: Sequence[Wanted], ids: list[Array]) -> list[Array]:
    """Modules may share a table, and may differ in their source or in whether they create rows."""
    lookups: dict[tuple[adapters.Source, bool], dict[str, list[int]]] = {}
    for k, wanted in enumerate(all_wanted):
        tables = lookups.setdefault((wanted.source, wanted.creates), {})
        tables.setdefault(wanted.table, []).append(k)
    rows = ids.copy()
    for (source, creates), tables in lookups.items():
        asked = {
            name: ids[own[0]] if len(own) == 1 else np.concatenate([ids[k] for k in own])
            for name, own in tables.items()
        }
        for name, found in source.lookup(asked, create=creates).items():
            for k in tables[name]:
                rows[k], found = found[: len(ids[k])], found[len(ids[k]) :]
    return rows
