"""A small shard within the test's own process."""

from contextlib import contextmanager

import numpy as np

from pserver.checkpoints.coordinator import Checkpointer
from pserver.checkpoints.directory import CheckpointDir
from pserver.flags import Settings
from pserver.lanes.direct import LaneServer
from pserver.lanes.session import Sessions
from pserver.monitoring.status import Reporter
from pserver.monitoring.traffic import Traffic
from pserver.rpc import service
from pserver.rpc.handlers import handlers_for
from pserver.rpc.server import RpcServer
from pserver.shard.shard import Shard
from pserver.storage.memory import Budget
from pserver_optimizers import Adam, Sum
from pserver_optimizers.cpu import HOST
from pserver_proto import lane_pb2, model_pb2
from pserver_proto import service_pb2 as pb
from pserver_proto.model.optimizer_config import optimizer_to_proto
from pserver_proto.model.placement import Place
from pserver_proto.net.addresses import Address
from pserver_proto.net.channels import SERVICE
from pserver_proto.net.credentials import Credentials
from pserver_proto.wire import frames

ADAM = optimizer_to_proto(Adam())
VALUES = np.arange(6, dtype=np.float32).tobytes()
TENSOR = model_pb2.Tensor(name="w", dtype=model_pb2.FLOAT32, shape=[2, 3], content=VALUES)
COUNTER = model_pb2.Tensor(name="n", dtype=model_pb2.INT64, content=bytes(8))


class RefusedError(Exception):
    pass


class Context:
    def abort(self, code, details):
        raise RefusedError(code.value[0], details)

    def time_remaining(self):
        return 0.01

    def add_callback(self, _):
        return True


def empty_shard(device=HOST, memory=1 << 20):
    return Shard(Place(0, 1), device, Budget(memory), boot_id="b", lease=1e6, cluster="")


@contextmanager
def served(shard):
    """Serves the shard from this process on loopback, and yields its address."""
    server, lanes = RpcServer(Settings(listen=Address("127.0.0.1", 0))), LaneServer(None)
    sessions, checkpointer = (
        Sessions(shard, Traffic()),
        Checkpointer(shard, None, Credentials(), list, keep=1),
    )
    lanes.serve(sessions)
    server.open(service.Service(shard, sessions, lanes, checkpointer, Reporter(shard, None)), "b")
    try:
        yield str(server.address)
    finally:
        shard.close()
        lanes.close()
        server.stop()


class InProcess:
    """A shard behind its real handlers, with no socket."""

    def __init__(self, initialized, folder=None):
        shard = self.shard = empty_shard()
        store = folder and CheckpointDir(folder)
        checkpointer = Checkpointer(shard, None, Credentials(), list, keep=1)
        self.checkpointer = Checkpointer(shard, store, Credentials(), list, keep=1)
        self._serve(checkpointer)  # which takes no first checkpoint
        self.call("InitParam", pb.InitParamRequest(value=TENSOR, optimizer=ADAM))
        self.call(
            "InitParam", pb.InitParamRequest(value=COUNTER, optimizer=optimizer_to_proto(Sum()))
        )
        if initialized:
            self.call("FinishInitParams", pb.FinishInitParamsRequest())
            self.call("Attend", pb.Heartbeat(trainer="t"))
        self._serve(self.checkpointer)

    def _serve(self, checkpointer):
        shard = self.shard
        self._sessions = Sessions(shard, Traffic())
        self._handlers = handlers_for(
            service.Service(shard, self._sessions, None, checkpointer, Reporter(shard, None))
        )

    def call(self, method, request):
        handler = self._handlers[f"/{SERVICE}/{method}"]
        data = request if isinstance(request, bytes) else request.SerializeToString()
        if handler.request_streaming:
            return list(handler.stream_stream(iter([data]), Context()))
        return handler.unary_unary(data, Context())

    def answer(self, message, content):
        scratch = frames.Scratch()
        payload = scratch.take(len(content))
        payload[:] = np.frombuffer(content, np.uint8)
        reply, _ = self._sessions.open().answer(message, payload, scratch.take)
        return lane_pb2.Reply.FromString(reply).error

    def state(self):
        """All that is stored. It ends initialisation, since only then can values be read."""
        if not self.shard.job.initialized:
            self.call("FinishInitParams", pb.FinishInitParamsRequest())
        arrays = []
        for slab in self.shard.model.slabs:
            for slot, dtype in slab.spec.slots.items():
                arrays.append(np.empty(slab.size(slab.whole[0], slot), dtype))
                slab.read(slab.whole, arrays[-1], slot)
        rows = sum(self.shard.tables.row_counts().values())
        job = self.shard.job.report()
        return [a.tobytes() for a in arrays], self.shard.model.specs, job.version, rows
