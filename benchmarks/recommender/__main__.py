"""Time a step with 26 tables, for pserver and DDP on two hosts, and a LocalCopy's refresh."""

import argparse
import statistics
import tempfile

import numpy as np

from benchmarks.link import two_hosts
from benchmarks.recommender import refresh
from benchmarks.recommender.trainer import WORKLOAD
from benchmarks.steps.contenders import isolate
from benchmarks.steps.turns import race
from benchmarks.whole_step.contenders import on_hosts
from benchmarks.whole_step.races import require_same_weights

LABELS = {
    "ddp-modules": "DDP, 26 modules",
    "ddp-fused": "DDP, one fused table",
    "collection": "pserver, `EmbeddingCollection`",
    "modules": "pserver, 26 modules",
    "fused": "pserver, one fused table",
}


def steps(names):
    with two_hosts() as hosts, tempfile.TemporaryDirectory() as folder:
        field = {
            name: on_hosts(
                hosts,
                lambda _, name=name: ["benchmarks.recommender.trainer", name, f"{folder}/{name}"],
                with_shards=not name.startswith("ddp"),
            )
            for name in names
        }
        times = race(field, WORKLOAD.turns)
        moves = {name: np.load(f"{folder}/{name}.0.npy") for name in names}
    for name in names:
        require_same_weights(name, moves[name], names[0], moves[names[0]])
    peers = [times[name] for name in names if name.startswith("ddp")]
    best = min(peers, key=statistics.median, default=None)

    def ratio(above, below):
        return f"{np.median(np.divide(above, below)):.2f}" if above and below else ""

    print("| | ms a step | the faster DDP's time over it | over one fused table's |")
    print("|---|---|---|---|")
    for name, own in times.items():
        fused = None if name.startswith("ddp") else times.get("fused")
        milliseconds = f"{1000 * statistics.median(own):.1f}"
        print(f"| {LABELS[name]} | {milliseconds} | {ratio(best, own)} | {ratio(own, fused)} |")


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.recommender", description=__doc__)
    parser.add_argument("--contenders", nargs="*", choices=LABELS, default=[*LABELS])
    parser.add_argument("--rows", type=int, default=10_000_000, help="to refresh; 0 skips that")
    args = parser.parse_args()
    isolate()
    if args.contenders:
        steps(args.contenders)
    if args.rows:
        refresh.measure(args.rows)


if __name__ == "__main__":
    main()
