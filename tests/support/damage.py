"""Ways to break what is valid. Random input would hardly get past a parser's first check."""

import math

from google.protobuf.descriptor import FieldDescriptor as Field
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

EDGES = [0, 1, 2, 3, 7, 13, 255, 1 << 16, (1 << 31) - 1, (1 << 32) - 1, 1 << 40, (1 << 64) - 1]
FLOATS = [0.0, -1.0, 0.5, 1e-320, 1e300, math.nan, math.inf, -math.inf]
TEXTS = ["", "w", "n", "t", "step", "exp_avg", "lr", "../x", "\0", "\n", "__metadata__", "é" * 600]
JSON_VALUES = [None, True, -1, 1.5, 1 << 70, 10**400, "\ud800", [], [[]], [0, 0], {}, {"a": 1}]


def seeded(examples):
    return settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,  # a hang meets pytest's timeout
        suppress_health_check=list(HealthCheck),
    )


def damage_bytes(draw, content):
    content = bytearray(content)
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, len(content)))
        cut = draw(st.sampled_from([0, 1, 1, 1, 4, len(content)]))
        content[start : start + cut] = draw(st.binary(max_size=4))
    return bytes(content)


def _fields(message):
    """Every field of the message and of those within it, whether it is set or not."""
    for field in message.DESCRIPTOR.fields:
        yield message, field
    for field, value in message.ListFields():
        if field.message_type and not field.message_type.GetOptions().map_entry:
            for inner in [value] if hasattr(value, "ListFields") else value:
                yield from _fields(inner)


def _value_for(draw, field):
    if field.type == Field.TYPE_BYTES:
        return draw(st.sampled_from([b"", b"\0", b"\xff" * 24, b"\0" * 48]))
    choices = {
        Field.CPPTYPE_STRING: TEXTS,
        Field.CPPTYPE_DOUBLE: FLOATS,
        Field.CPPTYPE_FLOAT: FLOATS,
        Field.CPPTYPE_BOOL: [False, True],
        Field.CPPTYPE_UINT64: EDGES,
    }
    return draw(st.sampled_from(choices.get(field.cpp_type, [n for n in EDGES if n < 1 << 31])))


def damage_message(draw, original):
    """Serialised, with some fields changed or some bytes."""
    if draw(st.integers(0, 3)) == 3:
        return damage_bytes(draw, original.SerializeToString(deterministic=True))
    whole = type(original)()
    whole.CopyFrom(original)
    for _ in range(draw(st.integers(1, 2))):
        if not (fields := list(_fields(whole))):
            break
        message, field = fields[draw(st.integers(0, len(fields) - 1))]
        value = getattr(message, field.name)
        if draw(st.integers(0, 5)) == 5:
            message.ClearField(field.name)
        elif hasattr(value, "ListFields"):
            value.SetInParent()
        elif hasattr(value, "items"):
            key = draw(st.sampled_from(TEXTS))
            numbers = value if isinstance(value[key], float) else value[key].values
            numbers[draw(st.sampled_from(TEXTS))] = draw(st.sampled_from(FLOATS))
        elif hasattr(value, "add"):
            value.add().MergeFrom(value[0])
        elif hasattr(value, "append"):
            value.extend([_value_for(draw, field)] * draw(st.sampled_from([1, 40])))
        else:
            setattr(message, field.name, _value_for(draw, field))
    return whole.SerializeToString(deterministic=True)


def _places(node):
    if isinstance(node, dict | list):
        for key in list(node) if isinstance(node, dict) else range(len(node)):
            yield node, key
            yield from _places(node[key])


def damage_json(draw, document):
    """In place."""
    places = list(_places(document))
    node, key = places[draw(st.integers(0, len(places) - 1))]
    if draw(st.integers(0, 5)) == 5:
        del node[key]
    else:
        node[key] = draw(st.sampled_from(JSON_VALUES + EDGES + FLOATS + TEXTS))
