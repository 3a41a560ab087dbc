"""A push, checked from end to end before any shard hears of it."""

from collections.abc import Mapping
from typing import Any

from pserver_proto import lane_pb2, model_pb2
from pserver_proto.errors import InvalidArgumentError, UnknownNameError, unknown_parameter
from pserver_proto.specs import ParameterSpec, Settings, optimizer_for_push
from pserver_proto.tensors import Array, DType
from trainer_client.arguments import finite_number, require_mapping
from trainer_client.arrays import as_gradient, refuse_overlap
from trainer_client.catalog import Catalog, Plan, Route
from trainer_client.payload import Call
from trainer_client.rows import RowPush, Rows
from trainer_client.tables import Tables


class Push:
    def __init__(
        self,
        catalog: Catalog,
        tables: Tables,
        grads: Mapping[str, Any],
        *,
        weight: float,
        lr: float | None,
        settings: Mapping[str, Mapping[str, float]] | None,
        compression: DType | None,
    ) -> None:
        require_mapping(grads, "grads")
        self._weight = finite_number(weight, "weight")
        self._lr = None if lr is None else finite_number(lr, "lr")
        if self._weight < 0:
            raise InvalidArgumentError(f"weight must be at least 0, not {weight}")
        self._catalog, self._tables = catalog, tables
        self._settings: dict[Settings, int] = {}  # each distinct set, with its number from 1
        chosen = self._read_settings(settings) if settings is not None else {}
        self.rows: dict[str, RowPush] = {}  # in the order in which they travel
        if Rows in map(type, grads.values()):
            for name in sorted(name for name, value in grads.items() if type(value) is Rows):
                table = tables.spec(name)
                optimizer_for_push(name, table.optimizer, self._lr, (), table.kind)
                self.rows[name] = RowPush(table, grads[name], chosen.get(name, 0), compression)
            grads = {name: value for name, value in grads.items() if name not in self.rows}
        specs = self._parameters(grads)
        groups = tuple([chosen.get(name, 0) for name in grads]) if chosen else ()
        self.flats: dict[str, Array] = {}
        widened, checked = False, set()
        for spec, value in zip(specs, grads.values(), strict=True):
            if id(spec.optimizer) not in checked:
                checked.add(id(spec.optimizer))
                optimizer_for_push(spec.name, spec.optimizer, self._lr, ())
            flat = self.flats[spec.name] = as_gradient(value, spec, compression)
            widened = widened or flat.dtype != spec.dtype
        self.route = Route(
            tuple(grads), gradients=True, groups=groups, compression=compression, widened=widened
        )

    def _parameters(self, names: Mapping[str, Any]) -> list[ParameterSpec]:
        try:
            return self._catalog.lookup(names)
        except UnknownNameError:
            name = next(name for name in names if name not in self._catalog.specs)
            if self._tables.find(name) is None:
                raise
        raise InvalidArgumentError(f"{name} is a table, so its gradient must be Rows(ids, values)")

    def _read_settings(self, settings: Mapping[str, Mapping[str, float]]) -> dict[str, int]:
        require_mapping(settings, "settings")
        groups: dict[str, int] = {}
        seen: dict[tuple[int, int], int] = {}  # callers often share one dict among many names
        for name, values in settings.items():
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

    def add_row_calls(self, calls: list[list[Call]], outs: Mapping[str, Array]) -> None:
        """Extend each shard's calls, which must be those for its slabs."""
        for name, rows in self.rows.items():
            for array in (rows.ids, rows.values):
                refuse_overlap({name: array}, outs)
            for own, call in zip(calls, rows.calls(len(calls)), strict=True):
                own.append(call)

    def announcements(self, plan: Plan) -> list[lane_pb2.Push]:
        """What opens the push on each shard."""
        settings = [model_pb2.Settings(values=dict(items)) for items in self._settings]
        return [
            lane_pb2.Push(
                weight=self._weight,
                slabs=[stop.slab for stop in stops if stop.sent],
                lr=self._lr,
                settings=settings,
                tables=self.rows or None,
            )
            for stops in plan
        ]
