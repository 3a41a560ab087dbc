"""The parameter that stands for a table, so that torch's tools reach the gradients of its rows."""

import functools
import importlib
import math
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from pserver_proto.errors import StateError
from pserver_proto.model.tensors import FLOAT32, Array, all_finite
from trainer_client.cluster.losses import PServerWarning
from trainer_client.rows import Rows
from trainer_client.torch.tensors import to_array

_UNIT = 2.0**-40  # too small to count in any norm
_TAKEN = 2.0**20  # in units: what torch.autograd.grad gives
_VALUE = 2.0**-60  # too small to count in any loss, but unlike 0 it shows in a penalty's gradient
_lock = threading.Lock()  # replicas run backward at the same time
_accumulates = ContextVar("accumulates", default=False)
_autograd_grad: Any = torch.Tensor.grad


class Handle(nn.Parameter):
    """Keeps the rows' gradients. Its `.grad` is _UNIT while there are some, or NaN on overflow.

    If Python code scales `.grad` (zero_grad, a GradScaler, clipping), the rows' gradients get the
    same factor. Autograd and DDP see a separate gradient, so that DDP's mean is not taken for such
    a factor. That gradient is 0, or NaN after an overflow, which DDP thus spreads to all ranks.

    torch.autograd.grad changes no `.grad`, so its rows wait until its result is put there.
    """

    _table = ""
    _gauge: torch.Tensor | None = None
    _pending: tuple[Rows, ...] = ()
    _taken: tuple[tuple[int, list[Rows]], ...] = ()  # by the last two calls of autograd.grad

    def _stand_for(self, table: str) -> None:
        if self.is_meta:
            raise StateError(
                f"the parameter of table {table} is on the meta device; call the model's to_empty "
                "before you make its optimizer"
            )
        self._table = table
        self.data.fill_(_VALUE)

    @property
    def grad(self) -> torch.Tensor | None:
        self._read_autograd()
        if self._gauge is None and self._pending:  # it is made only when someone looks
            self._gauge = torch.from_numpy(np.array([_UNIT], FLOAT32))  # quicker than torch.full
            self._gauge = self._gauge if self.is_cpu else self._gauge.to(self.device)
        return self._gauge

    @grad.setter
    def grad(self, value: torch.Tensor | None) -> None:
        _autograd_grad.__set__(self, None)
        if value is None:
            self._gauge, self._pending = None, ()
        elif self._taken:
            self._gradients()  # forgets those that were zeroed in place
            self._gauge = value
            self._gradients()
        else:
            self._gauge = value

    def _read_autograd(self) -> None:
        if (news := _autograd_grad.__get__(self)) is not None:
            _autograd_grad.__set__(self, None)
            if math.isnan(value := news.item()):
                self._gauge = news.detach().float().clone()
            elif value and self._table:
                _warn_of_direct_use(self._table)

    def track(self, ids: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        """`rows`, as a tensor whose gradient comes here."""
        return track([to_array(rows)], [RowPath(self, to_array(ids), None)])[0]

    def gradients(self) -> tuple[Rows, ...]:
        """One for each lookup since the gradients were last cleared."""
        return tuple(Rows(*map(torch.from_numpy, rows)) for rows in self._gradients())

    def _gradients(self) -> tuple[Rows, ...]:
        self._read_autograd()
        if self._gauge is None:
            return self._pending
        factor = self._gauge.item() / _UNIT
        # A scaled result of autograd.grad may have any size, so only shrinking counts as scaling.
        if self._taken and factor and (not self._pending or factor < 0 or factor > 1):
            self._pending, factor = self._assigned(factor), factor / _TAKEN
            self._reset_gauge()
        if factor == 0:
            self._pending = ()
        elif factor != 1:
            with np.errstate(all="ignore"):
                self._pending = tuple(Rows(ids, values * factor) for ids, values in self._pending)
            self._reset_gauge()
        return self._pending

    def _assigned(self, factor: float) -> tuple[Rows, ...]:
        taken, self._taken = self._taken, ()
        if len(taken) > 1 or (self._pending and factor != _TAKEN):
            self._gauge, self._pending = None, ()
            raise StateError(
                f"the gradient of table {self._table} mixes a result of torch.autograd.grad with "
                "other gradients, or one of several results; a table can take just one, after "
                "zero_grad. Use backward instead"
            )
        return tuple(taken[0][1])

    def _end_step(self) -> None:
        self._taken = ()

    def _accumulate(self, rows: Rows, has_group: bool) -> torch.Tensor | None:
        """For `backward`. Returns autograd's gradient, which only its hooks and DDP need."""
        with _lock:
            self._pending = (*self._gradients(), rows)
            self._reset_gauge()
        if not all_finite(rows.values.ravel()):
            return torch.full_like(self, math.nan)
        is_observed = has_group or self._backward_hooks or self._post_accumulate_grad_hooks
        return torch.zeros_like(self) if is_observed else None

    def _set_aside(self, rows: Rows, call: int) -> torch.Tensor:
        """For a `call` of torch.autograd.grad. Returns this lookup's part of the result."""
        with _lock:
            if is_first := not self._taken or self._taken[-1][0] != call:
                self._taken = (*self._taken[-1:], (call, []))
            self._taken[-1][1].append(rows)
        is_finite = all_finite(rows.values.reshape(-1))
        return torch.full_like(self, is_first * _TAKEN * _UNIT if is_finite else math.nan)

    def _reset_gauge(self) -> None:
        if (gauge := self._gauge) is None or not math.isfinite(gauge.item()):
            return
        if gauge.dtype == torch.float32:
            gauge.detach().fill_(_UNIT)
        else:  # a half type cannot hold it
            self._gauge = None

    def __reduce_ex__(self, protocol: Any) -> Any:
        return Handle, (self.data, self.requires_grad)


def _warn_of_direct_use(table: str) -> None:
    warnings.warn(
        f"the loss has a term over the parameter of table {table}, such as a penalty on all of "
        "model.parameters(), but that parameter only stands for the table, and the term reaches no "
        "row. Use weight_decay, or penalise the rows that the module returns",
        PServerWarning,
        stacklevel=1,
    )


class RowPath(NamedTuple):
    """From an output's gradient to the rows'."""

    handle: Handle
    distinct: Array
    numbers: Array | None  # see row_kernels. None if the output has a row for each distinct id


@contextmanager
def accumulating() -> Iterator[None]:
    """For the lookups inside it, torch.autograd.grad adds to the handles as `backward` does."""
    token = _accumulates.set(True)
    try:
        yield
    finally:
        _accumulates.reset(token)


def track(outputs: list[Array], paths: list[RowPath]) -> Sequence[torch.Tensor]:
    """The outputs, as tensors whose gradients reach the handles."""
    handles = [path.handle for path in paths]
    return _Track.apply(outputs, paths, *handles) if paths else ()  # type: ignore[no-untyped-call]


class _Track(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, outputs: list[Array], paths: list[RowPath], *_: Handle) -> Any:
        ctx.paths, ctx.accumulates = paths, _accumulates.get()
        ctx.set_materialize_grads(False)  # a table whose output is unused gets no gradient
        return tuple(map(torch.from_numpy, outputs))

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> Any:
        has_group = torch.distributed.is_available() and torch.distributed.is_initialized()
        results: list[torch.Tensor | None] = [None] * len(grads)
        for k, (path, (node, _), grad) in enumerate(
            zip(ctx.paths, ctx.next_functions, grads, strict=True)
        ):
            if grad is None:
                continue
            try:
                is_wanted = ctx.accumulates or torch._C._will_engine_execute_node(node)
            except RuntimeError:  # for a leaf whose gradient torch.autograd.grad is to return
                call = torch._C._current_graph_task_id()
                results[k] = path.handle._set_aside(_rows(path, grad), call)
                continue
            if is_wanted:
                results[k] = path.handle._accumulate(_rows(path, grad), has_group)
        return None, None, *results


def _rows(path: RowPath, grad: torch.Tensor) -> Rows:
    values = to_array(grad) if grad.requires_grad else grad.numpy()
    if path.numbers is None:
        return Rows(path.distinct, np.ascontiguousarray(values))
    sums = np.empty((len(path.distinct), values.shape[-1]), FLOAT32)
    values = values.reshape(-1, sums.shape[1])
    if values.strides[1] != FLOAT32.itemsize:
        values = values.copy()
    kernels().add_up(values, path.numbers, sums)
    return Rows(path.distinct, sums)


@functools.cache
def kernels() -> Any:
    """They are loaded for the first lookup, since Numba is slow to import."""
    return importlib.import_module("trainer_client.torch.row_kernels")
