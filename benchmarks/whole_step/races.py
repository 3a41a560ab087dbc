"""Running contenders in turns over one link, and checking what they end with."""

import json
import statistics
import sys
import tempfile
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.link import capped
from benchmarks.steps.turns import race
from benchmarks.whole_step.contenders import EVEN, UNEVEN, launch

SLOWDOWN = 3
TOLERANCE = 1e-3  # of the distance that the weights have moved
_TUNING_STEPS = 3  # for each size of bucket
# On Gloo, PowerSGD's callbacks start the all-reduces of several buckets in no fixed order.
_ONE_BUCKET = 1024


class Outcome(NamedTuple):
    records: list  # for each rank, those of its timed steps
    loss: float
    moves: list  # for each rank, its last weights less its first


def require_same_weights(name, moved, reference_name, reference):
    """Returns the distance between the two, as a share of how far the reference has moved."""
    distance = float(np.linalg.norm(moved - reference) / np.linalg.norm(reference))
    if not distance <= TOLERANCE:
        raise SystemExit(f"{name} ended {distance:.2g} of the way from {reference_name}'s weights")
    return distance


class Races:
    """Of one model over one link. `args` has the command's options."""

    def __init__(self, hosts, link, model, args):
        self._hosts, self._link, self._model, self._args = hosts, link, model, args
        self._buckets = {"powersgd": _ONE_BUCKET}  # by hook

    def even(self, names):
        """A row of figures for each contender, with trainers of one speed."""
        args = self._args
        plans = {name: self._plan(EVEN[name], args.turns, args.steps) for name in names}
        outcomes, rows = self._run(plans), {}
        for name, outcome in outcomes.items():
            rows[name] = self._row(plans[name], outcome) | {
                "seconds": _by_turn(outcome, args.steps),
                "phases": _phases(outcome),
            }
            if (equals := EVEN[name].equals) in outcomes:
                reference = outcomes[equals].moves[0]
                rows[name]["distance"] = require_same_weights(
                    name, outcome.moves[0], equals, reference
                )
        return rows

    def with_backups(self):
        """As `even`, for plain pserver with a backup for each shard and with none."""
        plan = self._plan(EVEN["plain"], self._args.turns, self._args.steps)
        outcomes = self._run({"backups": plan | {"has_backups": True}, "plain": plan})
        if not np.array_equal(*(outcome.moves[0] for outcome in outcomes.values())):
            raise SystemExit("backups have changed the weights")
        return {
            name: {"seconds": _by_turn(own, self._args.steps)} for name, own in outcomes.items()
        }

    def uneven(self, names):
        """The same with one slow trainer. "rates" has each trainer's steps a second."""
        args, plans = self._args, {}
        for name in names:
            entry = UNEVEN[name]
            plan = self._plan(entry, args.turns, args.steps if entry.kind == "ddp" else 1)
            plans[name] = plan | {"slowdown": SLOWDOWN, "seconds": args.local_seconds, "warm_up": 2}
            if entry.kind == "pserver":
                plans[name]["options"] = {"local_seconds": args.local_seconds}
        return {
            name: self._row(plans[name], outcome) | {"rates": [*map(_rate, outcome.records)]}
            for name, outcome in self._run(plans).items()
        }

    def _plan(self, entry, turns, steps):
        buckets = [self._best_bucket(entry.options.get("hook"))] if entry.kind == "ddp" else []
        plan = {"kind": entry.kind, "options": entry.options, "model": self._model}
        return plan | {
            "warm_up": self._args.warm_up,
            "turns": turns,
            "steps": steps,
            "buckets": buckets,
        }

    def _best_bucket(self, hook):
        sizes = self._args.buckets
        if hook not in self._buckets and len(sizes) > 1:
            plan = {
                "kind": "ddp",
                "options": {"hook": hook},
                "model": self._model,
                "buckets": sizes,
            }
            plan |= {"warm_up": 2, "turns": _TUNING_STEPS, "steps": len(sizes)}
            times = _by_turn(self._run({"tuning": plan})["tuning"], 1)
            found = {
                size: statistics.median(times[k :: len(sizes)]) for k, size in enumerate(sizes)
            }
            listed = ", ".join(f"{size:g} MiB {1000 * found[size]:.0f}" for size in sizes)
            print(f"DDP's ms by bucket, with {hook or 'no'} hook: {listed}", file=sys.stderr)
            self._buckets[hook] = min(found, key=found.get)
        return self._buckets.get(hook, sizes[0])

    def _run(self, plans):
        link = nullcontext if self._link == "none" else partial(capped, self._hosts, self._link)
        with tempfile.TemporaryDirectory() as folder:
            field = {
                name: launch(self._hosts, plan | {"output": f"{folder}/{name}"})
                for name, plan in plans.items()
            }
            race(field, next(iter(plans.values()))["turns"], link)
            outcomes = {name: _read(f"{folder}/{name}") for name in plans}
        for name, outcome in outcomes.items():
            if plans[name]["kind"] != "alone" and not np.array_equal(*outcome.moves):
                raise SystemExit(f"the trainers of {name} ended with different weights")
        return outcomes

    @staticmethod
    def _row(plan, outcome):
        sent = statistics.fmean(
            _total(own, "bytes") / _total(own, "steps") for own in outcome.records
        )
        return {"loss": outcome.loss, "bytes": sent, "bucket": next(iter(plan["buckets"]), None)}


def _read(output):
    reports = [json.loads(Path(f"{output}.{rank}.json").read_text()) for rank in range(2)]
    moves = [np.load(f"{output}.{rank}.npy") for rank in range(2)]
    return Outcome([report["records"] for report in reports], reports[0]["loss"], moves)


def _total(records, key):
    return sum(record[key] for record in records)


def _rate(records):
    return _total(records, "steps") / _total(records, "seconds")


def _phases(outcome):
    """The medians over both trainers' steps."""
    phases = [record["phases"] for own in outcome.records for record in own]
    return np.median(phases, axis=0).tolist()


def _by_turn(outcome, steps):
    """The slower trainer's mean time in each run of so many steps."""
    seconds = np.array([[record["seconds"] for record in own] for own in outcome.records])
    return seconds.reshape(len(seconds), -1, steps).mean(axis=2).max(axis=0).tolist()
