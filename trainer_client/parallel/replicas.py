"""What ParallelExecutor asks of its replicas, and the replicas of a function on arrays."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import numpy as np

from pserver_proto.errors import InvalidArgumentError, UnknownNameError, unknown_parameter
from pserver_proto.model.tensors import FLOAT32, HALVES
from trainer_client import adapters
from trainer_client.arrays.conversion import as_array
from trainer_client.client import Client
from trainer_client.parallel.batches import Part
from trainer_client.rows import Rows, as_rows

Gradients = dict[str, Any]


class Replicas(Protocol):
    """`compute` and `add` are called from the replicas' threads."""

    params: Any

    def prepare(self) -> None:
        """Bring every replica up to date."""

    def compute(self, replica: int, part: Part, share: float) -> tuple[float, Gradients]:
        """The mean loss, and its gradients times `share` in memory that `add` may overwrite."""

    def add(self, first: Any, second: Any) -> Any: ...

    def update(self, grads: Gradients, weight: float) -> None: ...


def require_gpus(count: int, available: int) -> int:
    if not 0 < count <= available:
        raise InvalidArgumentError(
            f"use_cuda needs a GPU for each replica, and found {available} for {max(count, 1)}"
        )
    return available


class ArrayReplicas:
    """CPU replicas share one copy of the weights. With `use_cuda` each GPU has a copy, in CuPy."""

    def __init__(
        self, client: Client, function: Callable[..., Any], count: int, use_cuda: bool
    ) -> None:
        self._cupy = _import_cupy() if use_cuda else None
        if use_cuda:
            require_gpus(count, self.count_gpus())
        self._client, self._function = client, function
        self._specs = adapters.held_specs(client)
        self._changes_seen = adapters.weight_changes(client)
        self.params = client.get_params()
        self._shared = {name: array.view() for name, array in self.params.items()}
        for view in self._shared.values():
            view.flags.writeable = False

    @staticmethod
    def count_gpus() -> int:
        runtime = _import_cupy().cuda.runtime
        try:
            return int(runtime.getDeviceCount())
        except runtime.CUDARuntimeError:
            return 0

    def prepare(self) -> None:
        """Pull, if the client has changed the weights since the last step."""
        if (changes := adapters.weight_changes(self._client)) != self._changes_seen:
            self._client.get_params(out=self.params)
            self._changes_seen = changes

    def compute(self, replica: int, part: Part, share: float) -> tuple[float, Gradients]:
        with self._cupy.cuda.Device(replica) if self._cupy else contextlib.nullcontext():
            params = {name: self._to_device(array) for name, array in self._shared.items()}
            result = self._function(params, *part.arguments(self._to_device))
            is_pair = isinstance(result, tuple) and len(result) == 2
            if not (is_pair and isinstance(result[1], Mapping)):
                raise InvalidArgumentError(
                    "the function must return (loss, gradients by name), "
                    f"not {type(result).__name__}"
                )
            loss, grads = result
            return float(loss), {name: self._scale(name, g, share) for name, g in grads.items()}

    def _to_device(self, array: Any) -> Any:
        return self._cupy.asarray(array) if self._cupy and not isinstance(array, list) else array

    def _scale(self, name: str, grad: Any, share: float) -> Any:
        """A scaled copy, since the function may return one array twice, or use it again."""
        if isinstance(grad, Rows):
            return self._scale_rows(name, grad, share)
        if name not in self._specs:
            raise unknown_parameter(name)
        spec, xp = self._specs[name], self._cupy or np
        grad = (
            xp.asarray(grad) if self._cupy else as_array(grad, f"the gradient of parameter {name}")
        )
        spec.check_shape(grad.shape, "gradient")  # or adding could broadcast it
        if not (spec.optimizer and spec.optimizer.averages):
            return grad.copy()
        return xp.multiply(grad, share, dtype=FLOAT32 if spec.dtype in HALVES else spec.dtype)

    def _scale_rows(self, name: str, rows: Rows, share: float) -> Rows:
        if (table := adapters.held_table(self._client, name)) is None:
            raise UnknownNameError(f"table: {name} does not exist")
        ids, values = as_rows(rows.ids, rows.values, table, "gradient")
        averages = table.optimizer and table.optimizer.averages
        return Rows(ids.copy(), values * np.float32(share if averages else 1))

    def add(self, first: Any, second: Any) -> Any:
        if isinstance(first, Rows):
            return Rows(*map(np.concatenate, zip(first, second, strict=True)))
        with first.device if self._cupy else contextlib.nullcontext():
            first += self._cupy.asarray(second) if self._cupy else second
        return first

    def update(self, grads: Gradients, weight: float) -> None:
        self._client.step(grads, out=self.params, weight=weight)
        self._changes_seen += 1


# Each framework's adapter adds its own, so that this package imports no framework.
REPLICAS_BY_TRAINER: dict[type, type[Replicas]] = {Client: ArrayReplicas}


def replicas_for(trainer: Any) -> Any:
    for trainer_type, kind in REPLICAS_BY_TRAINER.items():
        if isinstance(trainer, trainer_type):
            return kind
    raise InvalidArgumentError(
        f"trainer must be a Client or a DistributedOptimizer, not {type(trainer).__name__}"
    )


def _import_cupy() -> Any:
    try:
        import cupy
    except ImportError:
        raise InvalidArgumentError(
            "use_cuda needs CuPy: install the extra cuda12 or cuda13, whichever fits the driver"
        ) from None
    return cupy
