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


def signed_tokens(folder, seconds):
    """Unlike etcd's simple tokens, these expire even while they are in use."""
    (key := folder / "key").write_text("signs the tokens")
    return f"--auth-token=jwt,priv-key={key},sign-method=HS256,ttl={seconds}s"


@pytest.mark.parametrize(
    "cause",
    [
        "users change",
        pytest.param("signed token expires", marks=pytest.mark.extended),
        pytest.param("simple token expires", marks=pytest.mark.extended),
    ],
)
def test_every_call_succeeds_with_a_void_token(group, tmp_path, cause):
    if cause == "simple token expires":
        etcd = start_etcd(group, tmp_path, "--auth-token-ttl=1")
    else:
        etcd = start_etcd(group, tmp_path, signed_tokens(tmp_path, 600 if "users" in cause else 2))
    clients = [Etcd([parse_address(etcd.address)], ROOT) for _ in range(6)]
    leases = [client.grant(600) for client in clients]
    clients[0].put({"/old": ("", 0), "/leased": ("", leases[0]), "/kept": ("", 0)}, {})
    if cause == "users change":
        etcd.call("auth/role/add", etcd.log_in(ROOT.password), name="another")
    else:
        time.sleep(3)  # asking whether a simple token is still good would prolong it
    for client in clients:
        assert "header" not in etcd.call("kv/range", client._token, key="/kept")

    clients[0].revoke(leases[0])
    assert clients[1].renew(leases[1])
    assert clients[2].grant(600) not in leases
    clients[3].put({"/new": ("", 0)}, {})
    clients[4].delete("/old")
    assert clients[5].read("/")[1].keys() == {"/kept", "/new"}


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
    etcd = start_etcd(group, tmp_path, signed_tokens(tmp_path, 2))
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
