"""Trainers that add ones to a parameter and to rows, so that any lost or repeated push shows."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from pserver_optimizers import Sum
from tests.support.harness import join, wait_for
from tests.support.tables import ones, rows_of

ONE, ROWS = np.ones(700_000, np.int64), 20_000


class Counting:
    """They train within its `with` block."""

    def __init__(self, clients, mode):
        options = {"mode": mode, "staleness": 1 if mode == "ssp" else None}
        self.clients = [join(ps, {"count": 0 * ONE}, Sum(), **options) for ps in clients]
        clients[0].init_table("t", 1, Sum(), init_std=0)
        clients[0].set_rows("t", *ones(np.arange(ROWS)))
        self.pushes, self._hits = [0] * len(clients), np.zeros((len(clients), ROWS), int)
        self._stop, self._pool = threading.Event(), ThreadPoolExecutor()

    def __enter__(self):
        self._running = [self._pool.submit(self._train, n) for n in range(len(self.clients))]
        return self

    def _train(self, rank):
        rng = np.random.default_rng(rank)
        with self.clients[rank] as ps:
            while not self._stop.is_set():
                ids = np.unique(rng.integers(ROWS, size=100))
                ps.get_rows("t", ids)
                if ps.step({"count": ONE, "t": ones(ids)}).applied:
                    self._hits[rank, ids] += 1
                    self.pushes[rank] += 1

    def await_steps(self, count):
        start = [*self.pushes]

        def have_stepped():
            assert not [future.result() for future in self._running if future.done()]
            return all(now >= then + count for now, then in zip(self.pushes, start, strict=True))

        wait_for(have_stepped, 60)

    def __exit__(self, kind, *_):
        self._stop.set()
        for ps in self.clients if kind else ():
            ps.close()
        self._pool.shutdown()
        for future in () if kind else self._running:
            future.result()

    def check(self, reader):
        assert np.unique(reader.get_params()["count"]).tolist() == [sum(self.pushes)]
        assert rows_of(reader, "t") == dict(enumerate(1 + self._hits.sum(axis=0)))
