"""An acknowledged change is kept, or somebody is told. A checkpoint folder is never spoilt."""

import os
import re
import resource
import shutil
import signal
import subprocess
import warnings
from collections.abc import Mapping
from contextlib import closing

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

from pserver_optimizers import SGD, Sum
from pserver_proto import model_pb2
from pserver_proto.net.addresses import parse_address
from pserver_proto.net.channels import Channel
from pserver_proto.net.credentials import Credentials
from pserver_proto.service_pb2 import SendGradRequest
from tests.support.daemons import ONES, command, counts, join_counting
from tests.support.harness import freeze, in_threads, join, shard_status, wait_for
from tests.support.systems import linux_only
from tests.support.tools import require
from trainer_client import Client, PServerError, PServerWarning, Rows
from trainer_client.operations import model_files
from trainer_client.torch import DistributedOptimizer

pytestmark = pytest.mark.filterwarnings("error::trainer_client.PServerWarning")
IDS = np.arange(100)


def crash(cluster, *indices, **flags):
    for index in indices:
        cluster.kill(index)
    for index in indices:
        cluster.restart(index, **flags)


def stop(cluster, index):
    cluster.shards[index].process.terminate()
    return cluster.shards[index].process.wait(30)


def checkpoints(root):
    return sorted(path.name for path in root.glob("checkpoint-*"))


def send_grad(cluster, _, name="b", shard=1):
    one = model_pb2.Tensor(name=name, dtype=model_pb2.INT64, content=np.int64(1).tobytes())
    with closing(Channel(parse_address(cluster.shards[shard].address), Credentials())) as channel:
        channel.call("SendGrad", SendGradRequest(gradients=[one]), 10)


@pytest.mark.mostly_extended
@pytest.mark.parametrize("write", [send_grad, lambda _, ps: ps.set_params({"b": 1})])
def test_a_write_after_the_last_checkpoint_fails_the_exit(start_cluster, connect, tmp_path, write):
    cluster = start_cluster(2, checkpoint_dir=tmp_path)
    ps = join(connect(cluster), {"a": 0, "b": 0}, Sum(), mode="async")  # b lives on shard 1
    assert stop(cluster, 0) == 0
    write(cluster, ps)
    assert stop(cluster, 1) == 1


@pytest.mark.mostly_extended
@pytest.mark.parametrize("mode", ["sync", "async"])
def test_a_rollback_that_nobody_saw_is_told_to_the_next_client(
    start_cluster, connect, tmp_path, mode
):
    cluster = start_cluster(2, checkpoint_dir=tmp_path)
    with Client(cluster.address) as ps:
        join_counting(ps, mode=mode)
        assert all(ps.send_grads(ONES) for _ in range(7))
    crash(cluster, 1)
    assert stop(cluster, 1) == 0  # a clean stop and start does not hide it
    cluster.restart(1)
    with pytest.warns(PServerWarning, match="shard 1 .* may have lost updates"):
        assert counts(connect(cluster).get_params()) == [0, 7]
    with pytest.warns(PServerWarning, match="shard 1 .* lost 7 updates") as told:
        assert counts(join_counting(connect(cluster), mode=mode).step(ONES)) == [1, 8]
    assert len(told) == 1 and ("may have lost more" in str(told[0].message)) == (mode == "async")
    connect(cluster).get_params()  # later clients are not warned


def test_a_client_that_only_writes_is_told(start_cluster, connect, tmp_path):
    cluster = start_cluster(1, checkpoint_dir=tmp_path)
    trainer = join(connect(cluster), {"n": 0}, Sum(), mode="async")
    writer, saver, reader = connect(cluster), connect(cluster), connect(cluster)
    writer.set_params({"n": 5})
    saver.set_state({"n": {"step": 3}})
    reader.get_params()
    crash(cluster, 0)
    for call in (lambda: trainer.step({"n": 1}), writer.get_params, saver.save_checkpoint):
        with pytest.warns(PServerWarning, match="any values set since then"):
            call()
    assert reader.get_params()["n"] == 1  # it has lost nothing, and the trainer was told


@pytest.mark.extended
def test_a_load_or_save_that_spans_a_restart_is_whole(
    start_cluster, connect, tmp_path, monkeypatch
):
    cluster = start_cluster(1, checkpoint_dir=tmp_path / "saved")
    ps = join(connect(cluster), {"w": np.zeros(1 << 20, "f4")}, SGD())
    save_file({"w": np.ones(1 << 20, "f4")}, tmp_path / "file")
    batches, crashes = model_files._batches, [1, 0, 1, 0]

    def with_a_crash(*arguments):
        for calls in batches(*arguments):
            yield calls
            if crashes[0]:
                crashes[0] = 0
                crash(cluster, 0)
        crashes.pop(0)

    monkeypatch.setattr(model_files, "_BATCH_BYTES", 1)
    monkeypatch.setattr(model_files, "_batches", with_a_crash)
    with pytest.warns(PServerWarning, match="restarted"):
        ps.load_model(tmp_path / "file")
    assert (ps.get_params()["w"] == 1).all()
    with pytest.warns(PServerWarning, match="restarted"):
        ps.save_model(tmp_path / "file")
    assert not load_file(tmp_path / "file")["w"].any() and not crashes


def test_a_newcomers_push_of_a_round_that_has_gone_by_is_not_acknowledged(
    start_cluster, connect, remote, tmp_path
):
    cluster = start_cluster(1, checkpoint_dir=tmp_path)
    old = remote(cluster)
    old.start(join, {"n": 0}, Sum())
    old.result()
    old.start(Client.step, {"n": 1})
    old.result()
    os.kill(old.process.pid, signal.SIGSTOP)
    crash(cluster, 0)
    new = join(connect(cluster), {}, trainers=2)
    os.kill(old.process.pid, signal.SIGCONT)
    wait_for(lambda: len(shard_status(cluster.address).trainers) == 2)
    with pytest.warns(PServerWarning) as told:
        params = new.step({"n": 100})
    assert not params.applied and params["n"] == 0
    assert any("was dropped" in str(warning.message) for warning in told)


def step_and_list_warnings(ps):
    with warnings.catch_warnings(record=True, action="always") as told:
        return counts(ps.step(ONES)), [str(warning.message) for warning in told]


@pytest.mark.extended
def test_a_push_that_a_checkpoint_overtakes_after_a_clean_stop_is_reported(
    start_cluster, connect, remote, tmp_path
):
    cluster = start_cluster(2, checkpoint_dir=tmp_path, lease=60)
    trainer = remote(cluster)
    trainer.start(join, {"count": ONES["count"] * 0}, Sum())
    trainer.result()
    assert stop(cluster, 1) == 0
    trainer.start(step_and_list_warnings)
    wait_for(lambda: shard_status(cluster.shards[0].address).version == 1)
    freeze(trainer.process)
    cluster.restart(1)
    connect(cluster).save_checkpoint()  # of round 1, so shard 1 goes on without round 0
    os.kill(trainer.process.pid, signal.SIGCONT)
    found, told = trainer.result()
    assert found == [0, 1] and len(told) == 1 and re.match("shard 1 .* lost 1 update,", told[0])


@pytest.mark.extended
@pytest.mark.parametrize("victim", [0, 1])
def test_a_restart_during_initialisation_is_named(start_cluster, connect, tmp_path, victim):
    cluster = start_cluster(2, checkpoint_dir=tmp_path)
    ps = connect(cluster)
    assert ps.begin_init_params()
    ps.init_table("t", 1, SGD())
    ps.set_rows("t", IDS, np.full((100, 1), 7))
    crash(cluster, victim)
    with pytest.raises(PServerError, match=f"shard {victim} .* restarted during initialisation"):
        ps.finish_init_params()
    assert counts(join_counting(ps).step(ONES)) == [1, 1]


def set_rows_and_leave(cluster):
    with Client(cluster.address) as ps:
        ps.init_table("t", 1, SGD())
        ps.set_rows("t", IDS, np.full((100, 1), 7))


def test_rows_that_a_restart_loses_before_initialisation_are_reported(
    start_cluster, connect, tmp_path
):
    cluster = start_cluster(1, checkpoint_dir=tmp_path)
    set_rows_and_leave(cluster)
    crash(cluster, 0)
    assert stop(cluster, 0) == 0  # a clean stop and start does not hide it
    cluster.restart(0)
    with pytest.warns(PServerWarning, match="shard 0 .* lost rows .* when it restarted"):
        join(connect(cluster), {"n": 0}, Sum())  # an initialiser that makes no other call


def test_rows_that_go_with_a_failed_initialisers_are_reported(start_cluster, connect):
    cluster = start_cluster(1)
    with Client(cluster.address) as ps:
        assert ps.begin_init_params()
        ps.init_table("t", 1, SGD())
        ps.set_rows("t", [1000], [[1]])
        set_rows_and_leave(cluster)
    with pytest.warns(PServerWarning, match="lost rows .* emptied t after an initialiser failed"):
        join(connect(cluster), {"n": 0}, Sum())


def test_rows_outlast_a_failed_initialiser_that_only_declared_their_table(start_cluster, connect):
    cluster = start_cluster(1)
    writer = connect(cluster)
    with Client(cluster.address) as ps:
        assert ps.begin_init_params()
        ps.init_table("t", 1, SGD())
        writer.set_rows("t", IDS, np.full((100, 1), 7))
    join(connect(cluster), {"n": 0}, Sum())
    assert (writer.get_rows("t", IDS) == 7).all()


def test_a_wrapped_model_is_initialised_again(start_cluster, connect, monkeypatch):
    cluster, model = start_cluster(2), torch.nn.Linear(3, 2)
    finish, victims = Client.finish_init_params, [1]

    def after_a_crash(client):
        if victims:
            crash(cluster, victims.pop())
        finish(client)

    monkeypatch.setattr(Client, "finish_init_params", after_a_crash)
    DistributedOptimizer(model, torch.optim.SGD(model.parameters()), client=connect(cluster))
    assert not victims
    assert np.array_equal(connect(cluster).get_params()["weight"], model.weight.detach())


@pytest.mark.extended
def test_a_folder_that_is_in_use_or_unfit_is_refused(start_cluster, connect, tmp_path):
    cluster = start_cluster(2, checkpoint_dir=tmp_path)
    join_counting(connect(cluster)).close()
    cluster.kill(1)
    label = f"--cluster={cluster._flags['cluster']}"
    refusals = [
        (tmp_path, ["--shards=2", "--index=1"], "another job"),
        (tmp_path, [label, "--shards=3", "--index=1"], "--shards 2, not 3"),
        (tmp_path, [label, "--shards=2"], "as shard 0"),
        (tmp_path / "checkpoint-000001", [], "--restore checkpoint-000001"),
        ("/proc/self", [], "cannot use /proc/"),
    ]

    def start(number):
        folder, flags, cause = refusals[number]
        result = command("serve", "--listen=127.0.0.1:0", f"--checkpoint-dir={folder}", *flags)
        assert result.returncode and cause in result.stderr, result.stderr

    in_threads(start, len(refusals))
    cluster.restart(1)
    with pytest.warns(PServerWarning):
        assert counts(connect(cluster).get_params()) == [0, 0]


def test_another_jobs_checkpoints_are_not_displaced(start_cluster, connect, tmp_path):
    ours, theirs = (start_cluster(1, checkpoint_dir=tmp_path / name, keep=1) for name in "ab")
    ps = join_counting(connect(ours))
    name = join_counting(connect(theirs)).save_checkpoint()
    shutil.copytree(tmp_path / "b" / name, tmp_path / "a" / name)
    with pytest.raises(PServerError, match="another job's checkpoints"):
        ps.save_checkpoint()
    assert checkpoints(tmp_path / "a") == ["checkpoint-000001", name]


@pytest.mark.mostly_extended
@pytest.mark.parametrize("name", ["w", "t"])
def test_a_diverged_state_is_not_saved_and_trainers_hear_of_it(
    start_cluster, connect, tmp_path, name
):
    cluster = start_cluster(1, checkpoint_dir=tmp_path, keep=1)
    rules = {"w": SGD(lr=1e30), "mask": None}
    ps = join(connect(cluster), {"w": np.float32(0), "mask": -np.inf}, rules)
    ps.init_table("t", 1, SGD(lr=1e30))
    with warnings.catch_warnings(action="ignore"):
        ps.send_grads({"w": 1e30} if name == "w" else {"t": Rows([3], [[1e30]])})
    for _ in range(2):
        with pytest.raises(PServerError, match=f" {name} has NaN or infinity"):
            ps.save_checkpoint()
    with pytest.warns(PServerWarning, match="checkpoints keep failing.*NaN or infinity"):
        ps.send_grads({})
    ps.send_grads({})  # only once
    assert "checkpoints keep failing" in command("status", cluster.address).stdout
    assert stop(cluster, 0) == 1
    assert checkpoints(tmp_path) == ["checkpoint-000001"]


@linux_only("prlimit")
def test_the_warning_ends_when_a_save_succeeds(start_cluster, connect, tmp_path):
    cluster = start_cluster(1, checkpoint_dir=tmp_path, checkpoint_every=0.05)
    ps, pid = join_counting(connect(cluster)), cluster.shards[0].process.pid
    resource.prlimit(pid, resource.RLIMIT_FSIZE, (4096, resource.RLIM_INFINITY))
    with pytest.warns(PServerWarning, match="keep failing.*cannot write"):
        ps.send_grads(ONES)
        wait_for(lambda: shard_status(cluster.address).warnings)
        ps.send_grads(ONES)
    resource.prlimit(pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    wait_for(lambda: not shard_status(cluster.address).warnings)


def test_a_shard_that_cannot_name_the_others_says_that_it_cannot_save(
    start_cluster, connect, tmp_path
):
    cluster = start_cluster(2, checkpoint_dir=tmp_path)
    join(connect(cluster), {"a": 0, "b": 0}, Sum(), mode="async").close()
    crash(cluster, 0, checkpoint_every=0.05)
    send_grad(cluster, None, "a", 0)  # a stub's push brings no addresses
    (warning,) = wait_for(lambda: shard_status(cluster.shards[0].address).warnings, 10)
    assert re.match("checkpoints keep failing.* addresses", warning)


def mount_small_disk(stack, folder, checkpoints):
    require("mount", "umount")
    mount = ["mount", "-t", "tmpfs", "-o", f"size={checkpoints * 1100 + 100}k", "tmpfs", folder]
    if subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("mounting a small disk needs root")
    stack.callback(subprocess.run, ["umount", "--lazy", folder], check=True)


@pytest.mark.parametrize("keep", [1, 2])
def test_a_disk_with_room_for_just_those_kept(start_cluster, connect, stack, tmp_path, keep):
    mount_small_disk(stack, tmp_path, keep)
    ps = join_counting(connect(start_cluster(2, checkpoint_dir=tmp_path, keep=keep)))

    def save_a_change():
        ps.send_grads(ONES)
        return ps.save_checkpoint()

    if keep == 1:  # the only one is never given up
        with pytest.raises(PServerError, match="No space"):
            save_a_change()
        assert checkpoints(tmp_path) == ["checkpoint-000001"]
    else:
        assert [save_a_change() for _ in range(4)][-2:] == checkpoints(tmp_path)


def test_work_after_a_restore_on_a_full_disk_is_the_newest(start_cluster, connect, stack, tmp_path):
    mount_small_disk(stack, tmp_path, 2)
    cluster = start_cluster(1, checkpoint_dir=tmp_path, keep=2)
    join_counting(connect(cluster)).close()
    assert stop(cluster, 0) == 0
    cluster.restart(0, restore="checkpoint-000001")
    with join_counting(Client(cluster.address)) as ps:
        ps.send_grads(ONES)
    assert stop(cluster, 0) == 0  # its checkpoint takes the room of the abandoned one
    cluster.restart(0)
    assert counts(connect(cluster).get_params()) == [1, 1]


def test_a_crash_is_told_also_if_the_restart_repeats_restore(start_cluster, connect, tmp_path):
    cluster = start_cluster(1, checkpoint_dir=tmp_path)
    join_counting(connect(cluster)).close()
    assert stop(cluster, 0) == 0
    cluster.restart(0, restore="checkpoint-000001")
    with join_counting(Client(cluster.address)) as ps:
        ps.send_grads(ONES)
    crash(cluster, 0, restore="checkpoint-000001")  # as Compose and Kubernetes would
    with pytest.warns(PServerWarning, match="may have lost updates"):
        assert counts(connect(cluster).get_params()) == [0, 0]


@pytest.mark.extended
def test_all_shards_go_back_to_the_checkpoint_before_a_rollback(start_cluster, connect, tmp_path):
    cluster = start_cluster(2, checkpoint_dir=tmp_path, keep=1)
    with join_counting(Client(cluster.address)) as ps:
        ps.send_grads(ONES)
        ps.save_checkpoint()
        ps.send_grads(ONES)
        crash(cluster, 1)
        with pytest.warns(PServerWarning):
            assert counts(ps.step(ONES)) == [2, 3]
        ps.save_checkpoint()
    assert in_threads(lambda index: stop(cluster, index), 2) == [0, 0]
    for index in range(2):
        cluster.restart(index, restore="before-rollback")
    assert counts(connect(cluster).get_params()) == [1, 1]
    crash(cluster, 1)  # with no flag and no update since, it must not return to the abandoned run
    with pytest.warns(PServerWarning):
        assert counts(connect(cluster).get_params()) == [1, 1]
    assert re.search(r"restored checkpoint-000002, at version 1", cluster.log(1))


def test_settings_that_a_mapping_makes_on_demand(start_cluster, connect):
    class Rates(Mapping):
        def __getitem__(self, name):
            return {"lr": float(name)}

        def __iter__(self):
            return iter("123")

        def __len__(self):
            return 3

    ps = join(connect(start_cluster(1)), dict.fromkeys("123", 0.0), SGD())
    assert list(ps.step(dict.fromkeys("123", -1.0), settings=Rates()).values()) == [1, 2, 3]
