"""The parameters that one shard holds: gathered during initialisation, then packed into slabs."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field

import numpy as np

from pserver.storage.memory import Budget
from pserver.storage.overflows import Overflows
from pserver.storage.slab import Slab
from pserver_optimizers.devices import Device
from pserver_optimizers.weights import bytes_per_value, prepare
from pserver_proto.errors import ExhaustedError, InvalidArgumentError, StateError, unknown_parameter
from pserver_proto.limits import MAX_PARAMETERS
from pserver_proto.model.placement import Block, Place, block_count, block_of, homes_of, shard_of
from pserver_proto.model.specs import ParameterSpec, in_order
from pserver_proto.model.tensors import Array, DType, decode


def stored_bytes(spec: ParameterSpec, place: Place) -> int:
    return place.size(spec) * bytes_per_value(spec.dtype, spec.optimizer)


def local_blocks(spec: ParameterSpec, number: int | None, place: Place) -> list[Block]:
    """The block with this number, or all blocks for None. They must live at `place`."""
    count, here = block_count(spec), place.block_numbers(spec)
    if number is not None and number >= count:
        raise InvalidArgumentError(f"parameter {spec.name} has {count} blocks, so none is {number}")
    for wanted in range(min(count, 2)) if number is None else [number]:
        if wanted not in here:
            raise InvalidArgumentError(
                f"block {wanted} of parameter {spec.name} lives on shard "
                f"{shard_of(spec.name, wanted, place.shards)}, but this is {place}"
            )
    return place.blocks(spec) if number is None else [block_of(spec, number)]


def decode_blocks(
    spec: ParameterSpec, number: int | None, content: bytes | Array, dtype: DType, place: Place
) -> list[tuple[Block, Array]]:
    """`local_blocks`, each with its part of `content`, which holds just those."""
    blocks = local_blocks(spec, number, place)
    first = blocks[0].start
    flat = decode(content, dtype, blocks[-1].stop - first, f"the data of parameter {spec.name}")
    return [(block, flat[block.start - first : block.stop - first]) for block in blocks]


class Model:
    """Its set of parameters never changes. `fill` gives each new slab its values."""

    def __init__(
        self,
        specs: Iterable[ParameterSpec],
        place: Place,
        device: Device,
        budget: Budget,
        overflows: Overflows,
        fill: Callable[[Slab], None] = lambda _: None,
    ) -> None:
        self.specs = in_order(specs)
        self.stored_bytes = sum(stored_bytes(spec, place) for spec in self.specs.values())
        self.slabs: list[Slab] = []
        self._place, packed = place, place.slabs(self.specs.values())
        self._homes = homes_of(packed)
        for number, blocks in enumerate(packed):
            self.slabs.append(Slab(number, blocks, device, budget, overflows))
            fill(self.slabs[-1])

    def write(self, block: Block, slot: str, values: Array) -> None:
        """Before the model is served."""
        number, position = self.home(block)
        self.slabs[number].write([(position, position + 1)], values, slot)
        self.slabs[number].writes[position] = 0

    def count_writes(self) -> dict[str, int]:
        """ShardInfo.writes."""
        counts: Counter[str] = Counter()
        for slab in self.slabs:
            for block, count in zip(slab.blocks, slab.writes, strict=True):
                counts[block.spec.name] += count
        return +counts

    def spec(self, name: str) -> ParameterSpec:
        if name not in self.specs:
            raise unknown_parameter(name)
        return self.specs[name]

    def slab(self, number: int) -> Slab:
        if number >= len(self.slabs):
            raise InvalidArgumentError(f"slab {number} is not among this shard's {len(self.slabs)}")
        return self.slabs[number]

    def home(self, block: Block) -> tuple[int, int]:
        """The block's slab, and its position there."""
        return self._homes[block.spec.name][block.number // self._place.shards]


@dataclass
class _Staged:
    spec: ParameterSpec
    values: Array  # this shard's blocks, end to end
    reservation: object
    filled: set[int] = field(default_factory=set)


class Staging:
    """Initial values, until initialisation ends. Not thread-safe.

    Memory is claimed and kernels are compiled here, so that it is InitParam that fails or waits.
    Only the journal calls `declare`, `fill` and `discard`.
    """

    kind = "staging"

    def __init__(self, place: Place, device: Device, budget: Budget, overflows: Overflows) -> None:
        self._place, self._device, self._budget = place, device, budget
        self._overflows = overflows
        self._staged: dict[str, _Staged] = {}

    def __len__(self) -> int:
        return len(self._staged)

    def changing(self, action: str) -> AbstractContextManager[object]:
        return nullcontext()

    def contents(self) -> Iterator[tuple[ParameterSpec, list[tuple[int, Array]]]]:
        """Each parameter, with the numbers and values of the blocks that are filled."""
        for staged in self._staged.values():
            blocks = [block_of(staged.spec, number) for number in sorted(staged.filled)]
            yield staged.spec, [(block.number, self._view(block)) for block in blocks]

    def position_of(self, name: str) -> int:
        return self._staged[name].spec.position if name in self._staged else len(self._staged)

    def declare(self, spec: ParameterSpec) -> None:
        """Make room for the parameter, and forget any earlier value. A refusal changes nothing."""
        earlier = self._staged.get(spec.name)
        if not earlier and len(self._staged) >= MAX_PARAMETERS:
            raise ExhaustedError(f"parameter {spec.name} is past the limit of {MAX_PARAMETERS}")
        size = stored_bytes(spec, self._place)
        growth = size - (stored_bytes(earlier.spec, self._place) if earlier else 0)
        prepare(self._device, spec.dtype, spec.optimizer)
        self._budget.claim(growth, f"parameter {spec.name}")
        try:
            values = np.empty(self._place.size(spec), spec.dtype)
            self._staged[spec.name] = _Staged(spec, values, self._device.reserve(size))
        except MemoryError:
            self._budget.claim(-growth, spec.name)
            raise ExhaustedError(
                f"parameter {spec.name} needs {size} bytes, and {self._device.name} is full"
            ) from None

    def fill(self, spec: ParameterSpec, number: int | None, content: bytes | Array) -> None:
        """Give one block its values, or all blocks for None. A refusal changes nothing."""
        blocks = decode_blocks(spec, number, content, spec.dtype, self._place)
        for _, values in blocks:
            spec.check_values(values)
        if spec.name not in self._staged or self._staged[spec.name].spec != spec:
            self.declare(spec)
        for block, values in blocks:
            self._view(block)[:] = values
            self._staged[spec.name].filled.add(block.number)

    def discard(self, name: str) -> None:
        if staged := self._staged.pop(name, None):
            self._budget.claim(-stored_bytes(staged.spec, self._place), name)

    def clear(self) -> None:
        for name in list(self._staged):
            self.discard(name)

    def _view(self, block: Block) -> Array:
        start = self._place.offset(block)
        return self._staged[block.spec.name].values[start : start + block.size]

    def build(self) -> Model:
        """Move the values into slabs, which empties the staging area."""
        for name, staged in self._staged.items():
            if missing := set(self._place.block_numbers(staged.spec)) - staged.filled:
                raise StateError(f"block {min(missing)} of parameter {name} was never initialised")
        for staged in self._staged.values():
            staged.reservation = None
        specs = [staged.spec for staged in self._staged.values()]
        model = Model(
            specs, self._place, self._device, self._budget, self._overflows, self._move_into
        )
        self._staged.clear()
        return model

    def _move_into(self, slab: Slab) -> None:
        slab.write(slab.whole, np.concatenate([self._view(b) for b in slab.blocks]))
        slab.writes = [0] * len(slab.blocks)
        for block in slab.blocks:
            if block.number + self._place.shards >= block_count(block.spec):
                del self._staged[block.spec.name]
