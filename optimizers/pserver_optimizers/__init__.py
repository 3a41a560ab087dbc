"""Update rules and schedules. Importing this package loads no compiler and no device library."""

from pserver_optimizers.base import Optimizer
from pserver_optimizers.rules import SGD, Adadelta, Adagrad, Adam, AdamW, Ftrl, RMSprop, Sum
from pserver_optimizers.schedules import (
    CosineDecay,
    ExponentialDecay,
    InverseDecay,
    LinearDecay,
    MultiStepDecay,
    PolynomialDecay,
    Schedule,
    SigmoidDecay,
    StepDecay,
    Warmup,
)

__all__ = [
    "SGD",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "CosineDecay",
    "ExponentialDecay",
    "Ftrl",
    "InverseDecay",
    "LinearDecay",
    "MultiStepDecay",
    "Optimizer",
    "PolynomialDecay",
    "RMSprop",
    "Schedule",
    "SigmoidDecay",
    "StepDecay",
    "Sum",
    "Warmup",
]
