"""The limits of containers, from the files that each version of cgroups shows."""

import os

import psutil
import pytest

from pserver_proto.machine.resources import usable_cores, usable_memory


def lay_out(root, groups, files):
    tree = {"proc/self/cgroup": groups} | {f"sys/fs/cgroup/{k}": v for k, v in files.items()}
    for name, text in tree.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")
    return root


def version_1(quota):
    return {"cpu/cpu.cfs_quota_us": str(quota), "cpu/cpu.cfs_period_us": "50000"}


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/", {"cpu.max": "400000 100000"}, 4),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "10000 100000"}, 1),
        ("0::/", {"cpu.max": "6400000 100000"}, 16),
        ("0::/", {"cpu.max": "max 100000"}, 16),
        ("0::/pod/app", {"pod/app/cpu.max": "800000 100000", "pod/cpu.max": "2000 1000"}, 2),
        ("6:cpuset:/x\n5:cpu,cpuacct:/docker/1f", version_1(150000), 3),
        ("5:cpu,cpuacct:/", version_1(-1), 16),
        ("0::/", {}, 16),
    ],
)
def test_cores_are_the_least_of_affinity_and_quota(tmp_path, monkeypatch, groups, files, expected):
    monkeypatch.setattr(os, "cpu_count", lambda: 96)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)), raising=False)
    assert usable_cores(lay_out(tmp_path, groups, files)) == expected


def test_a_system_with_neither_counts_all_cores(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    assert usable_cores(tmp_path) == psutil.cpu_count()


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/", {"memory.max": "1024"}, 1024),
        ("0::/pod/app", {"pod/app/memory.max": "max", "pod/memory.max": "2048"}, 2048),
        ("5:cpu:/x\n4:memory:/docker/1f", {"memory/memory.limit_in_bytes": "4096"}, 4096),
        ("4:memory:/", {"memory/memory.limit_in_bytes": str(1 << 62)}, None),
        ("0::/", {}, None),
    ],
)
def test_a_containers_memory_limit_is_found(tmp_path, groups, files, expected):
    machine = psutil.virtual_memory().total
    assert usable_memory(lay_out(tmp_path, groups, files)) == (expected or machine)
