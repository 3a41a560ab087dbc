"""A torch optimizer's groups as the server's rules. What cannot be run exactly is refused."""

import dataclasses
import inspect
from collections.abc import Mapping
from typing import Any

import torch

import pserver_optimizers
from pserver_optimizers import Optimizer
from pserver_proto.errors import InvalidArgumentError

Group = Mapping[str, Any]

_NAMES = ("SGD", "Adagrad", "RMSprop", "Adadelta", "Adam", "AdamW", "NAdam", "RAdam", "Adamax")
_KINDS = {getattr(torch.optim, name): name for name in _NAMES} | {torch.optim.SparseAdam: "Adam"}
_KERNEL_CHOICES = {"foreach", "fused", "capturable"}  # they do not change the arithmetic
_WAY_OUT = "With local_steps, any optimizer runs on the trainer"


class Rules:
    """Reads one optimizer's groups. Numbers may change at every step, and flags never."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._kind = kind = type(optimizer)
        if kind not in _KINDS:
            raise InvalidArgumentError(
                f"the server cannot run {kind.__module__}.{kind.__name__}; it runs torch.optim's "
                f"{', '.join(_NAMES)} and, for tables, SparseAdam. {_WAY_OUT}"
            )
        self._rule = getattr(pserver_optimizers, _KINDS[kind])
        known = {field.name: field.default for field in dataclasses.fields(self._rule)}
        options = [name for name in optimizer.defaults if name not in _KERNEL_CHOICES]
        self._flags = [name for name in options if isinstance(known.get(name), bool)]
        self._numbers = [name for name in options if isinstance(known.get(name), float)]
        self._has_betas = "betas" in options
        # Torch fills Adagrad's state from the constructor's value, whatever a group says.
        ungrouped = [name for name in options if name == "initial_accumulator_value"]
        self._ungrouped = {name: float(optimizer.defaults[name]) for name in ungrouped}
        arguments = inspect.signature(kind).parameters
        # Options that the server lacks must keep torch's default.
        self._fixed = {
            name: arguments[name].default if name in arguments else optimizer.defaults[name]
            for name in options
            if name not in known
        }

    def rule(self, group: Group) -> Optimizer:
        arguments: dict[str, Any] = self.settings(group) | self.flags(group)
        if self._has_betas:
            arguments["betas"] = arguments.pop("beta1"), arguments.pop("beta2")
        try:
            rule: Optimizer = self._rule(**arguments)
        except ValueError as error:
            raise InvalidArgumentError(str(error)) from None
        return rule

    def settings(self, group: Group) -> dict[str, float]:
        try:
            settings = {name: float(group[name]) for name in self._numbers}
            if self._has_betas:
                settings["beta1"], settings["beta2"] = map(float, group["betas"])
        except KeyError as error:
            raise InvalidArgumentError(
                f"a group of {self._kind.__name__} lacks the option {error}"
            ) from None
        return settings | self._ungrouped

    def flags(self, group: Group) -> dict[str, bool]:
        for name, default in self._fixed.items():
            if group.get(name, default) != default:
                raise InvalidArgumentError(
                    f"the server cannot run {self._kind.__name__} with {name}={group[name]}. "
                    + _WAY_OUT
                )
        return {name: bool(group.get(name)) for name in self._flags}


def require_flags(flags: Mapping[str, bool], rule: Optimizer, name: str) -> None:
    for flag, value in flags.items():
        if value != getattr(rule, flag):
            raise InvalidArgumentError(
                f"{flag} of {name} cannot become {value}: it is fixed when the job starts"
            )
