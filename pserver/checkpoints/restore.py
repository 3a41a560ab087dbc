"""Starting a shard from a checkpoint, and exporting a checkpoint's weights."""

import logging
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path

from pserver.checkpoints.definitions import DefinitionFiles
from pserver.checkpoints.dense import DenseReader
from pserver.checkpoints.directory import Checkpoint, CheckpointDir, verified
from pserver.checkpoints.manifest import MANIFEST
from pserver.checkpoints.markers import Marker, had_early_rows
from pserver.checkpoints.tables import TablesReader
from pserver.shard.shard import Shard
from pserver_proto.errors import InvalidArgumentError
from pserver_proto.files.model_files import write_model
from pserver_proto.model.placement import Place
from pserver_proto.model.specs import WEIGHTS
from pserver_proto.model.table_specs import STAMP_BYTES, TableSpec, newest

log = logging.getLogger(__name__)

_EVERYWHERE = Place(0, 1)


def start_from(
    directory: CheckpointDir, name: str | None, shard: Shard, stack: ExitStack
) -> Marker:
    """Take this shard's place in the folder, and restore the checkpoint `name`, or the newest."""
    marker, definitions = Marker(directory.root, shard, stack), DefinitionFiles(directory.root)
    try:
        marker.require_no_conflict()
        directory.take_over(shard.place.shard, shard.boot_id)
        directory.sweep(shard.place.shard, shard.boot_id)
        checkpoint = directory.choose(name)
        unsaved, latest = marker.predecessors(), directory.newest()
        has_skipped = not name and checkpoint and latest and checkpoint.folder.name != latest[0]
        if checkpoint:
            later = [] if name else definitions.read(checkpoint.manifest.job)
            restore(shard, checkpoint, later, is_lossless=not (name or unsaved or has_skipped))
            if name and shard.place.shard == 0:
                definitions.clear()
                directory.make_newest(checkpoint)
    except BaseException:
        marker.remove()
        raise
    record_definitions(directory, shard)
    if unsaved or has_skipped:
        log.warning("no usable checkpoint has this shard's latest changes, so any are lost")
        if checkpoint:
            shard.note_loss(shard.job.report().lost)
            with suppress(OSError):  # a full disk must not stop a restart
                directory.note_rollback(checkpoint)
    if not checkpoint:
        shard.on_early_rows = marker.note_early_rows
        if any(map(had_early_rows, unsaved)):
            marker.note_early_rows()
            shard.warn_of_early_rows("it restarted")
    for path in unsaved:  # this daemon's marker now stands for them
        path.unlink(missing_ok=True)
    return marker


def go_on_in(directory: CheckpointDir, shard: Shard, stack: ExitStack) -> Marker:
    """`start_from` after a takeover, which restores nothing and has lost nothing."""
    marker = Marker(directory.root, shard, stack)
    directory.take_over(shard.place.shard, shard.boot_id)
    shard.on_early_rows, earlier = marker.note_early_rows, marker.predecessors()
    if any(map(had_early_rows, earlier)):
        marker.note_early_rows()
    for path in earlier:
        path.unlink(missing_ok=True)
    return marker


def record_definitions(directory: CheckpointDir, shard: Shard) -> None:
    if shard.place.shard == 0:
        files = DefinitionFiles(directory.root)
        shard.definitions.record = lambda spec: files.write(shard.job.id, spec)


def restore(
    shard: Shard,
    checkpoint: Checkpoint,
    later: Iterable[TableSpec] = (),
    *,
    is_lossless: bool = False,
) -> None:
    """`later` are definitions of tables that may be newer than the checkpoint's."""
    manifest, place = checkpoint.manifest, shard.place
    with ExitStack() as files:
        reader = DenseReader(checkpoint, files)
        shard.adopt(manifest.parameters.values(), reader.fill, "the checkpoint")
    own = manifest.shards[place.shard] if len(manifest.shards) == place.shards else None
    _restore_tables(shard, checkpoint, later, is_lossless=is_lossless)
    version = own.version if own else manifest.version
    lost = own.lost if own else max(entry.lost for entry in manifest.shards)
    if place.shard == 0:
        shard.job.restore_queues(manifest.shards[0].queues)
    cursors, windows = own.cursors if own else {}, (own or manifest.shards[0]).windows
    shard.job.restore(manifest.job, manifest.policy, version, cursors, lost, windows)
    log.info("restored %s, at version %d", checkpoint.folder.name, version)


def _restore_tables(
    shard: Shard, checkpoint: Checkpoint, later: Iterable[TableSpec], *, is_lossless: bool
) -> None:
    tables = newest([*checkpoint.manifest.table_specs(), *later]).values()
    with ExitStack() as files:
        reader = TablesReader(checkpoint, files)
        # Release 0.1.0 kept no stamps, and what filled a shard then must still open on it.
        entries = [table for entry in checkpoint.manifest.shards for table in entry.tables]
        saved_rows = sum(sum(entry.sizes.values()) for entry in entries)
        allowance = STAMP_BYTES * saved_rows // shard.place.shards * 9 // 8
        shard.budget.count(-allowance)
        for spec in tables:
            table = None if spec.is_dropped else shard.tables.build(spec)
            shard.tables.put(spec, table)
            if table:
                reader.fill(table, keeps_history=is_lossless)
        shard.budget.count(allowance)


def export(source: Path, target: Path) -> Checkpoint:
    """`source` is one checkpoint's folder, or a --checkpoint-dir, whose newest is taken.

    Tables dropped since are left out of the latter, as at a restart. The former is exported as it
    was saved, as --restore would restore it.
    """
    is_checkpoint = (source / MANIFEST).exists()
    checkpoint = verified(source) if is_checkpoint else CheckpointDir(source).choose()
    if checkpoint is None:
        raise InvalidArgumentError(f"{source} holds no checkpoint")
    specs = checkpoint.manifest.parameters.values()
    with ExitStack() as files:
        dense, tables = DenseReader(checkpoint, files), TablesReader(checkpoint, files)
        later = [] if is_checkpoint else DefinitionFiles(source).read(checkpoint.manifest.job)
        held = newest([*checkpoint.manifest.table_specs(), *later]).values()
        rows = {table: tables.count(table) for table in held if not table.is_dropped}
        blocks = (block for spec in specs for block in _EVERYWHERE.blocks(spec))
        pieces = ((block.spec.name, block.start, dense.read(block, WEIGHTS)) for block in blocks)
        write_model(target, specs, pieces, rows, tables.weights)
    return checkpoint
