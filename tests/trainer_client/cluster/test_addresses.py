import socket
import subprocess
import sys

import numpy as np
import pytest

from pserver_proto.net.addresses import parse_addresses
from tests.support.harness import join
from trainer_client import Client, PServerError


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (" a:1 , b:2, ", ["a:1", "b:2"]),
        ("a:1 b\n", ["a:1", "b:7164"]),
        ("a : 1,b: 2", ["a:1", "b:2"]),
        (
            "[::1]:5,[::1],::1,fe80::1:2",
            ["[::1]:5", "[::1]:7164", "[::1]:7164", "[fe80::1:2]:7164"],
        ),
        (["shard-0.svc:1", "127.0.0.1"], ["shard-0.svc:1", "127.0.0.1:7164"]),
    ],
)
def test_addresses_as_people_type_them(text, expected):
    assert [str(address) for address in parse_addresses(text)] == expected


@pytest.mark.parametrize("text", ["", " , ", "a:b", "a:70000", "http://a:1", "[a]:1", "a:"])
def test_what_is_no_address_is_refused(text):
    with pytest.raises(ValueError, match="address"):
        parse_addresses(text)


def test_lists_that_are_shuffled_partial_or_from_two_jobs(start_cluster, connect, monkeypatch):
    ours, theirs = start_cluster(2), start_cluster(2)
    (a0, a1), (_, b1) = ours.address.split(","), theirs.address.split(",")
    values = np.arange(300_000)
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:1")
    join(connect(f" {a1} , {a0},"), {"w": values})
    monkeypatch.setenv("PSERVER_ADDRESS", ours.address)
    assert np.array_equal(connect(None).get_params()["w"], values)
    for address, message in [
        (a0, f"{a0} has 2 shards.*lacks shard 1"),
        (f"{a0},{a0}", "listed twice"),
        (f"{a0},{b1}", f"{a0} and {b1} belong to different jobs"),
    ]:
        with pytest.raises(ValueError, match=message):
            Client(address)


@pytest.mark.extended
def test_unlabelled_jobs_are_told_apart_by_their_models(start_cluster, connect):
    clusters = [start_cluster(2) for _ in range(2)]
    for cluster in clusters:
        for index in range(2):
            cluster.kill(index)
            cluster.restart(index, cluster=None)
    (a0, a1), (b0, b1) = (cluster.address.split(",") for cluster in clusters)
    join(connect(clusters[0]), {"w": [1]})
    with pytest.raises(PServerError, match=f"{b1} holds no model"):
        Client(f"{a0},{b1}")
    with pytest.raises(PServerError, match=f"{a1} holds a model, but shard 0 at {b0} holds none"):
        Client(f"{b0},{a1}")
    join(connect(clusters[1]), {"w": [1]})
    with pytest.raises(PServerError, match=f"{b1} holds another job's model"):
        Client(f"{a0},{b1}")


@pytest.mark.parametrize("listening", [False, True], ids=["refusing", "silent"])
def test_a_missing_shard_is_named(listening):
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        if listening:
            port.listen()
        address = f"127.0.0.1:{port.getsockname()[1]}"
        with pytest.raises(TimeoutError, match=address):
            Client(address, timeout=0.5)


def test_ipv6(start_cluster, connect):
    cluster = start_cluster(1)
    cluster.kill(0)
    cluster.shards[0].address = "[::1]:0"
    cluster.restart(0)
    assert cluster.address.startswith("[::1]:")
    assert join(connect(cluster, transport="tcp"), {"w": [3]}).get_params()["w"] == [3]


@pytest.mark.parametrize("flag", ["--listen=127.0.0.1:", "--lane-port="])
def test_a_port_in_use_is_named(start_cluster, flag):
    address = start_cluster(1).address
    command = [sys.executable, "-m", "pserver", "serve", "--listen=127.0.0.1:0"]
    result = subprocess.run(
        [*command, flag + address.split(":")[1]], capture_output=True, text=True, timeout=60
    )
    assert result.returncode == 1
    assert f"cannot listen on {address}: Address already in use" in result.stderr
