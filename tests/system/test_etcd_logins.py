"""A login to etcd is renewed, however it has become void."""

import shutil
import time

import pytest

from pserver_proto.errors import DeniedError, UnavailableError
from pserver_proto.etcd.client import Access, Etcd
from pserver_proto.net.addresses import parse_address
from tests.support.daemons import ONES, by_role, counts, join_counting
from tests.support.etcd_server import EtcdServer
from tests.support.harness import wait_for
from trainer_client import PServerWarning

ROOT = Access(user="root", password="hunter2")


def start_etcd(group, folder, *flags):
    etcd = EtcdServer(group, folder / "etcd", flags=["--bcrypt-cost=4", *flags])
    etcd.start().wait_until_ready().require_login(ROOT.password)
    return etcd


@pytest.mark.extended
def test_etcd_comes_back_with_older_data_or_none(group, tmp_path):
    etcd = start_etcd(group, tmp_path)

    def new_client():
        return Etcd([parse_address(etcd.address)], ROOT)

    def can_read():
        try:
            return client.read("/")
        except UnavailableError:
            return False

    writer = new_client()
    for _ in range(100):  # a token names the length of etcd's log
        writer.put({"/key": ("", 0)}, {})
    client = new_client()
    assert can_read()
    for has_users in (True, False):
        etcd.kill()
        assert has_users or not can_read()
        shutil.rmtree(etcd.folder)
        etcd.start().wait_until_ready()
        if has_users:
            etcd.require_login(ROOT.password)
        assert wait_for(can_read, 15)[1] == {}
    with pytest.raises(DeniedError, match="authentication is not enabled"):
        new_client().read("/")


@pytest.mark.extended
def test_a_takeover_after_the_logins_have_expired(group, job_on, connect, tmp_path, monkeypatch):
    key = tmp_path / "key"
    key.write_text("signs the tokens")
    # Unlike etcd's simple tokens, these expire even while they are in use.
    etcd = start_etcd(group, tmp_path, f"--auth-token=jwt,priv-key={key},sign-method=HS256,ttl=2s")
    monkeypatch.setenv("PSERVER_ETCD_USER", ROOT.user)
    monkeypatch.setenv("PSERVER_ETCD_PASSWORD", ROOT.password)
    job = job_on(etcd)
    shard, spare = by_role([job.serve(shards=1, etcd_lease=4) for _ in range(2)])
    trainer = join_counting(connect(job))
    trainer.step(ONES)
    time.sleep(6)  # past a token's life and a lease
    assert "etcd" not in shard.log + spare.log
    shard.kill()
    with pytest.warns(PServerWarning, match=f"{spare.address} restarted"):
        assert counts(trainer.step(ONES)) == [1, 1]
