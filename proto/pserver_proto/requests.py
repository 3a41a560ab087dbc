"""Pieces of a serialised Request. Joined, they parse as one message.

So a client builds what repeats from step to step only once, and a shard parses it only once.
"""

import struct
from typing import Any

from pserver_proto.lane_pb2 import Header, Push, Request

LAST = Request(last=True).SerializeToString()

_ROUND_TAG = Request(round=1).SerializeToString()[:1]
_ROUND = struct.Struct("<cQ")


def announcement(**fields: Any) -> bytes:
    """Some fields of the header's Push."""
    return Request(header=Header(push=Push(**fields))).SerializeToString()


def round_piece(round: int) -> bytes:
    return _ROUND.pack(_ROUND_TAG, round)


def split_round(message: bytes) -> tuple[int | None, bytes]:
    """The round, if it comes first, and the rest."""
    if message[:1] == _ROUND_TAG and len(message) >= _ROUND.size:
        return _ROUND.unpack_from(message)[1], message[_ROUND.size :]
    return None, message
