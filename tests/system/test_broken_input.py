"""Broken frames, messages and files: no crash, no hang, and a refusal changes nothing."""

import json
import socket
import struct
from collections import Counter
from contextlib import closing

import grpc
import numpy as np
import pytest
from google.protobuf.message import DecodeError
from hypothesis import given
from hypothesis import strategies as st

from pserver.checkpoints.directory import CheckpointDir
from pserver.checkpoints.manifest import MANIFEST, checksum
from pserver.checkpoints.restore import restore
from pserver.monitoring.status import Reporter
from pserver.rpc import service
from pserver_proto import lane_pb2, model_pb2
from pserver_proto import service_pb2 as pb
from pserver_proto.errors import PServerError
from pserver_proto.files.tensor_files import create_tensor_file, open_tensor_file
from pserver_proto.net.addresses import parse_address, parse_addresses, parse_etcd_url
from pserver_proto.net.channels import Channel
from pserver_proto.net.credentials import Credentials
from pserver_proto.wire import frames
from tests.support.daemons import ONES, counts, join_counting
from tests.support.damage import EDGES, damage_bytes, damage_json, damage_message, seeded
from tests.support.harness import HAS_SHM
from tests.support.in_process import (
    ADAM,
    COUNTER,
    TENSOR,
    VALUES,
    InProcess,
    RefusedError,
    empty_shard,
)

CRASH = PServerError.code  # what an unforeseen exception becomes
BLOCKS = lane_pb2.Blocks(slab=1, spans=[{"end": 1}], dtype=model_pb2.FLOAT32)
HEADER = lane_pb2.Header(
    trainer="t", boot="b", push={"weight": 1, "slabs": [1], "settings": [{"values": {"eps": 1}}]}
)
TABLE = model_pb2.Table(name="rows", dim=2, optimizer=ADAM, min_count=1)
PARAMETER = model_pb2.Parameter(name="w", dtype=model_pb2.FLOAT32, shape=[2, 3], optimizer=ADAM)

# Each is valid on a shard that is initialised, or on one that is not.
CALLS = {
    True: [
        ("SendGrad", pb.SendGradRequest(gradients=[COUNTER, TENSOR], lr=0.1)),
        ("GetParam", pb.GetParamRequest(names=["w"], block=0)),
        ("Describe", pb.DescribeRequest(list_parameters=True)),
        ("Attend", pb.Heartbeat(trainer="u", trainers=1, policy={}, addresses=["127.0.0.1:1"])),
        ("Seat", pb.SeatRequest(trainer="t", progress={})),
        ("Elect", pb.ElectRequest(trainer="t")),
        ("Leave", pb.LeaveRequest(trainer="t")),
        ("Save", pb.SaveRequest(name="x")),
        ("Hold", pb.HoldRequest(hold="h")),
    ],
    False: [
        ("InitParam", pb.InitParamRequest(value=TENSOR, optimizer=ADAM)),
        ("FinishInitParams", pb.FinishInitParamsRequest(parameters=2, policy={})),
    ],
}
FRAMES = {
    True: [
        lane_pb2.Request(header=HEADER, gradient=BLOCKS, last=True),
        lane_pb2.Request(write=BLOCKS, last=True),
        lane_pb2.Request(read=BLOCKS, last=True),
        lane_pb2.Request(table_call={"action": "READ", "table": TABLE}),
    ],
    False: [lane_pb2.Request(init={"parameter": PARAMETER, "block": 0})],
}


@pytest.fixture(scope="module")
def untouched():
    return InProcess(True).state()


def test_what_gets_damaged_is_valid_to_begin_with(untouched, tmp_path):
    for initialized in (True, False):
        for method, request in CALLS[initialized]:
            InProcess(initialized, tmp_path).call(method, request)
        for request in FRAMES[initialized]:
            assert not InProcess(initialized).answer(request.SerializeToString(), VALUES).code
    pushed = InProcess(True)
    pushed.answer(FRAMES[True][0].SerializeToString(), VALUES)
    assert pushed.state() != untouched == InProcess(False).state()


@pytest.mark.extended
@seeded(800)
@given(data=st.data(), initialized=st.booleans())
def test_broken_messages(untouched, tmp_path, monkeypatch, data, initialized):
    monkeypatch.setattr(service, "_LONGEST_POLL_SECONDS", 0)
    method, request = data.draw(st.sampled_from(CALLS[initialized]))
    shard = InProcess(initialized, tmp_path if initialized else None)
    try:
        shard.call(method, damage_message(data.draw, request))
    except RefusedError as refusal:
        assert refusal.args[0] != CRASH, refusal
        assert shard.state() == untouched, refusal


@pytest.mark.extended
@seeded(800)
@given(data=st.data(), initialized=st.booleans())
def test_broken_requests_on_a_lane(untouched, data, initialized):
    request = data.draw(st.sampled_from(FRAMES[initialized]))
    message, payload = request.SerializeToString(), VALUES
    if data.draw(st.integers(0, 4)) < 4:
        message = damage_message(data.draw, request)
    else:
        payload = data.draw(st.sampled_from([b"\xff" * 24, damage_bytes(data.draw, VALUES)]))
    shard = InProcess(initialized)
    error = shard.answer(message, payload)
    assert error.code != CRASH, error.message
    if error.code and not has_a_valid_first_part(message, error):
        assert shard.state() == untouched, error.message


def has_a_valid_first_part(message, error):
    """A shard acts on a request's fields in turn, so one may take effect before another fails."""
    try:
        request = lane_pb2.Request.FromString(message)
    except DecodeError:
        return False
    empty_push = request.header.HasField("push") and not request.header.push.slabs
    return empty_push or "a push ends without" in error.message


def fuzz(parse, intact, damage, examples):
    """Returns what `parse` makes of the intact input. Of the damaged ones it must refuse some,
    with a PServerError, and accept some, or its own assertions would never have run."""
    outcomes = Counter()

    @seeded(examples)
    @given(data=st.data())
    def attempt(data):
        if (broken := damage(data.draw, intact)) != intact:
            try:
                parse(broken)
            except PServerError:
                outcomes["refused"] += 1
            else:
                outcomes["accepted"] += 1

    parsed = parse(intact)
    attempt()
    assert outcomes["accepted"] and outcomes["refused"], outcomes
    return parsed


def test_broken_frames():
    def parse(frame):
        message, payload = frames.decode_from_grpc(frame)
        head = struct.pack("<III", len(message), len(payload), 0) + message
        assert frame[-len(payload) - max(256, len(head)) :].startswith(head)
        assert frame.endswith(payload.tobytes())
        return message, payload.tobytes()

    whole = frames.encode_for_grpc(b"message", [memoryview(VALUES * 8)])
    assert fuzz(parse, whole, damage_bytes, 300) == (b"message", VALUES * 8)


def damage_prefix(draw, start):
    """Set one of a head's three numbers."""
    number = draw(st.sampled_from([edge for edge in [*EDGES, 4 << 20] if edge < 1 << 32]))
    at = draw(st.sampled_from([0, 4, 8]))
    return start[:at] + struct.pack("<I", number) + start[at + 4 :]


@pytest.mark.parametrize("damage", [damage_bytes, damage_prefix])
@pytest.mark.parametrize("has_ring", [False, True])
def test_broken_heads(has_ring, damage):
    def parse(start):
        message, missing, size, in_ring = frames.decode_head(start.ljust(256, b"\0"), has_ring)
        assert len(message) + missing + size <= 256 << 20
        assert not in_ring or (has_ring and size <= 2 << 20)
        return message, missing, size, in_ring

    start = struct.pack("<III", 7, 192, has_ring) + b"message"
    assert fuzz(parse, start, damage, 100) == (b"message", 0, 192, has_ring)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    root = tmp_path_factory.mktemp("checkpoints")
    shard = InProcess(True, root)
    use = lane_pb2.Request(table_call={"action": "USE", "table": TABLE})
    assert not shard.answer(use.SerializeToString(), VALUES).code
    folder = root / shard.checkpointer.save()
    return folder, (folder / MANIFEST).read_bytes()


def damage_manifest(draw, original):
    if draw(st.integers(0, 4)) == 4:
        return damage_bytes(draw, original)
    document = json.loads(original)
    damage_json(draw, document["checkpoint"])  # behind a checksum that matches
    if repr(document) == repr(json.loads(original)):  # `==` would take True for 1
        return original
    return json.dumps(document | {"sha256": checksum(document["checkpoint"])}).encode()


@pytest.mark.filterwarnings("ignore:Bool value:FutureWarning")
def test_broken_manifests(checkpoint):
    folder, original = checkpoint

    def parse(manifest):
        (folder / MANIFEST).write_bytes(manifest)
        files, shard = {path: path.read_bytes() for path in folder.iterdir()}, empty_shard()
        try:
            restore(shard, CheckpointDir(folder.parent).choose())
        except PServerError:
            assert not shard.job.initialized
            raise
        finally:
            assert files == {path: path.read_bytes() for path in folder.iterdir()}
        assert Reporter(shard, None).status().initialized
        return [table.spec.name for table in shard.tables]

    assert fuzz(parse, original, damage_manifest, 500) == ["rows"]


def damage_tensor_file(draw, original):
    if draw(st.booleans()):
        return damage_bytes(draw, original)
    header = json.loads(original[8 : -len(VALUES)])
    damage_json(draw, header)
    if repr(header) == repr(json.loads(original[8 : -len(VALUES)])):
        return original
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + VALUES


def test_broken_tensor_files(tmp_path):
    path = tmp_path / "model.safetensors"
    shapes = {"w": (np.dtype("f4"), (2, 3)), "empty": (np.dtype("i8"), (0, 2))}
    with create_tensor_file(path, shapes) as file:
        file.write("w", 0, np.frombuffer(VALUES, "f4"))

    def parse(content):
        path.write_bytes(content)
        with open_tensor_file(path) as file:
            tensors = {
                n: file.read(n, 0, entry.size).tobytes() for n, entry in file.entries.items()
            }
        assert all(tensor in content for tensor in tensors.values())
        return tensors

    assert fuzz(parse, path.read_bytes(), damage_tensor_file, 300) == {"w": VALUES, "empty": b""}


@pytest.mark.parametrize(
    ("read", "show", "intact", "expected"),
    [
        (parse_etcd_url, str, b"etcd://a:1,[::1]/job", ((("a", 1), ("::1", 2379)), "job", False)),
        (
            parse_addresses,
            lambda parsed: list(map(str, parsed)),
            b"a:1, [::1]:2 b",
            [("a", 1), ("::1", 2), ("b", 7164)],
        ),
    ],
    ids=["etcd", "list"],
)
def test_broken_addresses(read, show, intact, expected):
    def parse(text):
        parsed = read(text.decode(errors="replace"))
        try:
            assert read(show(parsed)) == parsed
        except PServerError as error:
            pytest.fail(f"{parsed} is refused as it prints: {error}")
        return parsed

    assert fuzz(parse, intact, damage_bytes, 200) == expected


def test_a_real_daemon_outlives_broken_frames_on_every_transport(start_cluster, connect):
    cluster = start_cluster(1)
    trainer, address = join_counting(connect(cluster)), parse_address(cluster.address)
    trainer.step(ONES)
    floats = lane_pb2.Request(write={"spans": [{"end": 1}], "dtype": model_pb2.FLOAT32})
    cases = {
        struct.pack("<III", 0, 1 << 31, 0).ljust(256): "past the limit",
        struct.pack("<III", 0, 1 << 22, 1).ljust(256): "cannot lie where",
        frames.encode_head(b"\xff\xff", 0): "malformed",
        frames.encode_head(
            floats.SerializeToString(), 0
        ): "int64, but its new value has type float32",
        frames.encode_head(b"", 100) + b"cut short": None,
    }
    with closing(Channel(address, Credentials())) as channel:
        for frame, words in cases.items():
            for family in (socket.AF_INET, *[socket.AF_UNIX] * HAS_SHM):
                offer = channel.call("OpenLane", pb.OpenLaneRequest(direct=True), 10)
                with socket.socket(family) as lane, lane.makefile("rb") as replies:
                    lane.settimeout(20)
                    tcp = family == socket.AF_INET
                    lane.connect((address.host, offer.tcp_port) if tcp else "\0" + offer.unix_name)
                    lane.sendall(offer.ticket + frame)
                    lane.shutdown(socket.SHUT_WR)
                    head = replies.read()[1:].ljust(256, b"\0")
                    reply = lane_pb2.Reply.FromString(frames.decode_head(head, has_ring=False)[0])
                assert words in reply.error.message if words else not reply.ListFields()
            try:
                (answer,) = channel.exchange(iter([lane_pb2.Frame(data=frame).SerializeToString()]))
                refusal = lane_pb2.Reply.FromString(
                    frames.decode_from_grpc(answer)[0]
                ).error.message
            except grpc.RpcError as error:
                refusal = error.details()
            assert (words or "announces") in refusal
    assert counts(trainer.step(ONES)) == [2, 2]
    assert "ERROR" not in cluster.log(0) and "Traceback" not in cluster.log(0)
