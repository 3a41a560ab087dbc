"""A push, checked from end to end before any shard hears of it."""

import functools
from collections.abc import Mapping
from typing import Any

from pserver_proto import model_pb2
from pserver_proto.errors import InvalidArgumentError, UnknownNameError, unknown_parameter
from pserver_proto.model.specs import WEIGHTS, Settings, check_weight, optimizer_for_push
from pserver_proto.model.tensors import DType
from pserver_proto.wire.messages import announcement
from trainer_client.arrays.arguments import finite_number, require_mapping
from trainer_client.arrays.conversion import as_gradient, plain_gradients
from trainer_client.operations.tables import Tables
from trainer_client.params import Destinations
from trainer_client.plans import Catalog, Group, PlanKey, slices_of
from trainer_client.rows import RowPush, Rows
from trainer_client.transport.payload import NOTHING, Call


class Push:
    def __init__(
        self,
        catalog: Catalog,
        tables: Tables,
        grads: Mapping[str, Any],
        pulled: Destinations,
        *,
        weight: float,
        lr: float | None,
        settings: Mapping[str, Mapping[str, float]] | None,
        compression: DType | None,
    ) -> None:
        require_mapping(grads, "grads")
        self._weight = check_weight(finite_number(weight, "weight"))
        self._lr = None if lr is None else finite_number(lr, "lr")
        self._catalog, self._tables = catalog, tables
        self._settings: dict[Settings, int] = {}  # each distinct set, with its number from 1
        chosen = self._read_settings(settings) if settings is not None else {}
        self._rows: dict[str, RowPush] = {}  # in the order in which they travel
        if Rows in map(type, grads.values()):
            for name in sorted(name for name, value in grads.items() if type(value) is Rows):
                table = tables.spec(name)
                optimizer_for_push(name, table.optimizer, self._lr, (), table.kind)
                self._rows[name] = RowPush(table, grads[name], chosen.get(name, 0), compression)
            grads = {name: value for name, value in grads.items() if name not in self._rows}
        names = tuple(grads)
        group = self._group(names)
        for spec in group.kinds:
            optimizer_for_push(spec.name, spec.optimizer, self._lr, ())
        flats, widened = None, False
        if group.forms and compression is None:
            flats = plain_gradients(grads.values(), group.forms)
        if flats is None:
            pairs = zip(grads.values(), group.specs, strict=True)
            flats = [as_gradient(value, spec, compression) for value, spec in pairs]
            widened = any(f.dtype != s.dtype for f, s in zip(flats, group.specs, strict=True))
        self._flats = dict(zip(names, flats, strict=True))
        groups = tuple([chosen.get(name, 0) for name in names]) if chosen else ()
        pulled.footprint.refuse_overlap(self._flats)
        key = PlanKey(names, pulled.names, WEIGHTS, True, groups, compression, widened)
        self._plan, self._pulled = catalog.plan(key), pulled

    def _group(self, names: tuple[str, ...]) -> Group:
        try:
            return self._catalog.group(names)
        except UnknownNameError:
            name = next(name for name in names if name not in self._catalog.specs)
            if self._tables.find(name) is None:
                raise
        raise InvalidArgumentError(f"{name} is a table, so its gradient must be Rows(ids, values)")

    def _read_settings(self, settings: Mapping[str, Mapping[str, float]]) -> dict[str, int]:
        require_mapping(settings, "settings")
        groups: dict[str, int] = {}
        seen: dict[tuple[int, int], int] = {}  # callers often share one dict among many names
        pairs = list(settings.items())  # kept, or a dict made on demand could reuse another's id
        for name, values in pairs:
            spec = self._catalog.specs.get(name) or self._tables.find(name)
            if spec is None:
                raise unknown_parameter(name)
            key = id(values), id(spec.optimizer)
            if key not in seen:
                what = f"the settings of {spec.kind} {name}"
                require_mapping(values, what)
                items = tuple((k, finite_number(v, f"{k} in {what}")) for k, v in values.items())
                optimizer_for_push(name, spec.optimizer, self._lr, items, spec.kind)
                seen[key] = self._settings.setdefault(items, len(self._settings) + 1)
            groups[spec.name] = seen[key]
        return groups

    def calls(self) -> list[list[Call]]:
        """For each shard: its slabs, then its tables."""
        fetch = slices_of(self._flats)
        calls = [
            [
                Call(message, sent.load(fetch) if sent else NOTHING, received)
                for (_, message, sent, _), received in zip(*own, strict=True)
            ]
            for own in zip(self._plan.requests, self._pulled.payloads(self._plan), strict=True)
        ]
        for name, rows in self._rows.items():
            for array in (rows.ids, rows.values):
                self._pulled.footprint.refuse_overlap({name: array})
            for own, call in zip(calls, rows.calls(len(calls)), strict=True):
                own.append(call)
        return calls

    def announcements(self) -> list[bytes]:
        """What opens the push on each shard, as pieces of a Request."""
        terms = _terms(self._weight, self._lr, tuple(self._settings), tuple(self._rows))
        return [terms + slabs for slabs in self._plan.announcements]


@functools.lru_cache(maxsize=32)
def _terms(
    weight: float, lr: float | None, settings: tuple[Settings, ...], tables: tuple[str, ...]
) -> bytes:
    values = [model_pb2.Settings(values=dict(items)) for items in settings]
    return announcement(weight=weight, lr=lr, settings=values, tables=tables)
