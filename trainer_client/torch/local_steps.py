"""Taking steps on the trainer, with an outer step on the server now and then.

`LocalUpdates` has the public attributes and methods of `ServerUpdates`.
"""

import operator
from collections.abc import Sequence
from datetime import timedelta
from time import monotonic
from typing import Any

import torch

from pserver_optimizers import SGD, Optimizer
from pserver_proto.errors import InvalidArgumentError, PServerError
from trainer_client import adapters
from trainer_client.arrays.arguments import duration
from trainer_client.cluster.losses import warn
from trainer_client.torch import state
from trainer_client.torch.binding import ModelBinding
from trainer_client.torch.mirror import Mirror
from trainer_client.torch.parts import Part, StateDict, clip_gradients
from trainer_client.torch.tensors import to_array
from trainer_client.torch.updates import Closure, evaluate


class LocalPart(Part):
    """The torch optimizer takes a window of steps, whose total change is pushed as a gradient."""

    def __init__(self, mirror: Mirror, optimizer: torch.optim.Optimizer, outer: Optimizer) -> None:
        super().__init__(mirror, optimizer)
        self.rules = {entry.name: outer for entry in self.entries}
        self.reset_window()

    def reset_window(self) -> None:
        self._start: dict[str, torch.Tensor] = {}  # the weights that the window has moved, before
        self.taken, self.weight = 0, 0.0

    def attach(self, binding: ModelBinding) -> None:
        self._binding = binding

    def prepare_step(self) -> None:
        """What a step does to a parameter belongs to the window, and is no edit."""
        if not self.taken:
            for group in self.optimizer.param_groups:
                self.names_in(group)  # raises for a tensor that was added after wrapping
        # An optimizer whose parameters are all frozen may be one that needs no gradients.
        for entry in [entry for entry in self.entries if not entry.is_frozen] or self.entries:
            if entry.is_watched and entry.name not in self._start:
                self._start[entry.name] = entry.tensor.detach().to("cpu", copy=True)
        for entry in self.entries:
            if entry.name in self._start:
                entry.unwatch()

    def read_changes(self, share: float) -> dict[str, Any]:
        changes = {}
        for entry in self.entries:
            if (start := self._start.get(entry.name)) is not None:
                exact = torch.promote_types(start.dtype, torch.float32)
                change = start.to(exact) - entry.tensor.detach().cpu()
                if entry.tensor.requires_grad or change.any():
                    changes[entry.name] = to_array(change if share == 1 else change.mul_(share))
        return changes

    def state_dict(self) -> StateDict:
        fetched = self._binding.read_state(self.entries)
        outer = {name: state.to_torch(slots) for name, slots in fetched.items()}
        window = {"start": self._start.copy(), "taken": self.taken, "weight": self.weight}
        return self.optimizer.state_dict() | {"outer": outer, "window": window}

    def load_state_dict(self, saved: StateDict) -> None:
        """The state of a plain optimizer will do, and leaves the outer one as it is."""
        inner = {key: value for key, value in saved.items() if key not in ("outer", "window")}
        self.optimizer.load_state_dict(inner)
        if "outer" not in saved:
            return
        binding, window = self._binding, saved["window"]
        start = {name: tensor.cpu() for name, tensor in window["start"].items()}
        unchanged = window["taken"] == self.taken and all(
            name in start and torch.equal(tensor, start[name])
            for name, tensor in self._start.items()
        )
        if not unchanged and binding.may_overwrite():
            for entry in self.entries:
                if entry.name in start:
                    entry.unwatch()
            binding.write(e for e in self.entries if not e.is_watched and e.name not in start)
            binding.client.set_params({name: to_array(tensor) for name, tensor in start.items()})
            self._start, self.taken, self.weight = start, window["taken"], window["weight"]
        if not self.taken:
            binding.send_edits()
        outer = saved["outer"]
        binding.write_state(
            self.entries, lambda e: (outer.get(e.name, {}), start.get(e.name, e.tensor))
        )


class LocalUpdates:
    """A window has `steps` steps, or as many as fit in `seconds`."""

    overlap = None

    def __init__(
        self,
        mirror: Mirror,
        optimizers: Sequence[torch.optim.Optimizer],
        steps: int | None,
        seconds: float | str | timedelta | None,
        outer: Optimizer | None,
        max_grad_norm: float | None,
    ) -> None:
        if steps is not None and seconds is not None:
            raise InvalidArgumentError("give local_steps or local_seconds, not both")
        if steps is not None and (not hasattr(steps, "__index__") or steps < 1):
            raise InvalidArgumentError(f"local_steps must be a whole number from 1, not {steps!r}")
        self._steps = None if steps is None else operator.index(steps)
        self.is_timed = steps is None
        self._seconds = duration(seconds, "local_seconds") if steps is None else 0.0
        if not isinstance(outer, Optimizer | None):
            raise InvalidArgumentError(
                "outer must come from pserver_optimizers, such as SGD(lr=0.7, momentum=0.9), "
                f"not be {type(outer).__module__}.{type(outer).__name__}"
            )
        self.parts = [LocalPart(mirror, inner, outer or SGD(lr=1.0)) for inner in optimizers]
        for lookup in (lookup for part in self.parts for lookup in part.lookups.values()):
            option = "local_seconds" if steps is None else "local_steps"
            raise InvalidArgumentError(f"table {lookup.name} cannot be trained with {option}")
        self._max_grad_norm, self._averages = max_grad_norm, outer is None
        self._job_steps = 0  # of the windows that these shards have taken

    def attach(self, binding: ModelBinding) -> None:
        """The wrapped optimizers keep their state. The wait to join is no part of a window."""
        self._binding = binding
        for part in self.parts:
            part.attach(binding)
        adapters.on_close(binding.client, self._before_close)
        self._begin_window()

    def _begin_window(self) -> None:
        """Sync trainers get a push's answer together, so windows timed from it end together."""
        if self._steps is not None:
            info = adapters.describe(self._binding.client)
            self._job_steps = info.local_steps + (info.version - info.windows) * self._steps
        self._opened, self._timed = monotonic(), 0

    def _is_full(self, part: LocalPart) -> bool:
        if self._steps is not None:
            return part.taken >= self._steps
        elapsed = monotonic() - self._opened
        return elapsed + elapsed / self._timed > self._seconds

    def step(
        self, parts: Sequence[LocalPart], closure: Closure, weight: float, *, skip: bool
    ) -> Any:
        if self.is_timed and len(parts) < len(self.parts):
            raise InvalidArgumentError(
                "with local_seconds a part cannot step alone, since trainers would end its windows "
                "in different rounds; use local_steps"
            )
        if not all(part.taken for part in parts):
            skip |= not self._binding.send_edits()
        for part in parts:
            part.prepare_step()
        loss = evaluate(closure) if skip else self._step_locally(parts, closure)
        for part in parts:
            part.taken += 1
            part.weight += 0 if skip else weight
        self._timed += 1
        if any(map(self._is_full, parts)):
            self._push(parts)
        return loss

    def _step_locally(self, parts: Sequence[LocalPart], closure: Closure) -> Any:
        def clipped() -> Any:
            loss = evaluate(closure)
            if self._max_grad_norm is not None:
                norm = float(clip_gradients(parts, self._max_grad_norm))
                for part in parts:
                    part.grad_norm = norm
            return loss

        if closure and len(parts) == 1:
            return parts[0].optimizer.step(clipped)
        loss = clipped()
        results = [part.optimizer.step() for part in parts]
        return loss if closure else results[0]

    def _push(self, parts: Sequence[LocalPart]) -> None:
        binding, taken = self._binding, max(part.taken for part in parts)
        # Where the shards take no mean, the trainers' whole changes would add up and overshoot.
        share = adapters.share_of_mean(binding.client) if self._averages else 1.0
        pulled = binding.push(
            [entry for part in parts for entry in part.entries],
            {name: change for part in parts for name, change in part.read_changes(share).items()},
            weight=max(part.weight for part in parts),
            local_steps=0 if self.is_timed else taken,
        )
        for part in parts:
            part.reset_window()
        self._begin_window()
        if not pulled.applied:
            _warn_of_lost(taken, "the trainer was evicted")
        binding.listeners.after_push()

    def send_edits(self) -> None:
        self._binding.flush()

    def flush(self, parts: Sequence[LocalPart]) -> None:
        if open := [part for part in parts if part.taken]:
            self._push(open)
        self.send_edits()

    def _before_close(self, may_wait: bool) -> None:
        if not (taken := max(part.taken for part in self.parts)):
            return
        if not may_wait:
            _warn_of_lost(taken, "the client was closed before optimizer.flush() or close()")
            return
        try:
            self._push([part for part in self.parts if part.taken])
        except PServerError as error:
            _warn_of_lost(taken, f"its push at the program's end failed: {error}")

    def catch_up(self) -> None:
        """An open window goes on from its own weights."""
        if not any(part.taken for part in self.parts):
            self.send_edits()
            self._binding.refill()
            self._begin_window()

    def count_steps(self, parts: Sequence[LocalPart]) -> int:
        """A window by the clock counts as one, since its steps differ between trainers."""
        if self._steps is None:
            return self._binding.updates
        taken = max(part.taken for part in parts)
        return self._binding.earlier * self._steps + self._job_steps + taken

    def count_joint_updates(self, parts: Sequence[LocalPart]) -> dict[str, int]:
        return {}


def _warn_of_lost(steps: int, reason: str) -> None:
    warn(f"a window of {steps} local step{'s' * (steps != 1)} is lost, since {reason}")
