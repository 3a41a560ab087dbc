"""Which of the batches that a loop has fetched its next step trains on."""

from collections import Counter
from collections.abc import Iterable

import torch
from torch.utils.hooks import RemovableHandle


class LookAhead:
    """Some loops fetch a batch before they step on the last one, as Accelerate's loaders do.

    From outside, the first step of such a loop looks like accumulation. So until two steps of one
    `for` have shown how far it looks ahead, a step takes one batch for each backward pass.
    """

    def __init__(self, ahead: int | None) -> None:
        self._ahead = self._given = ahead
        self.has_drained = False  # the last step came after the end of all loops
        self._stride = 1  # how many batches the last step took
        self._previous: tuple[int, int] | None = None  # how many it had, and how many it left
        self._backwards: Counter[int] = Counter()  # since the last step, by parameter
        self._hooks: list[RemovableHandle] = []

    def begin_loop(self, parameters: Iterable[torch.Tensor]) -> None:
        self._previous, self.has_drained = None, False
        if self._ahead is None and not self._hooks:
            self._hooks = [
                parameter.register_post_accumulate_grad_hook(self._count)  # type: ignore[no-untyped-call]
                for parameter in parameters
                if parameter.requires_grad
            ]

    def _count(self, parameter: torch.Tensor) -> None:
        self._backwards[id(parameter)] += 1

    def forget(self) -> None:
        """Batches that a loop has skipped, as one that resumes does, were taken for look-ahead."""
        self._ahead = self._given

    def stop(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self._hooks = []
        self._backwards.clear()

    def take(self, fetched: int, new: int, *, has_more: bool) -> int:
        """How many of the `fetched` batches a step takes. `new` have come since the last step."""
        backwards = max(self._backwards.values(), default=0)
        self._backwards.clear()
        if self._ahead is None and self._previous and new and has_more:
            had, left = self._previous
            self._ahead = left if backwards == new else max(0, had - new)
            self.stop()
        if self._ahead is None:
            taken = min(fetched, backwards or fetched)
            if new:
                self._previous = (fetched, fetched - taken) if has_more else None
        elif has_more:
            taken = max(0, fetched - self._ahead)
        else:
            taken = min(fetched, self._stride) if self._ahead else fetched
        self._stride, self.has_drained = taken or self._stride, not has_more
        return taken
