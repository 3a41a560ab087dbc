"""Time a step for pserver and its peers, in turn and several times over."""

import argparse
import itertools
import statistics
import sys
from collections import defaultdict
from contextlib import nullcontext

from benchmarks.steps import beside, contenders, workloads
from benchmarks.steps.turns import race

WORKLOADS = ("big", "resnet50", "small", "tiny", "sparse")
LARGE = ("big", "resnet50")
SHAPES = ((1, 1), (2, 2))  # trainers, shards
TRANSPORTS = {"pserver": "auto", "pserver tcp": "tcp", "pserver grpc": "grpc"}
UNDER_TLS = {"pserver tls": "tcp", "pserver grpc tls": "grpc"}

# ours, the peer, and by workload the least that the peer's time over ours should be
COMPARISONS = [
    ("pserver", "RPC", {"big": 1.75, "resnet50": 1.75, "small": 5, "tiny": 3, "sparse": 2.5}),
    ("pserver tcp", "RPC tcp", {"big": 1.2, "resnet50": 1.2, "small": 4, "tiny": 3, "sparse": 2}),
    ("pserver", "Gloo", {"big": 1.5, "resnet50": 1.5}),
    ("pserver grpc", "RPC tcp", {"big": 1 / 2.5}),
    ("pserver tls", "pserver grpc tls", {"big": 1.8}),
    ("pserver", "RPC, flattened", {"small": None}),
]


def field(name, shape, versions, device, *, peers):
    """The contenders for a workload, in the order of their turns.

    `versions` has, for each pserver to run, the suffix of its label and its environment variables.
    """

    def pserver(transport, variables):
        return contenders.pserver(name, transport, *shape, variables, [f"--device={device}"])

    def pservers(who):
        return {who + suffix: pserver(TRANSPORTS[who], variables) for suffix, variables in versions}

    entries = {
        **pservers("pserver"),
        "RPC": contenders.rpc(name, "default", *shape),
        **pservers("pserver tcp"),
        "RPC tcp": contenders.rpc(name, "tcp", *shape),
    }
    if name == "big":
        entries |= pservers("pserver grpc")
        entries |= {
            who: pserver(transport, contenders.tls_variables())
            for who, transport in UNDER_TLS.items()
        }
    if name == "small":
        entries["RPC, flattened"] = contenders.rpc(name, "default", *shape, "flatten")
    if name in LARGE and shape[0] > 1:
        entries["Gloo"] = contenders.gloo(name, shape[0])
    return {who: entry for who, entry in entries.items() if peers or who.startswith("pserver")}


def summary(times):
    """The median, and the quartiles."""
    milliseconds = [1000 * seconds for seconds in times]
    low, middle, high = statistics.quantiles(milliseconds, method="inclusive")
    return f"{middle:.3g} ({low:.3g}–{high:.3g})"


def ratios(times, ours, peer, targets):
    """Yields the workload, the shape, and the peer's median time over ours."""
    for name in targets:
        for shape in SHAPES:
            if (ours, name, shape) in times and (peer, name, shape) in times:
                medians = [statistics.median(times[who, name, shape]) for who in (peer, ours)]
                yield name, shape, medians[0] / medians[1]


def print_tables(times):
    for ours, peer, targets in COMPARISONS:
        rows = list(ratios(times, ours, peer, targets))
        if rows:
            print(f"\n| workload | trainers × shards | {ours}, ms | {peer}, ms | ratio | target |")
            print("|---|---|---|---|---|---|")
        for name, shape, ratio in rows:
            target = targets[name]
            verdict = "none" if target is None else f"{target:g}" + " **missed**" * (ratio < target)
            cells = [summary(times[who, name, shape]) for who in (ours, peer)]
            print(
                "", name, f"{shape[0]} × {shape[1]}", *cells, f"{ratio:.2f}", verdict, "", sep="|"
            )


def print_beside(times, commit):
    print(
        f"\n| workload | trainers × shards | transport | this tree, ms | {commit}, ms "
        f"| {commit} ÷ this tree | this tree is |\n|---|---|---|---|---|---|---|"
    )
    for who, name, shape in itertools.product(TRANSPORTS, WORKLOADS, SHAPES):
        if ours := times.get((who, name, shape)):
            theirs = times[f"{who} at {commit}", name, shape]
            cells = [TRANSPORTS[who], summary(ours), summary(theirs), *beside.compare(ours, theirs)]
            print("", name, f"{shape[0]} × {shape[1]}", *cells, "", sep="|")


def plot(times, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.4), layout="constrained")
    titles = ("One host, default transports", "TCP alone")
    for axes, title, comparison in zip(
        figure.subplots(1, 2, sharey=True), titles, COMPARISONS, strict=False
    ):
        found = {(name, shape): ratio for name, shape, ratio in ratios(times, *comparison)}
        for offset, shape in zip((-0.2, 0.2), SHAPES, strict=True):
            heights = [found.get((name, shape), 0) for name in WORKLOADS]
            places = [index + offset for index in range(len(WORKLOADS))]
            label = f"{shape[0]} × {shape[1]} (trainers × shards)"
            axes.bar_label(axes.bar(places, heights, 0.4, label=label), fmt="%.1f")
        axes.axhline(1, color="black", linewidth=0.8)
        axes.set(title=title, xticks=range(len(WORKLOADS)), xticklabels=WORKLOADS)
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set_ylabel("torch RPC's step time ÷ pserver's")
    figure.legend(
        *figure.axes[0].get_legend_handles_labels(),
        loc="outside lower center",
        ncols=2,
        frameon=False,
    )
    figure.savefig(path, dpi=110)


def measure(args, versions):
    times = defaultdict(list)
    for repeat, shape, name in itertools.product(range(args.repeats), SHAPES, args.workloads):
        order = versions[::-1] if repeat % 2 else versions  # so that neither always goes first
        entries = field(name, shape, order, args.device, peers=not args.no_peers)
        found = race(entries, workloads.WORKLOADS[name].turns)
        for who, seconds in found.items():
            times[who, name, shape] += seconds
        steps = ", ".join(f"{who} {summary(seconds)}" for who, seconds in found.items())
        print(f"run {repeat + 1}, {shape[0]} × {shape[1]}, {name}, ms: {steps}", file=sys.stderr)
    return times


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.steps", description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--repeats", type=int, default=2, help="launches of each contender")
    parser.add_argument("--device", default="cpu", help="of pserver's shards")
    parser.add_argument("--no-peers", action="store_true", help="time pserver's transports alone")
    parser.add_argument("--beside", metavar="COMMIT", help="also time that commit's pserver")
    parser.add_argument("--plot", metavar="FILE")
    args = parser.parse_args()
    if not args.no_peers:
        contenders.isolate()
    with beside.checked_out(args.beside) if args.beside else nullcontext() as variables:
        others = [(f" at {args.beside}", variables)] if args.beside else []
        times = measure(args, [("", {}), *others])
    if args.beside:
        print_beside(times, args.beside)
    elif args.no_peers:
        for (who, name, (trainers, shards)), seconds in sorted(times.items()):
            print(f"{who}, {name}, {trainers} × {shards}: {summary(seconds)} ms")
    print_tables(times)
    if args.plot:
        plot(times, args.plot)


if __name__ == "__main__":
    main()
