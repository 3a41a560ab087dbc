"""A trainer in a process of its own, which a test can command, freeze and kill."""

import multiprocessing
import os
import warnings

from trainer_client import Client

_context = multiprocessing.get_context("spawn")


def _obey(pipe, address, options):
    with Client(address, **options) as ps:
        pipe.send((None, None, []))
        while True:
            function, arguments, keywords = pipe.recv()
            result = error = None
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                try:
                    result = function(ps, *arguments, **keywords)
                except (Exception, KeyboardInterrupt) as raised:
                    error = raised
            pipe.send((None if result is ps else result, error, [str(w.message) for w in caught]))


class Remote:
    """`function(client, ...)` runs over there. It must be importable by name."""

    def __init__(self, address, **options):
        self._pipe, theirs = _context.Pipe()
        self.process = _context.Process(
            target=_obey, args=(theirs, address, {"timeout": 60} | options)
        )
        self.process.start()
        theirs.close()
        self.warnings, self._connected = [], False

    def start(self, function, *arguments, **keywords):
        if not self._connected:
            self._connected = True
            self.result()
        self._pipe.send((function, arguments, keywords))
        return self

    def result(self):
        result, error, caught = self._pipe.recv()
        self.warnings += caught
        if error:
            raise error
        return result

    def call(self, function, *arguments, **keywords):
        return self.start(function, *arguments, **keywords).result()

    def signal(self, number):
        os.kill(self.process.pid, number)

    def kill(self):
        self.process.kill()
        self.process.join()
