"""What a job holds, and the frames that reach a given set of its parameters."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from pserver_proto import lane_pb2 as pb
from pserver_proto.errors import StateError, UnknownNameError, unknown_parameter
from pserver_proto.lanes.payload import NOTHING, Call, Payload
from pserver_proto.model import tensors
from pserver_proto.model.placement import Block, Place, homes_of
from pserver_proto.model.specs import STEP, WEIGHTS, ParameterSpec, Policy, in_order
from pserver_proto.model.tensors import (
    BFLOAT16,
    FLOAT32,
    FLOATS,
    HALVES,
    INT8,
    SCAN_VALUES,
    Array,
    DType,
)
from pserver_proto.service_pb2 import ShardInfo
from pserver_proto.wire.messages import announcement
from trainer_client.arrays.conversion import Form

# (name, start, stop) -> those values of the flattened array
Fetch = Callable[[str, int, int], Array]
Groups = dict[int, int]  # a block's position in its slab -> its number among the push's settings
Orders = tuple[tuple[int, ...], ...]  # for each shard, a trial's `order`, as lane.proto has it
Piece = tuple[str, int, int]  # a block: values start:stop of a flattened parameter


class PayloadLayout(NamedTuple):
    """A payload, before there are arrays for it."""

    pieces: list[Piece]
    dtype: DType
    size: int
    is_int8: bool = False  # if so, `dtype` and `size` are those of the values that it stands for

    def load(self, fetch: Fetch, kind: type[Payload] = Payload) -> Payload:
        return kind(list(itertools.starmap(fetch, self.pieces)), self.dtype, self.size)


class SlabRequest(NamedTuple):
    """One request, to one slab."""

    unit: int  # the slab's number, or with orders the part's
    message: bytes
    sent: PayloadLayout | None
    received: PayloadLayout | None

    def call(self, source: Fetch, destination: Fetch) -> Call:
        return Call(
            self.message,
            self.sent.load(source) if self.sent else NOTHING,
            self.received.load(destination) if self.received else NOTHING,
        )


class PlanKey(NamedTuple):
    """Which parameters an exchange touches, and how. It is the key under which a plan is kept."""

    sent: tuple[str, ...] = ()
    received: tuple[str, ...] = ()
    slot: str = WEIGHTS
    gradients: bool = False  # whether `sent` are gradients, or new values
    groups: tuple[int, ...] = ()  # for each of `sent`, its number among the push's settings
    compression: DType | None = None
    widened: bool = False  # whether some gradient of a half type is float32
    orders: Orders = ()


class Group(NamedTuple):
    """What a push needs to know of a list of parameters."""

    specs: list[ParameterSpec]
    kinds: list[ParameterSpec]  # one for each optimizer among them
    forms: list[Form] | None  # None if `plain_gradients` cannot serve them


@dataclasses.dataclass(frozen=True, slots=True)
class Plan:
    """The requests that serve a PlanKey, for each shard."""

    requests: list[list[SlabRequest]]
    announcements: list[bytes]  # of the units that a push sends to
    has_int8: bool


class Catalog:
    def __init__(self, infos: Sequence[ShardInfo], addresses: Sequence[str]) -> None:
        self.policy = Policy.from_proto(infos[0].policy)
        listed = [in_order(map(ParameterSpec.from_proto, info.parameters)) for info in infos]
        self.specs = in_order({n: s for specs in listed[::-1] for n, s in specs.items()}.values())
        self.slabs: list[list[list[Block]]] = []  # for each shard
        self._homes: dict[str, list[tuple[int, int, int]]] = {name: [] for name in self.specs}
        for shard, specs in enumerate(listed):
            place = Place(shard, len(infos))
            self._require_blocks(specs, place, addresses[shard])
            self.slabs.append(place.slabs(self.specs.values()))
            for name, homes in homes_of(self.slabs[-1]).items():
                self._homes[name] += [(shard, *home) for home in homes]
        self.group = functools.lru_cache(maxsize=32)(self._group)
        self.plan = functools.lru_cache(maxsize=32)(self._plan)

    def _require_blocks(self, held: dict[str, ParameterSpec], place: Place, address: str) -> None:
        for name, spec in self.specs.items():
            if place.block_numbers(spec) and (
                name not in held or dataclasses.replace(held[name], position=spec.position) != spec
            ):
                raise StateError(
                    f"{place} at {address} was not given parameter {name} as the other shards were"
                )

    def lookup(self, names: Iterable[str]) -> list[ParameterSpec]:
        try:
            return [self.specs[name] for name in names]
        except KeyError as error:
            raise UnknownNameError(
                f"{unknown_parameter(error.args[0])}; if it is a table, use get_rows or set_rows"
            ) from None

    def blocks(self, names: Sequence[str]) -> Iterator[tuple[int, int, dict[int, Block]]]:
        """The blocks of these parameters: for each shard and slab, by position."""
        for (shard, _, slab), positions in self._select(names, (), ()).items():
            yield shard, slab, {at: self.slabs[shard][slab][at] for at in sorted(positions)}

    def _group(self, names: tuple[str, ...]) -> Group:
        specs = self.lookup(names)
        kinds = {id(spec.optimizer): spec for spec in reversed(specs)}
        plain = all(spec.dtype in FLOATS - HALVES and spec.size <= SCAN_VALUES for spec in specs)
        forms = [(spec.dtype, spec.shape) for spec in specs]
        return Group(specs, list(kinds.values()), forms if plain else None)

    def _plan(self, key: PlanKey) -> Plan:
        sent = self._select(key.sent, key.groups, key.orders)
        received = self._select(key.received, (), key.orders)
        requests: list[list[SlabRequest]] = [[] for _ in self.slabs]
        for home in sorted(sent.keys() | received.keys()):
            shard, unit, slab = home
            blocks = self.slabs[shard][slab]
            request, out, back = pb.Request(), None, None
            form_out, form_in = _wire_forms(blocks[0].spec, key, self.policy)
            if home in sent:
                field = request.gradient if key.gradients else request.write
                out = _describe(field, slab, blocks, sent[home], form_out, key.slot)
            if home in received:
                back = _describe(request.read, slab, blocks, received[home], form_in, key.slot)
            requests[shard].append(SlabRequest(unit, request.SerializeToString(), out, back))
        units = [[request.unit for request in own if request.sent] for own in requests]
        return Plan(requests, [announcement(slabs=own) for own in units], key.compression is INT8)

    def _select(
        self, names: Sequence[str], groups: Sequence[int], orders: Orders
    ) -> dict[tuple[int, int, int], Groups]:
        """The blocks of these parameters, by shard, unit and slab."""
        starts = [[0, *itertools.accumulate(map(len, slabs))] for slabs in self.slabs]
        selected: dict[tuple[int, int, int], Groups] = {}
        for name, group in itertools.zip_longest(names, groups, fillvalue=0):
            for shard, slab, position in self._homes[str(name)]:
                unit = orders[shard][starts[shard][slab] + position] if orders else slab
                selected.setdefault((shard, unit, slab), {})[position] = group
        return selected


class _WireForm(NamedTuple):
    dtype: DType
    is_int8: bool = False


def _wire_forms(spec: ParameterSpec, key: PlanKey, policy: Policy) -> tuple[_WireForm, _WireForm]:
    """For what is sent, and for what is received."""
    dtype = spec.slots[key.slot]
    own = _WireForm(dtype)
    if not key.gradients or spec.optimizer is None or dtype not in FLOATS:
        return own, own
    if key.compression is INT8:  # only sync trainers can share one rounded copy
        coded, half = _WireForm(FLOAT32, True), own if dtype in HALVES else _WireForm(BFLOAT16)
        return coded, coded if policy.mode == "sync" else half
    if dtype in HALVES and not key.widened:
        return own, own
    full = FLOAT32 if dtype in HALVES else dtype
    gradient = _WireForm(full if key.compression is None else key.compression)
    return gradient, own if dtype in HALVES else gradient


def _describe(
    field: pb.Blocks, slab: int, blocks: list[Block], groups: Groups, form: _WireForm, slot: str
) -> PayloadLayout:
    """Fill in a request's Blocks, and return the payload that goes with it."""
    dtype, field.int8 = form
    field.slab, field.dtype, field.slot = slab, tensors.dtype_code(dtype), slot
    pieces: list[Piece] = []
    for position, group in sorted(groups.items()):
        if field.spans and (field.spans[-1].end, field.spans[-1].settings) == (position, group):
            field.spans[-1].end += 1
        else:
            field.spans.add(first=position, end=position + 1, settings=group)
        spec, number, start, stop = blocks[position]
        if slot == STEP:
            start, stop = number, number + 1
        pieces.append((spec.name, start, stop))
    count = sum(stop - start for _, start, stop in pieces)
    return PayloadLayout(pieces, dtype, count * dtype.itemsize, form.is_int8)


def slices_of(flats: dict[str, Array]) -> Fetch:
    return lambda name, start, stop: flats[name][start:stop]


def calls_for(
    plan: Plan, sources: dict[str, Array], destinations: dict[str, Array]
) -> list[list[Call]]:
    source, destination = slices_of(sources), slices_of(destinations)
    return [[request.call(source, destination) for request in own] for own in plan.requests]
