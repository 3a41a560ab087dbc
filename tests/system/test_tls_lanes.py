"""The direct lane under TLS makes its own checks, and never falls back to plain text."""

import os
import select
import socket
import ssl
import struct
import sys
from contextlib import closing
from dataclasses import replace

import numpy as np
import psutil
import pytest

from pserver.lanes.direct import LaneServer
from pserver.lanes.session import Sessions
from pserver.monitoring.traffic import Traffic
from pserver_optimizers import Sum
from pserver_proto.errors import DeniedError, StateError
from pserver_proto.lanes.dialling import is_refusal
from pserver_proto.lanes.ends import SocketLane
from pserver_proto.lanes.tls import secure
from pserver_proto.net.addresses import Address, listen_tcp
from pserver_proto.net.tls_contexts import CallerContext, for_daemon
from pserver_proto.service_pb2 import OpenLaneRequest
from tests.support.certificates import Authority
from tests.support.copies import protected, strike
from tests.support.daemons import ONES, command, counts, join_counting
from tests.support.harness import in_threads, join
from tests.support.in_process import empty_shard
from trainer_client import TLS


@pytest.fixture
def ours(tmp_path):
    return Authority(tmp_path, "ours")


@pytest.fixture
def offer_of(stack):
    """Lanes alone, since gRPC would refuse the same callers first."""

    def start(tls):
        lanes = LaneServer(listen_tcp(Address("127.0.0.1", 0)), for_daemon(tls))
        stack.enter_context(closing(lanes)).serve(Sessions(empty_shard(), Traffic()))
        return lanes.offer(OpenLaneRequest(direct=True))

    return start


def dial(offer, tls, host="127.0.0.1"):
    context = tls and CallerContext(tls).get()
    return closing(SocketLane.over_tcp(Address(host, offer.tls_port), offer.ticket, 10, context))


def test_a_wrong_name_authority_or_date_is_refused(ours, offer_of, tmp_path):
    shard, trainer, theirs = (
        ours.issue("shard"),
        ours.issue("trainer"),
        Authority(tmp_path, "other"),
    )
    stranger = theirs.issue("stranger")
    for daemon, client, host, cause in [
        (shard, trainer, "localhost", "Hostname mismatch"),
        (shard, replace(trainer, ca=theirs.cert), "127.0.0.1", "certificate verify failed"),
        (ours.expired("old"), trainer, "127.0.0.1", "certificate has expired"),
    ]:
        with pytest.raises(ssl.SSLCertVerificationError, match=cause):
            dial(offer_of(daemon), client, host)
    offer = offer_of(shard)
    assert not offer.tcp_port
    for client in None, TLS(ca=ours.cert), replace(stranger, ca=ours.cert), ours.expired("late"):
        with pytest.raises(OSError) as error:
            dial(offer, client)
        assert is_refusal(error.value) or not client
    with dial(offer, replace(trainer, ca=shard.cert)):  # none of them has used the ticket up
        pass  # and, as with gRPC, `ca` need not be a root


def test_a_lane_that_another_thread_has_ended_sends_no_plain_text(ours, offer_of):
    offer = offer_of(tls := ours.issue("any"))
    with dial(offer, tls) as lane:
        lane.socket.shutdown(socket.SHUT_RD)
        assert lane.socket.cipher()


def test_a_reset_before_the_handshake_may_be_retried(ours):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        connection = socket.create_connection(listener.getsockname())
        with listener.accept()[0] as accepted:
            accepted.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    assert select.select([connection], [], [], 10)[0]
    with connection, pytest.raises(ConnectionResetError) as error:
        secure(connection, CallerContext(TLS(ca=ours.cert)).get(), "127.0.0.1")
    assert not is_refusal(error.value)


def test_an_alert_about_no_certificate_may_be_retried(ours):
    near, far = socket.socketpair()
    far.sendall(bytes([21, 3, 3, 0, 2, 2, 50]))  # a fatal decode_error, as for half of a hello
    with near, far, pytest.raises(ssl.SSLError, match="ALERT_DECODE_ERROR") as error:
        secure(near, CallerContext(TLS(ca=ours.cert)).get(), "127.0.0.1")
    assert not is_refusal(error.value)


def start_secure(start_cluster, tls, shards, **flags):
    return start_cluster(shards, tls_cert=tls.cert, tls_key=tls.key, tls_client_ca=tls.ca, **flags)


def test_frames_of_every_size_arrive_whole(start_cluster, connect, ours):
    sizes = [1, 2047, 2048, 2049, 8200, 131_072, 3_000_001]
    values = {f"p{size}": np.arange(size) for size in sizes}
    values |= {f"a-long-name-{number}": np.arange(2 + number) for number in range(200)}
    cluster = start_secure(start_cluster, tls := ours.issue("any"), 2)
    clients = [join(connect(cluster, tls=tls, transport="tcp"), values, Sum()) for _ in range(2)]
    names = [[*values][::2], [*values]]
    for step in range(1, 4):
        results = in_threads(lambda n: clients[n].step({k: values[k] for k in names[n]}), 2)
        expected = {k: v * (1 + step * (1 + (k in names[0]))) for k, v in values.items()}
        np.testing.assert_equal([*map(dict, results)], [expected] * 2)
    assert all(isinstance(link.lane.socket, ssl.SSLSocket) for link in clients[0]._shards.links)


@pytest.mark.extended
def test_backups_follow_over_it(start_cluster, connect, ours, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("import os; del os.memfd_create")  # as on two hosts
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), *sys.path]))
    one = {"n": np.ones(2_000_000, np.int64)}
    cluster = start_secure(start_cluster, tls := ours.issue("any"), 1, backups=1)
    ps = join(connect(cluster, tls=tls), one, Sum())
    (shard,) = protected(ps)
    ps.step(one)
    (backup,) = shard["backups"]
    sockets = [(c.laddr.port, c.status) for c in psutil.Process(backup["pid"]).net_connections()]
    (lane_port,) = [
        port
        for port, status in sockets
        if status == psutil.CONN_LISTEN and not backup["address"].endswith(f":{port}")
    ]
    assert (lane_port, psutil.CONN_ESTABLISHED) in sockets
    strike(ps, 0)
    assert (ps.step(one)["n"] == 3).all() and ps._shards.links[0].transport_in_use == "tcp"


def test_files_as_windows_saves_them(ours, offer_of):
    tls = ours.issue("any")
    for path in vars(tls).values():
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    with dial(offer_of(tls), tls) as lane:
        assert lane.socket.getpeercert()


def test_files_may_vanish_and_certificates_expire_during_a_job(start_cluster, connect, ours):
    cluster = start_secure(start_cluster, ours.issue("shard"), 1)
    trainer, late = ours.issue("trainer"), ours.expired("late")
    ps = connect(cluster, tls=trainer, transport="tcp")
    os.remove(trainer.cert)
    assert counts(join_counting(ps).step(ONES)) == [1, 1]
    (link,) = ps._shards.links
    link.channel.tls = CallerContext(late)  # gRPC's open connection is not checked again
    link.close_lane()
    with pytest.raises(StateError, match="certificate expired"):
        ps.get_params()


def test_a_takeover_needs_no_file(start_cluster, connect, ours):
    cluster = start_secure(start_cluster, tls := ours.issue("any"), 1, backups=1)
    ps = join_counting(connect(cluster, tls=tls, transport="tcp"))
    protected(ps)
    for path in vars(tls).values():
        path.unlink()
    strike(ps, 0)
    assert counts(ps.step(ONES)) == [1, 1]


def test_a_key_that_only_grpc_takes_gets_no_lane_over_tcp(start_cluster, connect, ours):
    weak = ours.issue("shard", key_type="rsa:1024")
    cluster = start_cluster(1, tls_cert=weak.cert, tls_key=weak.key)
    ps = join_counting(connect(cluster, tls=TLS(ca=ours.cert)))
    assert counts(ps.step(ONES)) == [1, 1]
    with pytest.raises(StateError, match="offers no direct lane under TLS"):
        connect(cluster, tls=TLS(ca=ours.cert), transport="tcp").get_params()


def test_the_usual_mistakes_are_named(start_cluster, connect, ours, tmp_path):
    tls, other = ours.issue("any"), Authority(tmp_path, "other").issue("any")
    address = start_secure(start_cluster, tls, 1).address
    for where, given, cause in [
        (start_cluster(1), tls, "does not use TLS"),
        (start_secure(start_cluster, ours.expired("old"), 1), tls, "authority's, has expired"),
        (address.replace("127.0.0.1", "localhost"), tls, "does not name localhost"),
        (address, replace(tls, ca=other.ca), "other.crt has not signed .* --tls-ca"),
        (address, replace(tls, ca=tls.key), "any.key should hold an authority's certificate"),
        (address, replace(tls, key=other.key), "other-any.key .KEY_VALUES_MISMATCH"),
    ]:
        with pytest.raises(DeniedError, match=cause):
            connect(where, tls=given)
    flags = f"--tls-cert={tls.cert}", f"--tls-key={tls.key}", f"--tls-client-ca={other.key}"
    assert "other-any.key should hold" in command("serve", "--listen=127.0.0.1:0", *flags).stderr
    absent = command("serve", "--listen=127.0.0.1:0", *flags[:2], f"--tls-ca={tmp_path}/absent")
    assert absent.returncode == 2 and f"{tmp_path}/absent" in absent.stderr
