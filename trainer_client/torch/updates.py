"""Taking each step on the server. `local_steps.py` has the other way, with the same methods."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from pserver_optimizers import Optimizer
from pserver_proto.errors import InvalidArgumentError
from trainer_client import adapters
from trainer_client.client import SettingsByName
from trainer_client.torch.binding import ModelBinding
from trainer_client.torch.embeddings import gather_gradients
from trainer_client.torch.gpu_copies import to_arrays
from trainer_client.torch.live_state import LiveState
from trainer_client.torch.mirror import Mirror
from trainer_client.torch.overlap import Overlap
from trainer_client.torch.parts import Part, StateDict
from trainer_client.torch.rules import Rules, require_flags
from trainer_client.torch.state import has_trained
from trainer_client.torch.tensors import require_apart

Closure = Callable[[], Any] | None


class ServerPart(Part):
    """The torch optimizer only holds the groups. Its state is on the server."""

    def __init__(self, mirror: Mirror, optimizer: torch.optim.Optimizer) -> None:
        super().__init__(mirror, optimizer)
        self._reader = Rules(optimizer)
        self._by_name: dict[str, Optimizer] = {}
        for group in optimizer.param_groups:
            rule = self._reader.rule(group)
            for tensor, name in zip(group["params"], self.names_in(group), strict=True):
                self._by_name[name] = rule
                if lookup := self.lookups.get(tensor):
                    self.table_rules[lookup] = rule
                else:
                    self.rules[name] = rule
        if isinstance(optimizer, torch.optim.SparseAdam) and self.rules:
            raise InvalidArgumentError(
                f"the server runs SparseAdam only on tables, but {next(iter(self.rules))} is dense"
            )
        self._checked: list[tuple[list[str], dict[str, bool]]] = []

    def _read_groups(self) -> list[tuple[list[str], dict[str, float]]]:
        """The names and settings of each group, once it is known that the server can run them."""
        groups = self.optimizer.param_groups
        found = [(self.names_in(group), self._reader.flags(group)) for group in groups]
        if found != self._checked:
            for names, flags in found:
                for name in names:
                    require_flags(flags, self._by_name[name], name)
            self._checked = found
        return [
            (names, self._reader.settings(group))
            for (names, _), group in zip(found, groups, strict=True)
        ]

    def read_settings(self) -> dict[str, dict[str, float]]:
        """Of each parameter that may get a gradient, and each table that follows its group."""
        settings = {}
        groups = zip(self.optimizer.param_groups, self._read_groups(), strict=True)
        for group, (names, numbers) in groups:
            for tensor, name in zip(group["params"], names, strict=True):
                lookup = self.lookups.get(tensor) if self.lookups else None
                if lookup is None or lookup._own_rule is None:
                    settings[name] = numbers
        return settings

    def read_gradients(self) -> dict[str, Any]:
        """Call it after `read_settings`."""
        grads: dict[str, Any] = gather_gradients(self.table_rules)
        for lookup in self.table_rules:
            lookup.handle._end_step()
        dense = {}
        for group, (names, _) in zip(self.optimizer.param_groups, self._checked, strict=True):
            for tensor, name in zip(group["params"], names, strict=True):
                if name in self.rules and (grad := tensor.grad) is not None:
                    dense[name] = grad
        return grads | to_arrays(dense)

    def attach(self, binding: ModelBinding) -> None:
        """Move the state that the optimizer came with to the server."""
        self._binding, self._state = binding, LiveState(self, binding)
        if not has_trained(self.optimizer):
            self.optimizer.state = self._state  # type: ignore[assignment]
        self.send_state()

    def send_state(self) -> None:
        """Send what the program has written to the optimizer's state, or put in its place."""
        given: Any = self.optimizer.state
        if not self._state.is_attached:
            return
        if given is not self._state:
            if has_trained(self.optimizer):
                self._load({entry.name: given.get(t, {}) for t, entry in self.dense.items()})
            else:
                self._state.clear()
                self._state.update(given)
            self.optimizer.state = self._state  # type: ignore[assignment]
        self._state.send()

    def _load(self, saved: dict[str, Any]) -> None:
        self._binding.write_state(self.entries, lambda e: (saved.get(e.name, {}), e.tensor))
        self._state.reset()

    def state_dict(self) -> StateDict:
        self.send_state()
        saved = self.optimizer.state_dict()
        self._state.forget()  # so that changing the result is no edit
        return saved

    def load_state_dict(self, saved: StateDict) -> None:
        groups_before, state_before = self.optimizer.param_groups, self.optimizer.state
        try:
            # Torch would copy the state to the parameters' device, and round it to their type.
            self.optimizer.load_state_dict({**saved, "state": {}})
            pairs = zip(self._read_groups(), saved["param_groups"], strict=True)
            by_name = {
                name: saved["state"].get(number, {})
                for (names, _), saved_group in pairs
                for name, number in zip(names, saved_group["params"], strict=True)
            }
            self._binding.send_edits()
            self._load(by_name)
        except BaseException:
            self.optimizer.param_groups, self.optimizer.state = groups_before, state_before
            raise
        self.optimizer.state = self._state  # type: ignore[assignment]


def detach_state(optimizer: torch.optim.Optimizer) -> None:
    """Give the optimizer an empty state of its own, if it has a job's."""
    state: Any = optimizer.state
    if isinstance(state, LiveState):
        state.detach()
        optimizer.state = defaultdict(dict)


class ServerUpdates:
    """Gradients are pushed at every step. Methods take the parts that the caller stands for."""

    is_timed = False

    def __init__(
        self,
        mirror: Mirror,
        optimizers: Sequence[torch.optim.Optimizer],
        max_grad_norm: float | None,
        *,
        overlaps: bool,
    ) -> None:
        self.parts = [ServerPart(mirror, optimizer) for optimizer in optimizers]
        require_apart({e.name: t for part in self.parts for t, e in part.dense.items()})
        self._max_grad_norm, self._overlaps = max_grad_norm, overlaps
        self.overlap: Overlap | None = None

    def attach(self, binding: ModelBinding) -> None:
        self._binding = binding
        for part in self.parts:
            part.attach(binding)
        if self._overlaps:
            self.overlap = Overlap(binding, partial(_settings_of, self.parts))

    def step(
        self, parts: Sequence[ServerPart], closure: Closure, weight: float, *, skip: bool
    ) -> Any:
        loss = evaluate(closure)
        skip |= not self._binding.send_edits()
        for part in parts:
            part.send_state()
        grads: dict[str, Any] = {}
        settings = None if skip else _settings_of(parts)
        for part in () if skip else parts:
            grads |= part.read_gradients()
        pulled = self._binding.push(
            [entry for part in parts for entry in part.entries],
            grads,
            weight=0 if skip else weight,
            settings=settings,
            max_grad_norm=self._max_grad_norm,
            forecast=self.overlap.forecast if self.overlap else None,
        )
        for part in parts:
            part.grad_norm = pulled.grad_norm
        if self.overlap:
            self.overlap.prepare()
        self._binding.listeners.after_push()
        return loss

    def send_edits(self) -> None:
        """All that the program has changed, and that needs no round."""
        self._binding.flush()
        for part in self.parts:
            part.send_state()

    def flush(self, parts: Sequence[ServerPart]) -> None:
        self.send_edits()

    def catch_up(self) -> None:
        self.send_edits()
        self._binding.refill()

    def count_steps(self, parts: Sequence[ServerPart]) -> int:
        return self._binding.updates

    def count_joint_updates(self, parts: Sequence[ServerPart]) -> dict[str, int]:
        """By parameter, if a step is one that all trainers take together."""
        client, names = self._binding.client, [name for part in parts for name in part.rules]
        return adapters.read_counts(client, names) if adapters.is_sync(client) else {}


def _settings_of(parts: Sequence[ServerPart]) -> SettingsByName:
    return {name: own for part in parts for name, own in part.read_settings().items()}


def evaluate(closure: Closure) -> Any:
    with torch.enable_grad():
        return closure() if closure else None
