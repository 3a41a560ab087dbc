"""Seeded schedules of whole jobs: real daemons and clients, on simulated threads and networks.

A scenario is a mode and a list of faults. A failure shows its seed and the log of all processes.
"""

import random
import shutil
from collections import Counter

import pytest

from tests.simulation import faults
from tests.simulation.checks import check_all
from tests.simulation.job import Job

MODES = ["sync", "ssp", "async"]
MUST_FIRE = [
    "lost request",
    "lost reply",
    "request that outlives its connection",
    "delay",
    "late join",
    "death while initialising",
    "death while pushing",
    "second election",
    "pause past the lease",
    "eviction",
    "checkpoint during training",
    "shard death",
    "shard termination",
    "lost push",
    "reported loss",
]


def simulate(seed, mode, folder, chosen=None, **options):
    """Run one job and check it. Unless faults are `chosen`, the seed picks some."""
    if chosen is None:
        picker = random.Random(f"faults {seed} {mode}")
        chosen = picker.choices(faults.FAULTS, k=picker.randint(0, 5))
    job = Job(seed, mode, folder / "checkpoints", chosen, **options)
    try:
        check_all(job.run())
    except Exception as error:
        names = [fault.__name__ for fault in chosen]
        error.add_note("\n".join([*job.world.log, f"with seed {seed}, {mode}, and {names}"]))
        raise
    shutil.rmtree(job.folder)
    return job


def explore(seeds, mode, folder, chosen=None, **options):
    """Returns how often each fault fired."""
    return sum((simulate(seed, mode, folder, chosen, **options).fired for seed in seeds), Counter())


@pytest.mark.parametrize("mode", MODES)
def test_no_schedule_deadlocks_or_differs_from_the_naive_model(mode, tmp_path):
    fired = explore(range(35), mode, tmp_path)
    assert not [kind for kind in MUST_FIRE if not fired[kind]], fired


@pytest.mark.mostly_extended
@pytest.mark.parametrize("mode", ["ssp", "async"])
def test_a_clean_exit_saves_every_acknowledged_push_of_all_shards(mode, tmp_path):
    traits = {"size": 3, "quorum": 4, "loss": 0, "delay": 0.05, "sparsity": 0.5}
    fired = explore(range(10), mode, tmp_path, [faults.shard_termination], **traits)
    assert fired["clean exit"] >= 5, fired


@pytest.mark.mostly_extended
@pytest.mark.parametrize("mode", ["sync", "async"])
def test_a_restart_during_initialisation_strands_nobody(mode, tmp_path):
    chosen = [faults.shard_death_during_initialisation]
    fired = explore(range(20), mode, tmp_path, chosen, loss=0)
    assert fired["shard death during initialisation"] >= 10 and fired["second election"], fired


@pytest.mark.extended
@pytest.mark.parametrize("first", range(1000, 2000, 200))
@pytest.mark.parametrize("mode", MODES)
def test_many_more_schedules(mode, first, tmp_path):
    fired = explore(range(first, first + 200), mode, tmp_path)
    assert min(fired[kind] for kind in MUST_FIRE) >= 3, fired


def test_a_seed_fixes_the_whole_run(tmp_path):
    first, again, other = (simulate(seed, "sync", tmp_path, faults.FAULTS) for seed in (1, 1, 2))
    assert first.world.log == again.world.log != other.world.log
    assert first.world.now == again.world.now
