"""A trainer that uses only the first release's names: trainer.py ADDRESS TRANSPORT MODE RANK FILE.

It prints where its client came from and what it read, as JSON.
"""

import json
import sys

import numpy as np

import trainer_client
from pserver_optimizers import Adam, Sum

STEPS, VALUES, IDS = 20, 300_000, np.arange(100)


def gradient(rank, step):
    return np.random.default_rng([rank, step]).standard_normal(VALUES, np.float32)


def main(address, transport, mode, rank, file):
    options = {"mode": mode, "trainers": 2, "staleness": 1 if mode == "ssp" else None}
    with trainer_client.Client(address, transport=transport, timeout=60) as ps:
        if ps.begin_init_params(**options):
            ps.init_param("w", np.zeros(VALUES, np.float32), Adam(lr=0.01))
            ps.init_param("count", np.zeros(VALUES, np.int64), Sum())
            ps.init_param("note", 0)
            ps.init_table("t", 2, Sum(), init_std=0)
            ps.finish_init_params()
        rows = trainer_client.Rows(IDS, np.ones((len(IDS), 2)))
        for step in range(STEPS):
            ps.step({"w": gradient(int(rank), step), "count": np.ones(VALUES, np.int64), "t": rows})
        ps.set_params({"note": 7})
        ps.set_rows("t", [1000], [[1, 2]])
        ps.save_model(file)
        report = {
            "client": trainer_client.__file__,
            "steps": ps.get_state("w")["w"]["step"],
            "checkpoint": ps.save_checkpoint(),
            "errors": [shard["error"] for shard in ps.status()["shards"]],
        }
    print(json.dumps(report))


if __name__ == "__main__":
    main(*sys.argv[1:])
