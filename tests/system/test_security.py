"""A wrong or missing token or certificate changes and reads nothing, on every transport."""

import socket
import ssl
import threading
from contextlib import closing, suppress
from dataclasses import replace

import grpc
import psutil
import pytest

from pserver.cli import main
from pserver.flags import Settings
from pserver_proto import lane_pb2, model_pb2
from pserver_proto import service_pb2 as pb
from pserver_proto.errors import DeniedError
from pserver_proto.net.addresses import parse_address
from pserver_proto.net.channels import SERVICE, Channel
from pserver_proto.net.credentials import Credentials
from pserver_proto.wire import frames
from tests.support.certificates import Authority
from tests.support.daemons import ONES, command, counts, join_counting, ready
from tests.support.etcd_server import EtcdServer
from tests.support.harness import HAS_SHM, TRANSPORTS, in_threads
from trainer_client import TLS, Client, PServerError

TOKEN = "correct horse battery"
METHODS = [method.name for method in pb.DESCRIPTOR.services_by_name["ParameterServer"].methods]


def outcome(channel, path, metadata=()):
    """The status code of an empty request."""
    call = channel.stream_stream(path)(iter([b""]), metadata=metadata, timeout=20)
    with suppress(grpc.RpcError):
        list(call)
    return call.code()


def plain_channel(address):
    return grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)])


def use_lane(where, ticket):
    """Write a 7 and read it back, as far as the shard allows. Returns all that it sent."""
    blocks = lane_pb2.Blocks(spans=[{"first": 0, "end": 1}], dtype=model_pb2.INT64)
    message = lane_pb2.Request(write=blocks, read=blocks, last=True).SerializeToString()
    received = b""
    with socket.socket(socket.AF_UNIX if isinstance(where, str) else socket.AF_INET) as lane:
        lane.settimeout(20)
        lane.connect(where)
        with suppress(ConnectionError):
            lane.sendall(ticket + frames.encode_head(message, 8) + (7).to_bytes(8, "little"))
            with suppress(OSError):  # the shard has reset the connection already
                lane.shutdown(socket.SHUT_WR)
            while part := lane.recv(4096):
                received += part
    return received


def test_the_token_guards_every_call_and_lane(start_cluster, connect, tmp_path):
    cluster = start_cluster(2, token=TOKEN, checkpoint_dir=tmp_path, exit_when_done=True)
    owner = join_counting(connect(cluster, token=TOKEN), mode="async")
    for transport in TRANSPORTS:
        connect(cluster, token=TOKEN, transport=transport).step(ONES)
        for token in (None, "wrong", TOKEN[:-1], TOKEN + "x"):
            with pytest.raises(PServerError, match="token"):
                Client(cluster.address, token=token, transport=transport)
    assert owner.save_checkpoint()  # shards show the token to each other

    small = min(owner.status()["shards"], key=lambda shard: shard["parameter_bytes"])["address"]
    paths = [f"/{SERVICE}/{method}" for method in METHODS]
    paths.append("/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo")
    with plain_channel(small) as channel:
        for metadata in [(), [("authorization", "Bearer ")], [("authorization", TOKEN)]]:
            codes = {outcome(channel, path, metadata) for path in paths}
            assert codes == {grpc.StatusCode.UNAUTHENTICATED}
        right = [("authorization", f"Bearer {TOKEN}")]
        assert outcome(channel, f"/{SERVICE}/Status", right) == grpc.StatusCode.OK

    with closing(Channel(parse_address(small), Credentials(TOKEN))) as channel:
        offers = [channel.call("OpenLane", pb.OpenLaneRequest(direct=True), 10) for _ in range(3)]
    doors = [("127.0.0.1", offers[0].tcp_port), *["\0" + offers[0].unix_name] * HAS_SHM]
    for door in doors:
        for ticket in (b"", bytes(16), offers[0].ticket[:-1]):
            assert use_lane(door, ticket + b"x" * (not ticket)) == b""
    assert counts(owner.get_params()) == [3, 3]
    for door, offer in zip(doors, offers, strict=False):  # a real ticket works, once
        assert use_lane(door, offer.ticket) != b""
        assert use_lane(door, offer.ticket) == b""
    assert counts(owner.get_params()) == [3, 7]

    assert command("health", small).returncode == 0
    refused = command("status", cluster.address)
    assert (
        refused.returncode == 1 and "no token" in refused.stdout and "async" not in refused.stdout
    )
    (tmp_path / "token").write_text(TOKEN + "\n")
    assert command("status", cluster.address, PSERVER_TOKEN_FILE=tmp_path / "token").returncode == 0
    assert 1 <= cluster.log(0).count("refused") < 5
    for index, shard in enumerate(cluster.shards):
        assert "horse" not in cluster.log(index) + str(psutil.Process(shard.process.pid).cmdline())


def test_mutual_tls(start_cluster, connect, tmp_path):
    ours, theirs = Authority(tmp_path, "ours"), Authority(tmp_path, "theirs")
    shard, trainer = ours.issue("shard"), ours.issue("trainer")
    cluster = start_cluster(
        2,
        tls_cert=shard.cert,
        tls_key=shard.key,
        tls_client_ca=ours.cert,
        checkpoint_dir=tmp_path / "job",
    )
    owner = join_counting(connect(cluster, tls=trainer), mode="async")
    for transport in TRANSPORTS:
        connect(cluster, tls=trainer, transport=transport).step(ONES)
    with pytest.raises(PServerError, match="RDMA is not encrypted"):
        connect(cluster, tls=trainer, transport="rdma").get_params()
    assert owner.save_checkpoint()

    stranger = replace(theirs.issue("trainer"), ca=ours.cert)

    def refused(number):
        tls = (False, TLS(ca=ours.cert), stranger)[number // 3]
        reason = ("wants TLS", "wants a client certificate", "refuses .*theirs-trainer.crt")
        with pytest.raises(DeniedError, match=reason[number // 3]):  # not a wait that ran out
            Client(cluster.address, tls=tls, transport=TRANSPORTS[number % 3], timeout=20)

    in_threads(refused, 9)
    for address, tls in [
        (cluster.address, replace(trainer, ca=theirs.cert)),
        (cluster.address.replace("127.0.0.1", "localhost"), trainer),
    ]:
        with pytest.raises(PServerError, match=r"TLS with .* failed"):
            Client(address, tls=tls)
    assert counts(owner.get_params()) == [3, 3]

    variables = {f"PSERVER_TLS_{name.upper()}": path for name, path in vars(trainer).items()}
    assert command("health", cluster.shards[0].address, **variables).returncode == 0
    assert command("health", cluster.shards[0].address).returncode == 1


def test_a_proxy_with_nothing_behind_it_is_no_refusal(stack, tmp_path):
    """It hangs up too, as Docker's does while a container restarts."""
    listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
    stack.callback(listener.shutdown, socket.SHUT_RDWR)

    def hang_up():
        with suppress(OSError):
            while True:
                listener.accept()[0].close()

    threading.Thread(target=hang_up, daemon=True).start()
    for tls in (False, Authority(tmp_path, "ours").issue("trainer")):
        with pytest.raises(TimeoutError, match="does not answer"):
            Client(f"127.0.0.1:{listener.getsockname()[1]}", tls=tls, timeout=0.3)


def test_pserver_run_passes_on_the_token_and_tls(tmp_path):
    tls = Authority(tmp_path, "ours").issue("any")
    script = tmp_path / "train.py"
    script.write_text(
        "from trainer_client import Client, PServerError\n"
        "print('shards:', len(Client().status()['shards']))\n"
        "try: Client(token='wrong')\n"
        "except PServerError as error: print(error)\n"
    )
    variables = {f"PSERVER_TLS_{name.upper()}": path for name, path in vars(tls).items()}
    result = command("run", script, PSERVER_TOKEN=TOKEN, **variables)
    assert result.returncode == 0, result.stdout
    assert "shards: 1" in result.stdout and "had a wrong token" in result.stdout


def test_tls_and_a_password_toward_etcd(group, job_on, connect, tmp_path, monkeypatch):
    ours = Authority(tmp_path, "ours")
    server, client = ours.issue("etcd"), ours.issue("client")
    context = ssl.create_default_context(cafile=ours.cert)
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # the authority has no key usage, like many
    context.load_cert_chain(client.cert, client.key)
    flags = [f"--cert-file={server.cert}", f"--key-file={server.key}", "--bcrypt-cost=4"]
    flags += [f"--trusted-ca-file={ours.cert}", "--client-cert-auth"]
    etcd = EtcdServer(group, tmp_path / "etcd", flags=flags, tls=context).start().wait_until_ready()
    etcd.require_login("hunter2")

    job = job_on(etcd)
    (tmp_path / "password").write_text("hunter2\n")
    files = {f"etcd_{name}": path for name, path in vars(client).items()}
    (shard,) = ready(
        job.serve(shards=1, etcd_user="root", etcd_password_file=tmp_path / "password", **files)
    )
    with pytest.raises(PServerError, match="CERTIFICATE_VERIFY_FAILED"):
        Client(job.address.replace("etcd:", "etcds:"))
    stranger = replace(Authority(tmp_path, "theirs").issue("client"), ca=ours.cert)
    refused = job.serve(**{f"etcd_{name}": path for name, path in vars(stranger).items()})
    assert refused.status == 1 and refused.says("refuses access")
    for name, path in files.items():
        monkeypatch.setenv(f"PSERVER_{name.upper()}", str(path))
    with pytest.raises(PServerError, match="refuses access"):
        Client(job.address)
    monkeypatch.setenv("PSERVER_ETCD_USER", "root")
    monkeypatch.setenv("PSERVER_ETCD_PASSWORD", "hunter3")
    wrong = job.serve()
    assert wrong.status == 1 and wrong.says("invalid user ID or password")

    monkeypatch.setenv("PSERVER_ETCD_PASSWORD", "hunter2")
    etcd.kill()  # which voids the daemon's login
    shard.says("does not answer")
    etcd.start().wait_until_ready()
    shard.says("etcd answers")
    assert counts(join_counting(connect(job)).step(ONES)) == [1, 1]
    assert "hunter" not in shard.log + wrong.log


@pytest.mark.parametrize("host", ["0.0.0.0", "0", "[::]", "192.0.2.1"])
def test_beyond_loopback_needs_a_token_or_consent(host, monkeypatch, tmp_path):
    listen = parse_address(f"{host}:1")
    with pytest.raises(ValueError, match="--insecure"):
        Settings(listen=listen)
    with pytest.raises(ValueError, match="--insecure"):  # TLS alone lets anyone in
        Settings(listen=listen, tls_cert=tmp_path, tls_key=tmp_path)
    assert Settings(listen=listen, insecure=True).is_exposed
    monkeypatch.setenv("PSERVER_TOKEN", TOKEN)
    settings = Settings(listen=listen)
    assert not settings.is_exposed and "horse" not in repr(settings) + repr(settings.credentials)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--token=hunter2", "every user can read a command line"),
        ("--etcd=etcd://root:hunter2@127.0.0.1:1", "takes no password"),
        ("--token-file=/dev/null", "/dev/null is empty"),
        ("--tls-cert=a.crt", "--tls-cert needs --tls-key"),
        ("--tls-cert=/dev/null --tls-key=/dev/null", "not in PEM format"),
        ("--etcd=etcd://127.0.0.1:1 --advertise=0.0.0.0", "others can reach"),
        ("--etcd=etcd://127.0.0.1:1 --index=0", "--index cannot go with --etcd"),
        ("--max-memory=lots", "not a size"),
    ],
)
def test_wrong_flags_are_named(flags, message, capsys):
    with pytest.raises(SystemExit) as exit:
        raise SystemExit(main(["serve", "--listen=127.0.0.1:0", *flags.split()]))
    printed = capsys.readouterr().err
    assert exit.value.code == 2 and message in printed and "hunter2" not in printed
