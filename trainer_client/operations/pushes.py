"""A push, checked from end to end before any shard hears of it."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import xxhash

from pserver_proto import model_pb2
from pserver_proto.errors import InvalidArgumentError, UnknownNameError, unknown_parameter
from pserver_proto.lanes.payload import Call
from pserver_proto.model import clipping
from pserver_proto.model.specs import WEIGHTS, Settings, check_weight, optimizer_for_push
from pserver_proto.model.table_specs import TableSpec
from pserver_proto.model.tensors import BYTE, DType
from pserver_proto.wire.messages import announcement
from trainer_client.arrays import arguments
from trainer_client.arrays.arguments import finite_number, require_mapping
from trainer_client.arrays.conversion import as_gradient, plain_gradients
from trainer_client.operations.row_pushes import RowPush
from trainer_client.operations.tables import Tables
from trainer_client.params import Destinations
from trainer_client.plans import Catalog, Group, PlanKey
from trainer_client.rows import Rows

SettingsByName = Mapping[str, Mapping[str, float]] | None


class Outline:
    """All of a push but its values, so that it can start before those exist.

    `names` are the parameters that get a gradient, and `table_names` the tables, sorted.
    """

    def __init__(
        self,
        catalog: Catalog,
        tables: Tables,
        names: tuple[str, ...],
        table_names: tuple[str, ...],
        *,
        weight: float,
        lr: float | None,
        settings: SettingsByName,
        max_grad_norm: float | None,
    ) -> None:
        self.weight = check_weight(finite_number(weight, "weight"))
        self._lr = None if lr is None else finite_number(lr, "lr")
        self.max_norm = arguments.max_norm(max_grad_norm)
        self.catalog, self._tables = catalog, tables
        self.has_batches = bool(table_names) and tables.has_batches
        self.names, self.table_names = names, table_names
        self._settings: dict[Settings, int] = {}  # each distinct set, with its number from 1
        chosen = self._read_settings(settings) if settings is not None else {}
        # Each table and each parameter, with the number of its settings.
        self.tables: list[tuple[TableSpec, int]] = (
            [(spec, chosen.get(spec.name, 0)) for spec in tables.specs(table_names)]
            if table_names
            else []
        )
        self.groups = tuple([chosen.get(name, 0) for name in names]) if chosen else ()
        self.group = self._group(names)
        for spec in self.group.kinds:
            optimizer_for_push(spec.name, spec.optimizer, self._lr, ())
        for table, _ in self.tables:
            optimizer_for_push(table.name, table.optimizer, self._lr, (), table.kind)
        self.terms = _terms(
            self.weight, self._lr, tuple(self._settings), table_names, self.max_norm
        )
        """What opens the push on every shard, as a piece of a Request."""

    def with_settings(self, settings: SettingsByName) -> "Outline":
        return Outline(
            self.catalog,
            self._tables,
            self.names,
            self.table_names,
            weight=self.weight,
            lr=self._lr,
            settings=settings,
            max_grad_norm=self.max_norm,
        )

    def _group(self, names: tuple[str, ...]) -> Group:
        try:
            return self.catalog.group(names)
        except UnknownNameError:
            name = next(name for name in names if name not in self.catalog.specs)
            if self._tables.find(name) is None:
                raise
        raise InvalidArgumentError(f"{name} is a table, so its gradient must be Rows(ids, values)")

    def _read_settings(self, settings: Mapping[str, Mapping[str, float]]) -> dict[str, int]:
        require_mapping(settings, "settings")
        groups: dict[str, int] = {}
        seen: dict[tuple[int, int], int] = {}  # callers often share one dict among many names
        pairs = list(settings.items())  # kept, or a dict made on demand could reuse another's id
        for name, values in pairs:
            spec = self.catalog.specs.get(name) or self._table_for_settings(name)
            if spec is None:
                continue
            key = id(values), id(spec.optimizer)
            if key not in seen:
                what = f"the settings of {spec.kind} {name}"
                require_mapping(values, what)
                items = tuple((k, finite_number(v, f"{k} in {what}")) for k, v in values.items())
                optimizer_for_push(name, spec.optimizer, self._lr, items, spec.kind)
                seen[key] = self._settings.setdefault(items, len(self._settings) + 1)
            groups[spec.name] = seen[key]
        return groups

    def _table_for_settings(self, name: str) -> TableSpec | None:
        """None if the settings may be left over from a dropped table, and this push needs none."""
        tables = self._tables
        if name in self.table_names:
            return tables.specs([name])[0]
        spec = None if tables.was_ever_dropped(name) else tables.find(name)
        if tables.was_ever_dropped(name):  # `find` may just have heard of it
            return None
        if spec is None:
            raise unknown_parameter(name)
        return spec


class Push:
    has_digest = False

    def __init__(
        self,
        outline: Outline,
        grads: Mapping[str, Any],
        pulled: Destinations,
        compression: DType | None,
    ) -> None:
        self.outline, self.pulled = outline, pulled
        self._rows = RowPush(outline.tables, grads, compression) if outline.tables else None
        values = [grads[name] for name in outline.names] if self._rows else grads.values()
        flats, widened, group = None, False, outline.group
        if group.forms and compression is None:
            flats = plain_gradients(values, group.forms)
        if flats is None:
            pairs = zip(values, group.specs, strict=True)
            flats = [as_gradient(value, spec, compression) for value, spec in pairs]
            widened = any(f.dtype != s.dtype for f, s in zip(flats, group.specs, strict=True))
        self.flats = dict(zip(outline.names, flats, strict=True))
        pulled.footprint.refuse_overlap(self.flats)
        self.key = PlanKey(
            outline.names, pulled.names, WEIGHTS, True, outline.groups, compression, widened
        )
        self.table_calls: list[list[Call]] = [[] for _ in outline.catalog.slabs]
        """For each shard."""
        if self._rows:
            pulled.footprint.refuse_overlap({name: r.ids for name, r in self._rows.rows.items()})
            pulled.footprint.refuse_overlap({name: r.values for name, r in self._rows.rows.items()})
            self.table_calls = self._rows.calls(len(self.table_calls), batches=outline.has_batches)

    def digest(self) -> int:
        """Of the gradients, or 0 if all are zero: those are equal whatever the data."""
        all_rows = self._rows.rows.values() if self._rows else ()
        arrays = [*self.flats.values(), *(rows.values for rows in all_rows)]
        if not any(array.any() for array in arrays):
            return 0
        digest = xxhash.xxh3_64()
        for array in [*arrays, *(rows.ids for rows in all_rows)]:
            digest.update(np.ascontiguousarray(array).reshape(-1).view(BYTE).data)
        return digest.intdigest()

    def norm(self) -> float:
        """Of this push alone, without the gradients that are summed and never clipped."""
        terms: list[float] = []
        for spec, flat in zip(self.outline.group.specs, self.flats.values(), strict=True):
            if spec.optimizer and spec.optimizer.averages:
                terms += clipping.squares(flat, np.array([0, len(flat)]))
        return clipping.norm_of(terms + (self._rows.squares() if self._rows else []))


def names_of(grads: Mapping[str, Any]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """For an Outline: those of the parameters, and those of the tables."""
    require_mapping(grads, "grads")
    if Rows not in map(type, grads.values()):
        return tuple(grads), ()
    tables = {name for name, value in grads.items() if type(value) is Rows}
    return tuple([name for name in grads if name not in tables]), tuple(sorted(tables))


@functools.lru_cache(maxsize=32)
def _terms(
    weight: float,
    lr: float | None,
    settings: tuple[Settings, ...],
    tables: tuple[str, ...],
    max_norm: float | None,
) -> bytes:
    values = [model_pb2.Settings(values=dict(items)) for items in settings]
    return announcement(
        weight=weight, lr=lr, settings=values, tables=tables, max_grad_norm=max_norm
    )
