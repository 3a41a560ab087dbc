"""Starting a shard from a checkpoint, and exporting a checkpoint's weights."""

import logging
from pathlib import Path

from pserver.checkpoints.dense import open_dense
from pserver.checkpoints.manifest import MANIFEST
from pserver.checkpoints.store import Checkpoint, Store, verified
from pserver.model import Model, stored_bytes
from pserver.shard import Shard
from pserver_optimizers.weights import prepare
from pserver_proto.errors import ExhaustedError, InvalidArgumentError
from pserver_proto.placement import Place
from pserver_proto.specs import WEIGHTS
from pserver_proto.tensor_files import create_tensor_file

log = logging.getLogger(__name__)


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
    version = own.version if own else manifest.version
    with shard.gate.locked() as job:
        job.restore(manifest.policy, version, own.cursors if own else {})
    log.info("restored %s, at version %d", checkpoint.folder.name, version)


def export(source: Path, target: Path) -> Checkpoint:
    """`source` is one checkpoint's folder, or a --checkpoint-dir, whose newest is taken."""
    checkpoint = verified(source) if (source / MANIFEST).exists() else Store(source).choose()
    if checkpoint is None:
        raise InvalidArgumentError(f"{source} holds no checkpoint")
    specs = checkpoint.manifest.parameters.values()
    shapes = {spec.name: (spec.dtype, spec.shape) for spec in specs}
    with open_dense(checkpoint) as reader, create_tensor_file(target, shapes) as file:
        for spec in specs:
            for block in Place(0, 1).blocks(spec):
                file.write(spec.name, block.start, reader.read(block, WEIGHTS))
    return checkpoint
