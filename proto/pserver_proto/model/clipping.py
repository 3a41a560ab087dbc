"""Clipping by the 2-norm, whose sum of squares does not depend on how it is split over shards."""

import math
from collections.abc import Iterable

from pserver_proto.errors import InvalidArgumentError
from pserver_proto.model.tensors import FLOAT32, HALVES, Array


def check_max_norm(max_norm: float) -> float:
    if not max_norm > 0:
        raise InvalidArgumentError(f"max_grad_norm must be above 0, or None, not {max_norm}")
    return max_norm


def clip_factor(max_norm: float | None, norm: float | None) -> float:
    """As in torch.nn.utils.clip_grad_norm_."""
    if max_norm is None or norm is None or max_norm == math.inf:
        return 1.0
    return min(1.0, max_norm / (norm + 1e-6))


def squares(flat: Array, bounds: Array, scale: float = 1.0) -> list[float]:
    """The `exact_sum` of the squares of scale * flat, after summing each part in float64.

    The parts lie between neighbouring `bounds`, which are int64.
    """
    from pserver_proto.model import squaring  # only a job that clips loads Numba for this

    values = flat.astype(FLOAT32) if flat.dtype in HALVES else flat
    return exact_sum(squaring.sums_of_squares(values, bounds, scale).tolist())


def exact_sum(terms: Iterable[float]) -> list[float]:
    """A few numbers, the largest first, whose sum is exactly that of `terms`."""
    rest, parts = list(terms), []
    try:
        while part := math.fsum(rest):
            if not math.isfinite(part):
                return [math.inf]
            parts.append(part)
            rest.append(-part)
    except OverflowError:
        return [math.inf]
    return parts


def norm_of(terms: Iterable[float]) -> float:
    """From the results of `squares`, end to end."""
    return math.sqrt(next(iter(exact_sum(terms)), 0.0))
