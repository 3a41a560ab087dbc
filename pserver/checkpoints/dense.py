"""A shard's parameters in a checkpoint: copying, writing and reading them."""

from contextlib import ExitStack
from pathlib import Path

import numpy as np

from pserver.checkpoints.directory import Checkpoint, DivergedError
from pserver.storage.model import Model
from pserver.storage.slab import Slab
from pserver_proto.files.tensor_files import Shapes, create_tensor_file
from pserver_proto.model.placement import Block, Place, shard_of
from pserver_proto.model.specs import STEP, ParameterSpec
from pserver_proto.model.tensors import BYTE, Array, all_finite


def _tensor_name(spec: ParameterSpec, slot: str) -> str:
    return f"{slot or 'weights'}/{spec.name}"


def _extent(block: Block, slot: str, place: Place) -> tuple[int, int]:
    """Where a block lies in its tensor, which has that shard's blocks end to end."""
    if slot == STEP:
        return block.number // place.shards, block.number // place.shards + 1
    return place.offset(block), place.offset(block) + block.size


def _shapes(specs: dict[str, ParameterSpec], place: Place) -> Shapes:
    return {
        _tensor_name(spec, slot): (dtype, (len(numbers) if slot == STEP else place.size(spec),))
        for spec in specs.values()
        if (numbers := place.block_numbers(spec))
        for slot, dtype in spec.slots.items()
    }


class DenseCopy:
    """Room for one copy of a model. `take` is all that needs training to pause."""

    def __init__(self, model: Model, place: Place) -> None:
        self._model, self._place = model, place
        arrays = [
            (slab, slot, dtype, slab.size(slab.whole[0], slot) * dtype.itemsize)
            for slab in model.slabs
            for slot, dtype in slab.spec.slots.items()
        ]
        # One allocation goes back to the system when freed, which many small ones would not.
        room = np.empty(sum(size + -size % 8 for *_, size in arrays), BYTE)
        room[::4096] = 0  # take the page faults now
        self._copies: list[tuple[Slab, str, Array]] = []
        for slab, slot, dtype, size in arrays:
            self._copies.append((slab, slot, room[:size].view(dtype)))
            room = room[size + -size % 8 :]

    def take(self) -> None:
        for slab, slot, values in self._copies:
            slab.read(slab.whole, values, slot)

    def write(self, path: Path) -> None:
        with create_tensor_file(path, _shapes(self._model.specs, self._place)) as file:
            for slab, slot, values in self._copies:
                for block in slab.blocks:
                    start, stop = _extent(block, slot, self._place)
                    part, values = values[: stop - start], values[stop - start :]
                    if block.spec.optimizer and not all_finite(part):
                        raise DivergedError(f"the {slot or 'value'} of parameter {block.spec.name}")
                    file.write(_tensor_name(block.spec, slot), start, part)


class DenseReader:
    """Reads any block of a checkpoint, however many shards wrote it."""

    def __init__(self, checkpoint: Checkpoint, stack: ExitStack) -> None:
        specs, entries = checkpoint.manifest.parameters, checkpoint.manifest.shards
        self._files = [
            checkpoint.open(entry.dense, _shapes(specs, Place(index, len(entries))), stack)
            for index, entry in enumerate(entries)
        ]

    def read(self, block: Block, slot: str) -> Array:
        shards = len(self._files)
        place = Place(shard_of(block.spec.name, block.number, shards), shards)
        name = _tensor_name(block.spec, slot)
        return self._files[place.shard].read(name, *_extent(block, slot, place))

    def fill(self, slab: Slab) -> None:
        for slot in slab.spec.slots:  # the master copy comes after the weights, and so wins
            values = np.concatenate([self.read(block, slot) for block in slab.blocks])
            slab.write(slab.whole, values, slot)
