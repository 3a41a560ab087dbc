"""Seeded schedules of jobs with backups, in which daemons die, stand still and are cut off."""

import random
import shutil
from collections import Counter

import pytest

from pserver.backups.primary import Primary
from pserver.backups.stream import Stream
from pserver.discovery.file_records import FileRecords
from tests.simulation import backups
from tests.simulation.checks import check_all
from tests.simulation.job import Options

MODES = ["sync", "sync", "ssp", "async"]
SYNC_OPTIONS = [
    Options(),
    Options(max_norm=0.5),
    Options(overlap=True),
    Options(max_norm=0.5, overlap=True),
    Options(compression="int8"),
]
MUST_FIRE = [
    *(fault.__name__.replace("_", " ") for fault in backups.OF_DAEMONS[:-1]),
    "takeover between two phases",
    "takeover during initialisation",
    "takeover within a round",
    "two deaths at once",
    "delay",
    "lost reply",
    "death while pushing",
    "checkpoint during training",
]


def simulate(seed, folder, chosen=None, **traits):
    picker = random.Random(f"backups {seed}")
    mode, count = MODES[seed % len(MODES)], picker.choice([1, 1, 1, 2])
    options = picker.choice(SYNC_OPTIONS) if mode == "sync" else None
    if chosen is None:
        chosen = picker.choices(backups.OF_DAEMONS, k=picker.randint(1, 4))
        chosen += picker.choices(backups.OF_TRAINERS, k=picker.randint(0, 2))
    traits = {"loss": picker.choice([0, 0, 0.005]), "size": picker.choice([1, 2, 2])} | traits
    folder = folder / str(seed)
    job = backups.BackedJob(seed, mode, folder, chosen, count, options=options, **traits)
    try:
        with pytest.MonkeyPatch.context() as patch:
            job.observe(patch)
            job.run()
        backups.check_backups(job)
        check_all(job)
    except Exception as error:
        names = [fault.__name__ for fault in chosen]
        error.add_note("\n".join([*job.world.log, f"with seed {seed}, {mode}, {options}, {names}"]))
        raise
    shutil.rmtree(folder)
    return job.fired


def explore(seeds, folder, chosen=None, **traits):
    return sum((simulate(seed, folder, chosen, **traits) for seed in seeds), Counter())


def test_no_schedule_loses_or_repeats_a_change(tmp_path):
    fired = explore(range(24), tmp_path)
    assert fired["takeover"] >= 15 and fired["takeover within a round"], fired


@pytest.mark.extended
@pytest.mark.timeout(600)
@pytest.mark.parametrize("first", range(1000, 3000, 200))
def test_two_thousand_schedules(first, tmp_path):
    fired = explore(range(first, first + 200), tmp_path)
    assert not [kind for kind in MUST_FIRE if not fired[kind]], fired


def test_schedules_fail_without_the_wait_for_the_backup(tmp_path, monkeypatch):
    monkeypatch.setattr(Stream, "_confirm", lambda stream: stream._prepare())
    with pytest.raises(AssertionError, match=r"^two primaries acknowledged|^\[\[[01]\."):
        explore(range(30), tmp_path, [backups.partition_of_copies] * 2, loss=0)


def test_schedules_fail_without_the_check_of_the_epoch(tmp_path, monkeypatch):
    swap = FileRecords.swap

    def overwrite(records, index, record):
        is_first = not record.changes  # spares and backups still compare
        swap(
            records, index, record if is_first else record._replace(version=records._latest(index))
        )

    monkeypatch.setattr(FileRecords, "swap", overwrite)
    monkeypatch.setattr(FileRecords, "read", _own_records(FileRecords.read))
    monkeypatch.setattr(Primary, "is_replaced", False)
    with pytest.raises(AssertionError, match=r"^two primaries acknowledged"):
        explore(range(30), tmp_path, [backups.partition_of_copies] * 2, loss=0)


def _own_records(read):
    """A primary then takes its own last write for the record."""

    def reading(records, indices):
        records.known.clear()
        return read(records, indices)

    return reading
