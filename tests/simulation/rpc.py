"""gRPC's channel and server on the simulated network. Each call has a connection of its own."""

import math
from functools import partial
from types import SimpleNamespace

import grpc
from grpc import StatusCode

from tests.simulation.network import Listener
from tests.simulation.scheduler import this_process, wait
from tests.simulation.threads import Event

_NO_MORE_REQUESTS = object()


class Status(grpc.RpcError):
    """A call's last message."""

    def code(self):
        return self.args[0]

    def details(self):
        return self.args[1]


class Channel:
    def __init__(self, network, target, options=()):
        self._network, self._port = network, int(target.rpartition(":")[2])
        self._calls = []  # None once closed

    def unary_unary(self, path, request_serializer=None, response_deserializer=None, **_):
        def call(request, timeout=None, metadata=()):
            stream = self._open(path, response_deserializer, timeout, metadata)
            stream.end.send(request_serializer(request))
            try:
                return next(stream)
            finally:
                stream.cancel()

        return call

    def stream_stream(self, path, request_serializer=None, response_deserializer=None, **_):
        def call(requests, timeout=None, metadata=()):
            stream = self._open(path, response_deserializer, timeout, metadata)
            this_process().spawn(stream.send_all, requests, request_serializer or bytes)
            return stream

        return call

    def _open(self, path, parse, timeout, metadata):
        if self._calls is None:
            raise ValueError("Cannot invoke RPC on closed channel!")
        details = SimpleNamespace(method=path, invocation_metadata=metadata, timeout=timeout)
        call = Call(self._network.connect(self._port, details), parse or bytes, timeout)
        self._calls = [*(other for other in self._calls if not other.end.is_over), call]
        return call

    def close(self):
        calls, self._calls = self._calls or [], None
        for call in calls:
            call.cancel()


class Call:
    def __init__(self, end, parse, timeout):
        self.end, self._parse, self._timeout = end, parse, timeout
        self._broken = StatusCode.UNAVAILABLE

    def send_all(self, requests, serialize):
        for request in requests:
            if self.end.is_over:
                return
            self.end.send(serialize(request))
        self.end.send(_NO_MORE_REQUESTS)

    def __iter__(self):
        return self

    def __next__(self):
        if not self.end.wait(self._timeout):
            raise Status(StatusCode.DEADLINE_EXCEEDED, "Deadline Exceeded")
        if not self.end.inbox:
            raise Status(self._broken, "the connection has closed")
        reply = self.end.inbox.popleft()
        if not isinstance(reply, Status):
            return self._parse(reply)
        self.end.close()
        raise StopIteration if reply.code() == StatusCode.OK else reply

    def cancel(self):
        self._broken = StatusCode.CANCELLED
        self.end.close()


class Server:
    """It serves what its interceptor returns, and so neither health checks nor reflection."""

    def __init__(self, network, pool, *, interceptors, **_):
        self._network, (self._interceptor,) = network, interceptors

    def add_insecure_port(self, target):
        self._port = int(target.rpartition(":")[2])
        return self._port

    def add_generic_rpc_handlers(self, *_):
        pass

    add_registered_method_handlers = add_generic_rpc_handlers

    def start(self):
        spawn = partial(this_process().spawn, self._serve)
        self._listener = Listener(self._network, self._port, spawn)

    def stop(self, grace):
        self._listener.close()
        return SimpleNamespace(wait=lambda _: Event().wait(grace))

    def _serve(self, end, details):
        context = Context(end, details.timeout, details.invocation_metadata)
        handler = self._interceptor.intercept_service(lambda _: None, details)
        try:
            if handler.request_streaming:
                for reply in handler.stream_stream(context.requests(), context):
                    if end.is_over:
                        break
                    end.send(reply)
                end.send(Status(StatusCode.OK, ""))
            else:
                end.send(handler.unary_unary(next(context.requests()), context))
        except Status as status:
            end.send(Status(*status.args))
        end.close()


class Context:
    def __init__(self, end, timeout, metadata):
        self._end, self._scheduler = end, this_process().scheduler
        self.invocation_metadata = lambda: metadata
        self._deadline = self._scheduler.now + (math.inf if timeout is None else timeout)

    def requests(self):
        while self._end.wait() and self._end.inbox:
            if (request := self._end.inbox.popleft()) is _NO_MORE_REQUESTS:
                return
            yield request
        raise Status(StatusCode.CANCELLED, "the caller has gone")

    def abort(self, code, details):
        raise Status(code, details)

    def is_active(self):
        return not self._end.is_over

    def time_remaining(self):
        return max(0.0, self._deadline - self._scheduler.now)

    def add_callback(self, callback):
        def call_at_the_end():
            wait([self._end.changed], lambda: self._end.is_over)
            callback()

        if self.is_active():
            this_process().spawn(call_at_the_end)
        return self.is_active()
