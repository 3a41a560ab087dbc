"""A lane's requests, parsed. Trainers repeat theirs step after step, so they are kept."""

from collections.abc import Collection, Sequence
from functools import cached_property
from itertools import accumulate, pairwise

from pserver.lanes.selection import Selection, select
from pserver.lanes.table_requests import TableRequest
from pserver.logic.round import Terms, Unit
from pserver.shard.shard import Shard
from pserver_optimizers import Optimizer
from pserver_proto import lane_pb2 as pb
from pserver_proto.errors import InvalidArgumentError
from pserver_proto.limits import MAX_LOCAL_STEPS
from pserver_proto.model.clipping import check_max_norm
from pserver_proto.model.specs import ParameterSpec, check_weight, optimizer_for_push
from pserver_proto.model.table_specs import TableSpec


class PushHeader:
    """What a push announces, checked. `turns` is the order in which its gradients must come."""

    def __init__(self, push: pb.Push, shard: Shard) -> None:
        self._parts = _checked_parts(push, shard) if push.order else None
        if push.slabs and not push.order:
            shard.model.slab(max(push.slabs))
        self.tables = sorted(set(push.tables))
        units = [*sorted(set(push.slabs)), *self.tables]
        self.turns: dict[Unit, int] = {unit: turn for turn, unit in enumerate(units)}
        self.terms = _checked_terms(push, self.turns)
        self._push = push
        self._optimizers: dict[tuple[int, int], Optimizer] = {}
        self._latest: dict[int, tuple[Selection, list[Optimizer]]] = {}  # by slab

    def units(self, blocks: Selection) -> Collection[int]:
        """Those that these blocks lie in: their slab, or with an order some of its parts."""
        if self._parts is None:
            return (blocks.number,)
        numbers = self._parts[blocks.number]
        return {part for first, end in blocks.spans for part in numbers[first:end]}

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


def _checked_parts(push: pb.Push, shard: Shard) -> list[Sequence[int]]:
    """For each slab, the part of each of its blocks."""
    order = push.order
    starts = [0, *accumulate(len(slab.blocks) for slab in shard.model.slabs)]
    if push.phase != pb.Push.TRIAL or len(order) != starts[-1]:
        raise InvalidArgumentError("only a trial has an order, with a number for each block")
    by_slab: list[Sequence[int]] = [order[start:stop] for start, stop in pairwise(starts)]
    parts = set(order)
    if sum(len(set(own)) for own in by_slab) > len(parts) or not parts.issuperset(push.slabs):
        raise InvalidArgumentError("each part of a trial must have blocks of exactly one slab")
    return by_slab


def _checked_terms(push: pb.Push, units: Collection[Unit]) -> Terms:
    phase, is_trial = push.phase, push.phase == pb.Push.TRIAL
    max_norm = check_max_norm(push.max_grad_norm) if push.HasField("max_grad_norm") else None
    norm = push.norm if push.HasField("norm") else None
    if phase not in pb.Push.Phase.values() or bool(push.attempt) != (phase != pb.Push.PLAIN):
        raise InvalidArgumentError(f"a push of phase {phase} cannot have attempt {push.attempt}")
    if (norm is not None) != (max_norm is not None and not is_trial) or not (norm or 0) >= 0:
        raise InvalidArgumentError(f"norm {norm} does not go with this push's max_grad_norm")
    if phase == pb.Push.COMMIT and units:
        raise InvalidArgumentError("a commit has no gradients")
    if push.local_steps > MAX_LOCAL_STEPS:
        raise InvalidArgumentError(f"a push cannot sum up more than {MAX_LOCAL_STEPS} local steps")
    weight, order = check_weight(push.weight), tuple(push.order)
    return Terms(
        units, weight, max_norm, norm, phase, push.attempt, order, push.local_steps, push.digest
    )


class ParsedRequest:
    """A Request. Each part is checked when it is first used, so that errors come in turn."""

    def __init__(self, message: bytes, shard: Shard) -> None:
        request = self.message = pb.Request.FromString(message)
        self.has_header, self.last = request.HasField("header"), request.last
        self.trainer, self.boot_id = request.header.trainer, request.header.boot
        self.round, self.kind = request.round, request.WhichOneof("input")
        self.held = request.held if request.HasField("held") else None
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
    def tables(self) -> TableRequest:
        return TableRequest(getattr(self.message, self.kind or "table_call"), self._shard)

    @cached_property
    def wanted(self) -> Selection | None:
        if not self.message.HasField("read"):
            return None
        read = self.message.read
        if read.int8 if self.held is None else read.slot:
            raise InvalidArgumentError(
                "a read in int8 form needs `held`, which is only for weights"
            )
        return select(self._shard.model, read, "reply")


class RequestCache(dict[bytes, ParsedRequest]):
    """By message: up to `count` of them, and none longer than `size`. Thread-safe.

    Use it only once the model can no longer be replaced.
    """

    def __init__(self, shard: Shard, *, count: int, size: int) -> None:
        self._shard, self._count, self._size = shard, count, size

    def __missing__(self, message: bytes) -> ParsedRequest:
        request = ParsedRequest(message, self._shard)
        if len(message) <= self._size and request.held is None:  # stamps never repeat
            if len(self) >= self._count:
                self.clear()
            self[message] = request
        return request
