"""The replicas of a torch model, for ParallelExecutor."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from pserver_proto.errors import InvalidArgumentError
from trainer_client.parallel.replicas import Batch, Gradients, map_arrays, require_gpus
from trainer_client.torch.embeddings import Lookup
from trainer_client.torch.handle import Handle
from trainer_client.torch.optimizer import DistributedOptimizer


class ModelReplicas:
    """Replica 0 is the model itself. The others share its parameters, or on GPUs copy them.

    Each has its own buffers, and only changes to those of replica 0 are kept.
    """

    def __init__(
        self, optimizer: DistributedOptimizer, loss: Callable[..., Any], count: int, use_cuda: bool
    ) -> None:
        self._optimizer, self._loss, self._use_cuda = optimizer, loss, use_cuda
        self.params = model = optimizer._model
        self._devices = _gpus_from(model, count) if use_cuda else [torch.device("cpu")] * count
        if not use_cuda and not all(tensor.is_cpu for tensor in model.parameters()):
            raise InvalidArgumentError("the model is not on the CPU: pass use_cuda=True")
        lookups = [module for module in model.modules() if isinstance(module, Lookup)]
        self._models = [model, *(_replicate(model, lookups, d) for d in self._devices[1:])]

    @staticmethod
    def count_gpus() -> int:
        return torch.cuda.device_count()

    def prepare(self) -> None:
        self._optimizer.zero_grad()
        model, *others = self._models
        for replica in others:
            for own, original in zip(replica.modules(), model.modules(), strict=True):
                own.training = original.training  # a scripted module keeps it outside vars
                vars(own).update(_settings(original))
            for mine, theirs in zip(_tensors(replica), _tensors(model), strict=True):
                if mine is not theirs:
                    mine.requires_grad_(theirs.requires_grad).detach().copy_(theirs.detach())

    def compute(self, replica: int, part: Batch, share: float) -> tuple[float, Gradients]:
        model, device = self._models[replica], self._devices[replica]
        trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
        part = map_arrays(lambda a: a.to(device) if torch.is_tensor(a) else a, part)
        with torch.cuda.device(device if self._use_cuda else -1):
            loss = self._loss(model, *part)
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
        for name, tensor in self.params.named_parameters():
            if name in grads:
                tensor.grad = grads[name].to(tensor.device)
        self._optimizer.step(weight=weight)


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
    plain = (int, float, str)
    return {name: value for name, value in vars(module).items() if isinstance(value, plain)}


def _tensors(model: nn.Module) -> list[torch.Tensor]:
    return [*model.parameters(), *model.buffers()]


def _replicate(model: nn.Module, lookups: list[Lookup], device: torch.device) -> nn.Module:
    """A copy of the model on `device`. deepcopy uses what is in `memo` in place of copying it."""
    memo: dict[int, Any] = {id(lookup): lookup for lookup in lookups}
    for tensor in model.parameters():
        moved = nn.Parameter(tensor.detach().to(device), tensor.requires_grad)
        memo[id(tensor)] = tensor if tensor.device == device else moved
    memo |= {id(buffer): buffer.detach().to(device, copy=True) for buffer in model.buffers()}
    return copy.deepcopy(model, memo)


def _gpus_from(model: nn.Module, count: int) -> list[torch.device]:
    """`count` GPUs, starting with the model's."""
    available = require_gpus(count, torch.cuda.device_count())
    home = next(model.parameters()).device
    if home.type != "cuda":
        raise InvalidArgumentError("use_cuda needs the model on a GPU: call model.cuda() first")
    return [torch.device("cuda", (home.index + step) % available) for step in range(count)]
