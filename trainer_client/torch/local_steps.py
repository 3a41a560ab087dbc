"""Taking steps on the trainer, with an outer step on the server now and then.

`LocalUpdates` has the public attributes and methods of `ServerUpdates`.
"""

import operator
from collections.abc import Callable
from datetime import timedelta
from time import monotonic
from typing import Any

import torch

from pserver_optimizers import SGD, Optimizer
from pserver_proto.errors import InvalidArgumentError
from trainer_client import adapters
from trainer_client.arrays.arguments import duration
from trainer_client.torch import state
from trainer_client.torch.binding import ModelBinding
from trainer_client.torch.embeddings import Lookup
from trainer_client.torch.tensors import to_array
from trainer_client.torch.updates import Closure, Names, StateDict, evaluate


class LocalUpdates:
    """The wrapped optimizer takes a window of steps. Their total change is pushed as a gradient.

    A window has `steps` steps, or as many as fit in `seconds`. `clip` clips each step's gradient,
    and returns its norm.
    """

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        names: Names,
        steps: int | None,
        seconds: float | str | timedelta | None,
        outer: Optimizer | None,
        clip: Callable[[], float] | None,
    ) -> None:
        if steps is not None and seconds is not None:
            raise InvalidArgumentError("give local_steps or local_seconds, not both")
        if steps is not None and (not hasattr(steps, "__index__") or steps < 1):
            raise InvalidArgumentError(f"local_steps must be a whole number from 1, not {steps!r}")
        self._steps = None if steps is None else operator.index(steps)
        self._seconds = duration(seconds, "local_seconds") if steps is None else 0.0
        if not isinstance(outer, Optimizer | None):
            raise InvalidArgumentError(
                "outer must come from pserver_optimizers, such as SGD(lr=0.7, momentum=0.9), "
                f"not be {type(outer).__module__}.{type(outer).__name__}"
            )
        if lookup := next(iter(names.lookups.values()), None):
            option = "local_seconds" if steps is None else "local_steps"
            raise InvalidArgumentError(f"table {lookup.name} cannot be trained with {option}")
        self.table_rules: dict[Lookup, Optimizer] = {}
        self.grad_norm: float | None = None
        self.overlap, self._clip = None, clip
        self._optimizer, self._names, self._averages = optimizer, names, outer is None
        self.rules = dict.fromkeys(self._trained_names(), outer or SGD(lr=1.0))
        self._start: dict[str, torch.Tensor] = {}  # the weights when the window opened
        self._taken = 0
        self._weight = 0.0
        self._restart_clock()

    def _restart_clock(self) -> None:
        """Sync trainers get a push's answer together, so windows timed from it end together."""
        self._opened, self._timed = monotonic(), 0

    def _is_window_full(self) -> bool:
        if self._steps is not None:
            return self._taken >= self._steps
        elapsed = monotonic() - self._opened
        return elapsed + elapsed / self._timed > self._seconds

    def _trained_names(self) -> list[str]:
        """Raises if a group has a tensor that was added after wrapping."""
        return [name for group in self._optimizer.param_groups for name in self._names.of(group)]

    def resume(self, binding: ModelBinding) -> None:
        """The wrapped optimizer keeps its state. The wait to join is no part of a window."""
        self._restart_clock()

    def step(self, binding: ModelBinding, closure: Closure, weight: float, *, skip: bool) -> Any:
        if not self._taken:
            self._trained_names()
            skip |= not binding.send_edits()
            self._start = {e.name: e.tensor.detach().to("cpu", copy=True) for e in binding.trained}
        if skip:
            loss = evaluate(closure)
        else:
            loss = self._step_locally(closure)
            self._weight += weight
        self._taken += 1
        self._timed += 1
        if self._is_window_full():
            self.flush(binding)
        return loss

    def _step_locally(self, closure: Closure) -> Any:
        def clipped() -> Any:
            loss = closure() if closure else None
            self.grad_norm = self._clip() if self._clip else None
            return loss

        if closure:
            return self._optimizer.step(clipped)
        clipped()
        return self._optimizer.step()

    def flush(self, binding: ModelBinding) -> None:
        if not self._taken:
            binding.send_edits()
            binding.send_carried()
            return
        # Where the shards take no mean, the trainers' whole changes would add up and overshoot.
        share = adapters.share_of_mean(binding.client) if self._averages else 1.0
        changes = {}
        for entry in binding.trained:
            start = self._start[entry.name]
            exact = torch.promote_types(start.dtype, torch.float32)
            change = start.to(exact) - entry.tensor.detach().cpu()
            if entry.tensor.requires_grad or change.any():
                changes[entry.name] = to_array(change if share == 1 else change.mul_(share))
        binding.push(changes, self._weight)
        self._start, self._taken, self._weight = {}, 0, 0.0
        self._restart_clock()
        binding.listeners.after_push()

    def catch_up(self, binding: ModelBinding) -> None:
        """An open window goes on from its own weights."""
        if not self._taken:
            self.flush(binding)
            binding.refill()
            self._restart_clock()

    def count_steps(self, binding: ModelBinding) -> int:
        """A window by the clock counts as one, since its steps differ between trainers."""
        return (
            binding.updates if self._steps is None else binding.updates * self._steps + self._taken
        )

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
