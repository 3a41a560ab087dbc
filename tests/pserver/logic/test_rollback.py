"""A restored shard, which a checkpoint reaches before a trainer that has a push for it."""

import pytest

from pserver.logic.job import Job
from pserver.logic.members import Applicant, Confirmation, Progress
from pserver.logic.quorum import RETURN_SECONDS
from pserver.logic.round import Windows
from pserver_proto.model.placement import Place
from pserver_proto.model.specs import Policy

SYNC = Policy("sync")


@pytest.fixture
def job():
    job = Job(Place(1, 2), "job", lease=60)
    job.restore("job", SYNC, 3, {}, 0, Windows())
    job.tick(0)
    job.advance(job.add_temporary("hold", "a checkpoint", 60), 6)
    return job


def test_a_trainer_that_returns_in_time_keeps_its_round(job):
    job.tick(RETURN_SECONDS / 2)
    trainer = Applicant("t", "client", "name", SYNC, 1)
    member = job.resume(trainer, Confirmation("job", 5, 1, Progress(5, 1)), RETURN_SECONDS / 2)
    job.tick(2 * RETURN_SECONDS)
    assert (member.round, job.version, job.lost) == (5, 5, 2)


def test_the_shard_goes_on_if_none_returns(job):
    job.tick(RETURN_SECONDS)
    assert (job.version, job.lost) == (6, 3)
