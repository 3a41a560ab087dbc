"""The classes of threading, queue and concurrent.futures, on the scheduler."""

import collections
import queue
from functools import partial

from greenlet import getcurrent

from tests.simulation.scheduler import Signal, preempt, this_process, wait


class Lock:
    def __init__(self):
        self._held, self._released = False, Signal()

    def acquire(self, blocking=True, timeout=-1):
        preempt()
        if self._held:
            seconds = (None if timeout < 0 else timeout) if blocking else 0
            if not wait([self._released], lambda: not self._held, seconds):
                return False
        self._held = True
        return True

    def release(self, *_):
        if not self._held:
            raise RuntimeError("release unlocked lock")
        self._held = False
        self._released.notify()

    def locked(self):
        return self._held

    __enter__, __exit__ = acquire, release


class RLock:
    def __init__(self):
        self._lock, self._owner, self._depth = Lock(), None, 0

    def acquire(self, blocking=True, timeout=-1):
        if self._owner is not getcurrent() and not self._lock.acquire(blocking, timeout):
            return False
        self._owner, self._depth = getcurrent(), self._depth + 1
        return True

    def release(self, *_):
        self._depth -= 1
        if not self._depth:
            self._owner = None
            self._lock.release()

    __enter__, __exit__ = acquire, release


class Condition(RLock):
    def __init__(self):
        super().__init__()
        self._notices, self._notified = 0, Signal()

    def wait(self):
        assert self._depth == 1
        seen = self._notices
        self.release()
        wait([self._notified], lambda: self._notices != seen)
        self.acquire()

    def notify_all(self):
        self._notices += 1
        self._notified.notify()


class Event:
    def __init__(self):
        self._is_set, self._changed = False, Signal()

    def is_set(self):
        return self._is_set

    def set(self):
        self._is_set = True
        self._changed.notify()

    def clear(self):
        self._is_set = False

    def wait(self, timeout=None):
        return wait([self._changed], self.is_set, timeout)


class Thread:
    def __init__(self, *, target, args=(), kwargs=None, name=None, daemon=None):
        self._run, self._thread = partial(target, *args, **kwargs or {}), None

    def start(self):
        self._thread = this_process().spawn(self._run)

    def join(self, timeout=None):
        self._thread.join(timeout)

    def is_alive(self):
        return self._thread is not None and not self._thread.dead


class SimpleQueue:
    def __init__(self):
        self._items, self._added = collections.deque(), Signal()

    def put(self, item):
        self._items.append(item)
        self._added.notify()

    def get(self, block=True, timeout=None):
        if not wait([self._added], lambda: self._items, timeout if block else 0):
            raise queue.Empty
        return self._items.popleft()


class Future:
    def __init__(self, function):
        self._value = self._error = None
        self.thread = this_process().spawn(self._run, function)

    def _run(self, function):
        try:
            self._value = function()
        except Exception as error:
            self._error = error

    def result(self):
        self.thread.join()
        if self._error:
            raise self._error
        return self._value


class ThreadPoolExecutor:
    """Each task gets a thread at once, whatever `max_workers` is."""

    def __init__(self, max_workers=None, thread_name_prefix=""):
        self._futures = []

    def submit(self, function, *arguments, **keywords):
        self._futures.append(Future(partial(function, *arguments, **keywords)))
        return self._futures[-1]

    def map(self, function, *iterables):
        futures = [self.submit(function, *each) for each in zip(*iterables, strict=False)]
        return (future.result() for future in futures)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for future in self._futures:
            future.thread.join()


class Local:
    """Stands for an instance of a subclass of threading.local."""

    def __init__(self, kind):
        self._instances = collections.defaultdict(kind)

    def __getattr__(self, name):
        return getattr(self._instances[getcurrent()], name)
