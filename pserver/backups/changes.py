"""The journal's changes as commands for `Replay`, which repeats each with the same kernels.

A slab's gradients travel as their sum. A table is named by its id() in the primary, since a name
may pass from one table to another.
"""

from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any

import numpy as np
from google.protobuf.message import Message

from pserver.backups.entries import Borrowed, Command, as_array, command
from pserver.logic.members import Image
from pserver.logic.round import Mean, Update
from pserver.resizing.move import Move
from pserver.shard.journal import Change
from pserver.shard.loads import Load
from pserver.shard.shard import Shard
from pserver.storage.model import Staging
from pserver.storage.slab import Slab
from pserver.storage.tables.registry import Tables
from pserver_optimizers import Optimizer
from pserver_proto.model.specs import ParameterSpec
from pserver_proto.model.table_specs import TableSpec
from pserver_proto.model.tensors import BYTE, Array

if TYPE_CHECKING:
    from pserver.storage.tables.group import Batch, TableGroup
    from pserver.storage.tables.store import RowStore
    from pserver.storage.tables.table import Table

# It runs up to its `yield` before the change, where it gets the change's result and whether it has
# failed. It returns the command, or None if nothing has changed.
Steps = Generator[None, tuple[Any, bool], Command | None]


def describe(change: Change) -> Callable[[Any, bool], Command | None]:
    """Call it before the change, and what it returns right after."""
    steps: Steps = _BY_KIND[change.target.kind](change.target, change.action, *change.arguments)
    next(steps)

    def finish(result: Any, has_failed: bool) -> Command | None:
        try:
            steps.send((result, has_failed))
        except StopIteration as end:
            outcome: Command | None = end.value
        return outcome

    return finish


def describe_mean(mean: Mean, earlier: Mean | None) -> Command:
    """What a trial's `mean` adds to the `earlier` one of the same slab's other parts."""
    target, action = mean.apply.__self__, mean.apply.__name__  # type: ignore[attr-defined]
    if target.kind == "group":
        described = _rows_update(target, (mean.update,))
        described.keywords["table"] = id(target.tables[0])
        return described._replace(name="keep_rows_mean")
    known = len(earlier.update.gradients) if earlier and action == "apply_means" else 0
    update = mean.update._replace(gradients=mean.update.gradients[known:])
    shares, arrays = _shares(target, update, are_means=action == "apply_means")
    return command("keep_slab_mean", *arrays, slab=target.number, shares=shares, known=known)


def is_update(change: Change) -> bool:
    return bool(change.target.kind == "slab" and change.action in ("apply", "apply_means"))


def describe_update(change: Change, *, is_kept: bool) -> Command:
    """In place of `describe`, and sent before the change. `is_kept` says that the backups have the
    update as a trial's mean."""
    slab, (update,), are_means = change.target, change.arguments, change.action == "apply_means"
    shares, arrays = ([], []) if is_kept else _shares(slab, update, are_means=are_means)
    stamp = slab.stamp_after(update) if shares or (is_kept and update.gradients) else slab.stamp
    named = {"slab": slab.number, "factor": update.factor, "stamp": stamp}
    named["is_rounded"] = slab.rounded is not None
    if is_kept:
        return command("commit_mean", **named)
    return command("update_slab", *arrays, shares=shares, **named)


def failure_of(slab: Slab) -> Command:
    """It has failed in the device, so nobody knows what has changed."""
    return command("fail", reason=f"a change to {slab} has failed on the primary")


def _settings(own: Optimizer | None, pushed: Optimizer) -> list[tuple[str, float]]:
    assert own
    return [] if pushed is own else [*pushed.numbers - own.numbers]


def _slab(slab: Slab, action: str, spans: Any, values: Array, *more: Any) -> Steps:
    if action == "write_masked":
        described = command(action, values.copy(), more[0].copy(), spans=spans)
    else:
        described = command("write_slab", values.copy(), spans=spans, slot=more)
    _, has_failed = yield
    described.keywords.update(slab=slab.number, stamp=slab.stamp)
    return failure_of(slab) if has_failed else described


def _shares(slab: Slab, update: Update, *, are_means: bool) -> tuple[list[Any], list[Borrowed]]:
    if are_means:
        sums = [
            (scale, gradient, [()] * len(gradient.parts)) for scale, gradient in update.gradients
        ]
    else:
        sums = [*filter(None, [slab.sum_of(update)])]  # type: ignore[list-item]
    shares = []
    arrays: list[Borrowed] = []
    for scale, gradient, addends in sums:
        settings = [_settings(slab.spec.optimizer, pushed) for pushed in gradient.optimizers]
        shares.append((scale, gradient.spans, settings))
        arrays += map(Borrowed, gradient.parts, addends)
    return shares, arrays


def _staging(_: Staging, action: str, *arguments: Any) -> Steps:
    _, has_failed = yield
    if has_failed:
        return None
    if action == "discard":
        return command("discard_parameter", name=arguments[0])
    spec, *filled = arguments
    if not filled:
        return declare_parameter(spec)
    return fill_parameter(spec, filled[0], np.frombuffer(filled[1], BYTE).copy())


def declare_parameter(spec: ParameterSpec) -> Command:
    return command("declare_parameter", as_array(spec.to_proto()))


def fill_parameter(spec: ParameterSpec, block: int | None, content: Array) -> Command:
    return command("fill_parameter", as_array(spec.to_proto()), content, block=block)


def _shard(_: Shard, action: str) -> Steps:
    model, has_failed = yield
    if action == "forget_parameters":
        return command(action)
    return None if has_failed else command(action, stamps=[slab.stamp for slab in model.slabs])


def _tables(_: Tables, action: str, *arguments: Any) -> Steps:
    yield
    if action == "remove":
        return command("remove_table", name=arguments[0])
    return put_table(*arguments)


def put_table(spec: TableSpec, table: "Table | None") -> Command:
    named = {"table": id(table), "history": table.rows.history.id} if table else {}
    return command("put_table", as_array(spec.message), **named)


def _table(table: "Table", action: str, *arguments: Any) -> Steps:
    result, has_failed = yield
    if has_failed:
        return None
    if action == "trim":
        described = command("remove_oldest", counts=result)
    elif action == "alter":
        described = command("alter_table", as_array(arguments[0].message))
    elif action == "delete":
        described = command("delete_rows", arguments[0])
    else:
        described = command(f"{action}_rows")  # replace, clear or vacate
    described.keywords.update(table=id(table), history=table.rows.history.id)
    return described


def _load(load: Load, action: str, *arguments: Any) -> Steps:
    _, has_failed = yield
    named = {"table": id(load.table), "load": load.id}
    if has_failed or load.rows is None:
        return None
    if action == "begin_rows":
        return command("begin_load", size=arguments[0], **named)
    if action == "add_rows":
        return command("add_to_load", *map(np.copy, arguments), **named)
    return command("end_load", **named)


def _move(move: Move, action: str, *message: Message) -> Steps:
    _, has_failed = yield
    if has_failed:
        return command("fail", reason="a step of a resize has failed on the primary")
    return command(action, *map(as_array, [move.plan] if action == "begin_move" else message))


def end_switch(shard: Shard, images: dict[str, Image]) -> Command:
    """What a backup cannot know of the successor that it has made."""
    tables = [(table.spec.name, id(table), table.rows.history.id) for table in shard.tables]
    stamps = [slab.stamp for slab in shard.model.slabs]
    return command("end_switch", images=images, stamps=stamps, tables=tables)


def _group(group: "TableGroup", action: str, *arguments: Any) -> Steps:
    tables, stamps = group.tables, [table.rows.stamp for table in group.tables]
    if action == "apply":
        described = _rows_update(group, arguments)
    elif action == "write":
        described = command("write_rows", *map(np.copy, arguments[0]))
    else:
        described = command("use_rows", arguments[0].bounds, arguments[0].ids)
    _, has_failed = yield
    is_ordered = any(table.rows.layout.is_ordered for table in tables)
    if action == "use" and not is_ordered and stamps == [table.rows.stamp for table in tables]:
        return None
    sizes = [store.stored_bytes for store in stores_of(tables)]
    described.keywords.update(tables=[*map(id, tables)], sizes=sizes, has_failed=has_failed)
    return described


def stores_of(tables: list["Table"]) -> list["RowStore"]:
    return [store for table in tables for store in table.stores.values()]


def _rows_update(group: "TableGroup", updates: tuple[Update, ...]) -> Command:
    """Batches and optimizers are listed once each, since tables that share them update together."""
    batches: dict[int, tuple[int, Batch]] = {}
    optimizers: dict[int, tuple[int, int, list[tuple[str, float]]]] = {}
    described = []
    for number, (table, update) in enumerate(zip(group.tables, updates, strict=True)):
        gradients = []
        for weight, (batch, k, optimizer) in update.gradients:
            position, _ = batches.setdefault(id(batch), (len(batches), batch))
            if id(optimizer) not in optimizers:
                settings = _settings(table.spec.optimizer, optimizer)
                optimizers[id(optimizer)] = len(optimizers), number, settings
            gradients.append((weight, position, k, optimizers[id(optimizer)][0]))
        described.append((gradients, update.total_weight, update.factor))
    arrays = [a for _, b in batches.values() for a in (b.bounds, b.ids, b.values.copy())]
    rules = [(number, settings) for _, number, settings in optimizers.values()]
    return command("update_rows", *arrays, updates=described, rules=rules)


_BY_KIND: dict[str, Callable[..., Steps]] = {
    "slab": _slab,
    "staging": _staging,
    "shard": _shard,
    "tables": _tables,
    "table": _table,
    "load": _load,
    "group": _group,
    "move": _move,
}
