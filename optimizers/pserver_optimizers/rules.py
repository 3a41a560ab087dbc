"""The update rules. Each `rule` is a function on scalars that reads like its equations."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pserver_optimizers.base import Descent, Optimizer
from pserver_optimizers.settings import Amount, Betas, Flag, Fraction, Steps
from pserver_optimizers.symbols import Names, Scalar, is_blank, is_zero, maximum, sign, sqrt, where

__all__ = [
    "SGD",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "DelayedNesterov",
    "Ftrl",
    "Lion",
    "NAdam",
    "RAdam",
    "RMSprop",
    "Sum",
]


@dataclass(frozen=True)
class Sum(Optimizer):
    """Adds what is pushed, and never averages. The only rule for integers."""

    averages = False

    def accepts(self, dtype: np.dtype[Any]) -> bool:
        return dtype.kind != "b"

    def rule(self, w: Scalar, g: Scalar, state: Names, c: Names) -> Scalar:
        return w + g


@dataclass(frozen=True)
class SGD(Descent):
    """torch.optim.SGD. A push may give it momentum at any time."""

    _: KW_ONLY
    momentum: Amount = 0.0
    dampening: Fraction = 0.0
    nesterov: Flag = False

    state_names = ("momentum_buffer",)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.nesterov and (not self.momentum or self.dampening):
            raise ValueError(
                "SGD's nesterov needs a momentum and no dampening, "
                f"not momentum={self.momentum} and dampening={self.dampening}"
            )

    def coefficients(self, count: int) -> dict[str, float]:
        rate, undamped = self.rate(count), 1 - self.dampening
        return {"rate": rate, "decay": self.decay, "momentum": self.momentum, "undamped": undamped}

    def rule(self, w: Scalar, g: Scalar, state: Names, c: Names) -> Scalar:
        g = self.regularized(w, g, c.decay)
        if self.momentum:
            # As in torch, the buffer's first value is the undamped gradient. An unused buffer is
            # +0.0, and later zeros are stored as -0.0, so checkpoints and rows need no flag.
            old = state.momentum_buffer
            new = where(is_blank(old), g, c.momentum * old + c.undamped * g)
            state.momentum_buffer = where(is_zero(new), -0.0, new)
            g = g + c.momentum * new if self.nesterov else new
        return w - c.rate * g

    def imported_state(self, state_name: str, values: NDArray[Any]) -> NDArray[Any]:
        has_begun = state_name == "momentum_buffer" and values.any()
        return np.where(values == 0, values.dtype.type(-0.0), values) if has_begun else values


@dataclass(frozen=True)
class Adagrad(Descent):
    """torch.optim.Adagrad, which is also Caffe's."""

    lr: Amount = 1e-2
    _: KW_ONLY
    lr_decay: Amount = 0.0
    initial_accumulator_value: Amount = 0.0
    eps: Amount = 1e-10

    state_names = ("sum",)

    def initial_value(self, state_name: str) -> float:
        return self.initial_accumulator_value

    def coefficients(self, count: int) -> dict[str, float]:
        rate = self.rate(count) / (1 + count * self.lr_decay)
        return {"rate": rate, "decay": self.decay, "eps": self.eps}

    def rule(self, w: Scalar, g: Scalar, state: Names, c: Names) -> Scalar:
        g = self.regularized(w, g, c.decay)
        state.sum += g * g
        return w - c.rate * g / (sqrt(state.sum) + c.eps)


@dataclass(frozen=True)
class RMSprop(Descent):
    """torch.optim.RMSprop. A push may give it momentum at any time."""

    lr: Amount = 1e-2
    _: KW_ONLY
    alpha: Fraction = 0.99
    eps: Amount = 1e-8
    momentum: Amount = 0.0
    centered: Flag = False

    @property
    def state_names(self) -> tuple[str, ...]:
        return ("square_avg", "momentum_buffer", *(["grad_avg"] if self.centered else []))

    def coefficients(self, count: int) -> dict[str, float]:
        return {
            "rate": self.rate(count),
            "decay": self.decay,
            "alpha": self.alpha,
            "mix": 1 - self.alpha,
            "eps": self.eps,
            "momentum": self.momentum,
        }

    def rule(self, w: Scalar, g: Scalar, state: Names, c: Names) -> Scalar:
        g = self.regularized(w, g, c.decay)
        variance = state.square_avg = c.alpha * state.square_avg + c.mix * g * g
        if self.centered:
            state.grad_avg += c.mix * (g - state.grad_avg)
            # Under a steady gradient, rounding can make the difference negative.
            variance = maximum(variance - state.grad_avg * state.grad_avg, 0)
        step = g / (sqrt(variance) + c.eps)
        if self.momentum:
            step = state.momentum_buffer = c.momentum * state.momentum_buffer + step
        return w - c.rate * step


@dataclass(frozen=True)
class Adadelta(Descent):
    """torch.optim.Adadelta."""

    lr: Amount = 1.0
    _: KW_ONLY
    rho: Fraction = 0.9
    eps: Amount = 1e-6

    state_names = ("square_avg", "acc_delta")

    def coefficients(self, count: int) -> dict[str, float]:
        rate, mix = self.rate(count), 1 - self.rho
        return {"rate": rate, "decay": self.decay, "rho": self.rho, "mix": mix, "eps": self.eps}

    def rule(self, w: Scalar, g: Scalar, state: Names, c: Names) -> Scalar:
        g = self.regularized(w, g, c.decay)
        state.square_avg = c.rho * state.square_avg + c.mix * g * g
        delta = sqrt(state.acc_delta + c.eps) / sqrt(state.square_avg + c.eps) * g
        state.acc_delta = c.rho * state.acc_delta + c.mix * delta * delta
        return w - c.rate * delta


@dataclass(frozen=True)
class _Moments(Descent):
    """What the rules with `betas` share: running means, and decay that may be decoupled."""

    _: KW_ONLY
    betas: Betas = (0.9, 0.999)

    @property
    def decouples(self) -> bool:
        return getattr(self, "decoupled_weight_decay", False)

    def coefficients(self, count: int) -> dict[str, float]:
        beta1, beta2 = self.betas
        rate = self.rate(count)
        return {
            "rate": rate,
            "decay": self.decay,
            "shrink": rate * self.decay,
            "beta1": beta1,
            "mix1": 1 - beta1,
            "beta2": beta2,
            "mix2": 1 - beta2,
        }

    def corrections(self, count: int) -> tuple[float, float]:
        """The bias corrections of the two means."""
        return 1 - self.betas[0] ** (count + 1), 1 - self.betas[1] ** (count + 1)

    def decayed(self, w: Scalar, g: Scalar, c: Names) -> tuple[Scalar, Scalar]:
        """The weight and the gradient, one of them with the decay."""
        if not self.decouples:
            return w, self.regularized(w, g, c.decay)
        w = w * (1 - c.shrink) if self.regularization == "l2" else w - c.shrink * sign(w)
        return w, self.directed(g)


def _update_moments(g: Scalar, state: Names, c: Names) -> None:
    state.exp_avg = c.beta1 * state.exp_avg + c.mix1 * g
    state.exp_avg_sq = c.beta2 * state.exp_avg_sq + c.mix2 * g * g


@dataclass(frozen=True)
class _AdamFamily(_Moments):
    _: KW_ONLY
    eps: Amount = 1e-8
    amsgrad: Flag = False

    @property
    def state_names(self) -> tuple[str, ...]:
        return ("exp_avg", "exp_avg_sq", *(["max_exp_avg_sq"] if self.amsgrad else []))

    def coefficients(self, count: int) -> dict[str, float]:
        c, (first, second) = super().coefficients(count), self.corrections(count)
        root = math.sqrt(second)
        c["rate"], c["eps"] = c["rate"] * root / first, self.eps * root
        return c

    def row_coefficients(self, count: int) -> dict[str, float]:
        return self.coefficients(count) | {"eps": self.eps}  # as torch.optim.SparseAdam has it

    def rule(self, w: Scalar, g: Scalar, state: Names, c: Names) -> Scalar:
        w, g = self.decayed(w, g, c)
        _update_moments(g, state, c)
        square = state.exp_avg_sq
        if self.amsgrad:
            square = state.max_exp_avg_sq = maximum(square, state.max_exp_avg_sq)
        return w - c.rate * state.exp_avg / (sqrt(square) + c.eps)


@dataclass(frozen=True)
class Adam(_AdamFamily):
    """torch.optim.Adam."""

    _: KW_ONLY
    decoupled_weight_decay: Flag = False


@dataclass(frozen=True)
class AdamW(_AdamFamily):
    """torch.optim.AdamW. Either regularisation acts on the weights, not on the gradient."""

    _: KW_ONLY
    weight_decay: Amount = 1e-2

    decouples = True


@dataclass(frozen=True)
class NAdam(_Moments):
    """torch.optim.NAdam.

    `mu_product` depends on the betas of earlier pushes, so it is state. Torch has one number for
    a parameter, and here each value has a copy.
    """

    lr: Amount = 2e-3
    _: KW_ONLY
    eps: Amount = 1e-8
    momentum_decay: Amount = 4e-3
    decoupled_weight_decay: Flag = False

    state_names = ("exp_avg", "exp_avg_sq", "mu_product")

    def initial_value(self, state_name: str) -> float:
        return 1.0 if state_name == "mu_product" else 0.0

    def _mu(self, step: int) -> float:
        return self.betas[0] * (1 - 0.5 * math.pow(0.96, step * self.momentum_decay))

    def coefficients(self, count: int) -> dict[str, float]:
        c, root = super().coefficients(count), math.sqrt(self.corrections(count)[1])
        mus = {"mu": self._mu(count + 1), "next_mu": self._mu(count + 2), "ceiling": 1.0}
        return c | mus | {"rate": c["rate"] * root, "eps": self.eps * root}

    def row_coefficients(self, count: int) -> dict[str, float]:
        # mu grows, so this bounds the product of a row that had every update. Without the bound,
        # a late row would get the first step's correction of one mean but not of the other.
        return self.coefficients(count) | {"ceiling": self._mu(count + 1) ** (count + 1)}

    def rule(self, w: Scalar, g: Scalar, state: Names, c: Names) -> Scalar:
        w, g = self.decayed(w, g, c)
        _update_moments(g, state, c)
        product = state.mu_product * c.mu
        product = where(product > c.ceiling, c.ceiling, product)
        state.mu_product = where(product > 1e-30, product, 0)  # subnormal numbers are slow
        ahead = c.next_mu * state.exp_avg / (1 - product * c.next_mu)
        step = (1 - c.mu) * g / (1 - product) + ahead
        return w - c.rate * step / (sqrt(state.exp_avg_sq) + c.eps)


@dataclass(frozen=True)
class RAdam(_Moments):
    """torch.optim.RAdam. Its first few steps are not adaptive."""

    _: KW_ONLY
    eps: Amount = 1e-8
    decoupled_weight_decay: Flag = False

    state_names = ("exp_avg", "exp_avg_sq")

    def coefficients(self, count: int) -> dict[str, float]:
        c, (first, second) = super().coefficients(count), self.corrections(count)
        beta2, rate = self.betas[1], c["rate"] / first
        limit = 2 / (1 - beta2) - 1
        rho = limit - 2 * (count + 1) * beta2 ** (count + 1) / second
        if rho > 5:
            rectified = (rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho)
            rate *= math.sqrt(rectified * second)
        return c | {"rate": rate, "eps": self.eps, "adapts": float(rho > 5)}

    def rule(self, w: Scalar, g: Scalar, state: Names, c: Names) -> Scalar:
        w, g = self.decayed(w, g, c)
        _update_moments(g, state, c)
        return w - c.rate * state.exp_avg / where(c.adapts > 0, sqrt(state.exp_avg_sq) + c.eps, 1)


@dataclass(frozen=True)
class Adamax(_Moments):
    """torch.optim.Adamax."""

    lr: Amount = 2e-3
    _: KW_ONLY
    eps: Amount = 1e-8

    state_names = ("exp_avg", "exp_inf")

    def coefficients(self, count: int) -> dict[str, float]:
        c = super().coefficients(count)
        return c | {"rate": c["rate"] / self.corrections(count)[0], "eps": self.eps}

    def rule(self, w: Scalar, g: Scalar, state: Names, c: Names) -> Scalar:
        w, g = self.decayed(w, g, c)
        state.exp_avg = c.beta1 * state.exp_avg + c.mix1 * g
        state.exp_inf = maximum(c.beta2 * state.exp_inf, abs(g) + c.eps)
        return w - c.rate * state.exp_avg / state.exp_inf


@dataclass(frozen=True)
class Lion(_Moments):
    """Chen et al., arXiv 2302.06675. Its decay is decoupled, as AdamW's is."""

    lr: Amount = 1e-4
    _: KW_ONLY
    betas: Betas = (0.9, 0.99)

    decouples = True
    state_names = ("exp_avg",)

    def rule(self, w: Scalar, g: Scalar, state: Names, c: Names) -> Scalar:
        w, g = self.decayed(w, g, c)
        direction = sign(c.beta1 * state.exp_avg + c.mix1 * g)
        state.exp_avg = c.beta2 * state.exp_avg + c.mix2 * g
        return w - c.rate * direction


@dataclass(frozen=True)
class Ftrl(Optimizer):
    """FTRL-Proximal (McMahan et al., 2013), where `lr` is α. `l1` makes weights exactly 0.

    `sum` is the paper's n. `linear` is its z times α, so that a push may change the rate, even
    to 0, without rescaling what has been learnt.
    """

    lr: Amount = 0.1
    _: KW_ONLY
    beta: Amount = 1.0
    l1: Amount = 0.0
    l2: Amount = 0.0
    initial_accumulator_value: Amount = 0.0

    state_names = ("linear", "sum")

    def initial_value(self, state_name: str) -> float:
        return self.initial_accumulator_value if state_name == "sum" else 0.0

    def coefficients(self, count: int) -> dict[str, float]:
        return {"rate": self.lr, "l1": self.lr * self.l1, "offset": self.beta + self.lr * self.l2}

    def rule(self, w: Scalar, g: Scalar, state: Names, c: Names) -> Scalar:
        g = where(c.rate > 0, g, 0)
        old_root = sqrt(state.sum)
        state.sum += g * g
        root = sqrt(state.sum)
        growth = where(
            root > 0, g * g / (root + old_root), 0
        )  # root - old_root, without cancellation
        state.linear += c.rate * g - growth * w
        excess, divisor = abs(state.linear) - c.l1, c.offset + root
        new = where(excess > 0, where(divisor > 0, -sign(state.linear) * excess / divisor, 0), 0)
        return where(c.rate > 0, new, w)


@dataclass(frozen=True)
class DelayedNesterov(Optimizer):
    """Nesterov's momentum for stale pushes (Liu et al., arXiv 2401.09135, with c = 0).

    Each push takes its share of a plain step. The momentum takes in the mean of `period` pushes,
    and moves the weights only with the last of them.
    """

    lr: Amount
    momentum: Amount
    period: Steps

    state_names = ("momentum_buffer", "grad_sum")

    def coefficients(self, count: int) -> dict[str, float]:
        is_last = (count + 1) % self.period == 0
        share = 1 / self.period
        return {"rate": self.lr, "momentum": self.momentum, "share": share, "last": float(is_last)}

    def rule(self, w: Scalar, g: Scalar, state: Names, c: Names) -> Scalar:
        is_last, total = c.last > 0, state.grad_sum + g
        new = c.momentum * state.momentum_buffer + c.share * total
        state.momentum_buffer = where(is_last, new, state.momentum_buffer)
        state.grad_sum = where(is_last, 0, total)
        return w - c.rate * (c.share * g + where(is_last, c.momentum * new, 0))
