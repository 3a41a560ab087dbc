"""Seeded schedules of jobs with backups, in which daemons die, stand still and are cut off."""

import random
import shutil
from collections import Counter

import pytest

from pserver.backups.standing import Standing
from pserver.backups.stream import Stream
from pserver.discovery.file_records import FileRecords
from pserver_proto.errors import PServerError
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
    fired = Counter()
    for seed in range(100):
        fired += simulate(seed, tmp_path)
        if fired["takeover"] >= 10 and fired["takeover within a round"]:
            return
    pytest.fail(f"too few takeovers: {fired}")


@pytest.mark.extended
@pytest.mark.timeout(600)
@pytest.mark.parametrize("first", range(1000, 3000, 200))
def test_two_thousand_schedules(first, tmp_path):
    fired = explore(range(first, first + 200), tmp_path)
    assert not [kind for kind in MUST_FIRE if not fired[kind]], fired


def _without_the_wait(patch):
    patch.setattr(Stream, "_confirm", Stream._prepare)


def _without_the_epoch(patch):
    """A primary then overlooks its successor's record, and writes over it."""
    swap, note = FileRecords.swap, Standing._note

    def overwrite(records, index, record):
        version = records._fetch([index])[index].version if record.changes else record.version
        swap(records, index, record._replace(version=version))
        records.known.clear()

    def overlook(standing, record, renewed):
        is_ousted = standing.record and standing.record.primary == standing.copy != record.primary
        note(standing, standing.record if is_ousted else record, renewed)

    patch.setattr(FileRecords, "swap", overwrite)
    patch.setattr(Standing, "_note", overlook)


@pytest.mark.parametrize(
    "remove", [_without_the_wait, pytest.param(_without_the_epoch, marks=pytest.mark.extended)]
)
def test_schedules_fail_if_a_safeguard_is_removed(remove, tmp_path):
    def run(seed, folder):
        simulate(seed, tmp_path / folder, [backups.partition_of_copies] * 2, loss=0)

    def shows_harm(seed):
        try:
            run(seed, "changed")
        except (AssertionError, PServerError) as error:
            return str(error).startswith(("acknowledged pushes are lost", "two primaries"))

    with pytest.MonkeyPatch.context() as patch:
        remove(patch)
        caught = next(filter(shows_harm, range(1, 200)), None)
    assert caught
    run(caught, "unchanged")
