"""Clipping, overlap and int8, with deaths, retries and rollbacks between the two phases."""

import pytest

from tests.simulation.job import Options
from tests.simulation.test_schedules import MUST_FIRE, explore
from trainer_client.operations import orders

BITES_AT_TIMES = 0.8
CASES = {
    "clipping": Options(max_norm=BITES_AT_TIMES),
    "overlap": Options(overlap=True),
    "int8": Options(compression="int8"),
    "overlap and int8": Options(overlap=True, compression="int8"),
    "all": Options(BITES_AT_TIMES, True, "int8"),
}


@pytest.fixture(autouse=True)
def cut_the_smallest_slabs(monkeypatch):
    monkeypatch.setattr(orders, "SMALLEST_PART", 1)


def expected(options):
    clipping = ["clipped round", "round within the norm"] if options.max_norm else []
    return clipping + (
        ["overlapped step", "redone step", "slab in parts"] if options.overlap else []
    )


@pytest.mark.parametrize("case", ["clipping", "overlap", "all"])
def test_no_schedule_deadlocks_or_differs_from_the_naive_model(case, tmp_path):
    fired = explore(range(15), "sync", tmp_path, options=CASES[case])
    kinds = [*expected(CASES[case]), "lost reply", "death while pushing", "lost push"]
    assert not [kind for kind in kinds if not fired[kind]], fired


def test_an_async_trainer_clips_its_own_push(tmp_path):
    assert explore(range(5), "async", tmp_path, options=CASES["clipping"])["clipped round"]


@pytest.mark.extended
@pytest.mark.parametrize("first", range(1000, 1400, 200))
@pytest.mark.parametrize("case", CASES)
def test_many_more_schedules(case, first, tmp_path):
    fired = explore(range(first, first + 200), "sync", tmp_path, options=CASES[case])
    assert min(fired[kind] for kind in MUST_FIRE + expected(CASES[case])) >= 3, fired
