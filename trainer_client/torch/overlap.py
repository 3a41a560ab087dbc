"""The hooks that hand gradients to the client as backward finishes them."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from trainer_client import adapters
from trainer_client.client import SettingsByName
from trainer_client.operations.forecast import Forecast
from trainer_client.torch.binding import ModelBinding
from trainer_client.torch.gpu_copies import Downloads
from trainer_client.torch.mirror import Entry
from trainer_client.torch.tensors import never_compiled


class Overlap:
    """`read_settings` gives the settings that a step would push just now."""

    def __init__(self, binding: ModelBinding, read_settings: Callable[[], SettingsByName]) -> None:
        self.forecast = Forecast()
        self.pauses = 0  # open no_sync blocks
        self._binding, self._read_settings = binding, read_settings
        self._hooks: dict[str, RemovableHandle] = {}
        self._downloads = Downloads()  # of the early push under way
        self.prepare()

    def prepare(self) -> None:
        """For the next backward pass. A parameter that was frozen could take no hook till now."""
        self._downloads = Downloads()  # the last one would keep its gradients on the GPU
        if not self.forecast.is_on:
            self.close()
            return
        for entry in self._binding.trained:
            if entry.name not in self._hooks and entry.tensor.requires_grad:
                hook = partial(_on_gradient, weakref.ref(self), entry.name)
                tensor: Any = entry.tensor  # torch gives this method no types
                self._hooks[entry.name] = tensor.register_post_accumulate_grad_hook(hook)

    def close(self) -> None:
        self.forecast.is_on, self._downloads = False, Downloads()
        while self._hooks:
            self._hooks.popitem()[1].remove()

    def take(self, name: str, gradient: torch.Tensor) -> None:
        forecast, binding = self.forecast, self._binding
        if self.pauses or not forecast.is_on or adapters.is_closed(binding.client):
            return
        is_first, forecast.finished[name] = not forecast.finished, None
        if is_first and forecast.last and not (forecast.early or binding.is_behind):
            binding.send_edits(_is_often_edited)  # the push takes the lanes from here on
            binding.send_carried(_is_often_edited)
            self._downloads = Downloads()
            adapters.begin_early(binding.client, forecast, self._read_settings())
        if forecast.early and not forecast.early.redone:
            for arrived in self._downloads.add(name, gradient).items():
                adapters.offer_early(binding.client, forecast.early, *arrived)


def _is_often_edited(entry: Entry) -> bool:
    """The step searches the others. A first edit that it finds costs one redo."""
    return entry.was_edited and not entry.is_frozen


@never_compiled
def _on_gradient(overlap: "weakref.ref[Overlap]", name: str, tensor: torch.Tensor) -> None:
    """A model may outlive its optimizer, and must not keep that in the job."""
    if (alive := overlap()) and tensor.grad is not None:
        alive.take(name, tensor.grad)
