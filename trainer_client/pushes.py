"""A push, checked from end to end before any shard hears of it."""

import math
import numbers
from collections.abc import Mapping
from typing import Any

from pserver_proto import lane_pb2, model_pb2
from pserver_proto.errors import InvalidArgumentError
from pserver_proto.specs import Settings, optimizer_for_push
from pserver_proto.tensors import Array, DType
from trainer_client.arrays import as_gradient
from trainer_client.catalog import Catalog, Plan, Route


def require_mapping(value: Any, what: str) -> None:
    if not isinstance(value, Mapping):
        raise InvalidArgumentError(f"{what} must be a dict by name, not {type(value).__name__}")


def _number(value: Any, what: str) -> float:
    try:
        number = float(value) if isinstance(value, numbers.Real) or hasattr(value, "item") else None
    except (TypeError, ValueError):
        number = None
    if number is None or not math.isfinite(number):
        raise InvalidArgumentError(f"{what} must be a finite number, not {value!r}")
    return number


class Push:
    def __init__(
        self,
        catalog: Catalog,
        grads: Mapping[str, Any],
        *,
        weight: float,
        lr: float | None,
        settings: Mapping[str, Mapping[str, float]] | None,
        compression: DType | None,
    ) -> None:
        require_mapping(grads, "grads")
        self._weight = _number(weight, "weight")
        self._lr = None if lr is None else _number(lr, "lr")
        if self._weight < 0:
            raise InvalidArgumentError(f"weight must be at least 0, not {weight}")
        specs = catalog.lookup(grads)
        self._settings: dict[Settings, int] = {}  # each distinct set, with its number from 1
        chosen = self._read_settings(catalog, settings) if settings is not None else {}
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

    def _read_settings(
        self, catalog: Catalog, settings: Mapping[str, Mapping[str, float]]
    ) -> dict[str, int]:
        require_mapping(settings, "settings")
        groups: dict[str, int] = {}
        seen: dict[tuple[int, int], int] = {}  # callers often share one dict among many names
        for spec, values in zip(catalog.lookup(settings), settings.values(), strict=True):
            key = id(values), id(spec.optimizer)
            if key not in seen:
                what = f"the settings of parameter {spec.name}"
                require_mapping(values, what)
                items = tuple((k, _number(v, f"{k} in {what}")) for k, v in values.items())
                optimizer_for_push(spec.name, spec.optimizer, self._lr, items)
                seen[key] = self._settings.setdefault(items, len(self._settings) + 1)
            groups[spec.name] = seen[key]
        return groups

    def announcements(self, plan: Plan) -> list[lane_pb2.Push]:
        """What opens the push on each shard."""
        settings = [model_pb2.Settings(values=dict(items)) for items in self._settings]
        return [
            lane_pb2.Push(
                weight=self._weight,
                slabs=[stop.slab for stop in stops if stop.sent],
                lr=self._lr,
                settings=settings,
            )
            for stops in plan
        ]
