"""A lane's Request and Reply messages, encoded so that a step does little protobuf work.

A request is joined from serialised pieces, which parse as one message. So a client builds what
repeats from step to step only once, and a shard parses it only once. The reply that ends a push
has a fixed form, which needs no parser.
"""

import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

from pserver_proto.errors import PServerError, from_wire, wire_message
from pserver_proto.lane_pb2 import Error, Header, Push, Reply, Request, Verdict

LAST = Request(last=True).SerializeToString()

_ROUND_TAG = Request(round=1).SerializeToString()[:1]
_ROUND = struct.Struct("<cQ")
_OUTCOME = struct.Struct("<BQBQBQ")  # three fields, each after its tag
_VERSION, _TRAINERS, _LOST = _TAGS = _OUTCOME.unpack(
    Reply(version=1, trainers=1, lost=1).SerializeToString()
)[::2]


class Outcome(NamedTuple):
    """A Reply that is no error."""

    version: int
    trainers: int
    lost: int
    warnings: tuple[str, ...] = ()
    verdict: Verdict | None = None
    stamp: int = 0
    base: int = 0


def announcement(**fields: Any) -> bytes:
    """A piece of a request, which sets these fields of the header's Push."""
    return Request(header=Header(push=Push(**fields))).SerializeToString()


def round_piece(round: int) -> bytes:
    return _ROUND.pack(_ROUND_TAG, round)


def split_round(message: bytes) -> tuple[int | None, bytes]:
    """The round, if it comes first, and the rest."""
    if message[:1] == _ROUND_TAG and len(message) >= _ROUND.size:
        return _ROUND.unpack_from(message)[1], message[_ROUND.size :]
    return None, message


def encode_outcome(
    version: int,
    trainers: int,
    lost: int,
    warnings: Sequence[str] = (),
    verdict: Verdict | None = None,
) -> bytes:
    """The reply that ends a push or pull. It is never empty, even if all counts are 0."""
    counts = _OUTCOME.pack(_VERSION, version, _TRAINERS, trainers, _LOST, lost)
    if warnings or verdict is not None:
        return counts + Reply(warnings=warnings, verdict=verdict).SerializeToString()
    return counts


def encode_error(error: PServerError) -> bytes:
    return Reply(error=Error(code=error.code, message=wire_message(error))).SerializeToString()


def decode_reply(message: bytes) -> Outcome:
    """If the reply holds an error, this raises it."""
    if len(message) == _OUTCOME.size and (fields := _OUTCOME.unpack(message))[::2] == _TAGS:
        return tuple.__new__(
            Outcome, (*fields[1::2], (), None, 0, 0)
        )  # spares a Python-level __new__
    reply = Reply.FromString(message)
    if reply.HasField("error"):
        raise from_wire(reply.error.code, reply.error.message)
    counts = reply.version, reply.trainers, reply.lost
    verdict = reply.verdict if reply.HasField("verdict") else None
    return Outcome(*counts, tuple(reply.warnings), verdict, reply.stamp, reply.base)
