"""A lane's requests, parsed. Trainers repeat theirs step after step, so they are kept."""

from functools import cached_property

from pserver.lanes.selection import Selection, select
from pserver.logic.round import Unit
from pserver.shard.shard import Shard
from pserver_optimizers import Optimizer
from pserver_proto import lane_pb2 as pb
from pserver_proto.errors import InvalidArgumentError
from pserver_proto.model.specs import ParameterSpec, check_weight, optimizer_for_push
from pserver_proto.model.table_specs import TableSpec


class PushHeader:
    """What a push announces, checked. `turns` is the order in which its gradients must come."""

    def __init__(self, push: pb.Push, shard: Shard) -> None:
        self.weight = check_weight(push.weight)
        if push.slabs:
            shard.model.slab(max(push.slabs))
        units = [*sorted(set(push.slabs)), *sorted(set(push.tables))]
        self.turns: dict[Unit, int] = {unit: turn for turn, unit in enumerate(units)}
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

    def __init__(self, message: bytes, shard: Shard) -> None:
        request = self.message = pb.Request.FromString(message)
        self.has_header, self.last = request.HasField("header"), request.last
        self.trainer, self.boot_id = request.header.trainer, request.header.boot
        self.round, self.kind = request.round, request.WhichOneof("input")
        self._shard = shard

    @cached_property
    def push(self) -> PushHeader | None:
        header = self.message.header
        return PushHeader(header.push, self._shard) if header.HasField("push") else None

    @cached_property
    def given(self) -> Selection:
        """The blocks of a gradient or a write."""
        if self.kind == "gradient":
            return select(self._shard.model, self.message.gradient, "gradient")
        return select(self._shard.model, self.message.write, "new value", casts=False)

    @cached_property
    def wanted(self) -> Selection | None:
        reads = self.message.HasField("read")
        return select(self._shard.model, self.message.read, "reply") if reads else None


class RequestCache(dict[bytes, ParsedRequest]):
    """By message: up to `count` of them, and none longer than `size`. Thread-safe.

    Use it only once the model can no longer be replaced.
    """

    def __init__(self, shard: Shard, *, count: int, size: int) -> None:
        self._shard, self._count, self._size = shard, count, size

    def __missing__(self, message: bytes) -> ParsedRequest:
        request = ParsedRequest(message, self._shard)
        if len(message) <= self._size:
            if len(self) >= self._count:
                self.clear()
            self[message] = request
        return request
