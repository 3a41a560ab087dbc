"""What a lane has counted by the time that a reply leaves."""

from pserver.lanes.session import Sessions
from pserver.monitoring.traffic import Traffic
from pserver_proto import lane_pb2, model_pb2
from pserver_proto.wire import frames
from tests.support.in_process import VALUES, InProcess


def test_a_reply_is_counted_before_a_client_can_have_it():
    traffic = Traffic()
    session = Sessions(InProcess(True).shard, traffic).open()
    read = {"slab": 1, "spans": [{"end": 1}], "dtype": model_pb2.FLOAT32}
    pull = lane_pb2.Request(read=read).SerializeToString()
    replies = session.serve(iter([(pull, frames.NO_BYTES)]), frames.Scratch().take)
    _, weights = next(replies)
    assert weights.tobytes() == VALUES
    assert traffic.totals().sent_bytes == len(VALUES)
