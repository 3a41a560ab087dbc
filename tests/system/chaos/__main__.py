"""Kill shards and clients at work, and check that nothing is lost in silence or applied twice."""

import argparse

from tests.system.chaos import backups, changes, training

parser = argparse.ArgumentParser(prog="python -m tests.system.chaos", description=__doc__)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--only", choices=["changes", "training", "backups"], help="run one part")
parser.add_argument("--bursts", type=int, default=6, help="of changes, each with a fault")
parser.add_argument("--steps", type=int, default=900, help="of training")
parser.add_argument("--interval", type=float, default=0.7, help="seconds between kills in training")
parser.add_argument(
    "--faults", type=int, default=200, help="with backups, with etcd and again without"
)
args = parser.parse_args()
if args.only in (None, "changes"):
    changes.run(args.seed, bursts=args.bursts)
if args.only in (None, "training"):
    training.run(args.seed, steps=args.steps, interval=args.interval)
if args.only in (None, "backups"):
    backups.run(args.seed, faults=args.faults, has_etcd=False)
    backups.run(args.seed + 1, faults=args.faults, has_etcd=True)
