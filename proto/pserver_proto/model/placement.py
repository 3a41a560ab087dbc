"""Where blocks and rows live. model.proto and lane.proto state the rules."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from pserver_proto.model.specs import ParameterSpec
from pserver_proto.model.tensors import Array

BLOCK_VALUES = 1 << 17
SLAB_BYTES = 2 << 20
_SLAB_BLOCKS = 4096


class Block(NamedTuple):
    """Values start:stop of a flattened parameter."""

    spec: ParameterSpec
    number: int
    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start


def fnv1a(name: str) -> int:
    digest = 0x811C9DC5
    for byte in name.encode():
        digest = (digest ^ byte) * 0x01000193 & 0xFFFFFFFF
    return digest


def block_count(spec: ParameterSpec) -> int:
    return max(1, -(-spec.size // BLOCK_VALUES))


def block_of(spec: ParameterSpec, number: int) -> Block:
    start = number * BLOCK_VALUES
    return Block(spec, number, start, min(start + BLOCK_VALUES, spec.size))


def shard_of(name: str, block: int, shards: int) -> int:
    return (fnv1a(name) + block) % shards


def shards_of_rows(ids: Array, shards: int) -> Array:
    """For each of the flat int64 `ids`, the shard of its row."""
    x = ids.view(np.uint64)
    x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    x ^= x >> np.uint64(31)
    owners: Array = (x >> np.uint64(32)) * np.uint64(shards) >> np.uint64(32)
    return owners.astype(np.uint16)


class Place(NamedTuple):
    """A shard's index, and how many shards the job has."""

    shard: int
    shards: int

    def __str__(self) -> str:
        return f"shard {self.shard} of {self.shards}"

    def block_numbers(self, spec: ParameterSpec) -> range:
        first = (self.shard - fnv1a(spec.name)) % self.shards
        return range(first, block_count(spec), self.shards)

    def blocks(self, spec: ParameterSpec) -> list[Block]:
        return [block_of(spec, number) for number in self.block_numbers(spec)]

    def size(self, spec: ParameterSpec) -> int:
        """How many of a parameter's values live here."""
        if not (numbers := self.block_numbers(spec)):
            return 0
        return (len(numbers) - 1) * BLOCK_VALUES + block_of(spec, numbers[-1]).size

    def offset(self, block: Block) -> int:
        """Where a block starts, when the parameter's blocks that live here lie end to end."""
        return block.number // self.shards * BLOCK_VALUES

    def row_sources(self, shards: int) -> range:
        """Which of so many shards have rows that live here. Each has one range of hashes."""
        first, end = self.shard * shards, (self.shard + 1) * shards
        return range(first // self.shards, -(-end // self.shards))

    def slabs(self, specs: Iterable[ParameterSpec]) -> list[list[Block]]:
        """This shard's blocks, packed so that one frame and one kernel call serve many."""
        groups: dict[object, list[Block]] = {}
        for spec in sorted(specs, key=lambda spec: spec.name):
            if blocks := self.blocks(spec):
                groups.setdefault((spec.dtype, spec.optimizer), []).extend(blocks)
        slabs: list[list[Block]] = []
        for blocks in groups.values():
            room = -1
            for block in blocks:
                if block.size > room or len(slabs[-1]) == _SLAB_BLOCKS:
                    slabs.append([])
                    room = SLAB_BYTES // max(4, block.spec.dtype.itemsize)
                slabs[-1].append(block)
                room -= block.size
        return slabs


def homes_of(slabs: list[list[Block]]) -> dict[str, list[tuple[int, int]]]:
    """By parameter, the slab and the position in it of each of its blocks on one shard."""
    homes: dict[str, list[tuple[int, int]]] = {}
    for slab, blocks in enumerate(slabs):
        for position, block in enumerate(blocks):
            homes.setdefault(block.spec.name, []).append((slab, position))
    return homes
