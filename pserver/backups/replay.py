"""A backup's shard, changed by its primary's commands. changes.py and copying.py make them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pserver.backups.entries import Command
from pserver.backups.table_replay import TableReplay, row_updates
from pserver.logic.members import Image
from pserver.logic.pacing import ALL
from pserver.logic.round import Applied, Mean, Unfinished, Unit, Update
from pserver.resizing.move import Move
from pserver.shard.shard import Shard
from pserver.storage.gradients import Gradient, Shares
from pserver.storage.slab import Slab
from pserver_optimizers import Optimizer
from pserver_optimizers.weights import prepare
from pserver_proto import model_pb2, resize_pb2
from pserver_proto.errors import StateError
from pserver_proto.model.specs import ParameterSpec, optimizer_for_push
from pserver_proto.model.tensors import Array
from pserver_proto.service_pb2 import ShardInfo


class Replay(TableReplay):
    """Not thread-safe. Each public method after `run` is a command.

    The Job is kept only as images, which `Shard.take_over` makes into one.
    """

    def __init__(self, shard: Shard) -> None:
        super().__init__(shard)
        self.images: dict[str, Image] = {}
        self.applied: dict[str, Applied] = {}  # of each owner's latest round
        self._trial = -1, 0  # the latest one's round and attempt
        self._means: dict[Unit, Mean] = {}
        self.move: Move | None = None

    def unfinished(self) -> Unfinished:
        return Unfinished(self.applied, {self._trial: self._means})

    def run(self, command: Command) -> None:
        name, keywords, arrays = command
        if applied := keywords.pop("applied", None):
            self._note_applied(*applied)
        getattr(self, name)(*arrays, **keywords)

    def _note_applied(self, owner: str, round: int, units: list[Unit], failed: list[Unit]) -> None:
        known = self.applied.get(owner)
        if known is None or known.round < round:
            known = self.applied[owner] = Applied(round, set(), set())
        if known.round == round:
            known.units.update(units)
            known.failed.update(failed)

    def nothing(self) -> None:
        pass

    def fail(self, reason: str) -> None:
        raise StateError(reason)

    def note_images(self, changed: dict[str, Image], gone: list[str]) -> None:
        self.images |= changed
        for key in gone:
            del self.images[key]
        present = [o for o in self.applied if o == ALL or f"member {o}" in self.images]
        self.applied = {owner: self.applied[owner] for owner in present}

    # Parameters

    def compile_for_parameters(self, listing: Array) -> None:
        for spec in _parameters(listing):
            prepare(self.shard.device, spec.dtype, spec.optimizer)

    def declare_parameter(self, spec: Array) -> None:
        self._change(self.shard.parameter_stores[0].declare, _parameter(spec))

    def fill_parameter(self, spec: Array, content: Array, block: int | None) -> None:
        self._change(self.shard.parameter_stores[0].fill, _parameter(spec), block, content)

    def discard_parameter(self, name: str) -> None:
        self._change(self.shard.parameter_stores[0].discard, name)

    def forget_parameters(self) -> None:
        self._change(self.shard.forget_parameters)

    def build_model(self, stamps: list[int]) -> None:
        for slab, stamp in zip(self._change(self.shard.build_model).slabs, stamps, strict=True):
            slab.stamp = stamp

    def adopt_model(self, listing: Array) -> None:
        self.shard.adopt(_parameters(listing), "the primary's model")

    # Slabs

    def _slab(self, number: int) -> Slab:
        _, model = self.shard.parameter_stores
        assert model
        return model.slabs[number]

    def write_slab(self, values: Array, slab: int, spans: Any, slot: list[str], stamp: int) -> None:
        own = self._slab(slab)
        self._change(own.write, spans, values, *slot)
        own.stamp = stamp

    def write_masked(self, values: Array, mask: Array, slab: int, spans: Any, stamp: int) -> None:
        own = self._slab(slab)
        self._change(own.write_masked, spans, values, mask)
        own.stamp = stamp

    def end_slab(self, *rounded: Array, slab: int, writes: list[int], rounded_stamp: int) -> None:
        own = self._slab(slab)
        own.writes = writes
        for values in rounded:
            copy = own.keep_rounded()
            copy.values[:], copy.stamp = values, rounded_stamp

    def update_slab(self, *parts: Array, slab: int, shares: Any, **named: Any) -> None:
        self._update(slab, _gradients(self._slab(slab), shares, parts), **named)

    def _update(
        self, slab: int, gradients: Shares, factor: float, is_rounded: bool, stamp: int
    ) -> None:
        own = self._slab(slab)
        if is_rounded:
            own.keep_rounded()
        self._change(own.apply_means, Update(gradients, 1.0, factor))
        own.stamp = stamp

    # Trials

    def _means_of(self, trial: list[int]) -> dict[Unit, Mean]:
        """A trial that was discarded may still send one, which is then kept nowhere."""
        if (key := (trial[0], trial[1])) > self._trial:
            self._trial, self._means = key, {}
        return self._means if key == self._trial else {}

    def keep_slab_mean(
        self, *parts: Array, trial: list[int], slab: int, shares: Any, known: int
    ) -> None:
        own, means = self._slab(slab), self._means_of(trial)
        earlier = means[slab].update.gradients if known and slab in means else []
        if len(earlier) == known:
            gradients = earlier + _gradients(own, shares, [*map(np.copy, parts)])
            means[slab] = Mean(own.apply_means, Update(gradients, 1.0), [])

    def keep_rows_mean(self, *arrays: Array, trial: list[int], table: int, **named: Any) -> None:
        from pserver.storage.tables.group import TableGroup

        if own := self._tables.get(table):
            group = TableGroup([own])
            (update,) = row_updates(group, [*map(np.copy, arrays)], **named)
            self._means_of(trial)[own.spec.name] = Mean(group.apply, update, [])

    def commit_mean(self, slab: int, **named: Any) -> None:
        self._update(slab, self._means[slab].update.gradients, **named)

    # Resizes

    def begin_move(self, plan: Array) -> None:
        self.move = Move(self.shard, resize_pb2.MovePlan.FromString(plan.tobytes()))
        self._change(self.move.begin_move)

    def arrive(self, arrival: Array) -> None:
        if self.move:
            self._change(self.move.arrive, resize_pb2.Arrival.FromString(arrival.tobytes()))

    def prepare_move(self, ending: Array) -> None:
        if self.move:
            self._change(self.move.prepare_move, resize_pb2.MoveEnding.FromString(ending.tobytes()))

    def end_move(self) -> None:
        if self.move:
            self._change(self.move.end_move)
        self.move = None

    def switch(self) -> None:
        assert self.move
        images = self.move.job_images(self.images)
        self.shard, self.move = self.move.switch(), None
        self.images = images | {self.shard.kind: self.shard.image()}
        self.applied, self._trial, self._means, self._tables = {}, (-1, 0), {}, {}

    def end_switch(self, images: dict[str, Image], stamps: list[int], tables: Any) -> None:
        self.images = images
        for number, stamp in enumerate(stamps):
            self._slab(number).stamp = stamp
        for name, table, history in tables:
            own = self.shard.tables.get(name)
            assert own
            self._tables[table], own.rows.history.id = own, history


def _gradients(slab: Slab, shares: Any, parts: Sequence[Array]) -> Shares:
    rest, gradients = iter(parts), []
    for scale, spans, settings in shares:
        optimizers = [_optimizer(slab.spec, each) for each in settings]
        gradients.append((scale, Gradient(spans, optimizers, [next(rest) for _ in spans])))
    return gradients


def _optimizer(spec: ParameterSpec, settings: Sequence[tuple[str, float]]) -> Optimizer:
    pairs = tuple([(name, value) for name, value in settings])
    return optimizer_for_push(spec.name, spec.optimizer, None, pairs)


def _parameter(data: Array) -> ParameterSpec:
    return ParameterSpec.from_proto(model_pb2.Parameter.FromString(data.tobytes()))


def _parameters(data: Array) -> list[ParameterSpec]:
    return [*map(ParameterSpec.from_proto, ShardInfo.FromString(data.tobytes()).parameters)]
