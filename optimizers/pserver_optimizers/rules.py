"""The update rules, each a function on scalars that reads like its equations."""

from dataclasses import KW_ONLY, dataclass
from math import sqrt
from typing import Any

import numpy as np

from pserver_optimizers.base import Optimizer, Rule


def add(w: float, g: float) -> tuple[float]:
    return (w + g,)


@dataclass(frozen=True)
class Sum(Optimizer):
    """Adds what is pushed, and never averages."""

    averages = False

    def accepts(self, dtype: np.dtype[Any]) -> bool:
        return dtype.kind != "b"

    def plan(self, count: int) -> tuple[Rule, tuple[float, ...]]:
        return add, ()


def sgd(
    w: float, g: float, buffer: float, rate: float, momentum: float, of_g: float, of_buffer: float
) -> tuple[float, float]:
    buffer = momentum * buffer + g
    return w - rate * (of_g * g + of_buffer * buffer), buffer


@dataclass(frozen=True)
class SGD(Optimizer):
    lr: float = 1e-3
    _: KW_ONLY
    momentum: float = 0.0
    nesterov: bool = False

    state_names = ("momentum_buffer",)

    def plan(self, count: int) -> tuple[Rule, tuple[float, ...]]:
        direction = (1.0, self.momentum) if self.nesterov else (0.0, 1.0)
        return sgd, (self.lr, self.momentum, *direction)


def adagrad(w: float, g: float, total: float, rate: float, eps: float) -> tuple[float, float]:
    total = total + g * g
    return w - rate * g / (sqrt(total) + eps), total


@dataclass(frozen=True)
class Adagrad(Optimizer):
    lr: float = 1e-2
    _: KW_ONLY
    eps: float = 1e-10

    state_names = ("sum",)

    def plan(self, count: int) -> tuple[Rule, tuple[float, ...]]:
        return adagrad, (self.lr, self.eps)


def adam(
    w: float, g: float, m: float, v: float, rate: float, mix1: float, mix2: float, eps: float
) -> tuple[float, float, float]:
    m = m + mix1 * (g - m)
    v = v + mix2 * (g * g - v)
    return w - rate * m / (sqrt(v) + eps), m, v


@dataclass(frozen=True)
class Adam(Optimizer):
    lr: float = 1e-3
    _: KW_ONLY
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8

    state_names = ("exp_avg", "exp_avg_sq")

    def plan(self, count: int) -> tuple[Rule, tuple[float, ...]]:
        beta1, beta2 = self.betas
        root = sqrt(1 - beta2 ** (count + 1))
        rate = self.lr * root / (1 - beta1 ** (count + 1))
        return adam, (rate, 1 - beta1, 1 - beta2, self.eps * root)
