"""What a lane's requests mean, whatever transport they came by."""

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np
from google.protobuf.message import DecodeError

from pserver.lanes import table_calls
from pserver.lanes.requests import ParsedRequest, PushHeader, RequestCache
from pserver.lanes.selection import Selection
from pserver.lanes.table_requests import TableRequest
from pserver.logic.members import Member
from pserver.logic.round import Unit
from pserver.logic.trial import Trial
from pserver.monitoring.traffic import Meter, Traffic
from pserver.shard.shard import Shard
from pserver.shard.updates import OpenPush
from pserver.storage.gradients import Gradient
from pserver.storage.slab import Slab, Stamped
from pserver_proto import errors
from pserver_proto import lane_pb2 as pb
from pserver_proto.errors import InvalidArgumentError, PServerError, StateError, UnavailableError
from pserver_proto.model.specs import ParameterSpec, require_one_kind
from pserver_proto.model.tensors import FLOAT16, Array, all_finite
from pserver_proto.wire import sparse
from pserver_proto.wire.frames import NO_BYTES, ReplyBuffer, Scratch
from pserver_proto.wire.messages import encode_error, encode_outcome, split_round

if TYPE_CHECKING:
    from pserver.storage.tables.group import TableGroup

Frame = tuple[bytes, Array]  # a message and its payload

_SHORT_BYTES = 256


class _Turn(NamedTuple):
    """A gradient's place in the open push."""

    push: OpenPush
    header: PushHeader
    whole: Unit  # the slab's number or the table's name
    unit: Unit  # the same, or the number of a part


class LaneSession(Protocol):
    """What a transport needs of whatever answers a lane. `Session` explains the methods."""

    meter: Meter

    def serve(self, frames: Iterator[Frame], reply_buffer: ReplyBuffer, /) -> Iterator[Frame]: ...

    def refuse(self, error: PServerError) -> bytes: ...


class LaneSessions(Protocol):
    def open(self) -> LaneSession: ...


class Sessions:
    """What all lanes of a shard share, whatever their transport."""

    def __init__(self, shard: Shard, traffic: Traffic) -> None:
        self._shard, self._traffic = shard, traffic
        self._requests = RequestCache(shard, count=1 << 14, size=_SHORT_BYTES)

    def open(self) -> "Session":
        return Session(self._shard, self._requests, self._traffic)


class Session:
    """Answers one lane's requests in order. lane.proto is the contract."""

    def __init__(self, shard: Shard, shared: RequestCache, traffic: Traffic) -> None:
        self.meter = Meter()
        self._shard, self._job, self._shared, self._traffic = shard, shard.job, shared, traffic
        self._own = RequestCache(shard, count=64, size=1 << 17)
        self._failed = False
        self._member: Member | None = None
        self._editor: Member | None = None  # the member, if its header has `edits`
        self._push: OpenPush | None = None
        self._header: PushHeader | None = None  # of the open push
        self._turn = -1  # of the open push's latest gradient
        self._version: int | None = None  # when the pull began
        self._trial: Trial | None = None  # the open push's round, if that changes nothing
        self._scratch = Scratch()  # for a gradient that comes in int8 form

    def serve(self, frames: Iterator[Frame], reply_buffer: ReplyBuffer) -> Iterator[Frame]:
        """A reply for each frame, up to the first error. The transport must then discard frames
        until the client closes the lane."""
        meter = self.meter
        with self._traffic.counting(meter):
            for message, payload in frames:
                meter.received(len(payload))
                reply, data = self.answer(message, payload, reply_buffer)
                meter.answered(len(data))
                yield reply, data
                meter.sent(reply)
                if self._failed:
                    return

    def answer(self, message: bytes, payload: Array, reply_buffer: ReplyBuffer) -> Frame:
        """The reply's message, and its payload: a `reply_buffer`, or else `payload` written over.

        `payload` is aligned and writable, and a `reply_buffer` may overlay it. It must stay
        untouched until this returns.
        """
        try:
            self._shard.require_open()
            request, round = self._parse(message)
            if request.has_header:
                self._begin(request, round)
            reply, data = self._act(request, payload, reply_buffer)
            if request.last:
                reply = self._end() + reply
                self._shard.confirm()
            return reply, data
        except DecodeError:
            return self.refuse(InvalidArgumentError("a frame's message is malformed")), NO_BYTES
        except Exception as error:
            return self.refuse(errors.for_caller(error)), NO_BYTES

    def _parse(self, message: bytes) -> tuple[ParsedRequest, int]:
        """The request and its round. One that starts with a round names this lane's trainer, so
        it is cached for this lane alone, as is a long one."""
        leading, rest = split_round(message)
        if self._job.permanent:
            is_shared = leading is None and len(rest) <= _SHORT_BYTES
            request = (self._shared if is_shared else self._own)[rest]
        else:
            request = ParsedRequest(rest, self._shard)
        return request, request.round or leading or 0  # protobuf takes a field's last value

    def refuse(self, error: PServerError) -> bytes:
        """End the session with this reply."""
        self._failed = True
        if self._push and not self._trial and not isinstance(error, UnavailableError):
            self._job.drop(self._push.member, "its push was refused")
        try:
            self._shard.confirm()
        except UnavailableError as deposed:  # the next primary may answer otherwise
            error = deposed
        return encode_error(error)

    def _begin(self, request: ParsedRequest, round: int) -> None:
        if request.boot_id != self._shard.boot_id:
            raise UnavailableError("the shard has restarted, so the trainer must rejoin")
        if self._push:
            raise InvalidArgumentError("a header came before the end of the last push")
        header = self._header = request.push
        if header is None:
            if request.message.header.edits:
                self._member = self._editor = self._job.begin_edit(request.trainer, round)
            else:
                self._member, self._editor = self._job.begin_pull(request.trainer, round), None
            return
        self._shard.definitions.require_not_dropped(header.tables)
        self._push = self._job.begin_push(request.trainer, round, header.terms)
        self._member, self._turn = self._push.member, -1
        self._trial = self._push.round if isinstance(self._push.round, Trial) else None

    def _end(self) -> bytes:
        verdict = self._job.end_push(self._push) if self._push else None
        version, trainers, lost = self._job.outcome()
        if not self._push and self._version is not None:
            version = self._version
        warnings = self._shard.warnings.texts + (self._member.warnings if self._member else ())
        self._member = self._editor = self._push = self._header = self._version = self._trial = None
        return encode_outcome(version, trainers, lost, warnings, verdict)

    def _act(self, request: ParsedRequest, payload: Array, reply_buffer: ReplyBuffer) -> Frame:
        kind, wanted, data = request.kind, request.wanted, NO_BYTES
        if kind == "gradient":
            if echo := self._gradient(request, payload, reply_buffer):
                return echo
        elif kind == "write":
            self._write(request.given, payload)
        elif kind == "init":
            self._init(request.message.init, payload)
        elif kind in ("table_call", "table_batch"):
            data = self._table_call(request.tables, payload, reply_buffer)
        elif kind == "list_tables":
            data = table_calls.list_tables(self._shard, request.message.only_tables, reply_buffer)
        return self._read(wanted, request.held, reply_buffer) if wanted else (b"", data)

    def _take_turn(self, whole: int | str, given: Selection | None = None) -> _Turn:
        """Gradients must come in one order, or trainers could wait for each other for ever."""
        push, header = self._push, self._header
        if push and header:
            unit, *others = header.units(given) if given else (whole,)
            if not others and (turn := header.turns.get(unit, -1)) > self._turn:
                self._turn = turn
                return _Turn(push, header, whole, unit)
        kind = "slab" if given else "table"
        raise InvalidArgumentError(f"a gradient for {kind} {whole} is not the push's next")

    def _gradient(
        self, request: ParsedRequest, payload: Array, reply_buffer: ReplyBuffer
    ) -> Frame | None:
        """Returns the reply, if the update has written the wanted weights over the gradient."""
        given, wanted = request.given, request.wanted
        turn = self._take_turn(given.number, given)
        if given.is_sparse:
            size, what = given.size * given.dtype.itemsize, f"the sparse gradient of {given}"
            payload = sparse.decode(payload, size, reply_buffer, what)
        values, magnitude = given.gradient(payload, self._scratch)
        parts = given.slab.split(given.spans, values)
        is_alike = wanted is not None and wanted.layout == given.layout and not given.is_int8
        echo = is_alike and (request.held is None) == (self._trial is None)
        gradient = Gradient(given.spans, turn.header.optimizers(given), parts, magnitude, echo)
        self._contribute(turn, given.slab, gradient)
        if not (wanted and gradient.echoed):
            return None
        if self._trial:
            return self._news(wanted, Stamped(gradient.stamp, 0, payload))
        return b"", self._checked_reply(wanted, payload)

    def _table_call(self, request: TableRequest, payload: Array, buffer: ReplyBuffer) -> Array:
        if request.action == pb.TableCall.GRADIENT:
            self._table_gradients(request, payload)
            return NO_BYTES
        data = table_calls.answer(self._shard, request, payload, buffer)
        if self._member:
            self._member.require_present()  # once it is dropped, later rounds can change rows
        return data

    def _table_gradients(self, request: TableRequest, payload: Array) -> None:
        turns = [*map(self._take_turn, request.names)]
        push, header, _, _ = turns[0]
        gradients = table_calls.gradients(request, header, payload)
        self._job.offer(push, gradients)
        if self._trial:
            for turn in turns:
                self._contribute(turn, request.group_of([turn.unit]), gradients[turn.unit])
        else:
            self._job.contribute_offered(push, [*gradients], lambda n: request.group_of(n).apply)

    def _contribute(self, turn: _Turn, target: "Slab | TableGroup", gradient: object) -> None:
        push, header, whole, unit = turn
        if self._trial:
            average = partial(target.average, measures=header.terms.max_norm is not None)
            self._job.contribute_to_trial(push, unit, whole, gradient, average)
        else:
            self._job.contribute(push, unit, gradient, target.apply)

    def _write(self, given: Selection, payload: Array) -> None:
        values, mask = given.new_values(payload)
        self._job.make_permanent()
        if member := self._editor:
            member.require_present()  # once it is dropped, its edit may undo later rounds
        if mask is not None:
            self._job.change(given.slab.write_masked, given.spans, values, mask)
        elif member and given.slot:
            self._edit_state(member, given, values)
        else:
            self._job.change(given.slab.write, given.spans, values, given.slot)

    def _edit_state(self, member: Member, given: Selection, values: Array) -> None:
        """Write the blocks that no other trainer has edited in this round."""
        blocks = [(at, at + 1) for first, end in given.spans for at in range(first, end)]
        parts = given.slab.split(blocks, values, given.slot)
        own = {
            block: part
            for block, part in zip(blocks, parts, strict=True)
            if self._job.is_first_editor(member, (given.number, *block, given.slot))
        }
        if own:
            self._job.change(given.slab.write, [*own], np.concatenate([*own.values()]), given.slot)

    def _init(self, init: pb.Init, payload: Array) -> None:
        spec, change = ParameterSpec.from_proto(init.parameter), self._shard.journal.apply
        with self._shard.staging(init.attempt) as staging:
            if init.discard:
                change(staging.discard, spec.name)
            elif not init.HasField("block"):
                require_one_kind(spec.name, spec.kind, self._shard.tables)
                change(staging.declare, spec)
            else:
                change(staging.fill, spec, init.block, payload)

    def _read(self, wanted: Selection, held: pb.Held | None, reply_buffer: ReplyBuffer) -> Frame:
        if self._push and self._header:
            for unit in self._header.units(wanted):
                self._job.await_unit(self._push, unit)
        if self._version is None:
            self._version = self._job.outcome()[0]
        reply, data = b"", NO_BYTES
        if held is not None:
            reply, data = self._read_news(wanted, held, reply_buffer)
        elif not self._trial:
            data = reply_buffer(wanted.size * wanted.dtype.itemsize)
            wanted.slab.read(wanted.spans, data.view(wanted.dtype), wanted.slot)
        if self._member:
            self._member.require_present()  # once it is dropped, later rounds can change the slab
        return reply, self._checked_reply(wanted, data)

    def _read_news(self, wanted: Selection, held: pb.Held, reply_buffer: ReplyBuffer) -> Frame:
        after = None
        if self._trial:
            if (mean := self._trial.means.get(wanted.number)) is None:
                return b"", NO_BYTES
            after = mean.update
        dtype = None if wanted.is_int8 else wanted.dtype
        news = wanted.slab.read_news(wanted.spans, dtype, held, reply_buffer, after)
        return self._news(wanted, news)

    def _news(self, wanted: Selection, news: Stamped) -> Frame:
        stamp, base, data = news
        if self._trial and _overflows(wanted, data):  # the commit may yet clip the gradient
            return b"", NO_BYTES
        return pb.Reply(stamp=stamp, base=base).SerializeToString(), data

    def _checked_reply(self, wanted: Selection, data: Array) -> Array:
        if _overflows(wanted, data):
            raise StateError(f"a value of {wanted} is too large for float16")
        return data


def _overflows(wanted: Selection, data: Array) -> bool:
    return wanted.is_cast and wanted.dtype == FLOAT16 and not all_finite(data.view(FLOAT16))
