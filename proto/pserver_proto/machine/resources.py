"""The machine, and the cores and memory that this process may use, also in a container."""

import math
import os
import platform
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_ROOT = Path("/")


def machine_id(root: Path = _ROOT) -> str:
    """The same in all of a machine's containers, unlike its name."""
    with suppress(OSError):
        return (root / "proc/sys/kernel/random/boot_id").read_text().strip()
    return platform.node()


def usable_cores(root: Path = _ROOT) -> int:
    """The cores in this process's affinity, or its CPU quota, rounded up, if that is less."""
    has_affinity = hasattr(os, "sched_getaffinity")
    cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    quotas = _settings(root, "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"], ["cpu.max"])
    return min([cores, *(math.ceil(quota / period) for quota, period in quotas)])


def usable_memory(root: Path = _ROOT) -> int:
    """In bytes."""
    machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limits = _settings(root, "memory", ["memory.limit_in_bytes"], ["memory.max"])
    return min([machine, *(limit for (limit,) in limits)])


def _settings(root: Path, controller: str, v1: list[str], v2: list[str]) -> Iterator[list[int]]:
    """The numbers in these files, for each control group that limits this process.

    `v1` and `v2` name the files in each version of cgroups. A group's ancestors limit it too.
    """
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for _, controllers, path in (line.split(":", 2) for line in lines):
        if controllers and controller not in controllers.split(","):
            continue
        mount, names = (controller, v1) if controllers else ("", v2)
        group = Path(path.lstrip("/"))
        for ancestor in (group, *group.parents):
            folder = root / "sys/fs/cgroup" / mount / ancestor
            with suppress(OSError, ValueError):  # no such group in this mount, or "max"
                numbers = [int(n) for name in names for n in (folder / name).read_text().split()]
                if numbers and min(numbers) > 0:  # -1 is version 1's "max"
                    yield numbers
