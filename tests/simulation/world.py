"""Puts the product's own code on a simulated machine, by replacing what its modules import.

Nothing here names a part of the product. Files are real.
"""

import atexit
import concurrent.futures
import errno
import fcntl
import gc
import logging
import os
import queue
import random
import resource
import secrets
import select
import signal
import socket
import sys
import threading
import time
import warnings
from collections import Counter
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import grpc
import pytest

from tests.simulation import rpc, threads
from tests.simulation.network import Network
from tests.simulation.scheduler import Process, Scheduler, preempt, sleep, this_process
from tests.simulation.sockets import Sockets

# pserver_optimizers keeps its real locks: they outlive a run, and nothing blocks under them.
_PACKAGES = ("pserver", "pserver_proto", "trainer_client")
_LOGGERS = ("pserver", "trainer_client")
_EPOCH = 1.7e9
_LONGEST_SECONDS = 300


class World:
    def __init__(self, seed):
        self.scheduler, self.fired = Scheduler(seed), Counter()
        self.network = Network(self.scheduler, self.fired)
        self.log = []  # of all processes
        self._tokens = random.Random(f"tokens {seed}")

    @property
    def now(self):
        return self.scheduler.now

    def process(self, name):
        return Process(self.scheduler, name)

    def note(self, text):
        self.log.append(f"{self.now:10.6f} {this_process().name}: {text}")

    def run(self, main):
        """Run `main` in a process of its own. Only modules that are imported by now are changed."""
        with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(), _no_collection():
            self._substitute(patch)
            warnings.showwarning = self._keep_warning
            for logger in map(logging.getLogger, _LOGGERS):
                patch.setattr(logger, "handlers", [_Recorder(self)])
                patch.setattr(logger, "propagate", False)
            try:
                self.scheduler.run(self.process("main").spawn(main), _LONGEST_SECONDS)
            finally:
                log, self.log = self.log, []  # unwinding is no part of the run
                patch.setattr(sys, "unraisablehook", _ignore)  # a thread may be in a finaliser
                self.scheduler.close()
                self.log = log

    def _keep_warning(self, warning, *_):
        this_process().warnings.append(warning)
        self.note(repr(warning))

    def _substitute(self, patch):
        stand_ins = {}  # by the id of the real thing, which may be imported with `from`
        for real, (replaced, keeps_others) in self._modules().items():
            kept = {
                name: value
                for name, value in vars(real).items()
                if keeps_others or not callable(value) or _is_error(value)
            }
            stand_ins[id(real)] = SimpleNamespace(**kept | replaced)
            stand_ins |= {id(getattr(real, name)): value for name, value in replaced.items()}
        for name, module in list(sys.modules.items()):
            if name.partition(".")[0] in _PACKAGES:
                for key, value in list(vars(module).items()):
                    if id(value) in stand_ins:
                        patch.setattr(module, key, stand_ins[id(value)])
                    elif isinstance(value, threading.local):
                        patch.setattr(module, key, threads.Local(type(value)))

    def _modules(self):
        """For each module: what is replaced, and whether its other functions stay real. Where they
        do not, using one fails with an AttributeError until it is added here."""
        scheduler, sockets, tokens = self.scheduler, Sockets(self.network), self._tokens

        def only(source=None, *names, **replaced):
            return {name: getattr(source, name) for name in names} | replaced, False

        def but(**replaced):
            return replaced, True

        return {
            threading: only(
                threads,
                *("Lock", "RLock", "Condition", "Event", "Thread"),
                main_thread=threading.main_thread,
            ),
            queue: only(threads, "SimpleQueue"),
            concurrent.futures: only(threads, "ThreadPoolExecutor"),
            time: only(
                sleep=sleep,
                monotonic=lambda: scheduler.now,
                perf_counter=lambda: scheduler.now,
                time=lambda: _EPOCH + scheduler.now,
                time_ns=lambda: int((_EPOCH + scheduler.now) * 1e9),
            ),
            secrets: only(
                randbits=tokens.getrandbits,
                token_bytes=tokens.randbytes,
                token_hex=lambda size: tokens.randbytes(size).hex(),
            ),
            socket: only(
                sockets,
                *("socket", "socketpair", "create_server", "create_connection"),
                getaddrinfo=_numeric_address,
            ),
            select: only(sockets, "poll"),
            grpc: but(
                insecure_channel=partial(rpc.Channel, self.network),
                server=partial(rpc.Server, self.network),
            ),
            os: but(
                _exit=_ignore,
                **{
                    name: partial(_on_disk, getattr(os, name))
                    for name in ("open", "link", "listdir")
                },
                fsync=_ignore,
                sched_setscheduler=_ignore,
                sched_yield=partial(sleep, 1e-3),
            ),
            signal: but(signal=lambda *pair: this_process().signal_handlers.update([pair])),
            atexit: only(register=_ignore, unregister=_ignore),
            resource: but(setrlimit=_ignore),
            fcntl: but(flock=_flock),
            gc: but(collect=_ignore),
        }


class _Recorder(logging.Handler):
    """A daemon logs an unexpected error with its traceback and goes on. Here that ends the run."""

    def __init__(self, world):
        super().__init__()
        self._world = world

    def emit(self, record):
        self._world.note(record.getMessage())
        if record.exc_info:
            scheduler = self._world.scheduler
            scheduler.failure = scheduler.failure or record.exc_info[1]


@contextmanager
def _no_collection():
    """Finalisers take locks, so the moment of a collection would change the schedule."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def _on_disk(function, path, *arguments):
    """A process can be cut off from a folder, or stand still just before it gets there."""
    preempt()
    process = this_process()
    folder, end = process.cut_off
    if process.scheduler.now < end and Path(path).is_relative_to(folder):
        raise OSError(errno.ETIMEDOUT, "the folder's server does not answer")
    return function(path, *arguments)


def _flock(file, operation):
    """A real lock, which ends with its process. Nothing takes one that would block."""
    fcntl.flock(file, operation)
    this_process().files.append(file)


def _numeric_address(host, port, **_):
    return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", (host, port))]


def _is_error(value):
    return isinstance(value, type) and issubclass(value, BaseException)


def _ignore(*_, **__):
    pass
