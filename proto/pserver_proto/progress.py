"""Showing how far long work has come. It prints only to a terminal, and only after a while."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from pserver_proto.errors import PServerError

_QUIET_SECONDS, _POLL_SECONDS = 1.5, 0.25
_FORMAT = "{l_bar}{bar}| {elapsed}"


class Work:
    """The bytes of one task, as far as they are known. Any thread may read them."""

    def __init__(self) -> None:
        self.done = self.total = 0

    def begin(self, total: int) -> None:
        self.done, self.total = 0, total

    @contextmanager
    def doing(self, total: int) -> Iterator[None]:
        self.begin(total)
        try:
            yield
        finally:
            self.begin(0)

    def add(self, size: int) -> None:
        self.done += size

    def read(self) -> tuple[int, int]:
        return min(self.done, self.total), self.total


@contextmanager
def showing(what: str, read: Callable[[], tuple[int, int]]) -> Iterator[None]:
    """`read` gives the bytes done and in all. Another thread calls it, and it may fail."""
    if not (sys.stderr and sys.stderr.isatty()):
        yield
        return
    ended = threading.Event()
    thread = threading.Thread(target=_show, args=(what, read, ended), daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


def _show(what: str, read: Callable[[], tuple[int, int]], ended: threading.Event) -> None:
    if ended.wait(_QUIET_SECONDS):
        return
    from tqdm import tqdm

    with tqdm(desc=what, total=1, bar_format=_FORMAT, leave=False) as bar:
        while not ended.is_set():
            with suppress(PServerError):
                done, total = read()
                if total:
                    bar.n, bar.total = done, total
            bar.refresh()
            ended.wait(_POLL_SECONDS)
