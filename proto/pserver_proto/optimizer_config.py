"""Optimizers to and from their protobuf messages. Classes and fields are matched by name."""

import dataclasses
from typing import Any

from google.protobuf.message import Message

import pserver_optimizers
from pserver_optimizers import Optimizer
from pserver_proto import optimizer_pb2

_FIELD_OF_RULE = {
    field.message_type.name: field.name
    for field in optimizer_pb2.Optimizer.DESCRIPTOR.fields
    if field.message_type
}


def optimizer_to_proto(optimizer: Optimizer) -> optimizer_pb2.Optimizer:
    fields: dict[str, Any] = {
        _FIELD_OF_RULE[type(optimizer).__name__]: dataclasses.asdict(optimizer)
    }
    return optimizer_pb2.Optimizer(**fields)


def optimizer_from_proto(message: optimizer_pb2.Optimizer) -> Optimizer:
    """Raises ValueError if the message names no rule, or a setting makes no sense."""
    chosen = message.WhichOneof("rule")
    if chosen is None:
        raise ValueError("the optimizer names no rule that this shard knows")
    rule: Message = getattr(message, chosen)
    settings = {
        field.name: value if isinstance(value, int | float | str) else tuple(value)
        for field, value in rule.ListFields()
    }
    optimizer: Optimizer = getattr(pserver_optimizers, rule.DESCRIPTOR.name)(**settings)
    return optimizer
