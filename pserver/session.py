"""What a lane's requests mean, whatever transport they came by."""

import logging
import math
from collections.abc import Callable

from google.protobuf.message import DecodeError

from pserver.gate import OpenPush
from pserver.logic.members import Member
from pserver.model import local_blocks
from pserver.selection import Selection
from pserver.shard import Shard
from pserver.slab import Gradient, Piece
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
from pserver_proto.specs import ParameterSpec, optimizer_for_push
from pserver_proto.table_specs import TableSpec
from pserver_proto.tensors import FLOAT16, Array, all_finite, decode

log = logging.getLogger(__name__)


class Session:
    """Answers one lane's requests in order. lane.proto is the contract."""

    def __init__(self, shard: Shard) -> None:
        self.failed = False  # the transport then discards requests until the client closes
        self._shard, self._gate = shard, shard.gate
        self._member: Member | None = None
        self._push: OpenPush | None = None
        self._announced = pb.Push()
        self._slabs: set[int] = set()  # that it announced
        self._optimizers: dict[tuple[int, int], Optimizer] = {}
        self._last_slab = -1
        self._last_table = ""
        self._version: int | None = None  # when the pull began

    def answer(
        self, message: bytes | memoryview, payload: Array, reply_buffer: Callable[[int], Array]
    ) -> tuple[bytes, Array]:
        """The reply's message, and its payload: a `reply_buffer`, or else `payload` written over.

        `payload` is aligned and writable, and a `reply_buffer` may overlay it. It must stay
        untouched until this returns.
        """
        try:
            request = pb.Request.FromString(message)  # type: ignore[arg-type]
            if request.HasField("header"):
                self._begin(request.header)
            data = self._act(request, payload, reply_buffer)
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
        slabs = self._slabs = set(push.slabs)
        if slabs:
            self._shard.model.slab(max(slabs))
        self._optimizers.clear()
        self._last_slab, self._last_table = -1, ""
        units = [*push.slabs, *push.tables]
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

    def _act(
        self, request: pb.Request, payload: Array, reply_buffer: Callable[[int], Array]
    ) -> Array:
        kind = request.WhichOneof("input")
        wanted = self._shard.select(request.read) if request.HasField("read") else None
        data = NO_BYTES
        if kind == "gradient":
            if self._gradient(self._shard.select(request.gradient), payload, wanted):
                assert wanted
                return self._checked_reply(wanted, payload)
        elif kind == "write":
            self._write(self._shard.select(request.write), payload)
        elif kind == "init":
            self._init(request.init, payload)
        elif kind == "table_call":
            data = self._table_call(request.table_call, payload, reply_buffer)
        elif kind == "list_tables":
            data = table_calls.list_tables(self._shard, reply_buffer)
        return self._read(wanted, reply_buffer) if wanted else data

    def _gradient(self, given: Selection, payload: Array, wanted: Selection | None) -> bool:
        """Returns whether the update has left the `wanted` weights in `payload`."""
        number, slab = given.number, given.slab
        in_order = number > self._last_slab and not self._last_table
        if not self._push or not in_order or number not in self._slabs:
            raise InvalidArgumentError(f"a gradient for slab {number} is not the push's next")
        self._last_slab = number
        parts = slab.split(given.spans, given.gradient(payload))
        pieces = [
            Piece(first, end, self._optimizer(slab.blocks[first].spec, group), part)
            for (first, end), group, part in zip(given.spans, given.groups, parts, strict=True)
        ]
        gradient = Gradient(pieces, echo=wanted is not None and wanted.layout == given.layout)
        self._gate.contribute(self._push, number, gradient, slab.apply)
        return gradient.echoed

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

    def _write(self, selection: Selection, payload: Array) -> None:
        values = selection.new_values(payload)
        with self._gate.changing():
            selection.slab.write(selection.spans, values, selection.slot)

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

    def _read(self, wanted: Selection, reply_buffer: Callable[[int], Array]) -> Array:
        if self._push and wanted.number != self._last_slab:
            self._gate.await_unit(self._push, wanted.number)
        if self._version is None:
            self._version = self._gate.job.version
        data = reply_buffer(wanted.size * wanted.dtype.itemsize)
        wanted.slab.read(wanted.spans, data.view(wanted.dtype), wanted.slot)
        if self._member:
            self._member.require_present()  # or later rounds may have got into the copy
        return self._checked_reply(wanted, data)

    def _checked_reply(self, wanted: Selection, data: Array) -> Array:
        if wanted.is_cast and wanted.dtype == FLOAT16 and not all_finite(data.view(FLOAT16)):
            raise StateError(f"a value of {wanted} is too large for float16")
        return data
