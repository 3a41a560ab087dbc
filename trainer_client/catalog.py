"""What a job holds, and the frames that reach a given set of its parameters."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from pserver_proto import lane_pb2 as pb
from pserver_proto.errors import StateError, unknown_parameter
from pserver_proto.placement import Block, Place
from pserver_proto.requests import announcement
from pserver_proto.service_pb2 import ShardInfo
from pserver_proto.specs import STEP, WEIGHTS, ParameterSpec, Policy, in_order
from pserver_proto.tensors import FLOAT32, FLOATS, HALVES, SCAN_VALUES, Array, DType, dtype_code
from trainer_client.arrays import Form
from trainer_client.payload import NOTHING, Call, Payload

# (name, start, stop) -> those values of the flattened array
Fetch = Callable[[str, int, int], Array]


class Cargo(NamedTuple):
    """A payload, before there are arrays for it."""

    pieces: list[tuple[str, int, int]]
    dtype: DType
    size: int

    def load(self, fetch: Fetch) -> Payload:
        return Payload(list(itertools.starmap(fetch, self.pieces)), self.dtype, self.size)


class Stop(NamedTuple):
    """One request, to one slab."""

    slab: int
    message: bytes
    sent: Cargo | None
    received: Cargo | None

    def call(self, source: Fetch, destination: Fetch) -> Call:
        return Call(
            self.message,
            self.sent.load(source) if self.sent else NOTHING,
            self.received.load(destination) if self.received else NOTHING,
        )


class Route(NamedTuple):
    """Which parameters an exchange touches, and how. It is the key under which a plan is kept."""

    sent: tuple[str, ...] = ()
    received: tuple[str, ...] = ()
    slot: str = WEIGHTS
    gradients: bool = False  # whether `sent` are gradients, or new values
    groups: tuple[int, ...] = ()  # for each of `sent`, its number among the push's settings
    compression: DType | None = None
    widened: bool = False  # whether some gradient of a half type is float32


class Group(NamedTuple):
    """What a push needs to know of a list of parameters."""

    specs: list[ParameterSpec]
    kinds: list[ParameterSpec]  # one for each optimizer among them
    forms: list[Form] | None  # None if `plain_gradients` cannot serve them


@dataclasses.dataclass(frozen=True, slots=True)
class Plan:
    """The requests that serve a Route, for each shard."""

    stops: list[list[Stop]]
    announcements: list[bytes]  # of the slabs that a push sends to


class Catalog:
    def __init__(self, infos: Sequence[ShardInfo], addresses: Sequence[str]) -> None:
        self.policy = Policy.from_proto(infos[0].policy)
        listed = [in_order(map(ParameterSpec.from_proto, info.parameters)) for info in infos]
        self.specs = in_order({n: s for specs in listed[::-1] for n, s in specs.items()}.values())
        self._slabs: list[list[list[Block]]] = []
        self._homes: dict[str, list[tuple[int, int, int]]] = {name: [] for name in self.specs}
        for shard, specs in enumerate(listed):
            place = Place(shard, len(infos))
            self._require_blocks(specs, place, addresses[shard])
            self._slabs.append(place.slabs(self.specs.values()))
            for slab, blocks in enumerate(self._slabs[-1]):
                for position, block in enumerate(blocks):
                    self._homes[block.spec.name].append((shard, slab, position))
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
            raise unknown_parameter(error.args[0]) from None

    def _group(self, names: tuple[str, ...]) -> Group:
        specs = self.lookup(names)
        kinds = {id(spec.optimizer): spec for spec in reversed(specs)}
        plain = all(spec.dtype in FLOATS - HALVES and spec.size <= SCAN_VALUES for spec in specs)
        forms = [(spec.dtype, spec.shape) for spec in specs]
        return Group(specs, list(kinds.values()), forms if plain else None)

    def _plan(self, route: Route) -> Plan:
        sent = self._select(route.sent, route.groups)
        received = self._select(route.received, ())
        stops: list[list[Stop]] = [[] for _ in self._slabs]
        for key in sorted(sent.keys() | received.keys()):
            shard, slab = key
            blocks = self._slabs[shard][slab]
            request, cargo_out, cargo_in = pb.Request(), None, None
            dtype_out, dtype_in = _wire_types(blocks[0].spec, route)
            if key in sent:
                field = request.gradient if route.gradients else request.write
                cargo_out = _describe(field, slab, blocks, sent[key], dtype_out, route.slot)
            if key in received:
                cargo_in = _describe(
                    request.read, slab, blocks, received[key], dtype_in, route.slot
                )
            stops[shard].append(Stop(slab, request.SerializeToString(), cargo_out, cargo_in))
        slabs = [[stop.slab for stop in own if stop.sent] for own in stops]
        return Plan(stops, [announcement(slabs=own) for own in slabs])

    def _select(
        self, names: tuple[str, ...], groups: tuple[int, ...]
    ) -> dict[tuple[int, int], dict[int, int]]:
        """(shard, slab) -> position -> group."""
        selected: dict[tuple[int, int], dict[int, int]] = {}
        for name, group in itertools.zip_longest(names, groups, fillvalue=0):
            for shard, slab, position in self._homes[str(name)]:
                selected.setdefault((shard, slab), {})[position] = group
        return selected


def _wire_types(spec: ParameterSpec, route: Route) -> tuple[DType, DType]:
    """For what is sent, and for what is received."""
    dtype = spec.slots[route.slot]
    if not route.gradients or spec.optimizer is None or dtype not in FLOATS:
        return dtype, dtype
    if dtype in HALVES and not route.widened:
        return dtype, dtype
    full = FLOAT32 if dtype in HALVES else dtype
    gradient = full if route.compression is None else route.compression
    return gradient, dtype if dtype in HALVES else gradient


def _describe(
    field: pb.Blocks,
    slab: int,
    blocks: list[Block],
    groups: dict[int, int],
    dtype: DType,
    slot: str,
) -> Cargo:
    """Fill in a request's Blocks, and return the payload that goes with it."""
    field.slab, field.dtype, field.slot = slab, dtype_code(dtype), slot
    pieces: list[tuple[str, int, int]] = []
    for position, group in sorted(groups.items()):
        if field.spans and (field.spans[-1].end, field.spans[-1].settings) == (position, group):
            field.spans[-1].end += 1
        else:
            field.spans.add(first=position, end=position + 1, settings=group)
        spec, number, start, stop = blocks[position]
        if slot == STEP:
            start, stop = number, number + 1
        if pieces and (pieces[-1][0], pieces[-1][2]) == (spec.name, start):
            start = pieces.pop()[1]
        pieces.append((spec.name, start, stop))
    return Cargo(pieces, dtype, sum(stop - start for _, start, stop in pieces) * dtype.itemsize)


def slices_of(flats: dict[str, Array]) -> Fetch:
    return lambda name, start, stop: flats[name][start:stop]


def calls_for(
    plan: Plan, sources: dict[str, Array], destinations: dict[str, Array]
) -> list[list[Call]]:
    source, destination = slices_of(sources), slices_of(destinations)
    return [[stop.call(source, destination) for stop in stops] for stops in plan.stops]
