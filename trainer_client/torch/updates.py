"""Taking each step on the server. `local_steps.py` has the other way, with the same methods."""

from collections.abc import Callable
from typing import Any

import torch

from pserver_optimizers import Optimizer
from pserver_proto.errors import InvalidArgumentError
from trainer_client.client import SettingsByName
from trainer_client.torch import state
from trainer_client.torch.binding import ModelBinding
from trainer_client.torch.embeddings import Lookup, gather_gradients
from trainer_client.torch.mirror import Mirror
from trainer_client.torch.overlap import Overlap
from trainer_client.torch.rules import Group, Rules, require_flags
from trainer_client.torch.tensors import require_apart, to_array

StateDict = dict[str, Any]
Closure = Callable[[], Any] | None


class Names:
    """The name of each tensor that the optimizer was wrapped with."""

    def __init__(self, mirror: Mirror, optimizer: torch.optim.Optimizer) -> None:
        self._of_model = {id(entry.tensor): entry.name for entry in mirror.entries}
        self._of_model |= {id(lookup.handle): lookup.name for lookup in mirror.lookups}
        self._of_optimizer = {}
        for number, group in enumerate(optimizer.param_groups):
            for tensor in group["params"]:
                if id(tensor) not in self._of_model:
                    raise InvalidArgumentError(
                        f"group {number} of the optimizer has a tensor of shape "
                        f"{tuple(tensor.shape)} that is not in the model; "
                        "wrap a module that holds them all, such as an nn.ModuleDict"
                    )
                self._of_optimizer[id(tensor)] = self._of_model[id(tensor)]
        self.lookups = {
            id(lookup.handle): lookup
            for lookup in mirror.lookups
            if id(lookup.handle) in self._of_optimizer
        }
        """The lookups that the optimizer trains, by the id of their handles."""
        for lookup in mirror.lookups:
            handle = lookup.handle
            if lookup._own_rule and handle.requires_grad and id(handle) not in self.lookups:
                raise InvalidArgumentError(
                    f"table {lookup.name} has an optimizer of its own, but would not train, since "
                    "its module's parameter is in no group. Put it in any, so that zero_grad "
                    "reaches the rows, or freeze it by requires_grad_(False)"
                )

    def of(self, group: Group) -> list[str]:
        try:
            return [self._of_optimizer[id(tensor)] for tensor in group["params"]]
        except KeyError as error:
            raise InvalidArgumentError(
                f"add_param_group cannot add {self._of_model.get(error.args[0], 'a tensor')}: a "
                "job's optimizers are fixed when it starts. Put the parameter in a group before "
                "wrapping, frozen by requires_grad_(False), and unfreeze it later"
            ) from None


class ServerUpdates:
    """Gradients are pushed at every step. The wrapped optimizer only holds the groups."""

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        names: Names,
        max_grad_norm: float | None,
        *,
        overlaps: bool,
    ) -> None:
        self._optimizer, self._names = optimizer, names
        self._max_grad_norm, self._overlaps = max_grad_norm, overlaps
        self.grad_norm: float | None = None
        self.overlap: Overlap | None = None
        self._reader = Rules(optimizer)
        self.rules: dict[str, Optimizer] = {}  # for each parameter that the server trains
        self.table_rules: dict[Lookup, Optimizer] = {}
        self._by_name: dict[str, Optimizer] = {}
        dense: dict[str, torch.Tensor] = {}
        for group in optimizer.param_groups:
            rule = self._reader.rule(group)
            for tensor, name in zip(group["params"], names.of(group), strict=True):
                self._by_name[name] = rule
                if lookup := names.lookups.get(id(tensor)):
                    self.table_rules[lookup] = rule
                else:
                    self.rules[name], dense[name] = rule, tensor
        require_apart(dense)
        if isinstance(optimizer, torch.optim.SparseAdam) and self.rules:
            raise InvalidArgumentError(
                f"the server runs SparseAdam only on tables, but {next(iter(self.rules))} is dense"
            )
        self._checked: list[tuple[list[str], dict[str, bool]]] = []

    def _read_groups(self) -> list[tuple[list[str], dict[str, float]]]:
        """The names and settings of each group, once it is known that the server can run them."""
        groups = self._optimizer.param_groups
        found = [(self._names.of(group), self._reader.flags(group)) for group in groups]
        if found != self._checked:
            for names, flags in found:
                for name in names:
                    require_flags(flags, self._by_name[name], name)
            self._checked = found
        return [
            (names, self._reader.settings(group))
            for (names, _), group in zip(found, groups, strict=True)
        ]

    def _read_settings(self) -> dict[str, dict[str, float]]:
        """Of each parameter that may get a gradient, and each table that follows its group."""
        settings, lookups = {}, self._names.lookups
        groups = zip(self._optimizer.param_groups, self._read_groups(), strict=True)
        for group, (names, numbers) in groups:
            for tensor, name in zip(group["params"], names, strict=True):
                lookup = lookups.get(id(tensor))
                if lookup is None or lookup._own_rule is None:
                    settings[name] = numbers
        return settings

    def resume(self, binding: ModelBinding) -> None:
        self._move_state(binding)
        if self._overlaps:
            self.overlap = Overlap(binding, self._read_settings)

    def _move_state(self, binding: ModelBinding) -> None:
        """Move the state that the wrapped optimizer came with to the server."""
        held = self._optimizer.state
        if state.has_trained(self._optimizer):
            binding.write_state(lambda entry: (held.get(entry.tensor, {}), entry.tensor))
        held.clear()

    def step(self, binding: ModelBinding, closure: Closure, weight: float, *, skip: bool) -> Any:
        loss = evaluate(closure)
        if not binding.send_edits() or skip:
            self._push(binding, {}, 0, None)
            return loss
        if self._optimizer.state:  # the program has loaded it into the wrapped optimizer
            self._move_state(binding)
        grads: dict[str, Any] = gather_gradients(self.table_rules)
        settings = self._read_settings()
        for group, (names, _) in zip(self._optimizer.param_groups, self._checked, strict=True):
            for tensor, name in zip(group["params"], names, strict=True):
                if id(tensor) not in self._names.lookups and (grad := tensor.grad) is not None:
                    grads[name] = to_array(grad)
        self._push(binding, grads, weight, settings)
        return loss

    def _push(
        self, binding: ModelBinding, grads: dict[str, Any], weight: float, settings: SettingsByName
    ) -> None:
        forecast = self.overlap.forecast if self.overlap else None
        pulled = binding.push(grads, weight, settings, self._max_grad_norm, forecast)
        self.grad_norm = pulled.grad_norm
        if self.overlap:
            self.overlap.update_hooks()
        binding.listeners.after_push()

    def flush(self, binding: ModelBinding) -> None:
        binding.send_edits()
        binding.send_carried()

    def catch_up(self, binding: ModelBinding) -> None:
        self.flush(binding)
        binding.refill()

    def count_steps(self, binding: ModelBinding) -> int:
        return binding.updates

    def state_dict(self, binding: ModelBinding) -> StateDict:
        fetched = binding.read_state()
        try:
            for entry in binding.trained:
                if slots := state.to_torch(fetched[entry.name]):
                    self._optimizer.state[entry.tensor] = slots
            return self._optimizer.state_dict()
        finally:
            self._optimizer.state.clear()

    def load_state_dict(self, binding: ModelBinding, saved: StateDict) -> None:
        groups_before = self._optimizer.param_groups
        try:
            # Torch would copy the state to the parameters' device, and round it to their type.
            self._optimizer.load_state_dict({**saved, "state": {}})
            self._read_groups()
            pairs = zip(self._optimizer.param_groups, saved["param_groups"], strict=True)
            by_tensor = {
                tensor: saved["state"].get(number, {})
                for group, saved_group in pairs
                for tensor, number in zip(group["params"], saved_group["params"], strict=True)
            }
            binding.send_edits()
            binding.write_state(lambda entry: (by_tensor.get(entry.tensor, {}), entry.tensor))
        except BaseException:
            self._optimizer.param_groups = groups_before
            raise


def evaluate(closure: Closure) -> Any:
    with torch.enable_grad():
        return closure() if closure else None
