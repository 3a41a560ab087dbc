"""Optimizer state as users see it: name -> {"step": count, slot: array}."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from pserver_proto.errors import InvalidArgumentError
from pserver_proto.lanes.payload import Call
from pserver_proto.model.placement import block_count
from pserver_proto.model.specs import STEP, WEIGHTS, ParameterSpec
from pserver_proto.model.tensors import INT64, Array
from trainer_client.arrays.arguments import finite_number, require_mapping
from trainer_client.arrays.conversion import as_values
from trainer_client.operations.model_files import Run
from trainer_client.plans import Catalog, PlanKey, calls_for

State = dict[str, dict[str, Any]]
_BySlot = dict[str, dict[str, Array]]  # slot -> name -> flat


def read(
    catalog: Catalog, specs: Iterable[ParameterSpec], pull: Run, *, only_counts: bool = False
) -> State:
    state: State = {}
    flats: _BySlot = {}
    for spec in specs:
        state[spec.name] = {}
        for slot, dtype in spec.slots.items():
            if slot == STEP or not (slot == WEIGHTS or only_counts):
                array = np.empty(block_count(spec) if slot == STEP else spec.shape, dtype)
                state[spec.name][slot] = array
                flats.setdefault(slot, {})[spec.name] = array.reshape(-1)
    pull(_calls(catalog, flats, writing=False))
    for name, counts in flats.get(STEP, {}).items():
        state[name][STEP] = int(counts.max())
    return state


def write_calls(catalog: Catalog, state: Mapping[str, Mapping[str, Any]]) -> list[list[Call]]:
    require_mapping(state, "state")
    flats: _BySlot = {}
    for spec, values in zip(catalog.lookup(state), state.values(), strict=True):
        require_mapping(values, f"the state of parameter {spec.name}")
        for slot, value in values.items():
            if slot == WEIGHTS or slot not in spec.slots:
                known = ", ".join(filter(None, spec.slots)) or "none"
                raise InvalidArgumentError(
                    f"parameter {spec.name} has no state {slot!r}; it has {known}"
                )
            flat = _counts(spec, value) if slot == STEP else as_values(value, spec, slot)
            flats.setdefault(slot, {})[spec.name] = flat
    return _calls(catalog, flats, writing=True)


def _counts(spec: ParameterSpec, value: Any) -> Array:
    what = f"the step of parameter {spec.name}"
    count = finite_number(value, what)  # torch counts in floats
    if not count.is_integer() or not 0 <= count <= 2**53:
        raise InvalidArgumentError(f"{what} must be a whole number from 0, not {value!r}")
    return np.full(block_count(spec), count, INT64)


def _calls(catalog: Catalog, flats: _BySlot, *, writing: bool) -> list[list[Call]]:
    calls: list[list[Call]] = [[] for _ in catalog.plan(PlanKey()).requests]
    for slot, arrays in flats.items():
        names = tuple(arrays)
        key = PlanKey(sent=names, slot=slot) if writing else PlanKey(received=names, slot=slot)
        for own, more in zip(calls, calls_for(catalog.plan(key), arrays, arrays), strict=True):
            own += more
    return calls
