"""What a lane's requests mean, whatever transport they came by."""

import logging
import math
from collections.abc import Callable

from google.protobuf.message import DecodeError

from pserver.gate import OpenPush
from pserver.logic.members import Member
from pserver.model import local_blocks
from pserver.shard import Shard
from pserver.slab import Piece, Slab, Span
from pserver.tables import calls as table_calls
from pserver_optimizers import Optimizer
from pserver_proto import lane_pb2 as pb
from pserver_proto.errors import (
    InvalidArgumentError,
    PServerError,
    StateError,
    UnavailableError,
    wire_message,
)
from pserver_proto.frames import NO_BYTES
from pserver_proto.specs import STEP, WEIGHTS, ParameterSpec, optimizer_for_push
from pserver_proto.table_specs import TableSpec
from pserver_proto.tensors import (
    FLOAT16,
    FLOAT64,
    FLOATS,
    Array,
    DType,
    all_finite,
    decode,
    dtype_from_code,
    require_finite,
)

log = logging.getLogger(__name__)


class Session:
    """Answers one lane's requests in order. lane.proto is the contract."""

    def __init__(self, shard: Shard) -> None:
        self.failed = False  # the transport then discards requests until the client closes
        self._shard, self._gate = shard, shard.gate
        self._member: Member | None = None
        self._push: OpenPush | None = None
        self._announced = pb.Push()
        self._optimizers: dict[tuple[int, int], Optimizer] = {}
        self._last_slab = -1
        self._last_table = ""
        self._version: int | None = None  # when the pull began

    def answer(
        self, message: bytes | memoryview, payload: Array, reply_buffer: Callable[[int], Array]
    ) -> tuple[bytes, Array]:
        """The reply's message, and its payload in a `reply_buffer`, which may overlay `payload`.

        `payload` is aligned and writable, and must stay untouched until this returns.
        """
        try:
            request = pb.Request.FromString(message)  # type: ignore[arg-type]
            if request.HasField("header"):
                self._begin(request.header)
            data, kind = NO_BYTES, request.WhichOneof("input")
            if kind in _INPUTS:
                _INPUTS[kind](self, getattr(request, kind), payload)
            elif kind == "table_call":
                data = self._table_call(request.table_call, payload, reply_buffer)
            elif kind == "list_tables":
                data = table_calls.list_tables(self._shard, reply_buffer)
            if request.HasField("read"):
                data = self._read(request.read, reply_buffer)
            return self._end() if request.last else b"", data
        except DecodeError:
            return self.refuse(InvalidArgumentError("a frame's message is malformed")), NO_BYTES
        except PServerError as error:
            return self.refuse(error), NO_BYTES
        except Exception as error:
            log.exception("a request failed")
            return self.refuse(PServerError(f"{self._shard.place} failed: {error!r}")), NO_BYTES

    def refuse(self, error: PServerError) -> bytes:
        """End the session with this reply."""
        self.failed = True
        if self._push and not isinstance(error, UnavailableError):
            self._gate.drop(self._push.member, "its push was refused")
        reply = pb.Reply(error=pb.Error(code=error.code, message=wire_message(error)))
        return reply.SerializeToString()

    def _begin(self, header: pb.Header) -> None:
        if header.boot != self._shard.boot:
            raise UnavailableError("the shard has restarted, and the trainer must attend it again")
        if self._push:
            raise InvalidArgumentError("a header came before the end of the last push")
        if not header.HasField("push"):
            self._member = self._gate.begin_pull(header.trainer, header.round)
            return
        push = self._announced = header.push
        if not 0 <= push.weight < math.inf:
            raise InvalidArgumentError(f"weight must be finite and at least 0, not {push.weight}")
        slabs = list(push.slabs)
        if slabs:
            self._shard.model.slab(max(slabs))
        self._optimizers.clear()
        self._last_slab, self._last_table = -1, ""
        units = [*slabs, *push.tables]
        self._push = self._gate.begin_push(header.trainer, header.round, push.weight, units)
        self._member = self._push.member

    def _end(self) -> bytes:
        job, version = self._gate.job, self._version
        if self._push:
            self._gate.end_push(self._push)
        if self._push or version is None:
            version = job.version
        self._member = self._push = self._version = None
        reply = pb.Reply(version=version, trainers=job.trainer_count, lost=job.lost)
        return reply.SerializeToString()

    def _gradient(self, blocks: pb.Blocks, payload: Array) -> None:
        number = blocks.slab
        in_order = number > self._last_slab and not self._last_table
        if not self._push or not in_order or number not in self._announced.slabs:
            raise InvalidArgumentError(f"a gradient for slab {number} is not the push's next")
        self._last_slab = number
        slab, spans, dtype, size = self._select(blocks, any_float=True)
        values = decode(payload, dtype, size, _Naming("the gradient", slab, spans))
        if dtype == FLOAT64 != slab.spec.dtype:  # its cast could make an infinity
            raise InvalidArgumentError(f"{_Naming('the gradient', slab, spans)} cannot be float64")
        if not all_finite(values):
            _name_the_culprit(slab, spans, values, "gradient")
        pieces = [
            Piece(*span, self._optimizer(slab.blocks[span[0]].spec, message.settings), part)
            for span, message, part in zip(
                spans, blocks.spans, slab.split(spans, values), strict=True
            )
        ]
        self._gate.contribute(self._push, number, pieces, slab.apply)

    def _table_call(
        self, call: pb.TableCall, payload: Array, reply_buffer: Callable[[int], Array]
    ) -> Array:
        if call.action != pb.TableCall.GRADIENT:
            data = table_calls.answer(self._shard, call, payload, reply_buffer)
            if self._member:
                self._member.require_present()  # or later rounds may have got into the reply
            return data
        name = call.table.name
        if not self._push or name <= self._last_table or name not in self._announced.tables:
            raise InvalidArgumentError(f"a gradient for table {name} is not the push's next")
        self._last_table = name
        table = table_calls.find_or_create(self._shard, call)
        optimizer = self._optimizer(table.spec, call.settings)
        gradient = table.gradient(*table_calls.decode_rows(table, call, payload), optimizer)
        self._gate.contribute(self._push, name, gradient, table.apply)
        return NO_BYTES

    def _optimizer(self, spec: ParameterSpec | TableSpec, group: int) -> Optimizer:
        key = id(spec.optimizer), group
        if key not in self._optimizers:
            push = self._announced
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

    def _write(self, blocks: pb.Blocks, payload: Array) -> None:
        slab, spans, dtype, size = self._select(blocks, any_float=False)
        slot = blocks.slot
        values = decode(payload, dtype, size, _Naming(f"the {slot or 'value'}", slab, spans))
        if slot == STEP:
            slab.spec.check_values(values, slot)
        elif slab.spec.optimizer and not all_finite(values):
            _name_the_culprit(slab, spans, values, slot or "value")
        with self._gate.changing():
            slab.write(spans, values, slot)

    def _init(self, init: pb.Init, payload: Array) -> None:
        spec = ParameterSpec.from_proto(init.parameter)
        with self._shard.staging(init.attempt) as staging:
            if init.discard:
                staging.discard(spec.name)
            elif not init.HasField("block"):
                self._shard.tables.require_free(spec.name)
                staging.declare(spec)
            else:
                (block,) = local_blocks(spec, init.block, self._shard.place)
                values = decode(payload, spec.dtype, block.size, f"the value of {spec.name}")
                spec.check_values(values)
                staging.fill(block, values)

    def _read(self, blocks: pb.Blocks, reply_buffer: Callable[[int], Array]) -> Array:
        slot = blocks.slot
        slab, spans, dtype, size = self._select(blocks, any_float=slot == WEIGHTS)
        if self._push and blocks.slab != self._last_slab:
            self._gate.await_unit(self._push, blocks.slab)
        if self._version is None:
            self._version = self._gate.job.version
        data = reply_buffer(size * dtype.itemsize)
        values = data.view(dtype)
        slab.read(spans, values, slot)
        if self._member:
            self._member.require_present()  # or later rounds may have got into the copy
        if dtype == FLOAT16 != slab.spec.dtype and not all_finite(values):
            raise StateError(f"{_Naming('a value', slab, spans)} is too large for float16")
        return data

    def _select(self, blocks: pb.Blocks, *, any_float: bool) -> tuple[Slab, list[Span], DType, int]:
        """The slab, the spans, and the payload's type and count of values; all checked."""
        slab, slot = self._shard.model.slab(blocks.slab), blocks.slot
        spans = [(span.first, span.end) for span in blocks.spans]
        size = reached = 0
        for first, end in spans:
            if not reached <= first < end <= len(slab.blocks):
                raise InvalidArgumentError(f"blocks {first}:{end} do not fit slab {blocks.slab}")
            size += slab.size((first, end), slot)
            reached = end
        if not spans:
            raise InvalidArgumentError(f"a request names no block of slab {blocks.slab}")
        own, dtype = slab.spec.slots.get(slot), dtype_from_code(blocks.dtype)
        if own is None or (slot and any_float):
            raise InvalidArgumentError(f"{_Naming(f'slot {slot!r}', slab, spans)} does not exist")
        if dtype != own and not (any_float and dtype in FLOATS and own in FLOATS):
            raise InvalidArgumentError(f"{_Naming('the type', slab, spans)} is {own}, not {dtype}")
        return slab, spans, dtype, size


_INPUTS: dict[str, Callable[..., None]] = {
    "gradient": Session._gradient,
    "write": Session._write,
    "init": Session._init,
}


class _Naming:
    """Words for an error, put together only if there is one."""

    def __init__(self, what: str, slab: Slab, spans: list[Span]) -> None:
        self._what, self._slab, self._spans = what, slab, spans

    def __str__(self) -> str:
        blocks = self._slab.blocks
        first, last = blocks[self._spans[0][0]].spec.name, blocks[self._spans[-1][1] - 1].spec.name
        names = f"parameter {first}" if first == last else f"parameters {first} to {last}"
        return f"{self._what} of {names}"


def _name_the_culprit(slab: Slab, spans: list[Span], values: Array, what: str) -> None:
    singles = [(position, position + 1) for span in spans for position in range(*span)]
    for (position, _), part in zip(singles, slab.split(singles, values), strict=True):
        block = slab.blocks[position]
        require_finite(part, f"block {block.number} of the {what} of parameter {block.spec.name}")
