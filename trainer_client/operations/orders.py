"""Cutting slabs into parts that can leave during backward, and putting those in order.

Slabs are packed by name, so one may hold gradients from both ends of backward. Sent whole, it would
wait for the last of them. Each cut costs a frame, so cuts lie close only near the end of backward,
where little time is left to hide the traffic.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise

from pserver_proto.model.placement import Block
from trainer_client.plans import Catalog, Orders

SMALLEST_PART = 1 << 14  # values. Fewer wait for the slab's next part, if it has one


def orders_for(catalog: Catalog, names: Iterable[str], finished: Sequence[str]) -> Orders:
    """For a push of `names`, if backward makes gradients in the order of `finished`."""
    later = dict.fromkeys(names, 0)  # for each gradient, how many come after it
    later |= {name: count for count, name in enumerate(reversed(finished)) if name in later}
    return tuple(_order(slabs, later) for slabs in catalog.slabs)


def _order(slabs: list[list[Block]], later: Mapping[str, int]) -> tuple[int, ...]:
    parts = [
        (-count, slab, positions)
        for slab, blocks in enumerate(slabs)
        for count, positions in _cut(blocks, later)
    ]
    numbers = {
        (slab, position): number
        for number, (_, slab, positions) in enumerate(sorted(parts))
        for position in positions
    }
    return tuple(number for _, number in sorted(numbers.items()))


def _cut(blocks: list[Block], later: Mapping[str, int]) -> Iterator[tuple[int, list[int]]]:
    """Each part of a slab: how many gradients come after it, and the positions of its blocks.

    A cut comes where that count falls below a power of two. The very last gradient goes block by
    block, so that one's preview comes back while the next is leaving. Blocks with no gradient go
    in the last part, whose preview brings them along.
    """
    counts = {at: later[b.spec.name] for at, b in enumerate(blocks) if b.spec.name in later}
    by_time = sorted(counts, key=lambda at: -counts[at])
    part, size = [], 0
    for at, following in pairwise(by_time):
        part.append(at)
        size += blocks[at].size
        is_cut = counts[at].bit_length() > counts[following].bit_length() or not counts[at]
        if is_cut and size >= SMALLEST_PART:
            yield counts[at], part
            part, size = [], 0
    rest = [at for at in range(len(blocks)) if at not in counts]
    yield min(counts.values(), default=0), part + by_time[-1:] + rest
