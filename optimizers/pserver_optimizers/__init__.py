"""Update rules. Importing this package loads no compiler and no device library."""

from pserver_optimizers.base import Optimizer
from pserver_optimizers.rules import SGD, Adagrad, Adam, Sum

__all__ = ["SGD", "Adagrad", "Adam", "Optimizer", "Sum"]
