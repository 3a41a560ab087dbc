"""Passes connections on, and cuts each after a random number of bytes."""

import contextlib
import os
import random
import socket
import threading


class Relay:
    def __init__(self, family, here, there, *, seed, most_bytes):
        self.cuts = 0
        self._family, self._there = family, there
        self._rng, self._most_bytes = random.Random(seed), most_bytes
        self._listener = socket.socket(family)
        self._listener.bind(here)
        self._listener.listen()
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, far = self._listener.accept()[0], socket.socket(self._family)
                far.connect(self._there)
                for ends in ((near, far), (far, near)):
                    allowance = self._rng.randrange(self._most_bytes)
                    threading.Thread(
                        target=self._pump, args=(*ends, allowance), daemon=True
                    ).start()

    def _pump(self, source, target, allowance):
        if self._family != socket.AF_UNIX:
            target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with contextlib.suppress(OSError):
            while allowance:
                data, descriptors, _, _ = socket.recv_fds(source, min(allowance, 1 << 18), 1)
                if not data:
                    break
                if descriptors:
                    socket.send_fds(target, [data], descriptors)
                    os.close(descriptors[0])
                else:
                    target.sendall(data)
                allowance -= len(data)
        self.cuts += not allowance
        for end in (source, target):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
