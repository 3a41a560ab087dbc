"""A job whose shards have backups, what can happen to their daemons, and what must hold.

No fault takes a shard's last copy that is in sync, so the usual checks allow no loss at all.
"""

import numpy as np

import pserver.runtime.copies
import pserver.storage.tables.group  # noqa: F401  # a World changes only what is imported
from pserver.backups.stream import Stream
from pserver.discovery.records import Record
from pserver.shard.shard import Shard as ServedShard
from pserver_optimizers import Sum
from pserver_proto.etcd.revisions import revision_of
from tests.simulation import faults
from tests.simulation.job import SIZE, Job, Shard, own_names
from tests.simulation.scheduler import sleep
from trainer_client import Rows

RECORD_LEASE = 2
_IDS = np.arange(6) * SIZE  # a push adds 1 to these rows, plus its number


class Daemon(Shard):
    def __repr__(self):
        return f"daemon {self.address.port}"

    def _note_clean_exit(self):
        pass

    def restart(self):
        for listener in [*self.job.world.network.listeners.values()]:  # left by a power cut
            if listener.process is self.process:
                listener.close()
        self.start()


class Copies:
    """It stands for a Shard that never restarts."""

    ends, is_stopping = (), False

    def __init__(self, job, index):
        self.job, self.index, self.is_hit = job, index, False
        self.count, self.mean, self.twin = own_names(job, index)
        self.daemons = [Daemon(job, index, 7000 + 100 * k) for k in range(1 + job.backups)]
        self.addresses = [daemon.address for daemon in self.daemons]

    def __repr__(self):
        return f"shard {self.index}"

    def in_sync(self):
        """By the record, the primary first."""
        paths = (self.job.records / f"shard-{self.index}").glob("[0-9]*")
        if not (path := max(paths, key=lambda path: int(path.name), default=None)):
            return []
        copies = Record.from_json(path.read_text(), 0, path).copies
        return [self.daemons[self.addresses.index(copy.address)] for copy in copies]


class BackedJob(Job):
    def __init__(self, seed, mode, folder, chosen, backups, **options):
        self.backups, self.records = backups, folder / ".records"
        flags = {"backups": backups, "etcd_lease": RECORD_LEASE}
        super().__init__(seed, mode, folder, chosen, flags=flags, **options)
        self.rows = None
        self.clean = set()  # the shards whose trial awaits its commit
        self.takeovers, self.acknowledged = [], []  # each a shard, an epoch and a time

    def start_shard(self, index):
        return Copies(self, index)

    def more_gradients(self, client, push):
        if not hasattr(client, "has_table"):
            client.init_table("rows", 1, Sum(), init_std=0, max_rows=10_000)
            client.has_table = True
        return {"rows": Rows(_IDS + push.number, np.ones((len(_IDS), 1), np.float32))}

    def read_more(self, client):
        client.init_table("rows", 1, Sum(), init_std=0, max_rows=10_000)
        self.rows = client.get_rows("rows", _IDS + np.arange(SIZE)[:, None], create=False)[..., 0]

    def observe(self, patch):
        """Note each takeover, and when the latest change was made that each reply vouches for."""
        read, confirm, take_over = Stream._read, Stream._confirm, ServedShard.take_over

        def moment(shard, time):
            return shard.place.shard, revision_of(shard.boot_id), time

        def reading(stream, change):
            stream.changed_at = self.world.now
            return read(stream, change)

        def confirming(stream):
            changed_at = getattr(stream, "changed_at", 0)
            is_clean = stream._shard.job._job._pacing.image().get("trial")
            (self.clean.add if is_clean else self.clean.discard)(stream._shard.place.shard)
            confirm(stream)
            self.acknowledged.append(moment(stream._shard, changed_at))

        def taking_over(shard, boot_id, images, *rounds):
            take_over(shard, boot_id, images, *rounds)
            self.takeovers.append(moment(shard, self.world.now))
            self.fired["takeover"] += 1
            self.fired["takeover between two phases"] += bool(images["rounds"][2].get("trial"))
            self.fired["takeover during initialisation"] += not shard.job.has_model
            self.fired["takeover within a round"] += any(
                own.units for own in shard.job.applied().values()
            ) or any(member.rest for member in shard.job.report().trainers)

        patch.setattr(Stream, "_read", reading)
        patch.setattr(Stream, "_confirm", confirming)
        patch.setattr(ServedShard, "take_over", taking_over)


def check_backups(job):
    for index, epoch, taken_at in job.takeovers:
        late = [each for each in job.acknowledged if each[0] == index and each[1] < epoch]
        assert all(changed_at <= taken_at for _, _, changed_at in late), (
            "two primaries acknowledged"
        )
    assert np.isin(job.rows, (0, 1)).all(), f"a push counted twice: {job.rows}"
    assert not job.rows[len(job.pushes) :].any(), job.rows
    lost = [p.number for p in job.pushes if p.acknowledged and not job.rows[p.number].all()]
    assert not lost, f"acknowledged pushes are lost: {lost}"
    for trainer in job.trainers:
        assert not [warning for warning in trainer.process.warnings if "restarted" in str(warning)]
    assert not [shard for shard in job.final_status["shards"] if shard["lost"]]


# Faults


def _at_some_moment(job):
    if job.random.random() < 0.2 and faults.trainer_in(job, "initialising"):
        sleep(job.random.random() * 0.06 * job.size)
    else:
        faults.wait_for_a_push(job)


def _on_a_copy(name, position):
    """A fault that strikes the primary, or with -1 a backup, of a shard that has both."""

    def decorate(strike):
        def fault(job):
            _at_some_moment(job)
            shard = job.random.choice(job.shards)
            for _ in range(200):
                if not shard.is_hit and len(daemons := shard.in_sync()) > 1:
                    shard.is_hit = True
                    job.fired[name] += bool(job.working())
                    job.world.note(f"{name}: {daemons[position]}")
                    strike(job, shard, daemons[position], daemons)
                    shard.is_hit = False
                    return
                sleep(0.03)

        fault.__name__ = name
        return fault

    return decorate


def _death(job, shard, victim, in_sync):
    victims = [victim]
    if len(in_sync) > 2 and job.random.random() < 0.5:
        victims.append(in_sync[1])
        job.fired["two deaths at once"] += 1
    for each in victims:
        each.kill(silently=job.random.random() < 0.3)
    _restart(job, shard, victims)


def _termination(job, shard, victim, in_sync):
    victim.terminate()
    job.until(lambda: not victim.process.alive)
    _restart(job, shard, [victim])


def _restart(job, shard, victims):
    while {*victims} & {*shard.in_sync()}:
        sleep(0.05)
    for victim in victims:
        victim.restart()


def _seconds(job):
    return job.random.choice([0.3, 2.2, 3, 6]) * job.random.uniform(0.8, 1.2)


def _pause(job, shard, victim, in_sync):
    victim.process.pause(seconds := _seconds(job))
    sleep(seconds + 0.5)


def _partition_of_copies(job, shard, victim, in_sync):
    others = [daemon.process for daemon in shard.daemons if daemon is not victim]
    job.world.network.part([victim.process], others, seconds := _seconds(job))
    sleep(seconds + 0.5)


def _isolation(job, shard, victim, in_sync):
    """From all others, and perhaps from the record."""
    job.has_cut_off_trainers |= victim is in_sync[0]
    job.world.network.part([victim.process], None, seconds := _seconds(job))
    if victim is not in_sync[0] or job.random.random() < 0.5:
        victim.process.cut_off = job.records, job.world.now + seconds
        job.record_outage_end = max(job.record_outage_end, job.world.now + seconds)
    sleep(seconds + 0.5)


def death_between_two_phases(job):
    """Of a primary, and perhaps of a trainer, when a verdict has been reached or soon after."""
    faults.wait_for_a_push(job)
    shard = job.random.choice(job.shards)
    for _ in range(300 * bool(job.max_norm or job.overlap)):
        if shard.index in job.clean and not shard.is_hit and len(daemons := shard.in_sync()) > 1:
            shard.is_hit = True
            sleep(job.random.random() * 0.01)
            if job.random.random() < 0.5 and len(job.working()) > 1:
                faults.kill_trainer(job, job.random.choice(job.working()))
            if daemons == shard.in_sync():
                _death(job, shard, daemons[0], daemons)
            shard.is_hit = False
            return
        sleep(0.002)


def record_outage(job):
    """For the primaries or for all daemons, while other faults go on."""
    _at_some_moment(job)
    job.fired["record outage"] += bool(job.working())
    is_total, end = job.random.random() < 0.5, job.world.now + _seconds(job)
    job.record_outage_end = max(job.record_outage_end, end)
    for shard in job.shards:
        for daemon in shard.daemons if is_total else shard.in_sync()[:1]:
            daemon.process.cut_off = job.records, end


primary_death = _on_a_copy("primary's death", 0)(_death)
primary_pause = _on_a_copy("primary's pause", 0)(_pause)
partition_of_copies = _on_a_copy("partition of copies", 0)(_partition_of_copies)
OF_DAEMONS = [
    primary_death,
    primary_death,
    primary_pause,
    partition_of_copies,
    _on_a_copy("primary's termination", 0)(_termination),
    _on_a_copy("primary's isolation", 0)(_isolation),
    _on_a_copy("backup's death", -1)(_death),
    _on_a_copy("backup's termination", -1)(_termination),
    _on_a_copy("backup's pause", -1)(_pause),
    _on_a_copy("backup's isolation", -1)(_isolation),
    record_outage,
    death_between_two_phases,
]
OF_TRAINERS = [
    faults.late_join,
    faults.death_in_mid_push,
    faults.death_of_the_initialiser,
    faults.trainer_pause,
    faults.checkpoint,
]
