"""What every contender trains, and the float64 reference that it must match.

Values repeat with a prime period along the flattened model. So a reference for one period checks
every weight, and a misplaced block still shows.
"""

import math
from dataclasses import dataclass

import ml_dtypes  # noqa: F401  (teaches NumPy the name "bfloat16")
import numpy as np

LR, BETAS, EPS = 1e-3, (0.9, 0.999), 0.1  # with a small ε, Adam would hide a gradient's scale
ROWS, DIM, BATCH, ROW_LR, ROW_EPS = 1_000_000, 64, 4096, 0.1, 1e-10
_PERIOD = 10_007


def _resnet50_shapes():
    shapes, channels = [(64, 3, 7, 7), (64,), (64,)], 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            layers = [(width, channels, 1, 1), (width, width, 3, 3), (4 * width, width, 1, 1)]
            layers += [(4 * width, channels, 1, 1)] * (block == 0)
            for layer in layers:
                shapes += [layer, layer[:1], layer[:1]]
            channels = 4 * width
    return [*shapes, (1000, 2048), (1000,)]


@dataclass(frozen=True)
class Workload:
    shapes: list  # empty for the embedding table
    steps: int  # timed in each turn,
    warm_up: int  # after so many that are not
    turns: int = 5

    @property
    def size(self):
        return sum(map(math.prod, self.shapes))

    @property
    def total_steps(self):
        return self.turns * (self.warm_up + self.steps)


WORKLOADS = {
    "big": Workload([(4 << 20,)] * 4, 8, 2),
    "resnet50": Workload(_resnet50_shapes(), 6, 2),
    "small": Workload([(1024,)] * 200, 60, 10),
    "tiny": Workload([(16,)], 300, 50),
    "sparse": Workload([], 50, 10),
    # For the scaling figures and the capped link.
    "big/10": Workload([((4 << 20) // 10,)] * 4, 80, 20),
    "small*10": Workload([(1024,)] * 2000, 15, 3),
    "big, capped": Workload([(4 << 20,)] * 4, 3, 1),
    "first step": Workload([(16,)], 1, 0, turns=1),
}


def _pattern(*seed):
    return np.random.default_rng(seed).standard_normal(_PERIOD, np.float32)


def _runs(arrays, pattern):
    """Pairs each stretch of the arrays, end to end, with the pattern's values for it."""
    tiled, start = np.tile(pattern, 17), 0
    for array in arrays:
        for first in range(0, array.size, 16 * _PERIOD):
            run = array.reshape(-1)[first : first + 16 * _PERIOD]
            yield run, tiled[start % _PERIOD :][: len(run)]
            start += len(run)


def _cut(pattern, shapes):
    arrays = [np.empty(shape, np.float32) for shape in shapes]
    for run, values in _runs(arrays, pattern):
        run[:] = values
    return arrays


def initial_weights(shapes):
    return _cut(_pattern(0) / 8, shapes)


def gradients(shapes, trainer):
    """Two sets, for even and odd steps."""
    return [_cut(_pattern(1, trainer, parity), shapes) for parity in range(2)]


def check_weights(arrays, workload, trainers, compression=None):
    """Raise unless `arrays`, end to end, are what Adam makes of the trainers' mean gradient."""

    def rounded(values):
        return values.astype(compression or np.float32).astype(np.float64)

    start = (_pattern(0) / 8).astype(np.float64)
    means = [np.mean([rounded(_pattern(1, t, p)) for t in range(trainers)], axis=0) for p in (0, 1)]
    weights, m, v = start.copy(), 0, 0
    for step in range(1, workload.total_steps + 1):
        g = means[(step - 1) % 2]
        m, v = BETAS[0] * m + (1 - BETAS[0]) * g, BETAS[1] * v + (1 - BETAS[1]) * g * g
        weights -= LR * m / (1 - BETAS[0] ** step) / (np.sqrt(v / (1 - BETAS[1] ** step)) + EPS)
    assert sum(array.size for array in arrays) == workload.size
    error = np.max([np.abs(run - values).max() for run, values in _runs(arrays, weights)])
    if not error < max(2e-6, 5e-8 * workload.total_steps):  # what float32's rounding may add up to
        raise AssertionError(f"a weight is {error:.3g} from the reference")


def row_batches(workload, trainer, trainers):
    """Distinct ids for each step. Trainers share none, so an async run has one right result."""
    rng = np.random.default_rng([2, trainer])
    own = rng.permutation(np.random.default_rng(3).permutation(ROWS)[trainer::trainers])
    return [rng.choice(own, BATCH, replace=False) for _ in range(workload.total_steps)]


def row_gradient():
    return np.resize(_pattern(4), (BATCH, DIM)).copy()


def check_rows(read_rows, batches):
    """Raise unless `read_rows(ids)` gives what Adagrad makes of rows that began as ones."""
    ids, gradient = np.unique(np.concatenate(batches)), row_gradient().astype(np.float64)
    error = 0
    for some in np.array_split(ids, 16):  # which bounds the memory
        rows, sums = np.ones((len(some), DIM)), np.zeros((len(some), DIM))
        for batch in batches:
            hits = (batch >= some[0]) & (batch <= some[-1])
            at = np.searchsorted(some, batch[hits])
            sums[at] += gradient[hits] ** 2
            rows[at] -= ROW_LR * gradient[hits] / (np.sqrt(sums[at]) + ROW_EPS)
        error = np.maximum(error, np.abs(read_rows(some) - rows).max())
    if not error < 1e-4 * ROW_LR:
        raise AssertionError(f"a row is {error:.3g} from the reference")
