"""How a shared loader follows an optimizer's steps and pushes."""

from typing import Protocol


class StepListener(Protocol):
    def before_step(self) -> bool:
        """Whether the step is to count. If no listener wants it, it is skipped with weight 0."""

    def after_push(self) -> None:
        """A push has ended, which carried all steps so far unless the trainer was evicted."""

    def after_discard(self) -> None:
        """The steps since the last push will not reach the job."""


class StepListeners(list[StepListener]):
    """A listener may remove itself while it is called."""

    def before_step(self) -> bool:
        return not self or any([listener.before_step() for listener in self.copy()])  # noqa: C419

    def after_push(self) -> None:
        """It may raise, so call it once all else about the push is recorded."""
        for listener in self.copy():
            listener.after_push()

    def after_discard(self) -> None:
        for listener in self.copy():
            listener.after_discard()
