"""Discovery, spares and fencing, on a real etcd."""

import shutil
import signal
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from pserver.flags import Settings
from pserver.rpc.server import RpcServer
from pserver_proto.errors import UnavailableError
from pserver_proto.net.addresses import parse_address, parse_etcd_url
from pserver_proto.net.channels import Channel
from pserver_proto.net.credentials import Credentials
from pserver_proto.service_pb2 import DescribeRequest, ShardInfo
from tests.support.daemons import ONES, by_role, command, counts, join_counting, ready
from tests.support.etcd_server import EtcdServer
from tests.support.harness import TRANSPORTS, freeze, in_threads, wait_for
from trainer_client import Client, PServerError, PServerWarning


def test_spares_replace_a_frozen_and_a_dead_shard(job, etcd, connect):
    first, second, *spares = by_role([job.serve(shards=2) for _ in range(4)])
    assert etcd.get(f"/{job.name}/ps_desired") == "2"
    assert [etcd.get(f"/{job.name}/ps/{i}") for i in range(2)] == [first.address, second.address]
    assert command("health", spares[0].address).returncode == 0
    trainers = [connect(job, transport=transport) for transport in TRANSPORTS]
    reader = connect(job)

    def train(rounds):
        results = in_threads(lambda i: [trainers[i].step(ONES) for _ in range(rounds)][-1], 3)
        assert len({tuple(counts(params)) for params in results}) == 1
        return counts(results[0])

    in_threads(lambda i: join_counting(trainers[i], trainers=3), 3)
    assert train(2) == counts(reader.get_params()) == [6, 6]
    reader.save_checkpoint()
    train(3)

    freeze(first.process)  # its sockets stay open
    with pytest.warns(PServerWarning, match="shard 0 .* lost 3 updates") as heard:
        assert train(1) == [9, 18]
    assert len(heard) == 3
    assert counts(reader.get_params()) == [9, 18]
    reader.save_checkpoint()  # the new shard 0 found its peer in etcd
    saved = sorted(job.folder.iterdir())
    first.process.send_signal(signal.SIGCONT)
    assert first.status == 3 and first.says("fenced")
    assert sorted(job.folder.iterdir()) == saved

    train(1)
    second.kill()
    with pytest.warns(PServerWarning, match="shard 1 .* lost 1 update,"):
        assert train(1) == [15, 21]
    holders = {etcd.get(f"/{job.name}/ps/{index}") for index in range(2)}
    assert holders == {spare.address for spare in spares}
    assert counts(connect(job).get_params()) == [15, 21]


@pytest.mark.extended
def test_training_goes_on_whatever_happens_to_etcd(group, job_on, tmp_path, connect):
    etcd = EtcdServer(group, tmp_path / "etcd").start().wait_until_ready()
    job = job_on(etcd)
    shard, spare = by_role([job.serve(shards=1, etcd_lease=6) for _ in range(2)])
    trainer, key = join_counting(connect(job)), f"/{job.name}/ps/0"

    with warnings.catch_warnings(action="error"):
        etcd.call("lease/revoke", ID=etcd.entry(key)["lease"])  # as when it runs out
        assert wait_for(lambda: etcd.get(key)) == shard.address
        trainer.step(ONES)

        etcd.kill()
        assert shard.says("does not answer") and spare.says("does not answer")
        trainer.step(ONES)
        trainer.save_checkpoint()

        shutil.rmtree(etcd.folder)  # it comes back empty, and counts revisions from 1
        etcd.start().wait_until_ready()
        assert wait_for(lambda: etcd.get(key)) == shard.address
        assert counts(trainer.step(ONES)) == counts(connect(job).get_params()) == [3, 3]
        assert "claimed" not in spare.log

    shard.kill()
    with pytest.warns(PServerWarning, match="lost 1 update,"):
        assert counts(trainer.step(ONES)) == [3, 3]
    assert etcd.get(key) == spare.address


@pytest.mark.extended
def test_a_sleeper_is_fenced_even_if_its_successor_has_gone(job, etcd):
    sleeper, spare = by_role([job.serve(shards=1, checkpoint_dir=None) for _ in range(2)])
    freeze(sleeper.process)
    spare.says("shard 0 of 1 is listening")
    old_boot = etcd.get(f"/{job.name}/ps_claim/0").split()[0][:-1] + "x"
    with (
        closing(Channel(parse_address(spare.address), Credentials(), old_boot)) as channel,
        pytest.raises(PServerError, match="another daemon has this address"),
    ):
        channel.call("Describe", DescribeRequest(), 10)
    spare.process.terminate()
    assert spare.status == 0 and etcd.get(f"/{job.name}/ps/0") is None
    sleeper.process.send_signal(signal.SIGCONT)
    assert sleeper.status == 3 and etcd.get(f"/{job.name}/ps/0") is None


def test_a_call_that_comes_while_a_spare_becomes_a_shard_may_be_retried(stack):
    front = RpcServer(Settings(listen=parse_address("127.0.0.1:0")))
    stack.callback(front.stop)
    front.start()
    channel = stack.enter_context(closing(Channel(front.address, Credentials(), "r1-a")))

    class Opening:
        @property
        def Describe(self):  # `open` looks it up
            with pytest.raises(UnavailableError, match="is still starting"):
                channel.call("Describe", DescribeRequest(), 10)
            return lambda *_: ShardInfo(index=3)

    front.open(Opening(), "r1-a")
    assert channel.call("Describe", DescribeRequest(), 10).index == 3


def test_jobs_do_not_see_each_other(job, etcd, connect):
    """The root's keys begin like those of a job named ps. A dead endpoint comes first."""
    root, named = f"etcd://127.0.0.1:1,{etcd.address}", f"etcd://{etcd.address}/ps"
    with ThreadPoolExecutor() as pool:
        early = pool.submit(connect, root)
        waiting = job.serve(etcd=root, checkpoint_dir=None, advertise="localhost")
        other = job.serve(etcd=named, checkpoint_dir=None, shards=1)
        waiting.says("waiting for ps_desired")
        etcd.call("kv/put", key="/ps_desired", value="1\n")
        ready(waiting, other)
        assert etcd.get("/ps/0") == waiting.address.replace("127.0.0.1", "localhost")
        assert counts(join_counting(early.result()).step(ONES)) == [1, 1]
    assert counts(join_counting(connect(named)).get_params()) == [0, 0]

    conflict = command("serve", "--listen=127.0.0.1:0", "--etcd", named, "--shards=2")
    assert conflict.returncode == 2 and "--shards is 2, but ps_desired" in conflict.stderr
    with pytest.raises(TimeoutError, match="absent has no ps_desired"):
        Client(f"etcd://{etcd.address}/absent", timeout=0.3)
    etcd.call("kv/put", key="/half/ps_desired", value="2")
    with pytest.raises(TimeoutError, match="no daemon has claimed shard 0, 1"):
        Client(f"etcd://{etcd.address}/half", timeout=0.3)
    etcd.call("kv/put", key="/half/ps_desired", value="two")
    with pytest.raises(ValueError, match="ps_desired in etcd is 'two'"):
        Client(f"etcd://{etcd.address}/half")
    with pytest.raises(TimeoutError, match=r"etcd at 127\.0\.0\.1:1 does not answer"):
        Client("etcd://127.0.0.1:1/job", timeout=0.3)


@pytest.mark.extended
def test_any_member_of_an_etcd_cluster_will_do(group, job_on, tmp_path, connect):
    members = [EtcdServer(group, tmp_path / str(number)) for number in range(3)]
    for member in members:
        member.start(members)
    job = job_on(members[0].wait_until_ready())
    job.address = f"etcd://{','.join(member.address for member in members)}/{job.name}"
    shard, spare = by_role([job.serve(shards=1, etcd_lease=5) for _ in range(2)])
    trainer = join_counting(connect(job))
    freeze(members[0].process)
    trainer.step(ONES)
    shard.kill()
    with pytest.warns(PServerWarning, match=f"{spare.address} restarted"):
        assert counts(trainer.step(ONES)) == [1, 1]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("etcd://a", "etcd://a:2379/"),
        (" etcd://a:1,b,[::1]:2//team/job/ ", "etcd://a:1,b:2379,[::1]:2/team/job"),
        ("etcds://a/x", "etcds://a:2379/x"),
    ],
)
def test_etcd_addresses(text, expected):
    assert str(parse_etcd_url(text)) == expected


@pytest.mark.parametrize("text", ["etcd://", "a:2379", "etcd://a/b c", "etcd://u:hunter2@a/job"])
def test_wrong_etcd_addresses(text):
    with pytest.raises(ValueError, match="address") as refusal:
        parse_etcd_url(text)
    assert "hunter2" not in str(refusal.value)
