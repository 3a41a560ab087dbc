"""Kill shards and clients at work, and check that nothing is lost in silence or applied twice."""

import argparse

from tests.system.chaos import changes, training

parser = argparse.ArgumentParser(prog="python -m tests.system.chaos", description=__doc__)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--only", choices=["changes", "training"], help="run one of the two parts")
parser.add_argument("--bursts", type=int, default=6, help="of changes, each with a fault")
parser.add_argument("--steps", type=int, default=900, help="of training")
parser.add_argument("--interval", type=float, default=0.7, help="seconds between kills in training")
args = parser.parse_args()
if args.only != "training":
    changes.run(args.seed, bursts=args.bursts)
if args.only != "changes":
    training.run(args.seed, steps=args.steps, interval=args.interval)
