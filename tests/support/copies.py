"""Finding and striking the daemons of a job that has backups."""

import os
import signal

from tests.support.harness import wait_for


def protected(ps, backups=1, timeout=60):
    """The shards' status, once each has so many backups in sync."""

    def rows():
        shards = ps.status()["shards"]
        counts = [sum(each["in_sync"] for each in shard.get("backups", ())) for shard in shards]
        return min(counts) >= backups and shards

    return wait_for(rows, timeout)


def strike(ps, index, number=signal.SIGKILL, *, backup=False):
    """Signal a protected shard's primary or backup, and wait until the job has noticed."""
    shard = protected(ps)[index]
    pid = shard["backups"][0]["pid"] if backup else shard["pid"]
    os.kill(pid, number)

    def has_gone():
        now = ps.status()["shards"][index]
        return not now["error"] and pid not in [now["pid"], *(b["pid"] for b in now["backups"])]

    wait_for(has_gone)
    return pid
