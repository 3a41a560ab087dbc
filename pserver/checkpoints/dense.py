"""A shard's parameters in a checkpoint: copying, writing and reading them."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from pserver.checkpoints.files import Checkpoint, DataFile, Writer, bytes_of, may_extend
from pserver.checkpoints.manifest import DamagedError, DivergedError, FileRecord
from pserver.storage.model import Model
from pserver.storage.slab import Slab
from pserver_proto.files.tensor_files import Shapes
from pserver_proto.model.placement import Block, Place, block_of
from pserver_proto.model.specs import STEP, ParameterSpec
from pserver_proto.model.tensors import BYTE, INT64, Array, DType, all_finite
from pserver_proto.progress import Work

_KIND = "shard"
_BLOCKS = (
    "blocks"  # the tensor of a parameter's block numbers, if the file lacks any of the shard's
)

Blocks = Mapping[ParameterSpec, list[Block]]


def _tensor_name(spec: ParameterSpec, slot: str) -> str:
    return f"{slot or 'weights'}/{spec.name}"


def _length(block: Block, slot: str) -> int:
    return 1 if slot == STEP else block.size


def _blocks_of(slabs: Iterable[Slab]) -> Blocks:
    blocks: dict[ParameterSpec, list[Block]] = {}
    for slab in slabs:
        for block in slab.blocks:
            blocks.setdefault(block.spec, []).append(block)
    return blocks


def _shapes(held: Blocks, place: Place) -> Shapes:
    shapes: dict[str, tuple[DType, tuple[int, ...]]] = {}
    for spec, blocks in held.items():
        for slot, dtype in spec.slots.items():
            shapes[_tensor_name(spec, slot)] = dtype, (sum(_length(b, slot) for b in blocks),)
        if len(blocks) < len(place.block_numbers(spec)):
            shapes[_tensor_name(spec, _BLOCKS)] = INT64, (len(blocks),)
    return shapes


class SavedSlabs(NamedTuple):
    """What a later copy must know of this one to hold only what has changed."""

    chain: tuple[FileRecord, ...]
    changes: list[int]  # by slab
    sources: list[FileRecord]  # by slab: the file with its latest values


class DenseCopy:
    """Room for one copy of a model. `take` is all that needs training to pause."""

    def __init__(self, model: Model, place: Place, base: SavedSlabs | None) -> None:
        self._model, self._place, self._base = model, place, base
        arrays = [
            (slab, slot, dtype, slab.size(slab.whole[0], slot) * dtype.itemsize)
            for slab in model.slabs
            for slot, dtype in slab.spec.slots.items()
        ]
        # One allocation goes back to the system when freed, which many small ones would not.
        room = np.empty(sum(size + -size % 8 for *_, size in arrays), BYTE)
        self._copies: dict[Slab, dict[str, Array]] = {slab: {} for slab in model.slabs}
        for slab, slot, dtype, size in arrays:
            self._copies[slab][slot] = room[:size].view(dtype)
            room = room[size + -size % 8 :]
        self._choose()
        for slab in self._chosen:
            for values in self._copies[slab].values():
                values.view(BYTE)[::4096] = 0  # take the page faults now

    def _bytes(self, slabs: Iterable[Slab]) -> int:
        return sum(values.nbytes for slab in slabs for values in self._copies[slab].values())

    def _choose(self) -> None:
        """The slabs to write, and the earlier files that have the others."""
        slabs, base = self._model.slabs, self._base
        self._changes = [slab.changes for slab in slabs]
        self._chosen, self._kept = slabs, list[FileRecord]()
        if base:
            changed = [slab for slab in slabs if slab.changes != base.changes[slab.number]]
            needed = {base.sources[slab.number] for slab in {*slabs} - {*changed}}
            kept = [base.chain[0], *(record for record in base.chain[1:] if record in needed)]
            if may_extend(kept, self._bytes(changed), self._bytes(slabs)):
                self._chosen, self._kept = changed, kept

    def take(self) -> None:
        self._choose()
        for slab in self._chosen:
            for slot, values in self._copies[slab].items():
                slab.read(slab.whole, values, slot)

    @property
    def size(self) -> int:
        return self._bytes(self._chosen)

    def write(self, writer: Writer) -> SavedSlabs:
        chain = self._kept
        if self._chosen or not chain:
            self._write_file(writer)
            chain = [*chain, writer.records[_KIND]]
        sources = [*self._base.sources] if self._base else chain[-1:] * len(self._changes)
        for slab in self._chosen:
            sources[slab.number] = chain[-1]
        return SavedSlabs((*chain,), self._changes, sources)

    def _write_file(self, writer: Writer) -> None:
        held = _blocks_of(self._chosen)
        with writer.create(_KIND, _shapes(held, self._place)) as file:
            for spec, blocks in held.items():
                if (name := _tensor_name(spec, _BLOCKS)) in file.entries:
                    file.append(name, np.array([block.number for block in blocks]))
            for slab in self._chosen:
                for slot, values in self._copies[slab].items():
                    for block in slab.blocks:
                        part, values = values[: (end := _length(block, slot))], values[end:]
                        if block.spec.optimizer and not all_finite(part):
                            what = f"the {slot or 'value'} of parameter {block.spec.name}"
                            raise DivergedError(what)
                        file.append(_tensor_name(block.spec, slot), part)


def read_blocks(
    checkpoint: Checkpoint, sources: Iterable[int], work: Work | None = None
) -> Iterator[tuple[Block, str, Array]]:
    """Each slot of each block that these shards wrote. Later values replace earlier ones, and
    the master copy comes after the weights."""
    specs, entries = checkpoint.manifest.parameters.values(), checkpoint.manifest.shards
    for index in sources:
        place = Place(index, len(entries))
        for position, record in enumerate(entries[index].dense):
            with checkpoint.open(record, work) as file:
                if position:
                    held = _listed_blocks(file, specs, place)
                else:
                    held = {spec: blocks for spec in specs if (blocks := place.blocks(spec))}
                file.require(shapes := _shapes(held, place))
                if bytes_of(shapes) != sum(entry.bytes for entry in file.entries.values()):
                    raise DamagedError(f"{checkpoint.path(record)} has tensors of another model")
                for spec, blocks in held.items():
                    for slot in spec.slots:
                        name = _tensor_name(spec, slot)
                        yield from ((b, slot, file.take(name, _length(b, slot))) for b in blocks)


def _listed_blocks(file: DataFile, specs: Iterable[ParameterSpec], place: Place) -> Blocks:
    held = {}
    for spec in specs:
        if (name := _tensor_name(spec, _BLOCKS)) in file.entries:
            numbers = [n for n in file.take(name).tolist() if n in place.block_numbers(spec)]
            held[spec] = [block_of(spec, number) for number in numbers]
        elif _tensor_name(spec, "") in file.entries:
            held[spec] = place.blocks(spec)
    return held
