"""What a lane's requests mean, whatever transport they came by."""

import logging
from collections.abc import Callable

from google.protobuf.message import DecodeError

from pserver.lanes import table_calls
from pserver.lanes.requests import ParsedRequest, PushHeader, RequestCache
from pserver.lanes.selection import Selection
from pserver.logic.members import Member
from pserver.shard.shard import Shard
from pserver.shard.shared_job import OpenPush
from pserver.storage.model import local_blocks
from pserver.storage.slab import Gradient
from pserver_proto import lane_pb2 as pb
from pserver_proto.errors import InvalidArgumentError, PServerError, StateError, UnavailableError
from pserver_proto.model.specs import ParameterSpec
from pserver_proto.model.tensors import FLOAT16, Array, all_finite, decode
from pserver_proto.wire.frames import NO_BYTES
from pserver_proto.wire.messages import encode_error, encode_outcome, split_round

log = logging.getLogger(__name__)


class Session:
    """Answers one lane's requests in order. lane.proto is the contract."""

    def __init__(self, shard: Shard) -> None:
        self.failed = False  # the transport then discards requests until the client closes
        self._shard, self._gate = shard, shard.gate
        self._member: Member | None = None
        self._push: OpenPush | None = None
        self._terms: PushHeader | None = None  # of the open push
        self._openings = RequestCache(shard, count=64, size=1 << 14)
        self._last_slab = -1
        self._last_table = ""
        self._version: int | None = None  # when the pull began

    def answer(
        self, message: bytes, payload: Array, reply_buffer: Callable[[int], Array]
    ) -> tuple[bytes, Array]:
        """The reply's message, and its payload: a `reply_buffer`, or else `payload` written over.

        `payload` is aligned and writable, and a `reply_buffer` may overlay it. It must stay
        untouched until this returns.
        """
        try:
            order, round = self._parse(message)
            if order.has_header:
                self._begin(order, round)
            data = (
                self._act(order, payload, reply_buffer) if order.kind or order.wanted else NO_BYTES
            )
            return self._end() if order.last else b"", data
        except DecodeError:
            return self.refuse(InvalidArgumentError("a frame's message is malformed")), NO_BYTES
        except PServerError as error:
            return self.refuse(error), NO_BYTES
        except Exception as error:
            log.exception("a request failed")
            return self.refuse(PServerError(f"{self._shard.place} failed: {error!r}")), NO_BYTES

    def _parse(self, message: bytes) -> tuple[ParsedRequest, int]:
        """With its round. One that opens with a round names this trainer, so it is kept here."""
        leading, rest = split_round(message)
        if self._gate.job.election.permanent:
            order = (self._shard.orders if leading is None else self._openings)[rest]
        else:
            order = ParsedRequest(rest, self._shard)
        return order, order.round or leading or 0  # of a repeated field, protobuf takes the last

    def refuse(self, error: PServerError) -> bytes:
        """End the session with this reply."""
        self.failed = True
        if self._push and not isinstance(error, UnavailableError):
            self._gate.drop(self._push.member, "its push was refused")
        return encode_error(error)

    def _begin(self, order: ParsedRequest, round: int) -> None:
        if order.boot != self._shard.boot:
            raise UnavailableError("the shard has restarted, and the trainer must attend it again")
        if self._push:
            raise InvalidArgumentError("a header came before the end of the last push")
        terms = self._terms = order.terms
        if terms is None:
            self._member = self._gate.begin_pull(order.trainer, round)
            return
        self._last_slab, self._last_table = -1, ""
        self._push = self._gate.begin_push(order.trainer, round, terms.weight, terms.units)
        self._member = self._push.member

    def _end(self) -> bytes:
        job, version = self._gate.job, self._version
        if self._push:
            self._gate.end_push(self._push)
        if self._push or version is None:
            version = job.version
        self._member = self._push = self._version = None
        return encode_outcome(version, job.trainer_count, job.lost)

    def _act(
        self, order: ParsedRequest, payload: Array, reply_buffer: Callable[[int], Array]
    ) -> Array:
        kind, wanted, data = order.kind, order.wanted, NO_BYTES
        if kind == "gradient":
            if self._gradient(order.given, payload, wanted):
                assert wanted
                return self._checked_reply(wanted, payload)
        elif kind == "write":
            self._write(order.given, payload)
        elif kind == "init":
            self._init(order.request.init, payload)
        elif kind == "table_call":
            data = self._table_call(order.request.table_call, payload, reply_buffer)
        elif kind == "list_tables":
            data = table_calls.list_tables(self._shard, reply_buffer)
        return self._read(wanted, reply_buffer) if wanted else data

    def _gradient(self, given: Selection, payload: Array, wanted: Selection | None) -> bool:
        """Returns whether the update has left the `wanted` weights in `payload`."""
        number, slab, terms = given.number, given.slab, self._terms
        in_order = number > self._last_slab and not self._last_table
        if not (self._push and terms and in_order and number in terms.slabs):
            raise InvalidArgumentError(f"a gradient for slab {number} is not the push's next")
        self._last_slab = number
        parts = slab.split(given.spans, given.gradient(payload))
        echo = wanted is not None and wanted.layout == given.layout
        gradient = Gradient(given.spans, terms.optimizers(given), parts, echo)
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
        name, terms = call.table.name, self._terms
        if not (self._push and terms and name > self._last_table and name in terms.tables):
            raise InvalidArgumentError(f"a gradient for table {name} is not the push's next")
        self._last_table = name
        table = table_calls.find_or_create(self._shard, call)
        optimizer = terms.optimizer(table.spec, call.settings)
        gradient = table.gradient(*table_calls.decode_rows(table, call, payload), optimizer)
        self._gate.contribute(self._push, name, gradient, table.apply)
        return NO_BYTES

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
