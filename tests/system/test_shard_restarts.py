"""A shard dies and comes back while trainers run their ordinary loop."""

import re

import numpy as np
import pytest

from pserver_optimizers import Sum
from tests.support.harness import TRANSPORTS, freeze, join, shard_status, wait_for
from tests.system.chaos import changes, training
from trainer_client import Client, PServerError, PServerWarning

START = {"count": np.zeros(600_000, np.int64)}
ONE = {"count": np.ones(600_000, np.int64)}


def push(ps, times):
    assert all(ps.send_grads(ONE) for _ in range(times))


@pytest.mark.mostly_extended
@pytest.mark.parametrize(
    ("transport", "options", "shards", "victim"),
    [
        (TRANSPORTS[0], {"mode": "sync"}, 2, 0),
        (TRANSPORTS[1], {"mode": "sync"}, 1, 0),
        (TRANSPORTS[2], {"mode": "sync"}, 2, 1),
        (TRANSPORTS[1], {"mode": "ssp", "staleness": 1}, 2, 1),
        (TRANSPORTS[0], {"mode": "async"}, 2, 0),
    ],
)
def test_trainers_go_on_and_are_told_what_was_lost(
    start_cluster, connect, remote, tmp_path, transport, options, shards, victim
):
    cluster = start_cluster(shards, checkpoint_dir=tmp_path)
    trainers, reader = [remote(cluster, transport=transport) for _ in range(2)], connect(cluster)

    def everybody(function, *arguments, meanwhile=lambda: None, **keywords):
        for trainer in trainers:
            trainer.start(function, *arguments, **keywords)
        meanwhile()
        for trainer in trainers:
            trainer.result()

    everybody(join, START, Sum(), trainers=2, **options)
    everybody(push, 3)
    reader.save_checkpoint()
    everybody(push, 4)
    assert (reader.get_params()["count"] == 14).all()
    cluster.kill(victim)
    everybody(push, 5, meanwhile=lambda: cluster.restart(victim))

    lost, version = (4, 12) if options["mode"] == "sync" else (8, 24)
    for trainer in trainers:
        (warning,) = trainer.warnings
        assert re.match(f"shard {victim} at .* lost {lost} updates?,", warning)
    params = reader.get_params()
    assert params.version == version
    assert np.unique(params["count"]).tolist() == [16, 24][:shards]


def test_a_shard_that_comes_back_empty_is_an_error(start_cluster, connect):
    cluster = start_cluster(2)
    ps, reader = join(connect(cluster), START, Sum()), connect(cluster)
    ps.send_grads(ONE)
    reader.get_params()
    cluster.kill(0)
    cluster.restart(0)
    for call in (
        lambda: ps.step(ONE),
        ps.get_params,
        ps.begin_init_params,
        reader.get_params,
        lambda: Client(cluster.address),
    ):
        with pytest.raises(PServerError, match="restarted with no checkpoint"):
            call()
    assert shard_status(cluster.shards[1].address).version >= 1


@pytest.mark.mostly_extended
@pytest.mark.parametrize("frozen", [False, True])
def test_a_shard_that_stays_away_is_named(start_cluster, connect, frozen):
    cluster = start_cluster(2)
    ps = join(connect(cluster), START, Sum())
    ps._shards._timeout = 1
    if frozen:
        freeze(cluster.shards[1].process)
    else:
        cluster.kill(1)
    with pytest.raises(TimeoutError, match=cluster.shards[1].address):
        ps.step(ONE)


@pytest.mark.extended
@pytest.mark.parametrize("mode", ["sync", "async"])
def test_each_loss_is_reported_once_whatever_the_trainer_does_next(
    start_cluster, connect, tmp_path, mode
):
    cluster = start_cluster(1, checkpoint_dir=tmp_path)
    ps = join(connect(cluster), START, Sum(), mode=mode, trainers=2)
    join(connect(cluster), {}, mode=mode, trainers=2).close()

    push(ps, 5)
    cluster.kill(0)
    cluster.restart(0)
    with pytest.warns(PServerWarning, match="lost 5 updates"):
        ps.save_model(tmp_path / "model")

    push(ps, 3)
    cluster.kill(0)
    ps._shards._timeout, timeout = 0.3, ps._shards._timeout
    with pytest.raises(TimeoutError):  # so the trainer comes back under a new identity
        ps.step(ONE)
    ps._shards._timeout = timeout
    cluster.restart(0)
    with pytest.warns(PServerWarning, match="lost 3 updates"):
        params = ps.step(ONE)
    assert params.version == 9 and (params["count"] == 1).all()

    ps.save_checkpoint()
    push(ps, 2)
    cluster.kill(0)
    cluster.restart(0)
    with pytest.warns(PServerWarning, match="lost 2 updates"):
        assert (ps.step(ONE)["count"] == 2).all()
    assert shard_status(cluster.address).lost == 10


def test_a_restart_does_not_cut_the_wait_for_the_first_round_short(
    start_cluster, connect, tmp_path
):
    cluster = start_cluster(1, checkpoint_dir=tmp_path)
    ps = join(connect(cluster, timeout=20), START, Sum(), trainers=2)
    cluster.kill(0)
    cluster.restart(0)
    wait_for(lambda: shard_status(cluster.address).trainers)
    ps._shards._timeout = 3  # past the wait for returning trainers
    with pytest.raises(TimeoutError, match="1 more trainer to join"):
        ps.step(ONE)


@pytest.mark.extended
def test_chaos_among_writes_and_loads_balances_its_books():
    changes.run(0, bursts=2)


@pytest.mark.extended
def test_chaos_in_training_balances_its_books():
    training.run(0, steps=900, interval=0.7)
