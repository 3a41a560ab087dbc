"""Writing only those weights that a trainer has changed, so that others' updates stay."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from pserver_proto import lane_pb2 as pb
from pserver_proto.lanes.payload import Call, payload_of
from pserver_proto.model.specs import WEIGHTS
from pserver_proto.model.tensors import Array, dtype_code
from pserver_proto.wire import masks
from trainer_client.arrays.conversion import as_values
from trainer_client.plans import Catalog, PlanKey, calls_for


class Edit(NamedTuple):
    values: Array  # of the whole parameter
    mask: Array  # flat, and true where they have changed


def calls(catalog: Catalog, edits: Mapping[str, Edit], *, masked: bool) -> list[list[Call]]:
    """Unless `masked`, they write the parameters whole."""
    flats = {s.name: as_values(edits[s.name].values, s, WEIGHTS) for s in catalog.lookup(edits)}
    if not masked:
        return calls_for(catalog.plan(PlanKey(sent=tuple(flats))), flats, {})
    by_shard: list[list[Call]] = [[] for _ in catalog.slabs]
    for shard, slab, blocks in catalog.blocks(list(edits)):
        write, values, mask = pb.Blocks(slab=slab, masked=True), [], []
        for position, (spec, _, start, stop) in blocks.items():
            if (changed := edits[spec.name].mask[start:stop]).any():
                write.dtype = dtype_code(spec.dtype)
                write.spans.add(first=position, end=position + 1)
                values.append(flats[spec.name][start:stop])
                mask.append(changed)
        if values:
            payload = payload_of(masks.encode(np.concatenate(values), np.concatenate(mask)))
            by_shard[shard].append(Call(pb.Request(write=write).SerializeToString(), payload))
    return by_shard
