"""Starting, watching and stopping jobs that have backups."""

import json
import os
import re
import signal
import subprocess
import urllib.request

import numpy as np
import psutil
import pytest

from pserver import LocalCluster
from pserver.logic import hosts
from pserver_optimizers import SGD
from pserver_proto.errors import PServerError, StateError
from pserver_proto.net.addresses import parse_address
from pserver_proto.net.channels import Channel
from pserver_proto.net.credentials import Credentials
from pserver_proto.service_pb2 import GetParamRequest
from tests.support.certificates import Authority
from tests.support.copies import protected, strike
from tests.support.daemons import ONES, PSERVER, Daemon, command, counts, join_counting, ready
from tests.support.harness import freeze, join, wait_for
from trainer_client import PServerWarning

pytestmark = pytest.mark.filterwarnings("error::trainer_client.PServerWarning")

TRAINER = """
import os, signal, sys, time, warnings, numpy as np
from pserver_optimizers import Sum
from trainer_client import Client

with Client(timeout=60) as ps:
    if ps.begin_init_params():
        ps.init_param("n", 0, Sum())
        ps.finish_init_params()
    for step in range(6):
        if step == 3:
            exec(sys.argv[1])
            os.kill(ps.status()["shards"][0]["pid"], signal.SIGKILL)
        total = ps.step({"n": 1})["n"]
    print("total", total)
"""


@pytest.fixture
def serve(group, tmp_path):
    flags = {"backups": 1, "checkpoint_dir": tmp_path, "checkpoint_every": 0, "etcd_lease": 2}
    return lambda **more: ready(Daemon(group, **flags | more))[0]


def metrics(daemon):
    url = re.search(r"http://\S+", daemon.log)[0]
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as reply:
        pairs = re.findall(r"^pserver_(\w+) (\S+)$", reply.read().decode(), re.M)
    return {name: float(value) for name, value in pairs}


@pytest.mark.extended
def test_daemons_with_one_index_are_copies_and_say_what_they_are(serve, connect, stack):
    primary = serve(metrics_port=0)
    ps = join_counting(connect(primary.address))
    assert primary.says("shard 0 of 1 is UNPROTECTED")
    assert "Shard 0: UNPROTECTED" in command("status", primary.address).stdout
    assert metrics(primary).items() >= {"backups_in_sync": 0, "backups_wanted": 1}.items()
    backup, spare = serve(metrics_port=0), serve()
    assert "a backup of shard 0 of 1 is listening" in backup.log and "a spare is" in spare.log
    (shard,) = json.loads(command("status", "--json", backup.address).stdout)["shards"]
    assert (shard["pid"], shard["address"], shard["warnings"]) == (
        primary.process.pid,
        primary.address,
        [],
    )
    expected = {"address": backup.address, "pid": backup.process.pid, "in_sync": True}
    assert [each | {"lag_seconds": 0} for each in shard["backups"]] == [
        expected | {"lag_seconds": 0}
    ]
    assert re.search(f"0 +{backup.address} +in sync", command("status", primary.address).stdout)
    assert [metrics(each)["is_backup"] for each in (primary, backup)] == [0, 1]
    assert metrics(primary)["backups_in_sync"] == 1
    channel = Channel(parse_address(backup.address), Credentials())
    stack.callback(channel.close)
    with pytest.raises(StateError, match=f"{backup.address} is a backup of shard 0 of 1"):
        channel.call("GetParam", GetParamRequest(), 10)

    assert counts(ps.step(ONES)) == [1, 1]
    late = connect(backup.address)  # each learns of the other daemons from the one that it knows
    primary.kill()
    assert counts(ps.step(ONES)) == counts(late.get_params()) == [2, 2]
    assert protected(ps)[0]["backups"][0]["pid"] == spare.process.pid
    assert counts(connect(f"{primary.address},{spare.address}").get_params()) == [2, 2]
    assert command("status", f"{primary.address},{spare.address}").returncode == 0
    assert backup.says("took over shard 0 of 1") and metrics(backup)["epoch"] == 2


def test_a_primary_that_wakes_up_becomes_the_backup(start_cluster, connect):
    cluster = start_cluster(1, backups=1)
    ps = join_counting(connect(cluster))
    (frozen,) = [d for d in cluster.shards if d.process.pid == protected(ps)[0]["pid"]]
    freeze(frozen.process)
    assert counts(ps.step(ONES)) == [1, 1]
    frozen.process.send_signal(signal.SIGCONT)
    assert protected(ps)[0]["backups"][0]["pid"] == frozen.process.pid
    strike(ps, 0, signal.SIGTERM)
    assert counts(ps.step(ONES)) == [2, 2]


@pytest.mark.extended
def test_a_primary_that_wakes_up_frees_its_old_copy(start_cluster, connect):
    weights = np.ones(50_000_000, np.float32)
    ps = join(connect(start_cluster(1, backups=1)), {"w": weights}, SGD(1))
    daemon = psutil.Process(protected(ps)[0]["pid"])
    before = daemon.memory_info().rss
    strike(ps, 0, signal.SIGSTOP)
    daemon.resume()
    assert protected(ps)[0]["backups"][0]["pid"] == daemon.pid
    assert daemon.memory_info().rss < before + 0.7 * weights.nbytes


def test_the_death_of_all_copies_rolls_back_and_says_so(start_cluster, connect, tmp_path):
    cluster = start_cluster(1, backups=1, checkpoint_dir=tmp_path)
    ps = join_counting(connect(cluster))
    ps.send_grads(ONES)
    ps.save_checkpoint()
    strike(ps, 0)
    ps.send_grads(ONES)
    protected(ps)
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for daemon in [*cluster.shards]:
            daemon.process.send_signal(number)
    with pytest.warns(PServerWarning, match="restarted from a checkpoint and lost 1 update"):
        assert counts(ps.step(ONES)) == [2, 2]
    assert "no copy of shard 0 of 1 is left" in cluster.log(0) + cluster.log(1)
    strike(ps, 0)
    assert counts(ps.step(ONES)) == [3, 3] and ps.status()["shards"][0]["lost"] == 1


@pytest.mark.extended
def test_status_says_which_shard_has_lost_its_model(start_cluster, connect):
    cluster = start_cluster(2, backups=1)
    join_counting(connect(cluster)).send_grads(ONES)
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for daemon in cluster.shards[1::2]:
            daemon.process.send_signal(number)
    wait_for(lambda: "Shard 1: it has LOST" in command("status", cluster.address).stdout, 60)


@pytest.mark.extended
def test_status_shows_a_spare_and_a_backup_that_waits_for_the_record(job, etcd, connect, stack):
    daemons = {d.process.pid: d for d in ready(*(job.serve(shards=1, backups=1) for _ in range(3)))}
    (shard,) = protected(connect(job))
    wait_for(lambda: re.search(r"\nspare .*\n\nBACKUP OF", command("status", job.address).stdout))
    freeze(etcd.process)
    stack.callback(etcd.process.send_signal, signal.SIGCONT)
    daemons[shard["pid"]].kill()
    result = command("status", shard["backups"][0]["address"])
    assert result.returncode == 1 and "its backup answers" in result.stdout, result.stdout


def test_a_cluster_stops_although_a_replaced_primary_is_frozen(connect):
    with LocalCluster(1, backups=1, device="cpu") as cluster:
        ps = join_counting(connect(cluster))
        frozen = strike(ps, 0, signal.SIGSTOP)
        ps.close()
    assert not psutil.pid_exists(frozen)


@pytest.mark.extended
def test_a_job_that_is_stopped_after_a_takeover_resumes_with_no_warning(connect, tmp_path):
    for run in (1, 2):
        with LocalCluster(2, backups=1, checkpoint_dir=tmp_path, device="cpu") as cluster:
            ps = join_counting(connect(cluster))
            if run == 1:
                strike(ps, 0)
            assert counts(ps.step(ONES)) == [run, run]
            ps.close()


@pytest.mark.mostly_extended
@pytest.mark.parametrize(
    "flags, before, total",
    [(["--backups", "1"], "pass", 6), (["--checkpoint-dir", "saved"], "ps.save_checkpoint()", 6)],
)
def test_pserver_run_outlives_a_shard(tmp_path, flags, before, total):
    (tmp_path / "train.py").write_text(TRAINER)
    arguments = [*PSERVER, "run", "--device", "cpu", *flags, "train.py", before]
    result = subprocess.run(arguments, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0 and f"[trainer 0] total {total}" in result.stdout, result.stdout
    assert "has ended by SIGKILL, and is started again" in result.stdout
    assert ("PServerWarning" in result.stdout) == ("--checkpoint-dir" in flags)


@pytest.mark.extended
def test_a_daemon_that_keeps_dying_ends_the_job_with_the_reason(tmp_path):
    (tmp_path / "train.py").write_text(TRAINER)
    damage = "[open(p, 'w').close() for p in __import__('glob').glob('saved/*/manifest.json')]"
    arguments = [*PSERVER, "run", "--checkpoint-dir", "saved", "train.py", damage]
    result = subprocess.run(arguments, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert result.returncode == 1
    assert re.search("shard 0 keeps dying.*no checkpoint in .* is usable", result.stdout)


@pytest.mark.extended
def test_a_local_cluster_says_why_it_has_ended(connect, tmp_path):
    (token := tmp_path / "token").write_text("secret")
    cluster = LocalCluster(1, backups=1, token_file=token, device="cpu")
    with pytest.raises(PServerError, match=r"shard 0[ab] keeps dying.*cannot read"), cluster:
        token.unlink()
        os.kill(connect(cluster, token="secret").status()["shards"][0]["pid"], signal.SIGKILL)
        wait_for(lambda: cluster._supervisor.failure, 60)


@pytest.mark.extended
def test_settings_that_cannot_work_are_refused(serve, tmp_path):
    def refusal(*flags):
        result = command("serve", "--listen", "127.0.0.1:0", "--device", "cpu", *flags)
        assert result.returncode in (1, 2)
        return result.stderr

    assert "--backups needs a place for the record" in refusal("--backups", 1)
    shared = "--checkpoint-dir", tmp_path, "--etcd-lease", 2
    assert "needs --advertise" in refusal(*shared, "--backups", 1, "--listen", "0.0.0.0:0")
    taken = "--advertise", serve().address
    assert "its own in --advertise" in refusal(*shared, "--backups", 1, *taken)
    assert "--lease is 3.0 here, but 10.0 on" in refusal(*shared, "--backups", 1, "--lease", 3)
    assert "--backups is 2 here, but 1 on" in refusal(*shared, "--backups", 2)
    assert "check --index and --backups" in refusal(*shared)


def test_copies_talk_under_the_token_and_mutual_tls(start_cluster, connect, tmp_path):
    tls = Authority(tmp_path, "job").issue("shard")
    files = {"tls_cert": tls.cert, "tls_key": tls.key, "tls_client_ca": tls.ca}
    ps = connect(start_cluster(1, backups=1, token="secret", **files), token="secret", tls=tls)
    join_counting(ps).send_grads(ONES)
    strike(ps, 0)
    assert counts(ps.step(ONES)) == [2, 2]


@pytest.mark.extended
def test_with_etcd_spares_become_backups_and_all_can_be_replaced_in_turn(job, connect):
    def serve():
        return job.serve(shards=2, backups=1, exit_when_done=True)

    daemons = [*ready(*(serve() for _ in range(5)))]
    ps = join_counting(connect(job.address))
    protected(ps)
    wait_for(lambda: len(ps.status()["spares"]) == 1)
    refused = job.serve()
    assert refused.status == 2 and refused.says("have --backups")
    for step, old in enumerate([*daemons], 1):
        old.process.terminate()
        assert counts(ps.step(ONES)) == [step, step] and old.status == 0
        daemons[step - 1], *_ = ready(serve())
        protected(ps)
    assert counts(ps.get_params()) == [5, 5]
    ps.close()
    assert [daemon.status for daemon in daemons] == [0] * 5


@pytest.mark.parametrize(
    "host, taken, has_place",
    [
        ("a", "a", True),
        ("a", "ab", False),
        ("c", "ab", False),
        ("a", "aa", False),
        ("b", "aa", True),
    ],
)
def test_a_spare_on_another_machine_displaces_a_backup_beside_its_primary(host, taken, has_place):
    assert hosts.has_place_for(host, taken, 1) == has_place
    assert hosts.surplus("aab", 1) == 1 and hosts.surplus("ab", 1) is None
    assert min("a", "b", "aa", key=lambda taken: hosts.need("a", taken, 1)) == "b"
