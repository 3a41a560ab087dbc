"""One shard's next state in a resize: what has arrived, and the switch that adds what stays."""

import json
import threading
from collections import Counter
from collections.abc import Mapping

import numpy as np

from pserver.logic.members import Image
from pserver.logic.resizing import for_new_layout
from pserver.shard.shard import Shard
from pserver.storage.slab import BlockCopy, Slab
from pserver.storage.tables.filling import Filling
from pserver.storage.tables.snapshot import Chunk
from pserver_optimizers.weights import prepare
from pserver_proto import resize_pb2 as pb
from pserver_proto.model.placement import Block, Place, block_of, shard_of
from pserver_proto.model.specs import ParameterSpec, in_order
from pserver_proto.model.table_specs import TableSpec, newest
from pserver_proto.model.tensors import FLOAT32, FLOAT64, INT64

_COLUMNS = {"ids": INT64, "values": FLOAT32, "stamps": INT64, "used": INT64, "idle": FLOAT64}


class Move:
    """A primary and its backups each have one, and come to the same rows in the same slots.

    `successor` is None on a shard that retires.
    """

    kind = "move"

    def __init__(self, shard: Shard, plan: pb.MovePlan) -> None:
        self.shard, self.plan, self.id = shard, plan, plan.resize
        self.tables = newest(map(TableSpec.from_proto, plan.tables))
        self.ending: pb.MoveEnding | None = None
        self._specs = in_order(map(ParameterSpec.from_proto, plan.parameters))
        self._lock = threading.Lock()
        self._blocks: dict[Block, BlockCopy] = {}
        self._fillings: dict[str, Filling] = {}
        self._stamps: Counter[str] = Counter()  # each table's highest
        self.successor: Shard | None = None
        if (place := Place(shard.place.shard, len(plan.layout.shards))).shard < place.shards:
            self.successor = successor = shard.successor_at(place, plan.layout.number)
            successor.peers.learn([each.address for each in plan.layout.shards])
            for spec in self._specs.values():
                prepare(shard.device, spec.dtype, spec.optimizer)
            for name, table in self.tables.items():
                if not table.is_dropped:
                    self._fillings[name] = Filling(successor.tables.build(table))

    # Changes, which only the journal calls

    def changing(self, action: str) -> threading.Lock:
        return self._lock

    def begin_move(self) -> None:
        self.shard.is_resizing = self.shard.has_seen_a_resize = True

    def end_move(self) -> None:
        self.shard.is_resizing, self.successor = False, None
        self._blocks, self._fillings = {}, {}

    def arrive(self, arrival: pb.Arrival) -> None:
        if not self.successor:  # it has ended
            return
        for each in arrival.blocks:
            kinds = (spec := self._specs[each.name]).slots
            slots = {slot: np.frombuffer(data, kinds[slot]) for slot, data in each.slots.items()}
            self._blocks[block_of(spec, each.number)] = BlockCopy(slots, each.writes)
        for rows in arrival.rows:
            filling = self._fillings[rows.table]
            if rows.store in filling.table.stores:
                filling.remove(rows.store, np.frombuffer(rows.removed, INT64).copy())
                if rows.columns:
                    chunk, states = _chunk_of(rows), tuple(rows.states)
                    self._merge(rows.table, rows.store, chunk, states, are_new=rows.are_new)

    def prepare_move(self, ending: pb.MoveEnding) -> None:
        self.ending = ending

    def _merge(
        self, table: str, store: str, chunk: Chunk, states: tuple[str, ...], *, are_new: bool
    ) -> None:
        self._stamps[table] = max(self._stamps[table], int(chunk.stamps.max(initial=0)))
        self._fillings[table].merge(store, chunk, states, are_new=are_new, now=self.shard.uptime())

    # The switch

    def job_images(self, own: Mapping[str, Image]) -> dict[str, Image]:
        """The successor's, from the shard's `own`. A new shard starts from shard 0's."""
        assert self.ending
        is_new = self.shard.parameter_stores[1] is None
        return for_new_layout(json.loads(self.ending.job) if is_new else own, has_queues=not is_new)

    @property
    def trainers(self) -> list[str]:
        """Those that the new shards expect."""
        assert self.ending
        keys = json.loads(self.ending.job)
        return [key.removeprefix("member ") for key in keys if key.startswith("member ")]

    def switch(self) -> Shard:
        """Complete the successor, but for its job. The shard's memory is freed as that fills."""
        old, new = self.shard, self.successor
        assert new and self.ending
        self._take_blocks(new)
        for name, spec in self.tables.items():
            if filling := self._fillings.get(name):
                self._take_rows(filling, new.place)
                filling.table.steps = self.ending.steps.get(name, 0)
                filling.end(max(1, self._stamps[name]), by_clocks=True)
            new.tables.put(spec, filling.table if filling else None)
        new.budget.limit, self._fillings = old.budget.limit, {}
        return new

    def _take_blocks(self, new: Shard) -> None:
        model, (index, shards) = self.shard.parameter_stores[1], new.place

        def take(block: Block) -> BlockCopy:
            if block not in self._blocks:
                assert model
                slab = model.slabs[model.home(block)[0]]
                with slab.changing("release"):
                    for own, copy in slab.copy_blocks().items():
                        if shard_of(own.spec.name, own.number, shards) == index:
                            self._blocks[own] = copy
                    slab.release()
            return self._blocks.pop(block)

        def fill(slab: Slab) -> None:
            slab.set_blocks([*map(take, slab.blocks)])

        new.adopt(self._specs.values(), "its new part of the model", fill)
        for slab in model.slabs if model else ():
            with slab.changing("release"):
                slab.release()

    def _take_rows(self, filling: Filling, place: Place) -> None:
        spec = filling.table.spec
        if (table := self.shard.tables.get(spec.name)) is None:
            return
        with table.changing("vacate"):
            stores = table.stores
            table.vacate()
        filling.table.rows.tally = table.rows.tally
        for key in stores.keys() & filling.table.stores if spec.keeps_rows_of(table.spec) else ():
            for chunk in stores[key].drain(self.shard.uptime(), place):
                self._merge(spec.name, key, chunk, stores[key].layout.states, are_new=True)


def _chunk_of(rows: pb.Arrival.Rows) -> Chunk:
    columns = {key: np.frombuffer(data, _COLUMNS[key]) for key, data in rows.columns.items()}
    ids = columns["ids"].copy()  # kernels take no array that is read-only
    values = columns["values"].reshape(len(ids), 1 + len(rows.states), -1)
    return Chunk(ids, values, columns["stamps"], columns.get("used"), columns.get("idle"))
