"""The gRPC service: each RPC of service.proto, as a call on the shard."""

import logging
import math
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import grpc
from google.protobuf import message_factory
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message import DecodeError

from pserver import attendance, unary
from pserver.checkpoints.coordinator import Checkpointer
from pserver.direct_lanes import LaneServer
from pserver.session import Session
from pserver.shard import Shard
from pserver.status import shard_status
from pserver_proto import frames, status_pb2
from pserver_proto import service_pb2 as pb
from pserver_proto.channels import SERVICE
from pserver_proto.errors import DeadlineError, InvalidArgumentError, PServerError, wire_message

log = logging.getLogger(__name__)

Context = grpc.ServicerContext

_POLL_SECONDS = 1.0  # how soon a waiting call notices that its caller has gone
_LONGEST_POLL_SECONDS = 30.0
_DEFAULT_DEADLINE_SECONDS = 300.0
_STATUS_CODES = {status.value[0]: status for status in grpc.StatusCode}


class Service:
    def __init__(self, shard: Shard, lanes: LaneServer, checkpointer: Checkpointer) -> None:
        self._shard, self._lanes, self._checkpointer = shard, lanes, checkpointer

    def InitParam(self, request: pb.InitParamRequest, _: Context) -> pb.InitParamResponse:
        unary.init_param(self._shard, request)
        return pb.InitParamResponse()

    def FinishInitParams(
        self, request: pb.FinishInitParamsRequest, _: Context
    ) -> pb.FinishInitParamsResponse:
        self._shard.finish_init(request)
        self._checkpointer.save_first()
        return pb.FinishInitParamsResponse()

    def SendGrad(self, request: pb.SendGradRequest, _: Context) -> pb.SendGradResponse:
        return pb.SendGradResponse(version=unary.send_grad(self._shard, request))

    def GetParam(self, request: pb.GetParamRequest, context: Context) -> pb.GetParamResponse:
        self._wait_for_model(context)
        return unary.get_param(self._shard, request)

    def Save(self, request: pb.SaveRequest, context: Context) -> pb.SaveResponse:
        self._shard.learn_peers(request.addresses)
        self._checkpointer.check_request(request.name)
        self._wait_for_model(context)
        return pb.SaveResponse(name=self._checkpointer.save(request.name, final=request.final))

    def _wait_for_model(self, context: Context) -> None:
        # Give up just before the caller does, so that it learns what was missing.
        remaining = context.time_remaining() or 0
        limit = _DEFAULT_DEADLINE_SECONDS if remaining > 1e9 else remaining * 0.95
        polls = max(1, math.ceil(limit / _POLL_SECONDS))
        for _ in range(polls):
            if self._shard.wait_for_model(limit / polls):
                return
            if not context.is_active():
                break
        missing = ", ".join(shard_status(self._shard).waiting_for)
        raise DeadlineError(f"pserver not fully initialized: waiting for {missing}")

    def Describe(self, request: pb.DescribeRequest, _: Context) -> pb.ShardInfo:
        newer_than = request.newer_than if request.HasField("newer_than") else -1
        self._shard.wait_for_model(_poll_seconds(request.wait_seconds), newer_than)
        return self._shard.describe(list_parameters=request.list_parameters)

    def Attend(self, requests: Iterator[pb.Heartbeat], context: Context) -> Iterator[pb.Attendance]:
        hello = next(requests, None)
        if hello is None:
            return
        stream = attendance.Attendance(self._shard, hello)
        if not context.add_callback(stream.end):
            stream.end()
            return
        yield stream.heartbeat()
        for _ in requests:
            yield stream.heartbeat()

    def Elect(self, request: pb.ElectRequest, _: Context) -> pb.ElectResponse:
        return self._shard.elect(request.trainer, _poll_seconds(request.wait_seconds))

    def Seat(self, request: pb.SeatRequest, _: Context) -> pb.SeatResponse:
        attendance.seat(self._shard, request)
        return pb.SeatResponse()

    def Leave(self, request: pb.LeaveRequest, _: Context) -> pb.LeaveResponse:
        attendance.leave(self._shard, request)
        return pb.LeaveResponse()

    def Exchange(self, requests: Iterator[bytes], _: Context) -> Iterator[bytes]:
        session, scratch = Session(self._shard), frames.Scratch()
        for frame in requests:
            if session.failed:
                continue
            message, received = frames.decode_from_grpc(frame)
            payload = scratch.take(len(received))
            payload[:] = received
            reply, data = session.answer(message, payload, scratch.take)
            yield frames.encode_for_grpc(reply, [data.data])

    def OpenLane(self, request: pb.OpenLaneRequest, _: Context) -> pb.LaneOffer:
        shard, lanes = self._shard, self._lanes
        return pb.LaneOffer(
            ticket=lanes.issue_ticket() if request.direct else b"",
            tcp_port=lanes.tcp_port,
            unix_name=lanes.unix_name,
            shard=shard.describe(list_parameters=False),
        )

    def Status(self, request: status_pb2.StatusRequest, _: Context) -> status_pb2.ShardStatus:
        return shard_status(self._shard)

    def Hold(self, request: pb.HoldRequest, _: Context) -> pb.HoldResponse:
        return self._checkpointer.participant.hold(request)

    def Snapshot(self, request: pb.SnapshotRequest, _: Context) -> pb.SnapshotResponse:
        return self._checkpointer.participant.snapshot(request)

    def handlers(self) -> grpc.GenericRpcHandler:
        methods = pb.DESCRIPTOR.services_by_name["ParameterServer"].methods
        return grpc.method_handlers_generic_handler(
            SERVICE,
            {method.name: _handler(method, getattr(self, method.name)) for method in methods},
        )


def _poll_seconds(asked: float) -> float:
    return min(asked, _LONGEST_POLL_SECONDS) if asked > 0 else 0.0


def _handler(method: MethodDescriptor, behaviour: Callable[..., Any]) -> Any:
    """Adds parsing, and turns errors into status codes. Frames stay bytes for their own codec."""
    is_raw = method.input_type.name == "Frame"
    request_type = message_factory.GetMessageClass(method.input_type)

    def parse(data: bytes) -> Any:
        try:
            return data if is_raw else request_type.FromString(data)
        except DecodeError:
            raise InvalidArgumentError(
                f"the {len(data)} bytes sent to {method.name} are truncated or malformed"
            ) from None

    def call(data: bytes, context: Context) -> Any:
        try:
            return behaviour(parse(data), context).SerializeToString()
        except Exception as error:
            _abort(context, error)

    def stream(requests: Iterator[bytes], context: Context) -> Iterator[bytes]:
        try:
            for reply in behaviour(map(parse, requests), context):
                yield reply if is_raw else reply.SerializeToString()
        except grpc.RpcError:
            return  # the caller has gone
        except Exception as error:
            _abort(context, error)

    if method.client_streaming:
        return grpc.stream_stream_rpc_method_handler(stream)
    return grpc.unary_unary_rpc_method_handler(call)


def _abort(context: Context, error: Exception) -> NoReturn:
    if not isinstance(error, PServerError):
        log.error("a call failed", exc_info=error)
        error = PServerError(f"the shard failed: {error!r}")
    context.abort(_STATUS_CODES[error.code], wire_message(error))
