"""The file that makes a checkpoint complete, and says what belongs to it."""

import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple, Self

from google.protobuf import json_format
from google.protobuf.message import Message

from pserver.checkpoints.queues import as_count, queues_from_json, queues_to_json
from pserver.logic.members import Cursor
from pserver.logic.queues import NO_QUEUES, SavedQueues
from pserver.logic.round import Windows
from pserver_proto import model_pb2
from pserver_proto.errors import PServerError, StateError
from pserver_proto.files.locations import Location, is_lasting
from pserver_proto.model.specs import ParameterSpec, Policy, in_order
from pserver_proto.model.table_specs import Layout, TableSpec

FORMAT = 2
MANIFEST = "manifest.json"
_PLAIN_FILE_NAME = re.compile(r"[\w-][\w.-]*", re.ASCII)


class DamagedError(PServerError):
    """A checkpoint cannot be used. `file` is set if only reading that data file shows it."""

    def __init__(self, message: str, file: str = "") -> None:
        super().__init__(message)
        self.file = file


class DivergedError(StateError):
    def __init__(self, what: str) -> None:
        super().__init__(
            f"{what} has NaN or infinity, which must not displace the last good checkpoint; "
            "restart the shards to go back to that one"
        )


@dataclass(frozen=True)
class FileRecord:
    """It has one checksum: `sha256` in format 1, and `xxh3` since."""

    name: str
    bytes: int
    sha256: str = ""
    xxh3: str = ""
    folder: str = field(default="", compare=False)  # beside the checkpoint's own, if it is there

    def __post_init__(self) -> None:
        as_count(self.bytes)
        for name in [self.name, *filter(None, [self.folder])]:
            if not _PLAIN_FILE_NAME.fullmatch(name):
                raise ValueError(f"{name!r} is not a plain file name")
        if not all(isinstance(text, str) for text in (self.sha256, self.xxh3, self.folder)):
            raise ValueError(f"the record of {self.name} is malformed")


Chain = tuple[FileRecord, ...]
"""A whole file, and then those with its later changes."""


def _chain_to_json(chain: Chain) -> Any:
    records = [{key: value for key, value in asdict(r).items() if value != ""} for r in chain]
    return records[0] if chain[0].sha256 else records


def _chain_from_json(fields: Any) -> Chain:
    records = fields if isinstance(fields, list) and fields else [fields]
    return tuple(FileRecord(**record) for record in records)


class Lineage(NamedTuple):
    """A table's SavedHistory, with only the number of its logged removals."""

    ends: dict[int, int]
    removals: int
    logged: int

    @property
    def stamp(self) -> int:
        return [*self.ends.values()][-1]

    def to_json(self) -> dict[str, Any]:
        return self._asdict() | {"ends": [*self.ends.items()]}

    @classmethod
    def from_json(cls, fields: Any) -> Self:
        ends = {as_count(history): as_count(stamp) for history, stamp in fields["ends"]}
        lineage = cls(ends, as_count(fields["removals"]), as_count(fields["logged"]))
        if not ends or lineage.logged > lineage.removals:
            raise ValueError("a table's history is impossible")
        return lineage


class TableEntry(NamedTuple):
    """One shard's part of a table: its count of updates, and the number of ids in each store."""

    spec: TableSpec
    steps: int
    sizes: dict[str, int]
    states: tuple[str, ...]  # that follow each row's weights
    lineage: Lineage | None
    first: int = 0  # the position in its shard's chain of the file that has all of it

    @classmethod
    def in_format_1(cls, spec: TableSpec, steps: int, sizes: dict[str, int]) -> Self:
        return cls(spec, steps, sizes, spec.optimizer.state_names if spec.optimizer else (), None)

    @property
    def layouts(self) -> dict[str, Layout]:
        return self.spec.stores | {"rows": self.spec.stores["rows"]._replace(states=self.states)}

    def to_json(self) -> dict[str, Any]:
        fields = {"table": table_to_json(self.spec), "steps": self.steps, "sizes": self.sizes}
        if self.lineage:
            fields |= {
                "states": self.states,
                "history": self.lineage.to_json(),
                "first": self.first,
            }
        return fields

    @classmethod
    def from_json(cls, fields: Any) -> Self:
        spec = table_from_json(fields["table"])
        sizes = {store: as_count(fields["sizes"][store]) for store in spec.stores}
        entry = cls.in_format_1(spec, as_count(fields["steps"]), sizes)
        if "history" not in fields:
            return entry
        states = tuple(fields["states"])
        if not {*spec.stores["rows"].states} <= {*states} <= {*entry.states}:
            raise ValueError(f"table {spec.name} cannot have the state {states}")
        lineage, first = Lineage.from_json(fields["history"]), as_count(fields["first"])
        return entry._replace(states=states, lineage=lineage, first=first)


@dataclass(frozen=True)
class ShardEntry:
    """One shard's part of a checkpoint."""

    boot: str
    version: int
    lost: int  # in rollbacks before this checkpoint
    cursors: dict[str, Cursor]
    dense: Chain
    tables: tuple[TableEntry, ...] = ()
    rows: Chain = ()  # the files of its tables
    windows: Windows = field(default=Windows())
    queues: SavedQueues = NO_QUEUES  # only shard 0 has any
    dropped: tuple[TableSpec, ...] = ()
    uptime: float = 0.0

    def is_copy_of(self, other: "ShardEntry") -> bool:
        """Release 0.1.0 may have passed it on, with only the fields that it knows."""
        own, theirs = ((e.boot, e.version, e.dense, e.rows, e.queues) for e in (self, other))
        return own == theirs

    def to_json(self) -> dict[str, Any]:
        fields = {
            "boot": self.boot,
            "version": self.version,
            "lost": self.lost,
            "cursors": self.cursors,
            "dense": _chain_to_json(self.dense),
        }
        if self.rows:
            tables, rows = [table.to_json() for table in self.tables], _chain_to_json(self.rows)
            fields |= {"tables": tables, "rows": rows, "uptime": self.uptime}
        if self.dropped:
            fields["dropped"] = [*map(table_to_json, self.dropped)]
        if self.windows.rounds:
            fields["windows"] = self.windows
        if self.queues != NO_QUEUES:
            fields["queues"] = queues_to_json(self.queues)
        return fields

    @classmethod
    def from_json(cls, fields: Any) -> Self:
        cursors = {
            trainer: Cursor(as_count(round), rest if rest is None else list(rest))
            for trainer, (round, rest) in fields["cursors"].items()
        }
        tables = tuple(map(TableEntry.from_json, fields.get("tables", ())))
        dense = _chain_from_json(fields["dense"])
        rows = _chain_from_json(fields["rows"]) if tables else ()
        if any(table.first >= len(rows) for table in tables):
            raise ValueError("a table's first file is not listed")
        version, lost = as_count(fields["version"]), as_count(fields["lost"])
        queues = queues_from_json(fields["queues"]) if "queues" in fields else NO_QUEUES
        windows = Windows(*map(as_count, fields.get("windows", ())))
        dropped = tuple(map(table_from_json, fields.get("dropped", ())))
        rest = windows, queues, dropped, _as_seconds(fields.get("uptime", 0))
        return cls(fields["boot"], version, lost, cursors, dense, tables, rows, *rest)


@dataclass(frozen=True)
class Manifest:
    job: str
    policy: Policy
    final: bool  # taken because a shard was shutting down
    parameters: dict[str, ParameterSpec]
    shards: list[ShardEntry]
    format: int = field(default=FORMAT, compare=False)
    time: float = 0.0  # since 1970, or 0 if that is not known

    @property
    def version(self) -> int:
        return max(entry.version for entry in self.shards)

    def files(self) -> list[FileRecord]:
        return [record for entry in self.shards for record in (*entry.dense, *entry.rows)]

    def placed(self, folders: Mapping[str, str]) -> Self:
        """With the files of these names in other folders."""

        def place(chain: Chain) -> Chain:
            return tuple(replace(record, folder=folders.get(record.name, "")) for record in chain)

        shards = [replace(e, dense=place(e.dense), rows=place(e.rows)) for e in self.shards]
        return replace(self, shards=shards)

    def table_specs(self) -> list[TableSpec]:
        """Those of all shards, with the dropped ones. `newest` says which are in force."""
        held = [table.spec for entry in self.shards for table in entry.tables]
        return [*held, *(spec for entry in self.shards for spec in entry.dropped)]

    def to_json(self) -> dict[str, Any]:
        return {
            "job": self.job,
            "policy": asdict(self.policy),
            "final": self.final,
            "time": self.time,
            "parameters": [_as_json(spec.to_proto()) for spec in self.parameters.values()],
            "shards": [entry.to_json() for entry in self.shards],
        }

    @classmethod
    def from_json(cls, fields: Any) -> Self:
        parameters = in_order(
            ParameterSpec.from_proto(json_format.ParseDict(parameter, model_pb2.Parameter()))
            for parameter in fields["parameters"]
        )
        shards = [ShardEntry.from_json(entry) for entry in fields["shards"]]
        if not shards or not isinstance(fields["job"], str):
            raise ValueError("it names no job or no shard")
        specs: dict[tuple[str, int], TableSpec] = {}
        for spec in (table.spec for entry in shards for table in entry.tables):
            specs.setdefault((spec.name, spec.created), spec).require_same_rows(spec)
        policy, written = Policy(**fields["policy"]), _as_seconds(fields.get("time", 0))
        return cls(fields["job"], policy, fields["final"], parameters, shards, time=written)

    def encode(self) -> bytes:
        body = self.to_json()
        document = {"format": self.format, "sha256": checksum(body), "checkpoint": body}
        return json.dumps(document, indent=1).encode()

    @classmethod
    def read(cls, folder: Location) -> Self:
        path = folder / MANIFEST
        try:
            document = json.loads(path.read_bytes())
            if "withdrawn" in document:
                raise ValueError("its checkpoint was removed, or never finished")
            if (format := document["format"]) not in range(1, FORMAT + 1):
                raise ValueError(
                    f"it has format {format!r}, and this pserver reads formats 1 to {FORMAT}"
                )
            if document["sha256"] != checksum(document["checkpoint"]):
                raise ValueError("it does not match its checksum")
            return replace(cls.from_json(document["checkpoint"]), format=format)
        except OSError as error:
            if not is_lasting(error):
                raise
            raise DamagedError(f"{path} cannot be read: {error.strerror}") from None
        except MALFORMED as error:
            reason = error if isinstance(error, ValueError) else repr(error)
            raise DamagedError(f"{path} is not a usable manifest: {reason}") from None


MALFORMED = (
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
    RecursionError,
    OverflowError,
    SystemError,  # protobuf's, for a lone surrogate
    json_format.ParseError,
)


def _as_seconds(value: Any) -> float:
    if not 0 <= value < 1e12:
        raise ValueError(f"{value!r} is not a time")
    return float(value)


def checksum(body: Any) -> str:
    canonical = json.dumps(body, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(canonical.encode()).hexdigest()


def table_to_json(spec: TableSpec) -> dict[str, Any]:
    return _as_json(spec.message)


def table_from_json(fields: Any) -> TableSpec:
    return TableSpec.from_proto(json_format.ParseDict(fields, model_pb2.Table()))


def _as_json(message: Message) -> dict[str, Any]:
    return json_format.MessageToDict(message, preserving_proto_field_name=True)
