"""The server's optimizer state in torch's form, and back."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch

from pserver_proto.errors import InvalidArgumentError
from pserver_proto.model.specs import MASTER, STEP, WEIGHTS, ParameterSpec
from trainer_client.torch.tensors import to_array, to_tensor

Slots = dict[str, Any]

_SCALARS = (STEP, "mu_product")  # torch keeps one number for a whole parameter


def starts_with_state(slots: Collection[str]) -> bool:
    """In torch only Adagrad does."""
    return "sum" in slots


def to_torch(slots: Slots) -> Slots:
    """Empty before the first update, as in torch."""
    if not slots[STEP] and not starts_with_state(slots):
        return {}
    return {
        slot: torch.tensor(float(np.max(value, initial=0)))
        if slot in _SCALARS
        else to_tensor(value)
        for slot, value in slots.items()
    }


def from_torch(saved: Mapping[str, Any], spec: ParameterSpec, weights: torch.Tensor) -> Slots:
    """All of a parameter's state. What `saved` lacks starts afresh."""
    assert spec.optimizer
    given = {slot: value for slot, value in saved.items() if value is not None}
    if unknown := sorted(given.keys() - spec.slots.keys() - {MASTER}):
        raise InvalidArgumentError(
            f"the loaded state has {', '.join(unknown)} for {spec.name}, "
            f"which {type(spec.optimizer).__name__} does not keep"
        )
    slots: Slots = {STEP: int(given.get(STEP, bool(given)))}  # torch's SGD does not count
    for slot, dtype in spec.slots.items():
        if slot in given and slot not in _SCALARS:
            slots[slot] = np.asarray(to_array(given[slot]), dtype)
            spec.check_shape(slots[slot].shape, f"loaded {slot}")
        elif slot not in (WEIGHTS, STEP, MASTER):
            value = float(given.get(slot, spec.optimizer.initial_value(slot)))
            slots[slot] = np.full(spec.shape, value, dtype)
    # The master copy adds precision to the model's weights, and must not bring back other ones.
    if MASTER in slots and not torch.equal(given[MASTER].to(weights), weights):
        del slots[MASTER]
    return slots


def has_trained(optimizer: torch.optim.Optimizer) -> bool:
    return any(slots and slots.get(STEP, 1) > 0 for slots in optimizer.state.values())
