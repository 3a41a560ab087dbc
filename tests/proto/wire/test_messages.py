"""The fixed form of a reply, against protobuf's own parser and writer."""

import pytest

from pserver_proto.errors import StateError
from pserver_proto.lane_pb2 import Reply
from pserver_proto.wire.messages import decode_reply, encode_error, encode_outcome


@pytest.mark.parametrize(
    ("version", "trainers", "lost"), [(0, 0, 0), (7, 2, 0), (0, 1, 5), (2**64 - 1, 1024, 2**40)]
)
def test_an_outcome_is_a_reply(version, trainers, lost):
    reply = Reply(version=version, trainers=trainers, lost=lost)
    message = encode_outcome(version, trainers, lost)
    assert message
    assert Reply.FromString(message) == reply
    for form in (message, reply.SerializeToString(), message[9:] + message[:9]):
        outcome = decode_reply(form)
        assert (outcome.version, outcome.trainers, outcome.lost) == (version, trainers, lost)


def test_an_error_of_any_length_is_not_taken_for_an_outcome():
    for length in range(1, 2 * len(encode_outcome(0, 0, 0))):
        with pytest.raises(StateError, match=f"^x{{{length}}}$"):
            decode_reply(encode_error(StateError("x" * length)))
