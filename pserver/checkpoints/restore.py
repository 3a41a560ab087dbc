"""Starting a shard from a checkpoint, and exporting a checkpoint's weights."""

import logging
from pathlib import Path

from pserver.checkpoints.dense import open_dense
from pserver.checkpoints.manifest import MANIFEST
from pserver.checkpoints.store import Checkpoint, Store, verified
from pserver.checkpoints.tables import TablesReader, open_tables
from pserver.model import Model, stored_bytes
from pserver.shard import Shard
from pserver_optimizers.weights import prepare
from pserver_proto.errors import ExhaustedError, InvalidArgumentError
from pserver_proto.placement import Place
from pserver_proto.specs import WEIGHTS
from pserver_proto.table_specs import TableSpec, model_shapes
from pserver_proto.tensor_files import TensorFile, create_tensor_file

log = logging.getLogger(__name__)

_EVERYWHERE = Place(0, 1)


def restore(shard: Shard, checkpoint: Checkpoint) -> None:
    manifest, place = checkpoint.manifest, shard.place
    specs = manifest.parameters.values()
    with open_dense(checkpoint) as reader:
        shard.budget.claim(sum(stored_bytes(spec, place) for spec in specs), "the checkpoint")
        for spec in specs:
            prepare(shard.device, spec.dtype, spec.optimizer)
        try:
            shard.adopt(Model(specs, place, shard.device, reader.fill), manifest.job)
        except MemoryError:
            raise ExhaustedError(f"the checkpoint does not fit {shard.device.name}") from None
    own = manifest.shards[place.shard] if len(manifest.shards) == place.shards else None
    steps = manifest.table_steps() | {t.spec: t.steps for t in (own.tables if own else ())}
    with open_tables(checkpoint) as rows:
        for table, count in steps.items():
            _restore_table(shard, table, count, rows)
    version = own.version if own else manifest.version
    lost = own.lost if own else max(entry.lost for entry in manifest.shards)
    with shard.gate.locked() as job:
        job.restore(manifest.policy, version, own.cursors if own else {}, lost)
    log.info("restored %s, at version %d", checkpoint.folder.name, version)


def _restore_table(shard: Shard, spec: TableSpec, steps: int, reader: TablesReader) -> None:
    table = shard.tables.add(shard.tables.build(spec))
    table.steps = steps
    for store, layout in spec.stores.items():
        last_uses = reader.last_uses(spec, store, shard.place) if layout.evicts else None
        table.load(store, reader.chunks(spec, store, shard.place), last_uses)


def export(source: Path, target: Path) -> Checkpoint:
    """`source` is one checkpoint's folder, or a --checkpoint-dir, whose newest is taken."""
    checkpoint = verified(source) if (source / MANIFEST).exists() else Store(source).choose()
    if checkpoint is None:
        raise InvalidArgumentError(f"{source} holds no checkpoint")
    specs = checkpoint.manifest.parameters.values()
    with open_dense(checkpoint) as dense, open_tables(checkpoint) as tables:
        rows = {table: tables.count(table) for table in checkpoint.manifest.table_steps()}
        with create_tensor_file(target, model_shapes(specs, rows)) as file:
            for spec in specs:
                for block in _EVERYWHERE.blocks(spec):
                    file.write(spec.name, block.start, dense.read(block, WEIGHTS))
            for table in rows:
                _export_table(table, tables, file)
    return checkpoint


def _export_table(spec: TableSpec, reader: TablesReader, file: TensorFile) -> None:
    (ids, values), written = spec.file_tensors, 0
    for chunk in reader.chunks(spec, "rows", _EVERYWHERE):
        file.write(ids, written, chunk.ids)
        file.write(values, written * spec.dim, chunk.values[:, 0])
        written += len(chunk.ids)
