"""Time forward, backward and step together, for pserver and DDP on two hosts and a capped link."""

import argparse
import json
import sys
from pathlib import Path

from benchmarks.link import two_hosts
from benchmarks.steps.contenders import isolate
from benchmarks.whole_step import report
from benchmarks.whole_step.contenders import EVEN, UNEVEN
from benchmarks.whole_step.races import SLOWDOWN, Races

MODELS = ("transformer", "cnn")
CASES = {
    "even": (EVEN, Races.even, report.print_even),
    "uneven": (UNEVEN, Races.uneven, report.print_uneven),
}
_UNEVEN_RACE = ("transformer", "1gbit")


def above_zero(kind):
    def number(text):
        if (value := kind(text)) <= 0:
            raise argparse.ArgumentTypeError(f"{text} is not above 0")
        return value

    return number


def parse():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.whole_step", description=__doc__)
    add, whole, real = parser.add_argument, above_zero(int), above_zero(float)
    add("--cases", nargs="*", choices=CASES, default=[*CASES],
        help=f"in uneven, one is {SLOWDOWN} times slower; give none to only --plot")  # fmt: skip
    add("--models", nargs="+", choices=MODELS, help="default: all, or the transformer if uneven")
    add("--links", nargs="+", choices=report.LINKS, help="default: all, or 1gbit if uneven")
    add("--contenders", nargs="+", choices=EVEN | UNEVEN, default=[*EVEN | UNEVEN])
    add("--turns", type=whole, default=10, help="of each contender")
    add("--steps", type=whole, default=2, help="timed in a turn, after one that is not")
    add("--warm-up", type=whole, default=10, help="steps before the link is capped")
    add("--buckets", nargs="+", type=real, default=[0.25, 1, 4, 10, 25], metavar="MIB",
        help="DDP gets the fastest of these sizes")  # fmt: skip
    add("--local-seconds", type=real, default=10, metavar="S")
    add("--results", type=Path, metavar="FILE", help="JSON that keeps each race for a later --plot")
    add("--plot", metavar="FILE")
    return parser.parse_args()


def main():
    args = parse()
    isolate()
    results = json.loads(args.results.read_text()) if args.results and args.results.exists() else {}
    with two_hosts() as hosts:
        for model in args.models or MODELS:
            for link in args.links or report.LINKS:
                races = Races(hosts, link, model, args)
                for case in args.cases:
                    entries, run, show = CASES[case]
                    names = [name for name in entries if name in args.contenders]
                    if _is_chosen(case, model, link, names, args):
                        print(f"{case} trainers, {model}, {report.LINKS[link]}", file=sys.stderr)
                        rows = run(races, names)
                        show(model, link, rows)
                        results.setdefault(case, {}).setdefault(model, {})[link] = rows
                        if args.results:
                            args.results.write_text(json.dumps(results, indent=1))
    if args.plot:
        report.plot(results, args.plot)


def _is_chosen(case, model, link, names, args):
    """DDP is in both cases, so naming it chooses only those that have another of the names."""
    if not names or (names == ["ddp"] and len(set(args.contenders)) > 1):
        return False
    models, links = args.models or _UNEVEN_RACE[:1], args.links or _UNEVEN_RACE[1:]
    return case == "even" or (model in models and link in links)


if __name__ == "__main__":
    main()
