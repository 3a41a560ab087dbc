"""A lane's requests, parsed. Trainers repeat theirs step after step, so they are kept."""

import math
from functools import cached_property
from typing import Protocol

from pserver.lanes.selection import Selection, select
from pserver.logic.round import Unit
from pserver.storage.model import Model
from pserver_optimizers import Optimizer
from pserver_proto import lane_pb2 as pb
from pserver_proto.errors import InvalidArgumentError
from pserver_proto.model.specs import ParameterSpec, optimizer_for_push
from pserver_proto.model.table_specs import TableSpec


class HasModel(Protocol):
    @property
    def model(self) -> Model: ...


class PushHeader:
    """What a push announces, checked."""

    def __init__(self, push: pb.Push, shard: HasModel) -> None:
        self.weight, self.slabs, self.tables = push.weight, set(push.slabs), set(push.tables)
        if not 0 <= self.weight < math.inf:
            raise InvalidArgumentError(f"weight must be finite and at least 0, not {self.weight}")
        if self.slabs:
            shard.model.slab(max(self.slabs))
        self.units: list[Unit] = [*push.slabs, *push.tables]
        self._push = push
        self._optimizers: dict[tuple[int, int], Optimizer] = {}
        self._latest: dict[int, tuple[Selection, list[Optimizer]]] = {}  # by slab

    def optimizers(self, given: Selection) -> list[Optimizer]:
        """One for each span. The list is shared between pushes."""
        latest, chosen = self._latest.get(given.number, (None, []))
        if latest is not given:
            blocks, pairs = given.slab.blocks, zip(given.spans, given.groups, strict=True)
            chosen = [self.optimizer(blocks[first].spec, group) for (first, _), group in pairs]
            self._latest[given.number] = given, chosen
        return chosen

    def optimizer(self, spec: ParameterSpec | TableSpec, group: int) -> Optimizer:
        """As this push's rate, and its settings of that number, change it."""
        key = id(spec.optimizer), group
        if key not in self._optimizers:
            push = self._push
            if group > len(push.settings):
                raise InvalidArgumentError(f"settings {group} are not among the push's")
            self._optimizers[key] = optimizer_for_push(
                spec.name,
                spec.optimizer,
                push.lr if push.HasField("lr") else None,
                tuple(push.settings[group - 1].values.items()) if group else (),
                spec.kind,
            )
        return self._optimizers[key]


class ParsedRequest:
    """A Request. Each part is checked when it is first used, so that errors come in turn."""

    def __init__(self, message: bytes, shard: HasModel) -> None:
        request = self.request = pb.Request.FromString(message)
        self.has_header, self.last = request.HasField("header"), request.last
        self.trainer, self.boot = request.header.trainer, request.header.boot
        self.round, self.kind = request.round, request.WhichOneof("input")
        self._shard = shard

    @cached_property
    def terms(self) -> PushHeader | None:
        header = self.request.header
        return PushHeader(header.push, self._shard) if header.HasField("push") else None

    @cached_property
    def given(self) -> Selection:
        """The blocks of a gradient or a write."""
        blocks = self.request.gradient if self.kind == "gradient" else self.request.write
        return select(self._shard.model, blocks)

    @cached_property
    def wanted(self) -> Selection | None:
        request = self.request
        return select(self._shard.model, request.read) if request.HasField("read") else None


class RequestCache(dict[bytes, ParsedRequest]):
    """By message: up to `count` of them, and none longer than `size`. Thread-safe.

    Use it only once the model can no longer be replaced.
    """

    def __init__(self, shard: HasModel, *, count: int, size: int) -> None:
        self._shard, self._count, self._size = shard, count, size

    def __missing__(self, message: bytes) -> ParsedRequest:
        order = ParsedRequest(message, self._shard)
        if len(message) <= self._size:
            if len(self) >= self._count:
                self.clear()
            self[message] = order
        return order
