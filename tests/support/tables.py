"""Reading and following tables whose rows are known by their first value."""

import numpy as np

from trainer_client import Rows


def ones(ids, dim=1):
    return Rows(ids, np.ones((len(ids), dim), np.float32))


def follow(copy, scan):
    """Apply a scan to a dict, and return the scan."""
    if scan.whole:
        copy.clear()
    for ids, values, removed in scan:
        for id_ in removed.tolist():
            copy.pop(id_, None)
        copy.update(zip(ids.tolist(), values[:, 0].tolist(), strict=True))
    return scan


def rows_of(ps, name):
    follow(rows := {}, ps.scan_rows(name))
    return rows


def total(ps, name, key):
    return sum(shard["tables"][name][key] for shard in ps.status()["shards"])
