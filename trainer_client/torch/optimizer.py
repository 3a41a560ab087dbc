"""`DistributedOptimizer`, which stands in for a torch optimizer, and `pull`."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
from torch import nn

from pserver_optimizers import Optimizer
from pserver_proto.errors import InvalidArgumentError
from pserver_proto.model.specs import Policy
from trainer_client import adapters
from trainer_client.arrays import arguments
from trainer_client.client import Client
from trainer_client.torch import state
from trainer_client.torch.binding import ModelBinding
from trainer_client.torch.embeddings import gather_gradients
from trainer_client.torch.local_steps import LocalUpdates
from trainer_client.torch.mirror import Mirror
from trainer_client.torch.tensors import never_compiled
from trainer_client.torch.updates import Closure, Names, ServerUpdates, StateDict

_bindings: weakref.WeakValueDictionary[Client, ModelBinding] = weakref.WeakValueDictionary()


def _shared(attribute: str) -> Any:
    """An attribute of the wrapped optimizer, so that a scheduler may hold either one."""
    return property(
        lambda self: getattr(self._wrapped, attribute),
        lambda self, value: setattr(self._wrapped, attribute, value),
    )


class DistributedOptimizer(torch.optim.Optimizer):
    """Joins the job, and trains `model` as `optimizer` would. The model gets the job's weights.

    `client` defaults to a new Client for $PSERVER_ADDRESS. `mode`, `trainers` and `staleness` are
    those of `Client.begin_init_params`. With `local_steps`, `optimizer` runs here, and after that
    many steps the server applies `outer` to the change in the weights; by default it takes the
    trainers' mean. `local_seconds` is the same, with as many steps as fit in that time.

    `max_grad_norm` clips as `clip_grad_norm_` does under DDP. With `overlap`, gradients leave
    during `backward`, and the results stay the same. `compression` is the Client's.
    """

    # GradScaler then calls `step` after an overflow too, so that sync trainers stay in one round.
    _step_supports_amp_scaling = True

    param_groups = _shared("param_groups")
    defaults = _shared("defaults")
    state = _shared("state")

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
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
        mirror = _mirror_of(model)
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise InvalidArgumentError(
                f"optimizer must be a torch.optim.Optimizer, not {type(optimizer).__name__}"
            )
        if isinstance(optimizer, DistributedOptimizer):
            raise InvalidArgumentError("this optimizer is a DistributedOptimizer already")
        is_local = local_steps is not None or local_seconds is not None
        if outer is not None and not is_local:
            raise InvalidArgumentError("outer needs local_steps or local_seconds")
        if overlap and (is_local or Policy(mode, staleness).mode != "sync"):
            raise InvalidArgumentError(
                'overlap needs mode "sync", and neither local_steps nor local_seconds'
            )
        limit = arguments.max_norm(max_grad_norm)
        clip = None if limit is None else lambda: float(self.clip_grad_norm_(limit))
        self._model, self._wrapped, self._names = model, optimizer, Names(mirror, optimizer)
        self._updates: ServerUpdates | LocalUpdates = (
            LocalUpdates(optimizer, self._names, local_steps, local_seconds, outer, clip)
            if is_local
            else ServerUpdates(optimizer, self._names, limit, overlaps=overlap)
        )
        self._share_hooks(of_step=not is_local)
        self._owns_client, self._closed = client is None, False
        self.client = Client() if client is None else client
        try:
            if compression is not None:
                adapters.use_compression(self.client, compression)
            self._binding = ModelBinding(self.client, mirror, self._updates.rules)
            resuming = state.has_trained(optimizer)
            self._binding.join(resuming=resuming, mode=mode, trainers=trainers, staleness=staleness)
            self._updates.resume(self._binding)
            rules = self._updates.table_rules
            for lookup in sorted(mirror.lookups, key=lambda lookup: lookup not in rules):
                lookup._join(self.client, rules.get(lookup))
        except BaseException:
            self._release_client()
            raise
        _bindings[self.client] = self._binding
        adapters.note_ties(self.client, mirror.ties)
        self._listeners = self._binding.listeners
        self._steps_by_clock = local_seconds is not None  # so trainers differ in their steps
        adapters.on_missed_rounds(self.client, self._catch_up)

    def _catch_up(self) -> None:
        self._updates.catch_up(self._binding)

    def _share_hooks(self, *, of_step: bool) -> None:
        """Share the wrapped optimizer's hooks; step hooks only if it takes no steps itself."""
        self.__setstate__({})  # the base class's hooks; its __init__ would rebuild the groups
        for name, hooks in vars(self._wrapped).items():
            if name.endswith("_hooks") and (of_step or "_step_" not in name):
                setattr(self, name, hooks)

    @property
    def job_steps(self) -> int:
        """How many steps the job has taken, with those before this trainer joined. Under
        `local_seconds`, how many windows."""
        return self._updates.count_steps(self._binding)

    @property
    def grad_norm(self) -> float | None:
        """With `max_grad_norm`: the norm of the last step's gradient, before it was clipped."""
        return self._updates.grad_norm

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
        self._wrapped._opt_called = True  # type: ignore[attr-defined]  # schedulers check this
        overflowed = bool(getattr(self, "found_inf", False))
        if (scale := getattr(self, "grad_scale", None)) is not None and not overflowed:
            self._scale_grads(1 / float(scale))
        counts = self._listeners.before_step()
        return self._updates.step(self._binding, closure, weight, skip=overflowed or not counts)

    @never_compiled
    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> torch.Tensor:
        """Clip this trainer's gradients, dense and rows together. Returns their norm before."""
        counted = [g.coalesce().values() if g.is_sparse else g for g in self._grads()]
        counted += [rows.values for rows in gather_gradients(self._updates.table_rules).values()]
        norms = [
            torch.linalg.vector_norm(values, norm_type).to("cpu", torch.float64)
            for values in counted
            if values.numel()
        ]
        if not norms:
            return torch.tensor(0.0)
        total: torch.Tensor = torch.linalg.vector_norm(torch.stack(norms), norm_type)
        factor = float(torch.clamp(max_norm / (total + 1e-6), max=1.0))
        if factor != 1:
            self._scale_grads(factor)
        return total.detach().float()

    def _scale_grads(self, factor: float) -> None:
        """This scales the rows' gradients too, through their handles."""
        with torch.no_grad():
            for grad in self._grads():
                grad.mul_(factor)

    def _grads(self) -> Iterator[torch.Tensor]:
        for group in self.param_groups:
            yield from (p.grad for p in group["params"] if p.grad is not None)

    def flush(self) -> None:
        """Send what would wait for a later step: local steps, buffers and edited weights.

        Unsent local steps go up as a push, so in a sync job all trainers must flush alike.
        """
        self._updates.flush(self._binding)

    def close(self) -> None:
        """Flush, and leave the job unless the client is the caller's own."""
        try:
            if not self._closed:
                self.flush()
        finally:
            self._closed = True
            if self._updates.overlap:
                self._updates.overlap.close()
            self._release_client()

    def _release_client(self) -> None:
        if self._owns_client:
            self.client.close()

    def state_dict(self) -> StateDict:
        """The job's optimizer state in torch's form. No other trainer takes part."""
        return self._updates.state_dict(self._binding)

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Replace the job's state, unless this trainer has just joined a job that is under way."""
        self._updates.load_state_dict(self._binding, state_dict)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Refused for any tensor that was not in a group at the start."""
        self._wrapped.add_param_group(param_group)
        try:
            self._names.of(param_group)
        except InvalidArgumentError:
            self.param_groups.pop()
            raise

    def __getstate__(self) -> dict[str, Any]:
        raise TypeError("a DistributedOptimizer cannot be copied or pickled; save its state_dict()")


def pull(model: nn.Module, client: Client, *, newer_than: int | None = None) -> int:
    """Fill `model` with the job's weights and buffers, without joining. Returns their version.

    Its embeddings read through `client` from then on. `newer_than` waits for a later version.
    """
    mirror = _mirror_of(model)
    specs = {entry.name: entry.spec() for entry in mirror.entries}
    adapters.require_same(specs, adapters.held_specs(client))
    adapters.note_ties(client, mirror.ties)
    for lookup in mirror.lookups:
        lookup._read_from(client)
    pulled = mirror.fill(
        mirror.entries, lambda out: client.get_params(out=out, newer_than=newer_than)
    )
    if binding := _bindings.get(client):
        binding.note_pull(mirror.entries)
    return pulled.version


def _mirror_of(model: nn.Module) -> Mirror:
    if not isinstance(model, nn.Module):
        raise InvalidArgumentError(f"model must be an nn.Module, not {type(model).__name__}")
    return Mirror(model)
