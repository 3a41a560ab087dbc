"""`DistributedOptimizer`, which stands in for one torch optimizer or for several."""

from collections import ChainMap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from typing import Any

import torch
from torch import nn

from pserver_optimizers import Optimizer
from pserver_proto.errors import InvalidArgumentError
from pserver_proto.model.specs import Policy
from trainer_client import adapters
from trainer_client.arrays import arguments
from trainer_client.client import Client
from trainer_client.torch import scaling
from trainer_client.torch.live_state import JoinedState
from trainer_client.torch.local_steps import LocalUpdates
from trainer_client.torch.mirror import Mirror
from trainer_client.torch.parts import Part, StateDict, clip_gradients, scale_gradients
from trainer_client.torch.run import Run, name_tensors
from trainer_client.torch.tensors import never_compiled
from trainer_client.torch.updates import Closure, ServerUpdates

_JOINED = {
    "param_groups": lambda parts: [group for p in parts for group in p.optimizer.param_groups],
    "defaults": lambda parts: {
        name: value
        for name, value in parts[0].optimizer.defaults.items()
        if all(name in part.optimizer.defaults for part in parts)
    },
    "state": JoinedState,
}


def _shared(attribute: str) -> Any:
    """An attribute of the wrapped optimizer, so that a scheduler may hold either one."""

    def read(self: "DistributedOptimizer") -> Any:
        first, *others = self._own
        return _JOINED[attribute](self._own) if others else getattr(first.optimizer, attribute)

    def write(self: "DistributedOptimizer", value: Any) -> None:
        setattr(self._only_part(f"setting {attribute}").optimizer, attribute, value)

    return property(read, write)


class DistributedOptimizer(torch.optim.Optimizer):
    """Joins the job, and trains `model` as `optimizer` would. The model gets the job's weights.

    `optimizer` may be a list, for different parameters of the model. `step` then takes all in one
    round, and each of `parts` takes its own.

    `client` defaults to a new Client for $PSERVER_ADDRESS. `mode`, `trainers` and `staleness` are
    those of `Client.begin_init_params`. With `local_steps`, `optimizer` runs here, and after that
    many steps the server applies `outer` to the change in the weights; by default it takes the
    trainers' mean. `local_seconds` is the same, with as many steps as fit in that time.

    `max_grad_norm` clips as `clip_grad_norm_` does under DDP. With `overlap`, gradients leave
    during `backward`, and the results stay the same. `compression` is the Client's.
    """

    # GradScaler then calls `step` after an overflow too, so that sync trainers stay in one round.
    _step_supports_amp_scaling = property(scaling.steps_after_overflow)

    param_groups = _shared("param_groups")
    defaults = _shared("defaults")
    state = _shared("state")
    _parts: list["DistributedOptimizer"]  # empty unless it stands for several

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer],
        *,
        client: Client | None = None,
        mode: str = "sync",
        trainers: int | None = None,
        staleness: int | None = None,
        local_steps: int | None = None,
        local_seconds: float | str | timedelta | None = None,
        outer: Optimizer | None = None,
        max_grad_norm: float | None = None,
        overlap: bool = False,
        compression: str | None = None,
    ) -> None:
        mirror, optimizers = Mirror(model), _checked(optimizer)
        is_local = local_steps is not None or local_seconds is not None
        if outer is not None and not is_local:
            raise InvalidArgumentError("outer needs local_steps or local_seconds")
        if overlap and (is_local or Policy(mode, staleness).mode != "sync"):
            raise InvalidArgumentError(
                'overlap needs mode "sync", and neither local_steps nor local_seconds'
            )
        limit, owns_client = arguments.max_norm(max_grad_norm), client is None
        self.client = client = Client() if client is None else client
        try:
            name_tensors(mirror, client)
            updates = (
                LocalUpdates(mirror, optimizers, local_steps, local_seconds, outer, limit)
                if is_local
                else ServerUpdates(mirror, optimizers, limit, overlaps=overlap)
            )
            if compression is not None:
                adapters.use_compression(client, compression)
            policy = {"mode": mode, "trainers": trainers, "staleness": staleness}
            run = Run(client, mirror, updates, owns_client=owns_client, **policy)
        except BaseException:
            if owns_client:
                client.close()
            raise
        self._stand_for(run, updates.parts)
        if len(optimizers) > 1:
            self._parts = [object.__new__(DistributedOptimizer) for _ in optimizers]
            for view, part in zip(self._parts, updates.parts, strict=True):
                view.client = client
                view._stand_for(run, [part])

    def _stand_for(self, run: Run, parts: Sequence[Part]) -> None:
        self._run, self._own = run, parts
        self._updates: Any = run.updates  # its methods take its own kind of part
        self._parts = []
        self._model, self._listeners = run.mirror.model, run.binding.listeners
        self._steps_by_clock = run.updates.is_timed  # so trainers differ in their steps
        self._share_hooks(of_step=isinstance(run.updates, ServerUpdates))

    def _share_hooks(self, *, of_step: bool) -> None:
        """Share the wrapped optimizers' hooks; step hooks only if they take no steps themselves."""
        self.__setstate__({})  # the base class's hooks; its __init__ would rebuild the groups
        first, *others = wrapped = [vars(part.optimizer) for part in self._own]
        for name in first:
            is_step_hook = "_step_" in name
            if not name.endswith("_hooks") or (is_step_hook and not of_step):
                continue
            if not others:
                setattr(self, name, first[name])
            elif is_step_hook:
                setattr(self, name, ChainMap({}, *(each[name] for each in reversed(wrapped))))

    @property
    def parts(self) -> list["DistributedOptimizer"]:
        """One for each optimizer that was wrapped. Its `step` moves only its own parameters."""
        return [*self._parts] or [self]

    def _only_part(self, action: str) -> Part:
        if self._parts:
            raise InvalidArgumentError(f"{action} needs one optimizer; use one of `.parts`")
        return self._own[0]

    @property
    def job_steps(self) -> int:
        """How many steps the job has taken, with those before this trainer joined. Under
        `local_seconds`, how many windows."""
        return int(self._updates.count_steps(self._own))

    @property
    def grad_norm(self) -> float | None:
        """With `max_grad_norm`: the norm of the last step's gradient, before it was clipped."""
        return self._own[0].grad_norm

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """A `backward` inside it only accumulates, which matters only with `overlap`."""
        overlap = self._updates.overlap
        if overlap:
            overlap.pauses += 1
        try:
            yield
        finally:
            if overlap:
                overlap.pauses -= 1

    @never_compiled
    def step(self, closure: Closure = None, *, weight: float = 1.0) -> Any:
        """Push the gradients and pull the new weights into the model.

        `weight` is this trainer's share of a sync mean. Give the batch size where sizes differ.
        """
        for each in [*self._parts, *(part.optimizer for part in self._own)]:
            each._opt_called = True  # type: ignore[attr-defined]  # schedulers check this
        overflowed = bool(getattr(self, "found_inf", False))
        if (scale := getattr(self, "grad_scale", None)) is not None and not overflowed:
            scale_gradients(self._own, 1 / float(scale))
        self._run.before_step()
        counts = self._listeners.before_step()
        if not overflowed:
            return self._updates.step(self._own, closure, weight, skip=not counts)
        with scaling.after_overflow(self, partial(self._updates.count_joint_updates, self._own)):
            return self._updates.step(self._own, closure, weight, skip=True)

    @never_compiled
    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> torch.Tensor:
        """Clip this trainer's gradients, dense and rows together. Returns their norm before."""
        return clip_gradients(self._own, max_norm, norm_type)

    def flush(self) -> None:
        """Send what would wait for a later step: local steps, buffers, and edits.

        Unsent local steps go up as a push, so in a sync job all trainers must flush alike.
        """
        self._updates.flush(self._own)

    def close(self) -> None:
        """Flush all parts, and leave the job unless the client is the caller's own."""
        self._run.close()

    def state_dict(self) -> StateDict:
        """The job's optimizer state in torch's form; of several optimizers, a list under "parts".

        No other trainer takes part.
        """
        states = [part.state_dict() for part in self._own]
        return {"parts": states} if self._parts else states[0]

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Replace the job's state, unless this trainer has just joined a job that is under way."""
        states = state_dict.get("parts", [state_dict])
        if len(states) != len(self._own):
            raise InvalidArgumentError(
                f"the loaded state is that of {len(states)} optimizers, not of {len(self._own)}; "
                "load each one's into its own of `.parts`"
            )
        for part, saved in zip(self._own, states, strict=True):
            part.load_state_dict(saved)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Refused for any tensor that was not in a group at the start."""
        part = self._only_part("add_param_group")
        part.optimizer.add_param_group(param_group)
        try:
            part.names_in(param_group)
        except InvalidArgumentError:
            self.param_groups.pop()
            raise

    def __getstate__(self) -> dict[str, Any]:
        raise TypeError("a DistributedOptimizer cannot be copied or pickled; save its state_dict()")


def _checked(given: object) -> list[torch.optim.Optimizer]:
    optimizers: list[Any] = list(given) if isinstance(given, list | tuple) and given else [given]
    for optimizer in optimizers:
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise InvalidArgumentError(
                "optimizer must be a torch.optim.Optimizer or a list of them, "
                f"not {type(optimizer).__name__}"
            )
        if isinstance(optimizer, DistributedOptimizer):
            raise InvalidArgumentError("this optimizer is a DistributedOptimizer already")
    return optimizers
