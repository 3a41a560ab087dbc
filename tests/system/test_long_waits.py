"""A long wait logs once whom it is for. Here half a second counts as long."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from pserver_optimizers import Sum
from pserver_proto.net import deadline
from tests.support.daemons import ONES, join_counting
from tests.support.harness import freeze, in_threads, wait_for


@pytest.fixture(autouse=True)
def short_patience(monkeypatch):
    monkeypatch.setattr(deadline, "_NOTICE_SECONDS", 0.5)


def test_each_kind_of_wait_names_its_cause_once(start_cluster, connect, caplog, tmp_path):
    cluster = start_cluster(1, checkpoint_dir=tmp_path)
    slow, fast, reader = (connect(cluster, name=name) for name in ("slow", "fast", "reader"))
    shard, process = f"shard 0 at {cluster.address}", cluster.shards[0].process

    def expect(wait, release, text):
        caplog.clear()
        with ThreadPoolExecutor() as pool:
            waiting = pool.submit(wait)
            try:
                wait_for(lambda: caplog.messages or waiting.done(), 8)
            finally:
                release()
            waiting.result()
        assert caplog.messages == [text]

    def initialise():
        slow.init_param("count", ONES["count"], Sum())
        slow.finish_init_params()

    because = f"waiting up to 60 s, because {shard}"
    assert slow.begin_init_params()
    expect(fast.begin_init_params, initialise, f"{because} waits for slow to initialise the job")
    expect(lambda: fast.step(ONES), lambda: slow.step(ONES), f"{because} waits for slow")
    expect(
        lambda: reader.get_params(newer_than=1),
        lambda: in_threads(lambda i: (slow, fast)[i].step(ONES), 2),
        f"{because} is still at version 1",
    )
    freeze(process)
    expect(
        reader.save_checkpoint,
        lambda: process.send_signal(signal.SIGCONT),
        f"still waiting for {shard} to finish Save",
    )


def test_a_wait_that_runs_out_was_logged_once(start_cluster, connect, caplog):
    trainer = join_counting(connect(start_cluster(1), timeout=1.5), trainers=2)
    caplog.clear()
    with pytest.raises(TimeoutError, match="1 more trainer to join"):
        trainer.step(ONES)
    assert len(caplog.messages) == 1 and "1 more trainer to join" in caplog.text
