"""Several replicas in one trainer: split the batch, sum their gradients, push once."""

import operator
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, Self

from pserver_proto.errors import InvalidArgumentError, StateError
from pserver_proto.machine.resources import usable_cores
from trainer_client.parallel.replicas import Batch, Gradients, Replicas, map_arrays, replicas_for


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
            rows = _count_rows(batch)
            parts = _split(batch, rows, self._count)
            self._replicas.prepare()
            tree = _Tree(len(parts), self._replicas.add)
            split = time.perf_counter()
            futures = [
                self._pool.submit(self._run, tree, replica, part, size / rows)
                for replica, (part, size) in enumerate(parts)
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

    def _run(self, tree: "_Tree", replica: int, part: Batch, share: float) -> tuple[float, float]:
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


def _count_rows(batch: Batch) -> int:
    lengths: set[int] = set()
    map_arrays(lambda array: lengths.add(len(array)), batch)
    if len(lengths) != 1:
        found = f"have {' and '.join(map(str, sorted(lengths)))} rows" if lengths else "are missing"
        raise InvalidArgumentError(f"a batch is arrays of one length, but these {found}")
    return lengths.pop()


def _split(batch: Batch, rows: int, replicas: int) -> list[tuple[Batch, int]]:
    """Views of the batch, with their sizes, which differ by one at most. No part is empty."""
    size, longer = divmod(rows, replicas)
    parts, start = [], 0
    for replica in range(min(rows, replicas)):
        stop = start + size + (replica < longer)
        parts.append((map_arrays(operator.itemgetter(slice(start, stop)), batch), stop - start))
        start = stop
    return parts
