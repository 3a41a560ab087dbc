"""Rows through broken lanes, into a full shard, and from a client that checks nothing."""

import socket
from contextlib import closing, suppress

import numpy as np
import pytest
from safetensors.numpy import save_file

from pserver_optimizers import Sum
from pserver_proto import lane_pb2, model_pb2
from pserver_proto.lanes.ends import SocketLane
from pserver_proto.model.placement import shards_of_rows
from pserver_proto.net.addresses import parse_address
from pserver_proto.net.channels import Channel
from pserver_proto.net.credentials import Credentials
from pserver_proto.wire import frames
from tests.support.harness import SHM, Cluster, in_threads, join
from trainer_client import Client, PServerError, Rows

Call = lane_pb2.TableCall


@pytest.fixture(scope="module")
def cluster():
    with Cluster(2, device="cpu", max_memory="8M") as cluster:
        with Client(cluster.address) as ps:
            join(ps, {"count": np.zeros(1, np.int64)}, Sum(), mode="async")
        yield cluster


@pytest.mark.mostly_extended
@pytest.mark.parametrize("transport", [SHM, "tcp"])
def test_a_push_whose_lane_breaks_counts_once(cluster, connect, monkeypatch, transport):
    ps, ids = connect(cluster, transport=transport), np.arange(100)
    tables = [f"{transport} {number}" for number in range(2)]
    for table in tables:
        ps.init_table(table, 2, Sum(), init_std=0)
    before = ps.step({})["count"]
    rng, send, cuts = np.random.default_rng(0), SocketLane.send, []

    def send_and_break(lane, message, payload):
        send(lane, message, payload)
        if rng.random() < 0.15:  # the shard has the request, and its reply is lost
            cuts.append(lane)
            with suppress(OSError):
                lane.socket.shutdown(socket.SHUT_RDWR)

    monkeypatch.setattr(SocketLane, "send", send_and_break)
    for _ in range(30):
        assert ps.send_grads({"count": [1]} | dict.fromkeys(tables, Rows(ids, np.ones((100, 2)))))
    assert len(cuts) > 10 and ps.get_params()["count"] == before + 30
    assert all((ps.get_rows(table, ids) == 30).all() for table in tables)


def test_clients_that_declare_at_once_agree_on_one_table(cluster, connect):
    def declare(rank):
        try:
            connect(cluster).init_table("contested", 1 + rank, None)
        except ValueError as error:
            assert "table contested exists with dim=" in str(error)
            return 0
        return 1 + rank

    (dim,) = filter(None, in_threads(declare, 4))
    assert connect(cluster).get_rows("contested", range(50)).shape == (50, dim)


def test_a_full_shard_refuses_new_rows_and_keeps_serving(cluster, connect):
    ps, old, new = connect(cluster), np.arange(10), np.arange(10, 1000)
    ps.init_table("wide", 8192, Sum(), init_std=0)
    ps.get_rows("wide", old)
    with pytest.raises(PServerError, match=r"rows to table wide needs .* raise --max-memory"):
        ps.send_grads({"wide": Rows(new, np.ones((len(new), 8192)))})
    assert not ps.get_rows("wide", new, create=False).any()
    with pytest.raises(PServerError, match="rows to table wide"):
        ps.get_rows("wide", new)
    assert ps.send_grads({"wide": Rows(old, np.ones((10, 8192)))})
    assert (ps.get_rows("wide", old) == 1).all()


@pytest.mark.extended
def test_a_file_that_would_not_fit_leaves_the_table_as_it_was(start_cluster, connect, tmp_path):
    ps, path = connect(start_cluster(2, max_memory="1M")), tmp_path / "model.safetensors"
    ps.init_table("t", 248, None)  # 1,024 bytes a row, so a shard holds 1,024
    join(ps, {}, None)
    owners = shards_of_rows(np.arange(3000), 2)

    def load(rows, value):
        ids = np.flatnonzero(owners == 1)[:rows]
        save_file({"t/ids": ids, "t/values": np.full((rows, 248), value, np.float32)}, path)
        ps.load_model(path)
        return ids

    load(1024, 1)
    ids = load(1024, 2)  # the old rows make room
    with pytest.raises(PServerError, match="table t would take shard 1 of 2 to 1049600 bytes"):
        load(1025, 3)
    assert (ps.get_rows("t", ids, create=False) == 2).all()


HERE, THERE = (np.flatnonzero(shards_of_rows(np.arange(9), 2) == shard)[:1] for shard in (0, 1))
ROW = np.ones(1, np.float32)


@pytest.mark.parametrize(
    "fields, parts, message",
    [
        ({"action": Call.WRITE}, [THERE, ROW], "does not live on shard 0 of 2"),
        ({"action": Call.WRITE}, [HERE, ROW * np.nan], "must be finite"),
        ({"action": Call.WRITE}, [HERE, ROW, ROW], "has 16 bytes, but each id takes 12"),
        ({"action": Call.USE}, [HERE, ROW], "has 12 bytes, but each id takes 8"),
        (
            {"action": Call.GRADIENT, "dtype": model_pb2.FLOAT32},
            [HERE, ROW],
            "is not the push's next",
        ),
        ({"action": Call.SCAN, "parts": 3}, [], "no part 0 of 3"),
        ({"action": Call.DELETE}, [THERE], "does not live on shard 0 of 2"),
        ({"action": Call.SCAN_CHANGES}, [np.array([1, 0, -1])], "needs 3 numbers from 0"),
        ({"action": Call.SCAN_CHANGES}, [np.array([1, 0, 9])], "scan it again"),
        ({"action": Call.BEGIN_LOAD}, [], "needs 1 numbers from 0"),
        ({"action": Call.LOAD_ROWS, "load": 1}, [HERE, ROW], "was given up"),
        ({"action": 99}, [], "99 is not the code of an action"),
        ({"table": model_pb2.Table(name="flat", min_count=1)}, [], "dim must be"),
    ],
)
def test_a_shard_checks_each_call_itself(cluster, connect, fields, parts, message):
    ps = connect(cluster)
    ps.init_table("raw", 1, None, init_std=0, seed=0)
    call = Call(**{"table": model_pb2.Table(name="raw", dim=1, min_count=1)} | fields)
    assert message in refusal(cluster, lane_pb2.Request(table_call=call), parts)
    assert not ps.get_rows("raw", range(9), create=False).any()


def refusal(cluster, request, parts):
    buffers = [part.view(np.uint8).data for part in parts]
    frame = frames.encode_for_grpc(request.SerializeToString(), buffers)
    with closing(Channel(parse_address(cluster.shards[0].address), Credentials())) as channel:
        (answer,) = channel.exchange(iter([frame]))
    return lane_pb2.Reply.FromString(frames.decode_from_grpc(answer)[0]).error.message


@pytest.mark.parametrize(
    "action, groups, numbers, message",
    [
        (Call.USE, ["ab"], [1, 0, *HERE], ""),
        (Call.USE, ["ab"], [0, 1, *THERE], "of table b does not live on shard 0"),
        (Call.USE, ["ab"], [1, 1, *HERE], "do not fit"),
        (Call.USE, ["ab"], [2, -1, *HERE], "do not fit"),
        (Call.USE, ["ab"], [0, 0, *HERE], "do not fit"),
        (Call.USE, ["ab"], [0], "do not fit"),
        (Call.USE, ["a", "a"], [0, 0], "may name each only once"),
        (Call.USE, ["aw"], [0, 0], "tables of one width"),
        (Call.USE, ["a", ""], [0], "tables of one width"),
        (Call.USE, [], [], "needs tables"),
        (Call.CLEAR, ["ab"], [0, 0], "cannot have action 5"),
    ],
)
def test_a_shard_checks_a_batch_itself(cluster, action, groups, numbers, message):
    batch = lane_pb2.TableBatch(action=action)
    for names in groups:
        tables = [model_pb2.Table(name=n, dim=1 + (n == "w"), min_count=1) for n in names]
        batch.groups.add(tables=tables)
    answer = refusal(cluster, lane_pb2.Request(table_batch=batch), [np.array(numbers, np.int64)])
    assert message in answer and bool(message) == bool(answer)
