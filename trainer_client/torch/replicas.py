"""The replicas of a torch model, for ParallelExecutor."""

import copy
import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from pserver_proto.errors import InvalidArgumentError
from trainer_client.parallel.batches import Part
from trainer_client.parallel.replicas import Gradients, require_gpus
from trainer_client.torch.embeddings import Lookup
from trainer_client.torch.handle import Handle, accumulating
from trainer_client.torch.optimizer import DistributedOptimizer

_PLAIN = (int, float, str)
# The dicts in which every module keeps its parameters, buffers, children and hooks.
_REGISTRIES = frozenset(
    name for name, value in vars(nn.Module()).items() if isinstance(value, dict)
)


class ModelReplicas:
    """Replica 0 is the model itself. The others share its parameters, or on GPUs copy them.

    Each has its own buffers, and only changes to those of replica 0 are kept. They are copied
    again when the loop has changed what the model is made of, as by adding a hook.
    """

    def __init__(
        self, optimizer: DistributedOptimizer, loss: Callable[..., Any], count: int, use_cuda: bool
    ) -> None:
        self._optimizer, self._loss, self._use_cuda = optimizer, loss, use_cuda
        self.params = model = optimizer._model
        self._devices = _gpus_from(model, count) if use_cuda else [torch.device("cpu")] * count
        if not use_cuda and not all(tensor.is_cpu for tensor in model.parameters()):
            raise InvalidArgumentError("the model is not on the CPU: pass use_cuda=True")
        self._copy_model()

    def _copy_model(self) -> None:
        self._models = [self.params, *(_replicate(self.params, d) for d in self._devices[1:])]
        self._note_structure()

    def _note_structure(self) -> None:
        self._structure = _Structure(self.params) if len(self._models) > 1 else None

    @staticmethod
    def count_gpus() -> int:
        return torch.cuda.device_count()

    def prepare(self) -> None:
        self._optimizer.zero_grad()
        if self._structure and not self._structure.matches(_Structure(self.params)):
            self._copy_model()
        model, *others = self._models
        for replica in others:
            for own, original in zip(replica.modules(), model.modules(), strict=True):
                own.training = original.training  # a scripted module keeps it outside vars
                vars(own).update(_settings(original))
            for mine, theirs in zip(_tensors(replica), _tensors(model), strict=True):
                if mine is not theirs:
                    mine.requires_grad_(theirs.requires_grad).detach().copy_(theirs.detach())

    def compute(self, replica: int, part: Part, share: float) -> tuple[float, Gradients]:
        model, device = self._models[replica], self._devices[replica]
        trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
        arguments = part.arguments(lambda a: a.to(device) if torch.is_tensor(a) else a)
        with torch.cuda.device(device if self._use_cuda else -1), accumulating():
            loss = self._loss(model, *arguments)
            if not (is_tensor := torch.is_tensor(loss)) or loss.numel() != 1:
                found = f"shape {tuple(loss.shape)}" if is_tensor else type(loss).__name__
                raise InvalidArgumentError(f"the function must return one loss tensor, not {found}")
            # Not backward(): replicas would race to add into the shared parameters' .grad.
            grads = torch.autograd.grad(loss * share, list(trained.values()), allow_unused=True)
        # The rows' gradients are with their handles by now, which all replicas share.
        pairs = zip(trained.items(), grads, strict=True)
        return loss.item(), _unshared({n: g for (n, p), g in pairs if not isinstance(p, Handle)})

    def add(self, first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
        second = second.to(first.device)
        return second.add_(first) if first.is_sparse else first.add_(second)

    def update(self, grads: Gradients, weight: float) -> None:
        self._note_structure()  # each replica's forward pass has made its own changes
        for name, tensor in self.params.named_parameters():
            if name in grads:
                tensor.grad = grads[name].to(tensor.device)
                for hook in list((tensor._post_accumulate_grad_hooks or {}).values()):
                    with torch.no_grad():  # as in backward(), which never ran
                        hook(tensor)
        self._optimizer.step(weight=weight)


class _Structure:
    """What a model is made of, apart from what `prepare` copies at every step."""

    def __init__(self, model: nn.Module) -> None:
        self._objects: list[Any] = []
        self._versions: list[int] = []  # of tensors that are neither parameters nor buffers
        for module in model.modules():
            for name, value in vars(module).items():
                if name in _REGISTRIES and isinstance(value, dict):
                    self._objects += value.values()
                elif not isinstance(value, _PLAIN):
                    self._objects.append(value)
                    if isinstance(value, torch.Tensor) and not value.is_inference():
                        self._versions.append(value._version)

    def matches(self, other: "_Structure") -> bool:
        alike = len(self._objects) == len(other._objects) and self._versions == other._versions
        return alike and all(map(operator.is_, self._objects, other._objects))


def _unshared(grads: Mapping[str, torch.Tensor | None]) -> Gradients:
    """Give each gradient its own memory: autograd may return one twice, or an expanded one."""
    result, seen = {}, set()
    for name, grad in grads.items():
        if grad is not None:
            address = 0 if grad.is_sparse else grad.untyped_storage().data_ptr()
            alone = address and address not in seen and grad.is_contiguous()
            result[name] = grad if alone else grad.clone()
            seen.add(address)
    return result


def _settings(module: nn.Module) -> dict[str, Any]:
    """The plain values that a loop may change, such as a dropout rate."""
    return {name: value for name, value in vars(module).items() if isinstance(value, _PLAIN)}


def _tensors(model: nn.Module) -> list[torch.Tensor]:
    return [*model.parameters(), *model.buffers()]


def _replicate(model: nn.Module, device: torch.device) -> nn.Module:
    """A copy of the model on `device`. deepcopy uses what is in `memo` in place of copying it."""
    memo: dict[int, Any] = {
        id(module): module for module in model.modules() if isinstance(module, Lookup)
    }
    for value in tree_leaves([vars(module) for module in model.modules()]):
        if torch.is_tensor(value) and not value.is_leaf:  # such as a pruned weight
            memo[id(value)] = value.detach().to(device, copy=True)
    for tensor in model.parameters():
        moved = nn.Parameter(tensor.detach().to(device), tensor.requires_grad)
        memo[id(tensor)] = tensor if tensor.device == device else moved
    memo |= {id(buffer): buffer.detach().to(device, copy=True) for buffer in model.buffers()}
    try:
        return copy.deepcopy(model, memo)
    except (TypeError, RuntimeError) as error:
        raise InvalidArgumentError(
            f"each replica needs a copy of the model with its attributes and hooks, but: {error}. "
            "Keep that object out of the model, and make such a hook a plain function"
        ) from error


def _gpus_from(model: nn.Module, count: int) -> list[torch.device]:
    """`count` GPUs, starting with the model's."""
    available = require_gpus(count, torch.cuda.device_count())
    home = next(model.parameters()).device
    if home.type != "cuda":
        raise InvalidArgumentError("use_cuda needs the model on a GPU: call model.cuda() first")
    return [torch.device("cuda", (home.index + step) % available) for step in range(count)]
