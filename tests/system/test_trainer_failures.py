"""Trainers that finish early, die, freeze, fork or are interrupted."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from pserver_optimizers import SGD, Sum
from tests.support.harness import TRANSPORTS, freeze, join, shard_status, wait_for
from trainer_client import Client, PServerError

START = {"count": np.zeros(600_000, np.int64)}
MODES = [{"mode": "sync"}, {"mode": "ssp", "staleness": 0}, {"mode": "async"}]
NEVER = 600  # a lease that cannot be what ends a wait
SHORT = 4  # a lease that a test can wait out, and that healthy trainers keep on a busy machine


def adding(amount):
    return {"count": np.full(600_000, amount)}


def names_at(cluster):
    return [sorted(t.name for t in shard_status(s.address).trainers) for s in cluster.shards]


def target(trainer, batch):
    return np.random.default_rng([trainer, batch]).standard_normal(600_000)


def fit(ps, trainer, batches):
    join(ps, {"w": np.zeros(600_000)}, SGD(lr=0.1, momentum=0.5), trainers=3)
    params = ps.get_params()
    for batch in range(batches):
        ps.step({"w": params["w"] - target(trainer, batch)}, out=params, weight=trainer + 1)
    ps.close()
    return params["w"]


def test_trainers_with_5_7_and_10_batches_match_a_replay(start_cluster, remote):
    cluster, lengths = start_cluster(2), (5, 7, 10)
    trainers = [remote(cluster) for _ in lengths]
    for index, trainer in enumerate(trainers):
        trainer.start(fit, index, lengths[index])
    weights, velocity, replay = np.zeros(600_000), 0, []
    for batch in range(10):
        present = [index for index, length in enumerate(lengths) if batch < length]
        gradients = [weights - target(index, batch) for index in present]
        velocity = 0.5 * velocity + np.average(gradients, axis=0, weights=np.add(present, 1))
        weights = weights - 0.1 * velocity
        replay.append(weights)
    for trainer, length in zip(trainers, lengths, strict=True):
        assert np.allclose(trainer.result(), replay[length - 1], rtol=0, atol=1e-12)


def fork_a_worker(ps):
    """Returns the child's id, and what it was told when it tried the client."""
    reading, writing = os.pipe()
    if not (child := os.fork()):
        for attempt in (ps.get_params, lambda: Client("127.0.0.1:1")):
            try:
                attempt()
            except PServerError as error:
                os.write(writing, f"{error}\n".encode())
        ps.close()
        os.close(writing)
        time.sleep(600)
        os._exit(0)
    os.close(writing)
    with open(reading) as told:
        return child, told.read()


@pytest.mark.mostly_extended
@pytest.mark.parametrize(("transport", "options"), [*zip(TRANSPORTS[::-1], MODES, strict=True)])
def test_a_killed_trainer_is_noticed_though_its_forked_child_lives(
    start_cluster, connect, remote, stack, transport, options
):
    cluster = start_cluster(2, lease=NEVER)
    victim = remote(cluster, name="victim", transport=transport)
    victim.call(join, START, Sum(), **options)
    victim.call(Client.send_grads, adding(1))
    child, told = victim.call(fork_a_worker)
    stack.callback(os.kill, child, signal.SIGKILL)
    assert "a forked child cannot use it" in told and "spawn" in told
    assert victim.call(Client.send_grads, adding(1))

    survivor = join(connect(cluster, name="survivor", transport=transport), {}, **options)
    with ThreadPoolExecutor() as pool:
        steps = pool.submit(lambda: [survivor.step(adding(10)) for _ in range(3)])
        if options["mode"] != "async":
            wait_for(lambda: shard_status(cluster.shards[0].address).waiting_for == ["victim"])
        victim.signal(signal.SIGKILL)
        assert (steps.result()[-1]["count"] == 32).all()
    wait_for(lambda: names_at(cluster) == [["survivor"]] * 2)


def fork_and_exit_normally(ps):
    if not (child := os.fork()):
        raise SystemExit(7)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def test_a_forked_child_that_exits_leaves_its_parent_in_the_job(start_cluster, remote):
    trainer = remote(start_cluster(1), transport="grpc")
    trainer.call(join, START, Sum())
    for _ in range(5):
        assert trainer.call(fork_and_exit_normally) == 7
        assert trainer.call(Client.send_grads, adding(1))
    assert not trainer.warnings


@pytest.mark.mostly_extended
@pytest.mark.parametrize(("transport", "options"), [*zip(TRANSPORTS, MODES, strict=True)])
def test_a_frozen_trainer_is_evicted_and_rejoins_without_its_stale_push(
    start_cluster, connect, remote, transport, options
):
    cluster = start_cluster(2, lease=SHORT)
    sleeper = remote(cluster, name="sleeper", transport=transport)
    sleeper.call(join, START, Sum(), **options)
    with connect(cluster, name="steady") as steady:
        join(steady, {}, **options)
        freeze(sleeper.process)
        for _ in range(3):
            assert steady.send_grads(adding(1))
        wait_for(lambda: names_at(cluster) == [["steady"]] * 2)
        sleeper.signal(signal.SIGCONT)
        params = sleeper.call(Client.step, adding(1000))
    assert not params.applied and (params["count"] == 3).all()
    assert "dropped" in sleeper.warnings[0]
    assert (sleeper.call(Client.step, adding(10))["count"] == 13).all()


@pytest.mark.extended
def test_a_slow_step_is_not_a_death_and_nor_is_a_shards_own_pause(start_cluster, connect):
    cluster = start_cluster(1, lease=SHORT)
    ps = join(connect(cluster), START, Sum())
    time.sleep(SHORT + 0.5)  # the slow step
    freeze(cluster.shards[0].process)
    time.sleep(SHORT + 0.5)
    cluster.shards[0].process.send_signal(signal.SIGCONT)
    assert ps.send_grads(adding(1))


def test_ctrl_c_ends_a_wait_and_the_trainer_can_go_on(start_cluster, connect, remote):
    cluster = start_cluster(2, lease=NEVER)
    trainer = remote(cluster, name="interrupted")
    trainer.call(join, START, Sum())
    with connect(cluster, name="idle") as idle:
        join(idle, {})
        trainer.start(Client.send_grads, adding(1000))
        wait_for(lambda: shard_status(cluster.shards[1].address).waiting_for == ["idle"])
        trainer.signal(signal.SIGINT)
        with pytest.raises(KeyboardInterrupt, match="either all of its gradient or none"):
            trainer.result()
        assert (idle.step(adding(1))["count"] == 1).all()
    assert (trainer.call(Client.step, adding(1))["count"] == 2).all()


def initialise_up_to(ps, point):
    """0: elected. 1: values sent. 2: shard 2 finished. 3: shard 1 finished too."""
    assert ps.begin_init_params(trainers=2)
    if point:
        ps.init_param("count", adding(-1)["count"], Sum())
        ps.init_param("extra", np.zeros(600_000))
    if point > 1:
        link = ps._shards.links[3 - point]
        link.call = _stop_at_finish(link.call)
        with pytest.raises(InterruptedError):
            ps.finish_init_params()


def _stop_at_finish(call):
    def guarded(method, *arguments, **options):
        if method == "FinishInitParams":
            raise InterruptedError
        return call(method, *arguments, **options)

    return guarded


@pytest.mark.extended
def test_the_initialiser_may_die_at_any_point(start_cluster, connect, remote):
    cluster = start_cluster(3, lease=NEVER)
    doomed = [remote(cluster) for _ in range(4)]
    for point, trainer in enumerate(doomed):
        trainer.call(initialise_up_to, point)
        finished = [shard_status(shard.address).initialized for shard in cluster.shards]
        assert sum(finished) == max(0, point - 1)
        trainer.kill()
    heir = join(connect(cluster), START, Sum(), trainers=2)
    params = heir.step(adding(1))
    assert list(params) == ["count"] and (params["count"] == 1).all()


@pytest.mark.extended
def test_a_frozen_initialiser_cannot_undo_its_successors_work(start_cluster, connect, remote):
    cluster = start_cluster(2, lease=SHORT)
    first = remote(cluster)
    first.call(initialise_up_to, 1)
    freeze(first.process)
    heir = join(connect(cluster), START, Sum())
    first.signal(signal.SIGCONT)
    with pytest.raises(PServerError, match="already initialized"):
        first.call(Client.finish_init_params)
    assert not first.call(Client.begin_init_params)
    assert (heir.get_params()["count"] == 0).all()


@pytest.mark.extended
def test_a_read_does_not_hide_an_eviction_from_the_next_push(start_cluster, remote):
    cluster = start_cluster(1, lease=SHORT)
    sleeper = remote(cluster)
    sleeper.call(join, START, Sum())
    for read, applied in ((Client.get_state, False), (Client.get_params, True)):
        freeze(sleeper.process)
        wait_for(lambda: names_at(cluster) == [[]])
        sleeper.signal(signal.SIGCONT)
        sleeper.call(read)
        assert sleeper.call(Client.send_grads, adding(1)) == applied


def reconnect_in_a_child(ps, address):
    ps.close()
    if not (child := os.fork()):
        signal.alarm(30)
        os._exit(int(Client(address).get_params()["count"][0]))
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def test_a_child_forked_after_close_can_connect(start_cluster, remote):
    cluster = start_cluster(1)
    trainer = remote(cluster)
    trainer.call(join, adding(7))
    assert trainer.call(reconnect_in_a_child, cluster.address) == 7
