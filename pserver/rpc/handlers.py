"""Plain methods as gRPC handlers: parsing on the way in, status codes on the way out."""

from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import grpc
from google.protobuf import message_factory
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message import DecodeError

from pserver_proto import service_pb2 as pb
from pserver_proto.errors import (
    InvalidArgumentError,
    PServerError,
    UnavailableError,
    for_caller,
    wire_message,
)
from pserver_proto.net.channels import SERVICE

Context = grpc.ServicerContext
Admit = Callable[[str, Context], None]  # gets the name of an RPC, and may raise

# These promise nothing about the job's state, or for Exchange, its session sees to that.
_UNCONFIRMED = ("Status", "OpenLane", "Exchange", "Follow", "Hold", "GetLayout")
_STATUS_CODES = {status.value[0]: status for status in grpc.StatusCode}


def handlers_for(
    servicer: object, confirm: Callable[[], None] = lambda: None, admit: Admit = lambda *_: None
) -> dict[str, Any]:
    """By path, for each RPC that `servicer` has a method for. `confirm` is Shard.confirm."""
    return {
        f"/{SERVICE}/{method.name}": _handler(
            method,
            getattr(servicer, method.name),
            (lambda: None) if method.name in _UNCONFIRMED else confirm,
            admit,
        )
        for method in pb.DESCRIPTOR.services_by_name["ParameterServer"].methods
        if hasattr(servicer, method.name)
    }


def refusal(error: Callable[[Context], PServerError]) -> Any:
    """A handler that fails any kind of call, and reads none of its request."""
    return grpc.stream_stream_rpc_method_handler(lambda _, context: _abort(context, error(context)))


def _handler(
    method: MethodDescriptor,
    behaviour: Callable[..., Any],
    confirm: Callable[[], None],
    admit: Admit,
) -> Any:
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
            admit(method.name, context)
            reply = behaviour(parse(data), context)
            confirm()
            return reply.SerializeToString()
        except Exception as error:
            fail(context, error)

    def stream(requests: Iterator[bytes], context: Context) -> Iterator[bytes]:
        try:
            admit(method.name, context)
            for number, reply in enumerate(behaviour(map(parse, requests), context)):
                if not number:  # later heartbeats must renew their lease while a backup is silent
                    confirm()
                yield reply if is_raw else reply.SerializeToString()
        except grpc.RpcError:
            return  # the caller has gone
        except Exception as error:
            fail(context, error)

    def fail(context: Context, error: Exception) -> NoReturn:
        try:
            confirm()
        except UnavailableError as deposed:  # the next primary may answer otherwise
            error = deposed
        _abort(context, error)

    if method.client_streaming:
        return grpc.stream_stream_rpc_method_handler(stream)
    return grpc.unary_unary_rpc_method_handler(call)


def _abort(context: Context, error: Exception) -> NoReturn:
    error = for_caller(error)
    context.abort(_STATUS_CODES[error.code], wire_message(error))
