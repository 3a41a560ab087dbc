"""A part: one of the torch optimizers that were wrapped, with the tensors that it trains."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from pserver_optimizers import Optimizer
from pserver_proto.errors import InvalidArgumentError
from trainer_client.torch.embeddings import Lookup, gather_gradients
from trainer_client.torch.mirror import Entry, Mirror
from trainer_client.torch.rules import Group

StateDict = dict[str, Any]


class Part(ABC):
    """Its tensors are those that the optimizer's groups had at the start."""

    def __init__(self, mirror: Mirror, optimizer: torch.optim.Optimizer) -> None:
        self.optimizer = optimizer
        self.grad_norm: float | None = None  # of its last step
        self.rules: dict[str, Optimizer] = {}  # for each parameter that the server trains
        self.table_rules: dict[Lookup, Optimizer] = {}
        entries = {id(entry.tensor): entry for entry in mirror.entries}
        lookups = {id(lookup.handle): lookup for lookup in mirror.lookups}
        self._of_model = {key: named.name for key, named in (entries | lookups).items()}
        self.names: dict[torch.Tensor, str] = {}
        for number, group in enumerate(optimizer.param_groups):
            for tensor in group["params"]:
                if id(tensor) not in self._of_model:
                    raise InvalidArgumentError(
                        f"group {number} of the optimizer has a tensor of shape "
                        f"{tuple(tensor.shape)} that is not in the model; "
                        "wrap a module that holds them all, such as an nn.ModuleDict"
                    )
                self.names[tensor] = self._of_model[id(tensor)]
        self.lookups: dict[torch.Tensor, Lookup] = {
            tensor: lookups[id(tensor)] for tensor in self.names if id(tensor) in lookups
        }
        self.dense: dict[torch.Tensor, Entry] = {
            tensor: entries[id(tensor)] for tensor in self.names if id(tensor) in entries
        }
        self.entries = list(self.dense.values())

    @abstractmethod
    def state_dict(self) -> StateDict: ...

    @abstractmethod
    def load_state_dict(self, saved: StateDict) -> None: ...

    def names_in(self, group: Group) -> list[str]:
        try:
            return [self.names[tensor] for tensor in group["params"]]
        except KeyError as error:
            raise InvalidArgumentError(
                f"add_param_group cannot add {self._of_model.get(id(error.args[0]), 'a tensor')}: "
                "a job's optimizers are fixed when it starts. Put the parameter in a group before "
                "wrapping, frozen by requires_grad_(False), and unfreeze it later"
            ) from None


def require_one_owner(mirror: Mirror, parts: Sequence[Part]) -> None:
    """Refuse a tensor that two parts train, and a table that was meant to train but is in none."""
    owners: dict[str, int] = {}
    for number, part in enumerate(parts):
        for name in part.names.values():
            if (first := owners.setdefault(name, number)) != number:
                raise InvalidArgumentError(
                    f"{name} is in optimizers {first} and {number}, but the server keeps one state "
                    "for it; leave it in one"
                )
    for lookup in mirror.lookups:
        is_owned = any(lookup.handle in part.names for part in parts)
        if lookup._own_rule and lookup.handle.requires_grad and not is_owned:
            raise InvalidArgumentError(
                f"table {lookup.name} has an optimizer of its own, but would not train, since "
                "its module's parameter is in no group. Put it in any, so that zero_grad "
                "reaches the rows, or freeze it by requires_grad_(False)"
            )


def clip_gradients(parts: Sequence[Part], max_norm: float, norm_type: float = 2.0) -> torch.Tensor:
    """Clip dense and row gradients together, and return their norm before."""
    counted = [g.coalesce().values() if g.is_sparse else g for g in _gradients(parts)]
    lookups = [lookup for part in parts for lookup in part.table_rules]
    counted += [torch.from_numpy(rows.values) for rows in gather_gradients(lookups).values()]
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
        scale_gradients(parts, factor)
    return total.detach().float()


def scale_gradients(parts: Sequence[Part], factor: float) -> None:
    """This scales the rows' gradients too, through their handles."""
    with torch.no_grad():
        for grad in _gradients(parts):
            grad.mul_(factor)


def _gradients(parts: Sequence[Part]) -> Iterator[torch.Tensor]:
    for part in parts:
        for group in part.optimizer.param_groups:
            yield from (p.grad for p in group["params"] if p.grad is not None)
