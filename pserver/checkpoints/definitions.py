"""The files that make alter_table and drop_table outlast a rollback: one for each such table."""

import hashlib
import json
import shutil
from contextlib import suppress
from pathlib import Path

from pserver.checkpoints.manifest import MALFORMED, DamagedError, table_from_json, table_to_json
from pserver.checkpoints.participant import disk_errors
from pserver_proto.files.tensor_files import replace_durably, sync_folder
from pserver_proto.model.table_specs import TableSpec


class DefinitionFiles:
    """Shard 0 writes them, and every shard reads them when it restores."""

    def __init__(self, root: Path) -> None:
        self._folder = root / "tables"

    def write(self, job: str, spec: TableSpec) -> None:
        path = self._folder / f"{hashlib.sha256(spec.name.encode()).hexdigest()[:32]}.json"
        with disk_errors(f"table {spec.name} is as it was, since the change cannot be recorded"):
            with suppress(FileExistsError):
                self._folder.mkdir()
                sync_folder(self._folder.parent)
            with replace_durably(path) as file:
                file.write(json.dumps({"job": job, "table": table_to_json(spec)}).encode())

    def read(self, job: str) -> list[TableSpec]:
        specs = []
        for path in sorted(self._folder.glob("*.json")):
            try:
                if (record := json.loads(path.read_bytes()))["job"] == job:
                    specs.append(table_from_json(record["table"]))
            except MALFORMED:
                raise DamagedError(
                    f"{path} is damaged. Remove it, and then repeat any alter_table or drop_table "
                    "that came after the checkpoint"
                ) from None
        return specs

    def clear(self) -> None:
        with suppress(FileNotFoundError):
            shutil.rmtree(self._folder)
