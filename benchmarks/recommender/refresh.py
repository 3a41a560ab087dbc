"""What it costs to keep a LocalCopy of a large table fresh, beside a trainer."""

import multiprocessing
import statistics
import time

import numpy as np

from benchmarks.tables import FILL_BATCH, raw_ids, start
from pserver import LocalCopy
from trainer_client import Client

DIM, TURNS = 16, 5


def _serve(address, pipe):
    """Makes a whole copy when asked for one, and otherwise refreshes the last."""
    with Client(address) as ps:
        while order := pipe.recv():
            if order == "whole":
                copy = None
            started = time.perf_counter()
            if order == "whole":
                copy = LocalCopy(ps)
            else:
                copy.refresh()
            pipe.send(time.perf_counter() - started)
            pipe.send(copy.get_rows("t", pipe.recv()))


def measure(rows):
    """The medians of several turns, but the longest step of all."""
    context, rng = multiprocessing.get_context("spawn"), np.random.default_rng(0)
    with start(2, DIM) as job:
        job.grow_to(rows)
        pipe, theirs = context.Pipe()
        server = context.Process(target=_serve, args=(job.cluster.address, theirs), daemon=True)
        server.start()

        def sent():
            return sum(shard["sent_bytes"] for shard in job.ps.status()["shards"])

        def change_one_percent():
            ids = raw_ids(rng.choice(rows, rows // 100, replace=False))
            for start_at in range(0, len(ids), FILL_BATCH):
                job.step(ids[start_at : start_at + FILL_BATCH])
            return ids

        def order(what, ids, *, trains=False):
            before, steps = sent(), []
            pipe.send(what)
            while trains and not pipe.poll():
                steps.append(job.random_step())
            seconds, size = pipe.recv(), sent() - before
            pipe.send(ids)
            if (
                not np.array_equal(pipe.recv(), job.ps.get_rows("t", ids, create=False))
                and not trains
            ):
                raise SystemExit("the copy differs from the table")
            return seconds, size, max(steps, default=0)

        order("whole", raw_ids(np.arange(9)))  # loads the kernels
        wholes, quiet, busy = [], [], []
        for _ in range(TURNS):
            wholes.append(order("whole", change_one_percent()))
            quiet.append(order("refresh", change_one_percent()))
            busy.append(order("refresh", change_one_percent(), trains=True))
        usual = job.step_time()
        during_whole = order("whole", raw_ids(np.arange(9)), trains=True)[2]
        pipe.send(None)
        server.join()
    whole, refresh = (statistics.median(turn[0] for turn in turns) for turns in (wholes, quiet))
    moved = statistics.median(turn[1] for turn in quiet)
    print(f"\n1% of {rows:,} × {DIM} rows have changed:\n\n| Measure | Figure |\n|---|---|")
    print(f"| A refresh's bytes, of the rows' weights | {moved / (rows * DIM * 4):.2%} |")
    times = f"{1000 * refresh:.0f} and {1000 * whole:.0f} ms"
    print(f"| Its time, of a whole copy's | {refresh / whole:.1%} ({times}) |")
    longest = max(turn[2] for turn in busy)
    print(f"| The longest step during a refresh | {1000 * longest:.1f} ms |")
    print(f"| The same during a whole copy | {1000 * during_whole:.1f} ms |")
    print(f"| The median step with neither | {1000 * usual:.1f} ms |")
