"""The files that make alter_table and drop_table outlast a rollback: one for each such table."""

import hashlib
import json

from pserver.checkpoints.files import storage_errors
from pserver.checkpoints.manifest import MALFORMED, table_from_json, table_to_json
from pserver_proto.errors import PServerError
from pserver_proto.files.locations import Location, list_files, write_small
from pserver_proto.model.table_specs import TableSpec


class DefinitionFiles:
    """Shard 0 writes them, and every shard reads them when it restores."""

    def __init__(self, root: Location) -> None:
        self._folder = root / "tables"

    def write(self, job: str, spec: TableSpec) -> None:
        path = self._folder / f"{hashlib.sha256(spec.name.encode()).hexdigest()[:32]}.json"
        with storage_errors(f"table {spec.name} is as it was, since the change cannot be recorded"):
            write_small(path, json.dumps({"job": job, "table": table_to_json(spec)}).encode())

    def _paths(self) -> list[Location]:
        return [self._folder / n for n in sorted(list_files(self._folder)) if n.endswith(".json")]

    def read(self, job: str) -> list[TableSpec]:
        specs = []
        for path in self._paths():
            try:
                if (record := json.loads(path.read_bytes()))["job"] == job:
                    specs.append(table_from_json(record["table"]))
            except MALFORMED:
                raise PServerError(
                    f"{path} is damaged. Remove it, and then repeat any alter_table or drop_table "
                    "that came after the checkpoint"
                ) from None
        return specs

    def clear(self) -> None:
        for path in self._paths():
            path.unlink(missing_ok=True)
