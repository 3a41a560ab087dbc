"""The one ordered path of all changes to what a shard stores."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from pserver.logic.round import Unit


class Origin(NamedTuple):
    """The round that a change belongs to, and the units that it updates."""

    owner: str
    round: int
    units: Sequence[Unit]


class Change(NamedTuple):
    """The command `target.action(*arguments)`. The target's `kind` says what it is."""

    number: int
    target: Any
    action: str
    arguments: tuple[Any, ...]
    origin: Origin | None


Sequel = Callable[[Any, Exception | None], None]  # takes a change's result, or else its error


class Journal:
    """Numbers each change under its target's lock, so different targets change in parallel.

    It keeps nothing. Readers get each target's changes in order, just before they are applied,
    and must copy what they keep: kernels overwrite gradients. A reader may return a Sequel, which
    is called right after the change. Readers run under the lock, so only `prepare` may wait.
    """

    def __init__(self) -> None:
        self.count = 0  # of changes since this boot
        self.readers: list[Callable[[Change], Sequel | None]] = []
        self.prepare: Callable[[], None] = lambda: None  # runs before a change that has readers
        self._counting = threading.Lock()

    def apply(self, method: Any, *arguments: Any, origin: Origin | None = None) -> Any:
        """`method` is bound to its target, whose `changing(action)` takes the lock."""
        target, action = method.__self__, method.__name__
        if self.readers:
            self.prepare()
        with target.changing(action):
            with self._counting:
                number = self.count = self.count + 1
            if not self.readers:
                return method(*arguments)
            return self._apply_as_read(method, Change(number, target, action, arguments, origin))

    def _apply_as_read(self, method: Any, change: Change) -> Any:
        sequels = [reader(change) for reader in self.readers]
        result = failure = None
        try:
            result = method(*change.arguments)
            return result
        except Exception as error:
            failure = error
            raise
        finally:
            for sequel in filter(None, sequels):
                sequel(result, failure)
