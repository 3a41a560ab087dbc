"""Taking steps on the trainer, with an outer step on the server now and then.

`LocalUpdates` has the public attributes and methods of `ServerUpdates`.
"""

import operator
from typing import Any

import torch

from pserver_optimizers import SGD, Optimizer
from pserver_proto.errors import InvalidArgumentError
from trainer_client.torch import state
from trainer_client.torch.binding import ModelBinding
from trainer_client.torch.embeddings import Lookup
from trainer_client.torch.tensors import to_array
from trainer_client.torch.updates import Closure, Names, StateDict, evaluate


class LocalUpdates:
    """The wrapped optimizer takes a window of steps. Their total change is pushed as a gradient."""

    def __init__(
        self, optimizer: torch.optim.Optimizer, names: Names, length: int, outer: Optimizer | None
    ) -> None:
        if not hasattr(length, "__index__") or length < 1:
            raise InvalidArgumentError(f"local_steps must be a whole number from 1, not {length!r}")
        if not isinstance(outer, Optimizer | None):
            raise InvalidArgumentError(
                "outer must come from pserver_optimizers, such as SGD(lr=0.7, momentum=0.9), "
                f"not be {type(outer).__module__}.{type(outer).__name__}"
            )
        if lookup := next(iter(names.lookups.values()), None):
            raise InvalidArgumentError(f"table {lookup.name} cannot be trained with local_steps")
        self.table_rules: dict[Lookup, Optimizer] = {}
        self._optimizer, self._names, self._length = optimizer, names, operator.index(length)
        self.rules = dict.fromkeys(self._trained_names(), outer or SGD(lr=1.0))
        self._start: dict[str, torch.Tensor] = {}  # the weights when the window opened
        self._taken = 0
        self._weight = 0.0

    def _trained_names(self) -> list[str]:
        """Raises if a group has a tensor that was added after wrapping."""
        return [name for group in self._optimizer.param_groups for name in self._names.of(group)]

    def resume(self, binding: ModelBinding) -> None:
        """Nothing to do: the wrapped optimizer keeps its state."""

    def step(self, binding: ModelBinding, closure: Closure, weight: float, *, skip: bool) -> Any:
        if not self._taken:
            self._trained_names()
            skip |= not binding.send_edits()
            self._start = {e.name: e.tensor.detach().to("cpu", copy=True) for e in binding.trained}
        if skip:
            loss = evaluate(closure)
        else:
            loss = self._optimizer.step(closure) if closure else self._optimizer.step()
            self._weight += weight
        self._taken += 1
        if self._taken >= self._length:
            self.flush(binding)
        return loss

    def flush(self, binding: ModelBinding) -> None:
        if not self._taken:
            binding.send_edits()
            binding.send_carried()
            return
        changes = {}
        for entry in binding.trained:
            start = self._start[entry.name]
            exact = torch.promote_types(start.dtype, torch.float32)
            change = start.to(exact) - entry.tensor.detach().cpu()
            if entry.tensor.requires_grad or change.any():
                changes[entry.name] = to_array(change)
        binding.push(changes, self._weight, None)
        self._start, self._taken, self._weight = {}, 0, 0.0

    def count_steps(self, binding: ModelBinding) -> int:
        return binding.updates * self._length + self._taken

    def state_dict(self, binding: ModelBinding) -> StateDict:
        outer = {name: state.to_torch(slots) for name, slots in binding.read_state().items()}
        window = {"start": self._start, "taken": self._taken, "weight": self._weight}
        return self._optimizer.state_dict() | {"outer": outer, "window": window}

    def load_state_dict(self, binding: ModelBinding, saved: StateDict) -> None:
        """The state of a plain optimizer will do, and leaves the outer one as it is."""
        inner = {key: value for key, value in saved.items() if key not in ("outer", "window")}
        self._optimizer.load_state_dict(inner)
        if "outer" not in saved:
            return
        window = saved["window"]
        start = {name: tensor.cpu() for name, tensor in window["start"].items()}
        unchanged = window["taken"] == self._taken and all(
            torch.equal(tensor, start[name]) for name, tensor in self._start.items()
        )
        if not unchanged and binding.may_overwrite():
            binding.client.set_params({name: to_array(tensor) for name, tensor in start.items()})
            self._start, self._taken, self._weight = start, window["taken"], window["weight"]
        if not self._taken:
            binding.send_edits()
        binding.write_state(lambda e: (saved["outer"].get(e.name, {}), start.get(e.name, e.tensor)))
