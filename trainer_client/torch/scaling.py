"""What the frameworks around GradScaler are told of an optimizer that steps after an overflow."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_LIGHTNING = ("lightning.", "lightning_fabric.", "pytorch_lightning.")


def steps_after_overflow(_: object) -> bool:
    """The getter of `_step_supports_amp_scaling`, which makes GradScaler call `step` regardless.

    Lightning takes it to mean that gradients cannot be unscaled earlier, and refuses to clip. They
    can be, so Lightning alone is told False.
    """
    return not sys._getframe(1).f_globals.get("__name__", "").startswith(_LIGHTNING)


@contextmanager
def after_overflow(optimizer: object, count_updates: Callable[[], object]) -> Iterator[None]:
    """Around such a step. Accelerate reports one as skipped only if `step` was not called, so its
    note of the call is cleared, unless other trainers' gradients have made an update."""
    step = vars(optimizer).get("step")
    closure = inspect.getclosurevars(step).nonlocals if inspect.isfunction(step) else {}
    wrapper = closure.get("accelerated_optimizer")
    before = count_updates() if wrapper else None
    yield
    if wrapper and count_updates() == before:
        wrapper._accelerate_step_called = False
