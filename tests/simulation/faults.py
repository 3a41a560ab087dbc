"""What can happen to a job. Each fault picks its moment, and counts itself only if it happened.

The network's faults are in network.py.
"""

from pserver_proto.errors import PServerError
from tests.simulation.job import LEASE, Promise, Shard
from tests.simulation.scheduler import sleep

_PATIENCE_SECONDS = 4 * LEASE


def late_join(job):
    wait_for_a_push(job)
    job.fired["late join"] += bool(job.pushes and job.working())
    job.add_trainer()


def trainer_death(job):
    sleep(job.random.random() * job.random.choice([0.05, 0.5]))
    kill_trainer(job, trainer_in(job))


def death_in_mid_push(job):
    wait_for_a_push(job)
    victim = trainer_in(job, "pushing")
    sleep(job.random.random() * 0.005)
    kill_trainer(job, victim)


def death_of_the_initialiser(job):
    victim = trainer_in(job, "initialising")
    sleep(job.random.random() * 0.025 * job.size)
    kill_trainer(job, victim)


def trainer_pause(job):
    state = job.random.choice([None, "initialising", "pushing"])
    if state != "initialising":
        wait_for_a_push(job)
    if victim := trainer_in(job, state):
        sleep(job.random.random() * (0.05 if state == "initialising" else 0.005))
        seconds = job.random.uniform(0.5, 2) * LEASE
        job.fired["pause past the lease"] += seconds > LEASE and victim.process.alive
        job.world.note(f"{victim} stands still for {seconds:.3f} s")
        victim.process.pause(seconds)


def checkpoint(job):
    wait_for_a_push(job)
    _save(job)


def shard_death(job):
    _stop_shards(job, Shard.kill, "shard death")


def shard_termination(job):
    """SIGTERM. A daemon that exits with 0 promises that no acknowledged push is lost."""
    _stop_shards(job, Shard.terminate, "shard termination")


def shard_death_during_initialisation(job):
    if not trainer_in(job, "initialising"):
        return
    sleep(job.random.random() * 0.04 * job.size)
    shard = job.random.choice(job.shards)
    has_finished = any(trainer.has_joined for trainer in job.trainers)
    if shard.is_serving() and (job.checkpoints() or not (has_finished or job.world.network.loss)):
        job.fired["shard death during initialisation"] += not has_finished
        job.world.note(f"stops {shard}")
        shard.kill()
        sleep(job.random.random() * job.random.choice([0.01, LEASE]))
        shard.start()
        _fill_the_quorum(job)


FAULTS = [
    late_join,
    trainer_death,
    death_in_mid_push,
    death_of_the_initialiser,
    trainer_pause,
    checkpoint,
    shard_death,
    shard_death_during_initialisation,
    shard_termination,
]


def wait_for_a_push(job):
    """Until about the start of one, which may be any of the job's."""
    count = job.random.randint(1, 3 * job.quorum)
    job.until(lambda: len(job.pushes) >= count or not job.working())
    sleep(job.random.random() * job.random.choice([0.002, 0.02]))


def trainer_in(job, state=None):
    """One in that state. None if none comes to it."""

    def candidates():
        return [trainer for trainer in job.working() if state in (None, trainer.state)]

    return job.random.choice(candidates()) if job.until(candidates, LEASE) else None


def kill_trainer(job, victim):
    if victim and victim.process.alive:
        job.fired[f"death while {victim.state}"] += 1
        job.world.note(f"kills {victim}")
        victim.process.kill(silently=job.random.random() < 0.3)
        if not victim.has_joined:  # or the first round would rightly wait for ever
            job.add_trainer(victim.expects)
        job.changed.notify()


def _save(job):
    with job.connect("saver") as client:
        asked = job.world.now
        try:
            folder = job.folder / client.save_checkpoint()
            job.promises.append(Promise(folder, asked, job.world.now))
            job.fired["checkpoint during training"] += bool(job.working())
        except PServerError as error:
            job.world.note(repr(error))
            job.fired["failed checkpoint"] += 1
            is_excused = job.world.network.loss or job.record_outage_end > asked
            assert is_excused or any(s.ends or s.is_stopping for s in job.shards), error


def _stop_shards(job, stop, name):
    """Some or all of those that run, and then start them again."""
    wait_for_a_push(job)
    while not job.checkpoints():  # the first may have failed
        _save(job)
    running = [shard for shard in job.shards if shard.is_serving()]
    shards = job.random.sample(running, min(len(running), job.random.choice([1, 1, job.size])))
    for shard in shards:
        job.world.note(f"stops {shard}")
        stop(shard)
    job.fired[name] += bool(shards and job.working())
    job.until(lambda: not any(shard.process.alive for shard in shards))
    sleep(job.random.random() * job.random.choice([0.2, 2]) * LEASE)
    for shard in shards:
        shard.start()
    _fill_the_quorum(job)


def _fill_the_quorum(job):
    """To a restored shard that hears of no earlier round the job is new, and needs its quorum."""
    if not job.until(lambda: not job.working(), _PATIENCE_SECONDS):
        with job.connect("operator") as client:
            if any("to join" in whom for whom in job.status(client)["waiting_for"]):
                job.fired["quorum after a restart"] += 1
                for _ in range(job.quorum):
                    job.add_trainer()
