"""What a checkpoint folder or a model file holds, as plain data. It needs no cluster."""

import time
from collections.abc import Iterable
from typing import Any

from pserver.checkpoints.directory import CheckpointDir, is_checkpoint
from pserver.checkpoints.files import Checkpoint
from pserver.checkpoints.folders import NUMBERED
from pserver.checkpoints.manifest import MANIFEST, DamagedError, FileRecord
from pserver.checkpoints.saved_rows import SavedRows
from pserver_proto.errors import InvalidArgumentError
from pserver_proto.files.locations import Location, bytes_moved, identity_of, modified, size_of
from pserver_proto.files.model_files import table_of, table_tensors
from pserver_proto.files.tensor_files import read_header
from pserver_proto.model.table_specs import newest
from pserver_proto.model.tensors import DType
from pserver_proto.progress import Work, showing


def inspect(path: Location, *, verifies: bool) -> dict[str, Any]:
    """Sizes are always checked. With `verifies`, so are the checksums."""
    if path.is_file() and path.name != MANIFEST:
        model = _model(path)
        return {"path": str(path), "model": model, "damaged": model.pop("damaged")}
    path = path.parent if path.name == MANIFEST else path
    if not path.is_dir():
        raise InvalidArgumentError(f"{path} does not exist")
    if is_checkpoint(path) or NUMBERED.fullmatch(path.name):
        folders = [path]
    elif not (folders := [path / item.folder for item in CheckpointDir(path).listed()]):
        raise InvalidArgumentError(f"{path} holds no checkpoint")
    reports, checks = [], []
    for folder in folders:
        name = match["name"] if (match := NUMBERED.fullmatch(folder.name)) else None
        reports.append(report := {"folder": folder.name, "name": name, "damaged": list[str]()})
        try:
            checkpoint = Checkpoint.read(folder)
        except DamagedError as error:
            report["damaged"] = [str(error)]
        else:
            report |= _checkpoint(checkpoint)
            checks.append((checkpoint, report))
    _check(checks, verifies=verifies)
    damaged = [*dict.fromkeys(problem for report in reports for problem in report["damaged"] or ())]
    return {"path": str(path), "checkpoints": reports, "damaged": damaged}


def _checkpoint(checkpoint: Checkpoint) -> dict[str, Any]:
    manifest = checkpoint.manifest
    rows = SavedRows(checkpoint, newest(manifest.table_specs()).values()).counts()
    written = manifest.time or modified(checkpoint.folder / MANIFEST)
    return {
        "format": manifest.format,
        "age_seconds": max(0, time.time() - written),
        "version": manifest.version,
        "mode": manifest.policy.mode,
        "shards": len(manifest.shards),
        "bytes": sum(record.bytes for record in manifest.files()),
        "parameters": _parameters((s.name, s.dtype, s.shape) for s in manifest.parameters.values()),
        "tables": {spec.name: {"rows": count, "dim": spec.dim} for spec, count in rows.items()},
    }


def _parameters(kinds: Iterable[tuple[str, DType, tuple[int, ...]]]) -> dict[str, Any]:
    return {name: {"dtype": dtype.name, "shape": [*shape]} for name, dtype, shape in kinds}


def _check(checks: list[tuple[Checkpoint, dict[str, Any]]], *, verifies: bool) -> None:
    """A file that checkpoints share is read once, unless it is damaged."""

    def identity(checkpoint: Checkpoint, record: FileRecord) -> object:
        return record, identity_of(checkpoint.path(record))

    work, files = Work(), [(c, r, report) for c, report in checks for r in c.manifest.files()]
    unread = {identity(c, r): bytes_moved(c.folder, r.bytes) for c, r, _ in files}
    work.begin(sum(unread.values()))
    with showing("verifying", work.read):
        for checkpoint, record, report in files:
            try:
                checkpoint.require_files([record])
                if verifies and (key := identity(checkpoint, record)) in unread:
                    checkpoint.verify([record], work)
                    del unread[key]
            except DamagedError as error:
                report["damaged"].append(str(error))


def _model(path: Location) -> dict[str, Any]:
    """A model file has no checksum, so only its header and its length can be checked."""
    size = size_of(path)
    report = {"age_seconds": max(0, time.time() - modified(path)), "bytes": size}
    try:
        entries = read_header(path, size).entries
    except InvalidArgumentError as error:
        return report | {"damaged": [str(error)]}
    tables, parameters = {}, []
    for name, (dtype, shape, _) in entries.items():
        table = table_of(name, entries)
        if table is None or len(values := entries[table_tensors(table)[1]].shape) != 2:
            parameters.append((name, dtype, shape))
        else:
            tables[table] = {"rows": values[0], "dim": values[1]}
    return report | {"parameters": _parameters(parameters), "tables": tables, "damaged": []}
