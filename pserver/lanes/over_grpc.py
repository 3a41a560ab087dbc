"""The shard's end of a lane over gRPC: the Exchange stream."""

import ctypes
import gc
import time
from collections.abc import Iterator

from pserver.lanes.session import LaneSession
from pserver_proto.model.tensors import Array
from pserver_proto.wire import frames

_next_sweep = 0.0


def serve_stream(session: LaneSession, requests: Iterator[bytes]) -> Iterator[bytes]:
    scratch = frames.Scratch()

    def aligned(frame: bytes) -> tuple[bytes, Array]:
        message, received = frames.decode_from_grpc(frame)
        payload = scratch.take(len(received))
        payload[:] = received
        return message, payload

    try:
        for reply, data in session.serve(map(aligned, requests), scratch.take):
            yield frames.encode_for_grpc(reply, [data.data])
        for _ in requests:
            pass
    finally:
        _sweep()


def _sweep() -> None:
    """An ended stream leaves frames in reference cycles, and glibc keeps what threads free.

    Returning that memory stops all threads, so it may take a twentieth of the time at most.
    """
    global _next_sweep
    if (started := time.monotonic()) >= _next_sweep:
        gc.collect()
        if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
            trim(ctypes.c_size_t(0))
        _next_sweep = started + 20 * (time.monotonic() - started)
