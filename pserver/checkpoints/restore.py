"""Reading a checkpoint: into a shard, or into a model file."""

import logging
from collections.abc import Iterable
from contextlib import ExitStack

from pserver.checkpoints.definitions import DefinitionFiles
from pserver.checkpoints.dense import read_blocks
from pserver.checkpoints.directory import CheckpointDir, is_checkpoint
from pserver.checkpoints.files import Checkpoint
from pserver.checkpoints.manifest import Manifest
from pserver.checkpoints.saved_rows import SavedRows
from pserver.shard.shard import Shard
from pserver.storage.tables.filling import Filling
from pserver_proto.errors import InvalidArgumentError
from pserver_proto.files.locations import Location, bytes_moved
from pserver_proto.files.model_files import write_model
from pserver_proto.model.placement import Place, shard_of
from pserver_proto.model.specs import WEIGHTS
from pserver_proto.model.table_specs import STAMP_BYTES, TableSpec, newest
from pserver_proto.progress import Work, showing

log = logging.getLogger(__name__)


def restore(
    shard: Shard,
    checkpoint: Checkpoint,
    later: Iterable[TableSpec] = (),
    *,
    is_lossless: bool = False,
) -> None:
    """`later` are definitions of tables that may be newer than the checkpoint's. If it raises, the
    shard is still empty."""
    manifest, place, work = checkpoint.manifest, shard.place, Work()
    own = manifest.shards[place.shard] if len(manifest.shards) == place.shards else None
    sources = [place.shard] if own else range(len(manifest.shards))
    records = [record for index in sources for record in manifest.shards[index].dense]
    records += [r for i in place.row_sources(len(manifest.shards)) for r in manifest.shards[i].rows]
    work.begin(bytes_moved(checkpoint.folder, sum(record.bytes for record in records)))
    tables = newest([*manifest.table_specs(), *later]).values()
    with showing(f"restoring {checkpoint.folder.name}", work.read), ExitStack() as undo:
        shard.adopt(manifest.parameters.values(), "the checkpoint")
        undo.callback(shard.forget_parameters)
        model = shard.parameter_stores[1]
        assert model
        for block, slot, values in read_blocks(checkpoint, sources, work):
            if shard_of(block.spec.name, block.number, place.shards) == place.shard:
                model.write(block, slot, values)
        fillings = {s.name: Filling(shard.tables.build(s)) for s in tables if not s.is_dropped}
        for filling in fillings.values():
            undo.callback(filling.discard)
        allowance = _allowance(manifest, place)
        shard.budget.count(-allowance)
        try:
            SavedRows(checkpoint, tables, work).fill(fillings, place, keeps_history=is_lossless)
        finally:
            shard.budget.count(allowance)
        undo.pop_all()
    for spec in tables:
        shard.tables.put(spec, None if spec.is_dropped else fillings[spec.name].table)
    version = own.version if own else manifest.version
    lost = own.lost if own else max(entry.lost for entry in manifest.shards)
    if place.shard == 0:
        shard.job.restore_queues(manifest.shards[0].queues)
    cursors, windows = own.cursors if own else {}, (own or manifest.shards[0]).windows
    shard.job.restore(manifest.job, manifest.policy, version, cursors, lost, windows)
    log.info("restored %s, at version %d", checkpoint.folder.name, version)


def _allowance(manifest: Manifest, place: Place) -> int:
    """Release 0.1.0 kept no stamps, and what filled a shard then must still open on it."""
    rows = sum(sum(table.sizes.values()) for entry in manifest.shards for table in entry.tables)
    return STAMP_BYTES * rows // place.shards * 9 // 8


def export(source: Location, target: Location) -> Checkpoint:
    """`source` is one checkpoint's folder, or a --checkpoint-dir, whose newest is taken.

    Tables dropped since are left out of the latter, as at a restart. The former is exported as it
    was saved, as --restore would restore it.
    """
    if is_checkpoint(source):
        _export(checkpoint := Checkpoint.read(source), [], target)
        return checkpoint

    def use(newer: Checkpoint) -> None:
        _export(newer, DefinitionFiles(source).read(newer.manifest.job), target)

    if not (chosen := CheckpointDir(source).choose(use=use)):
        raise InvalidArgumentError(f"{source} holds no checkpoint")
    return chosen


def _export(checkpoint: Checkpoint, later: Iterable[TableSpec], target: Location) -> None:
    manifest = checkpoint.manifest
    rows = SavedRows(checkpoint, newest([*manifest.table_specs(), *later]).values())
    blocks = read_blocks(checkpoint, range(len(manifest.shards)))
    pieces = ((b.spec.name, b.start, values) for b, slot, values in blocks if slot == WEIGHTS)
    write_model(target, manifest.parameters.values(), pieces, rows.counts(), rows.weights())
