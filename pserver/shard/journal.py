"""The one ordered path of all changes to a shard's slabs and tables."""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple


class Change(NamedTuple):
    """The command `target.action(*arguments)`, on a Slab, a Table, a TableGroup or the Tables."""

    number: int
    target: Any
    action: str
    arguments: tuple[Any, ...]


class Journal:
    """Numbers each change under its target's lock, so different targets change in parallel.

    It keeps nothing. Readers get each target's changes in order, just before they are applied,
    and must copy what they keep: kernels overwrite gradients.
    """

    def __init__(self) -> None:
        self.count = 0  # of changes since this boot
        self.readers: list[Callable[[Change], None]] = []
        self._counting = threading.Lock()

    def apply(self, method: Any, *arguments: Any) -> None:
        """`method` is bound to its target, whose `changing(action)` takes the lock."""
        target, action = method.__self__, method.__name__
        with target.changing(action):
            with self._counting:
                number = self.count = self.count + 1
            for reader in self.readers:
                reader(Change(number, target, action, arguments))
            method(*arguments)
