"""The gRPC service: each RPC of service.proto, as a call on the shard."""

import math
from collections.abc import Iterator

from pserver.checkpoints.coordinator import Checkpointer
from pserver.lanes.direct import LaneServer
from pserver.lanes.over_grpc import serve_stream
from pserver.lanes.session import Sessions
from pserver.monitoring.status import Reporter
from pserver.rpc import queues, unary
from pserver.rpc.handlers import Context
from pserver.shard.membership import MemberStream, read_confirmation
from pserver.shard.shard import Shard
from pserver_proto import service_pb2 as pb
from pserver_proto import status_pb2, tasks_pb2
from pserver_proto.errors import DeadlineError, StateError
from pserver_proto.model.specs import check_name

_POLL_SECONDS = 1.0  # how soon a waiting call notices that its caller has gone
_LONGEST_POLL_SECONDS = 30.0
_DEFAULT_DEADLINE_SECONDS = 300.0


class Service:
    def __init__(
        self,
        shard: Shard,
        sessions: Sessions,
        lanes: LaneServer,
        checkpointer: Checkpointer,
        reporter: Reporter,
    ) -> None:
        self._shard, self._sessions, self._lanes = shard, sessions, lanes
        self._checkpointer, self._reporter = checkpointer, reporter

    def InitParam(self, request: pb.InitParamRequest, _: Context) -> pb.InitParamResponse:
        unary.init_param(self._shard, request)
        return pb.InitParamResponse()

    def FinishInitParams(
        self, request: pb.FinishInitParamsRequest, _: Context
    ) -> pb.FinishInitParamsResponse:
        if request.job:
            check_name(request.job)
        job = self._shard.job
        with job.finishing():
            self._shard.finish_init(request)
            if not (request.provisional and request.attempt):
                job.commit_init()
            if self._checkpointer.save_first():  # a restart would restore it
                job.commit_init()
        return pb.FinishInitParamsResponse()

    def SendGrad(self, request: pb.SendGradRequest, _: Context) -> pb.SendGradResponse:
        return pb.SendGradResponse(version=unary.send_grad(self._shard, request))

    def GetParam(self, request: pb.GetParamRequest, context: Context) -> pb.GetParamResponse:
        self._wait_for_model(context)
        return unary.get_param(self._shard, request)

    def Save(self, request: pb.SaveRequest, context: Context) -> pb.SaveResponse:
        self._shard.peers.learn(request.addresses)
        self._checkpointer.check_request(request.name)
        if request.final and not self._shard.job.initialized:  # its caller cannot wait
            raise StateError("pserver not fully initialized")
        self._wait_for_model(context)
        name = self._checkpointer.save(
            request.name, final=request.final, if_changed=request.if_changed
        )
        return pb.SaveResponse(name=name)

    def _wait_for_model(self, context: Context) -> None:
        # Give up just before the caller does, so that it learns what was missing.
        remaining = context.time_remaining() or 0
        limit = _DEFAULT_DEADLINE_SECONDS if remaining > 1e9 else remaining * 0.95
        polls = max(1, math.ceil(limit / _POLL_SECONDS))
        for _ in range(polls):
            if self._shard.job.wait_for_model(limit / polls):
                return
            if not context.is_active():
                break
        missing = ", ".join(self._shard.job.report().waiting_for)
        raise DeadlineError(f"pserver not fully initialized: waiting for {missing}")

    def Describe(self, request: pb.DescribeRequest, _: Context) -> pb.ShardInfo:
        newer_than = request.newer_than if request.HasField("newer_than") else -1
        self._shard.job.wait_for_model(poll_seconds(request.wait_seconds), newer_than)
        return self._shard.describe(list_parameters=request.list_parameters)

    def Attend(self, requests: Iterator[pb.Heartbeat], context: Context) -> Iterator[pb.Attendance]:
        hello = next(requests, None)
        if hello is None:
            return
        stream = MemberStream(self._shard, hello)
        if not context.add_callback(stream.end):
            stream.end()
            return
        yield stream.heartbeat()
        for _ in requests:
            yield stream.heartbeat()

    def Elect(self, request: pb.ElectRequest, _: Context) -> pb.ElectResponse:
        wait, awaits = poll_seconds(request.wait_seconds), request.awaits_rank_0
        attempt, done, rank = self._shard.job.elect(request.trainer, wait, awaits_rank_0=awaits)
        return pb.ElectResponse(attempt=attempt, initialized=done, rank=rank)

    def Seat(self, request: pb.SeatRequest, _: Context) -> pb.SeatResponse:
        self._shard.job.confirm_round(request.trainer, read_confirmation(request))
        return pb.SeatResponse()

    def Leave(self, request: pb.LeaveRequest, _: Context) -> pb.LeaveResponse:
        self._shard.job.leave(request.trainer, finished=request.finished)
        return pb.LeaveResponse()

    def Exchange(self, requests: Iterator[bytes], _: Context) -> Iterator[bytes]:
        return serve_stream(self._sessions.open(), requests)

    def OpenLane(self, request: pb.OpenLaneRequest, _: Context) -> pb.LaneOffer:
        self._shard.peers.learn(request.addresses)
        offer = self._lanes.offer(request)
        offer.shard.CopyFrom(self._shard.describe(list_parameters=False))
        return offer

    def Take(self, request: tasks_pb2.TakeRequest, _: Context) -> tasks_pb2.TakeResponse:
        queues.check_take(self._shard, request)
        return self._shard.job.take(request, poll_seconds(request.caller.wait_seconds))

    def Share(self, request: tasks_pb2.ShareRequest, _: Context) -> tasks_pb2.ShareResponse:
        queues.check_share(self._shard, request)
        return self._shard.job.share(request, poll_seconds(request.caller.wait_seconds))

    def Status(self, request: status_pb2.StatusRequest, _: Context) -> status_pb2.ShardStatus:
        return self._reporter.status()

    def Hold(self, request: pb.HoldRequest, _: Context) -> pb.HoldResponse:
        check_name(request.hold)
        return self._checkpointer.participant.hold(request)

    def Snapshot(self, request: pb.SnapshotRequest, _: Context) -> pb.SnapshotResponse:
        return self._checkpointer.participant.snapshot(request)


def poll_seconds(asked: float) -> float:
    return min(asked, _LONGEST_POLL_SECONDS) if asked > 0 else 0.0
