"""Several replicas in one trainer: split the batch, sum their gradients, push once."""

import operator
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, Self

from pserver_proto.errors import InvalidArgumentError, StateError
from pserver_proto.machine.resources import usable_cores
from trainer_client.cluster.losses import warn
from trainer_client.parallel.batches import Batch, Part
from trainer_client.parallel.replicas import Gradients, Replicas, replicas_for


class ParallelExecutor:
    """Runs `function` on parts of each batch, on CPU threads or with `use_cuda` one GPU each.

    With a Client that has joined its job, `function(params, *part)` returns the part's mean loss
    and its gradients by name. With a DistributedOptimizer, `function(model, *part)` returns the
    mean loss as a tensor. `replicas` defaults to the number of cores, or of GPUs.
    """

    def __init__(
        self,
        trainer: Any,
        function: Callable[..., Any],
        *,
        replicas: int | None = None,
        use_cuda: bool = False,
    ) -> None:
        kind = replicas_for(trainer)
        if not callable(function):
            raise InvalidArgumentError(f"function must be callable, not {type(function).__name__}")
        if replicas is None:
            replicas = kind.count_gpus() if use_cuda else usable_cores()
        elif not hasattr(replicas, "__index__") or replicas < 1:
            raise InvalidArgumentError(f"replicas must be a whole number from 1, not {replicas!r}")
        self._count = operator.index(replicas)
        self._replicas: Replicas = kind(trainer, function, self._count, use_cuda)
        self._pool: ThreadPoolExecutor | None = ThreadPoolExecutor(self._count, "pserver-replica")
        self._lock = threading.Lock()
        self._has_warned = False
        self.timings: dict[str, float] = {}
        """Seconds that the last step spent in "split", "compute", "reduce" and "update"."""

    @property
    def params(self) -> Any:
        """The weights after the last step: a Client's Params, or the optimizer's model."""
        return self._replicas.params

    def step(self, *batch: Any) -> float:
        """Train on one batch, and return its mean loss. Its arrays are cut along their first axis.

        If a replica raises, so does this, with nothing pushed. An empty batch takes part in the
        round with weight 0, and its loss is NaN.
        """
        with self._lock:
            if self._pool is None:
                raise StateError("the executor is closed")
            started = time.perf_counter()
            parts = self._split(Batch(batch))
            rows = sum(part.rows for part in parts)
            self._replicas.prepare()
            tree = _Tree(len(parts), self._replicas.add)
            split = time.perf_counter()
            futures = [
                self._pool.submit(self._run, tree, replica, part, part.rows / rows)
                for replica, part in enumerate(parts)
            ]
            try:
                results = [future.result() for future in futures]
            finally:
                wait(futures)  # no replica may still be reading when the weights next change
            computed = max((finished for _, finished in results), default=split)
            reduced = time.perf_counter()
            self._replicas.update(tree.total, rows)
            self.timings = {
                "split": split - started,
                "compute": computed - split,
                "reduce": reduced - computed,
                "update": time.perf_counter() - reduced,
            }
            return sum(loss for loss, _ in results) if rows else float("nan")

    def _split(self, batch: Batch) -> list[Part]:
        """An ambiguous batch stays in one part, which is right whichever way it was meant."""
        if min(self._count, batch.rows) < 2 or (value := batch.ambiguous()) is None:
            return batch.split(self._count)
        if not self._has_warned:
            warn(
                f"a batch of {batch.rows} rows has a {type(value).__name__} that may hold an item "
                "for each row or be a constant, so one replica takes such batches whole. Pass rows "
                "as lists or arrays, and bind a constant to the function, as with partial()"
            )
            self._has_warned = True
        return batch.split(1)

    def _run(self, tree: "_Tree", replica: int, part: Part, share: float) -> tuple[float, float]:
        """Returns the replica's share of the loss, and when it had its gradients."""
        try:
            loss, grads = self._replicas.compute(replica, part, share)
        except Exception as error:
            error.add_note(f"pserver: raised in replica {replica}; nothing was pushed")
            raise
        finished = time.perf_counter()
        tree.offer(replica, grads)
        return loss * share, finished

    def close(self) -> None:
        """End the threads. The client or optimizer stays open."""
        with self._lock:
            pool, self._pool = self._pool, None
        if pool:
            pool.shutdown()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class _Tree:
    """Sums gradients in pairs. The later replica of a pair does the adding, so no thread waits.

    The pairs are fixed, so the rounding does not depend on who finishes first.
    """

    def __init__(self, leaves: int, add: Callable[[Any, Any], Any]) -> None:
        self.total: Gradients = {}
        self._leaves, self._add = leaves, add
        self._waiting: dict[tuple[int, int], Gradients] = {}  # by the width and index of a pair
        self._lock = threading.Lock()

    def offer(self, index: int, grads: Gradients) -> None:
        width = self._leaves
        while width > 1:
            if index ^ 1 < width:
                with self._lock:
                    other = self._waiting.pop((width, index // 2), None)
                    if other is None:
                        self._waiting[width, index // 2] = grads
                        return
                grads = self._merge(other, grads) if index % 2 else self._merge(grads, other)
            index, width = index // 2, (width + 1) // 2
        self.total = grads

    def _merge(self, left: Gradients, right: Gradients) -> Gradients:
        for name, grad in right.items():
            left[name] = self._add(left[name], grad) if name in left else grad
        return left
