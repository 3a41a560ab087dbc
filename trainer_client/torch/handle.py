"""The parameter that stands for a table, so that torch's tools reach the gradients of its rows."""

import math
import threading
from typing import Any

import torch
from torch import nn

from trainer_client.rows import Rows

_UNIT = 2.0**-40  # too small to count in any norm
_lock = threading.Lock()  # replicas run backward at the same time
_autograd_grad: Any = torch.Tensor.grad


class Handle(nn.Parameter):
    """Keeps the rows' gradients. Its `.grad` is _UNIT while there are some, or NaN on overflow.

    If Python code scales `.grad` (zero_grad, a GradScaler, clipping), the rows' gradients get the
    same factor. Autograd and DDP see a separate gradient, so that DDP's mean is not taken for such
    a factor. That gradient is 0, or NaN after an overflow, which DDP thus spreads to all ranks.
    """

    _gauge: torch.Tensor | None = None
    _pending: tuple[Rows, ...] = ()

    @property
    def grad(self) -> torch.Tensor | None:
        if (news := _autograd_grad.__get__(self)) is not None:
            _autograd_grad.__set__(self, None)
            if news.isnan().any():
                self._gauge = news.detach().float().clone()
        return self._gauge

    @grad.setter
    def grad(self, value: torch.Tensor | None) -> None:
        _autograd_grad.__set__(self, None)
        self._gauge = value

    def track(self, ids: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        """`rows`, as a tensor whose gradient comes here."""
        return _Track.apply(self, ids, rows)  # type: ignore[no-any-return,no-untyped-call]

    def gradients(self) -> tuple[Rows, ...]:
        """One for each lookup since the gradients were last cleared."""
        factor = 0.0 if self._gauge is None else self._gauge.item() / _UNIT
        if factor == 0:
            self._pending = ()
        elif factor != 1:
            self._pending = tuple(Rows(ids, values * factor) for ids, values in self._pending)
            self._reset_gauge()
        return self._pending

    def _accumulate(self, rows: Rows) -> None:
        with _lock:
            self._pending = (*self.gradients(), rows)
            self._reset_gauge()

    def _reset_gauge(self) -> None:
        if self._gauge is None or self._gauge.dtype != torch.float32:  # Module.to may cast it
            self._gauge = torch.full((1,), _UNIT, dtype=torch.float32, device=self.device)
        elif math.isfinite(self._gauge.item()):
            self._gauge.fill_(_UNIT)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return Handle, (self.data, self.requires_grad)


class _Track(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, handle: Handle, ids: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        ctx.handle, ctx.ids = handle, ids
        return rows.view_as(rows)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        ctx.handle._accumulate(Rows(ctx.ids, grad.detach()))
        return torch.full_like(ctx.handle, 0.0 if grad.isfinite().all() else math.nan), None, None
