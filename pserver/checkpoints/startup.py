"""A shard's first steps in the checkpoint folder: fencing, restoring, and noting any loss."""

import logging
from contextlib import ExitStack, suppress

from pserver.checkpoints.damage import DamageNotes
from pserver.checkpoints.definitions import DefinitionFiles
from pserver.checkpoints.directory import CheckpointDir
from pserver.checkpoints.files import Checkpoint
from pserver.checkpoints.markers import Marker, had_early_rows
from pserver.checkpoints.restore import restore
from pserver.shard.shard import Shard

log = logging.getLogger(__name__)


def start_from(
    directory: CheckpointDir, name: str | None, shard: Shard, notes: DamageNotes, stack: ExitStack
) -> Marker:
    """Take this shard's place in the folder, and restore the checkpoint `name`, or the newest."""
    marker, definitions = Marker(directory.root, shard, stack), DefinitionFiles(directory.root)

    def has_skipped(checkpoint: Checkpoint) -> bool:
        return not name and checkpoint.folder.name not in latest

    def use(checkpoint: Checkpoint) -> None:
        later = [] if name else definitions.read(checkpoint.manifest.job)
        is_lossless = not (name or unsaved or has_skipped(checkpoint))
        restore(shard, checkpoint, later, is_lossless=is_lossless)

    try:
        marker.require_no_conflict()
        directory.take_over(shard.place.shard, shard.boot_id)
        directory.sweep(shard.place.shard, shard.boot_id)
        unsaved = marker.predecessors(of_any_size=True)
        latest = [item.folder for item in directory.listed()[:1]]
        checkpoint = directory.choose(name, notes.heeding(use))
        if checkpoint and name and shard.place.shard == 0:
            definitions.clear()
            directory.make_newest(checkpoint)
    except BaseException:
        marker.remove()
        raise
    record_definitions(directory, shard)
    if unsaved or (checkpoint and has_skipped(checkpoint)):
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
    """`start_from` after a takeover or a resize, which restores nothing and has lost nothing."""
    marker = Marker(directory.root, shard, stack)
    directory.take_over(shard.place.shard, shard.boot_id)
    shard.on_early_rows, earlier = marker.note_early_rows, marker.predecessors(of_any_size=False)
    if any(map(had_early_rows, earlier)):
        marker.note_early_rows()
    for path in earlier:
        path.unlink(missing_ok=True)
    return marker


def record_definitions(directory: CheckpointDir, shard: Shard) -> None:
    if shard.place.shard == 0:
        files = DefinitionFiles(directory.root)
        shard.definitions.record = lambda spec: files.write(shard.job.id, spec)
