"""Resizes that are refused, or during which a daemon dies."""

import os
import signal
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

from pserver_optimizers import Sum
from tests.support.copies import protected
from tests.support.daemons import ONES, counts, join_counting
from tests.support.harness import join, wait_for
from tests.support.tables import follow, ones, rows_of
from tests.system.checkpoints.saved import exported
from tests.system.resizing.counting import Counting
from trainer_client import PServerError
from trainer_client.cluster import resizing

# As sitecustomize.py, it has one daemon act at a moment of a resize that $PSERVER_TEST_TRAP names.
TRAP = """
import os, sys, threading

if "serve" in sys.orig_argv:
    from pserver.resizing.move import Move
    from pserver.resizing.participant import Participant
    from pserver_proto.resize_pb2 import MoveRequest

    def spring(moment, shard):
        try:
            os.unlink(f"{os.environ['PSERVER_TEST_TRAP']}/{moment}-{shard.place.shard}")
        except FileNotFoundError:
            return
        os.kill(os.getpid(), int(os.environ["PSERVER_TEST_SIGNAL"]))

    def answer(self, request, original=Participant.answer):
        step = MoveRequest.Step.Name(request.step)
        response = original(self, request)
        if step == "PREPARE":  # so that the others commit without it
            threading.Timer(0.005, spring, ["PREPARED", self._shard]).start()
        spring(step, self._shard)
        return response

    def switch(self, original=Move.switch):
        if self.shard.journal.readers or not os.environ["PSERVER_TEST_BACKUPS"]:
            spring("SWITCH", self.shard)
        return original(self)

    Participant.answer, Move.switch = answer, switch
"""
MOMENTS = ["SEND", "DRAIN", "PREPARE", "PREPARED", "SWITCH"]


@pytest.fixture
def trapped(start_cluster, tmp_path, monkeypatch):
    def start(shards, backups, number=signal.SIGKILL):
        (tmp_path / "sitecustomize.py").write_text(TRAP)
        monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), *sys.path]))
        monkeypatch.setenv("PSERVER_TEST_TRAP", str(tmp_path))
        monkeypatch.setenv("PSERVER_TEST_SIGNAL", str(int(number)))
        monkeypatch.setenv("PSERVER_TEST_BACKUPS", "yes" * backups)
        folder = None if backups else tmp_path / "saved"
        return start_cluster(shards, backups=backups, checkpoint_dir=folder, restarts=True)

    return start


def resize_into(trap: Path, cluster, shards):
    """Returns the number of shards that the job then has."""
    trap.touch()
    try:
        cluster.resize(shards)
    except PServerError as error:
        assert "the job stays at" in str(error)
    wait_for(lambda: not trap.exists())
    return cluster._size


@pytest.mark.extended
@pytest.mark.timeout(900)
@pytest.mark.filterwarnings("error::trainer_client.PServerWarning")
@pytest.mark.parametrize("victim", [0, 1, 2])
@pytest.mark.parametrize(("mode", "size"), [("sync", 2), ("async", 3)])
def test_with_backups_no_death_loses_anything(trapped, connect, tmp_path, mode, size, victim):
    """Shard 2 is new while the job grows, and retires while it shrinks."""
    cluster, outcomes = trapped(size, backups=1), set()
    reader = connect(cluster)
    with Counting([connect(cluster) for _ in range(2)], mode) as job:
        for moment in MOMENTS:
            if victim == 2 and (size, moment) in {(2, "SEND"), (3, "SWITCH")}:
                moment = "ARRIVE" if size == 2 else "PREPARED"
            protected(reader)
            before, size = size, resize_into(tmp_path / f"{moment}-{victim}", cluster, 5 - size)
            outcomes.add(before == size)
            job.await_steps(3)
            assert len(reader.status()["shards"]) == size
    job.check(reader)
    assert outcomes == {False, victim != 0}  # a new shard 0 is asked again


@pytest.mark.extended
@pytest.mark.filterwarnings("error::trainer_client.PServerWarning")
@pytest.mark.parametrize(
    ("moment", "number"),
    [("FREEZE-0", signal.SIGTERM), ("SEND-1", signal.SIGSTOP), ("PREPARED-2", signal.SIGSTOP)],
)
def test_nor_does_a_stop_or_a_freeze(trapped, connect, tmp_path, moment, number):
    cluster = trapped(2, backups=1, number=number)
    with Counting([connect(cluster) for _ in range(2)], "sync") as job:
        protected(reader := connect(cluster))
        resize_into(tmp_path / moment, cluster, 3)
        job.await_steps(3)
    job.check(reader)


@pytest.mark.extended
@pytest.mark.filterwarnings("error::trainer_client.PServerWarning")
def test_nor_does_the_death_of_a_backup_or_a_later_takeover(trapped, connect):
    """Each backup must have come to its primary's state, in the new layout too."""
    cluster = trapped(2, backups=1)
    with Counting([connect(cluster) for _ in range(2)], "sync") as job:
        reader = connect(cluster)
        reader.init_table("capped", 1, Sum(), max_rows=3000)
        reader.set_rows("capped", *ones(np.arange(2000)))
        protected(reader)
        cluster.resize(3)
        reader.set_rows("capped", *ones(np.arange(2000, 4000)))
        cursor = follow(kept := {}, reader.scan_rows("capped")).cursor
        for shard in protected(reader):
            os.kill(shard["pid"], signal.SIGKILL)
        job.await_steps(3)
        assert rows_of(reader, "capped") == kept and len(kept) == 3000
        assert not reader.scan_rows("capped", since=cursor).whole
        victim = protected(reader)[1]["backups"][0]["pid"]
        with pytest.MonkeyPatch.context() as patch:

            def resize(*arguments, original=resizing.resize):
                threading.Timer(0.1, os.kill, [victim, signal.SIGKILL]).start()
                return original(*arguments)

            patch.setattr(resizing, "resize", resize)
            cluster.resize(2)
        job.await_steps(3)
    job.check(reader)


@pytest.mark.extended
@pytest.mark.parametrize("victim", [0, 1, 2])
@pytest.mark.parametrize("moment", ["PREPARE", "SWITCH"])
def test_without_backups_a_death_is_a_reported_rollback(trapped, connect, tmp_path, moment, victim):
    cluster, one = trapped(2, backups=0), {"n": np.ones(800_000, np.int64)}
    ps = join(connect(cluster), {"n": 0 * one["n"]}, Sum())
    ps.init_table("t", 1, Sum(), init_std=0)
    push = one | {"t": ones(np.arange(1000))}
    ps.step(push)
    ps.save_checkpoint()
    ps.step(push)
    size = resize_into(tmp_path / f"{moment}-{victim}", cluster, 3)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found = {*ps.step(push)["n"].tolist()}
    assert len(ps.status()["shards"]) == size and {*rows_of(ps, "t").values()} == found
    if victim == 2 and size == 2:  # it held nothing yet
        assert found == {3} and not caught
    else:
        assert found == {2, 3}
        assert [f"shard {victim} " in str(each.message) for each in caught] == [True]
        assert "restarted from a checkpoint and lost 1 update" in str(caught[0].message)


@pytest.mark.extended
@pytest.mark.parametrize("moment", ["FREEZE", "SWITCH"])
@pytest.mark.parametrize("slow", [0, 1])
def test_stopping_all_daemons_saves_the_job(trapped, connect, tmp_path, moment, slow):
    """One shard is still at that moment when the others want their last checkpoint."""
    cluster = trapped(2, backups=0, number=signal.SIGSTOP)
    cluster._restarts = False
    cluster._stop_supervisor()
    with join_counting(connect(cluster)) as ps:
        ps.step(ONES)
    (trap := tmp_path / f"{moment}-{slow}").touch()
    with ThreadPoolExecutor() as pool:
        pool.submit(cluster.resize, 3)
        wait_for(lambda: not trap.exists())
        for daemon in (daemons := cluster.shards):
            daemon.process.terminate()
        with suppress(subprocess.TimeoutExpired):  # time to go wrong
            daemons[1 - slow].process.wait(1)
        daemons[slow].process.send_signal(signal.SIGCONT)
        assert [daemon.process.wait(60) for daemon in daemons] == [0, 0, 0]
    assert counts(exported(tmp_path / "saved", tmp_path)) == [1, 1]


@pytest.mark.extended
def test_a_cluster_with_a_token_file_resizes(start_cluster, connect, tmp_path):
    (tmp_path / "token").write_text("a-token-that-is-long-enough")
    cluster = start_cluster(1, token_file=tmp_path / "token")
    ps = join_counting(connect(cluster, token="a-token-that-is-long-enough"))
    cluster.resize(2)
    assert counts(ps.step(ONES)) == [1, 1]


def test_what_cannot_work_is_refused_before_anything_moves(start_cluster, connect):
    cluster = start_cluster(2, max_memory="3M")
    with pytest.raises(PServerError, match="has initialised it"):
        cluster.resize(1)
    ps = join(connect(cluster), {"w": np.ones(4 * 131_072, np.int64)}, Sum())
    with pytest.raises(PServerError, match=r"stays at 2.*would hold 4194304 bytes, of its 3"):
        cluster.resize(1)
    ps.init_table("t", 1, None, max_rows=2)
    with pytest.raises(PServerError, match=r"stays at 2.*max_rows"):
        cluster.resize(3)
    for shards in 0, 1.5, "3":
        with pytest.raises(ValueError, match="whole number"):
            cluster.resize(shards)
    assert (ps.step({})["w"] == 1).all() and len(cluster.shards) == 2


@pytest.mark.extended
def test_a_trainer_that_leaves_before_it_hears_of_the_resize_holds_nobody_up(
    start_cluster, connect
):
    cluster = start_cluster(2, lease=60)
    stays, leaves = (join_counting(connect(cluster, timeout=20)) for _ in range(2))
    leaves._trainer.first_heartbeater._follow_layout = lambda: None  # it is too slow to hear
    cluster.resize(3)
    leaves.close()
    assert counts(stays.step(ONES)) == [1, 1]
