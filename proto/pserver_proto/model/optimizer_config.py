"""Optimizers to and from their protobuf messages. Classes and fields are matched by name."""

import dataclasses
from typing import Any

from google.protobuf.message import Message

import pserver_optimizers
from pserver_optimizers import Optimizer, Schedule
from pserver_proto import optimizer_pb2
from pserver_proto.errors import InvalidArgumentError

_FIELD_OF_CLASS: dict[type, str] = {
    getattr(pserver_optimizers, field.message_type.name): field.name
    for choice in (optimizer_pb2.Optimizer, optimizer_pb2.Schedule)
    for field in choice.DESCRIPTOR.fields
    if field.message_type
}


def optimizer_to_proto(optimizer: Optimizer) -> optimizer_pb2.Optimizer:
    return optimizer_pb2.Optimizer(**_encode(optimizer))


def optimizer_from_proto(message: optimizer_pb2.Optimizer) -> Optimizer:
    """Raises ValueError if the message names no rule, or a setting makes no sense."""
    optimizer: Optimizer = _decode(message)
    return optimizer


def _encode(chosen: Optimizer | Schedule) -> dict[str, Any]:
    if type(chosen) not in _FIELD_OF_CLASS:
        raise InvalidArgumentError(
            f"a shard cannot run {type(chosen).__name__}; "
            "it runs only the rules and schedules that pserver_optimizers defines"
        )
    settings = {}
    for field in dataclasses.fields(chosen):
        value = getattr(chosen, field.name)
        settings[field.name] = _encode(value) if isinstance(value, Schedule) else value
    return {_FIELD_OF_CLASS[type(chosen)]: settings}


def _decode(choice: Message) -> Any:
    """`choice` is an Optimizer or a Schedule message."""
    oneof = choice.DESCRIPTOR.oneofs[0].name
    name = choice.WhichOneof(oneof)
    if name is None:
        what = choice.DESCRIPTOR.name.lower()
        raise ValueError(f"the {what} names no {oneof} that this shard knows")
    chosen = getattr(choice, name)
    kind = getattr(pserver_optimizers, chosen.DESCRIPTOR.name)
    # A required setting that is absent is passed as None or (), for the class to check.
    settings = {
        field.name: None if chosen.DESCRIPTOR.fields_by_name[field.name].has_presence else ()
        for field in dataclasses.fields(kind)
        if field.default is dataclasses.MISSING
    }
    for field, value in chosen.ListFields():
        settings[field.name] = _decode(value) if field.message_type else value
    return kind(**settings)
