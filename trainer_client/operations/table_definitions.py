"""Which tables a job has, and with what settings: listing, declaring, altering and dropping."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from pserver_proto import lane_pb2 as pb
from pserver_proto import model_pb2, release
from pserver_proto.errors import (
    ExhaustedError,
    InvalidArgumentError,
    UnknownNameError,
    unknown_table,
)
from pserver_proto.lanes.payload import NOTHING, Call, Inbox
from pserver_proto.limits import MAX_SHARD_ROWS
from pserver_proto.model.placement import Place
from pserver_proto.model.table_specs import Limits, TableSpec, newest
from trainer_client.cluster.shards import Shards
from trainer_client.cluster.status import read_status
from trainer_client.operations.row_frames import table_message

T = TypeVar("T")


class Listed(NamedTuple):
    spec: TableSpec
    rows: list[int]  # by shard
    is_uneven: bool  # whether some shard lacks this generation


class Definitions:
    """`attempt` is this client's, as an initialiser."""

    def __init__(self, shards: Shards, attempt: Callable[[], int]) -> None:
        self.shards, self.attempt = shards, attempt
        self._known: dict[str, TableSpec] = {}  # also those dropped, or lost in a rollback
        self._doubted: set[str] = set()

    @property
    def shard_count(self) -> int:
        return len(self.shards.links)

    def _ask(self, names: Collection[str] = ()) -> dict[str, Listed]:
        """Of these tables, or of all. The answer may have others too."""
        encodable = [name for name in names if isinstance(name, str) and name.isprintable()]
        only = encodable if len(encodable) == len(names) else ()
        message = pb.Request(list_tables=True, only_tables=only).SerializeToString()
        inboxes = [Inbox() for _ in range(self.shard_count)]
        self.shards.run_as_reader([[Call(message, NOTHING, inbox)] for inbox in inboxes])
        by_shard = [self._parse(pb.TableList.FromString(box.data.tobytes())) for box in inboxes]
        specs = newest(spec for own in by_shard for spec, _ in own.values())
        self._doubted.difference_update(names, specs)
        self._known |= specs
        listed = {}
        for name, spec in specs.items():
            held = [own.get(name, (None, 0)) for own in by_shard]
            is_uneven = any(not own or own.generation < spec.generation for own, _ in held)
            listed[name] = Listed(spec, [rows for _, rows in held], is_uneven)
        return listed

    def _parse(self, listing: pb.TableList) -> dict[str, tuple[TableSpec, int]]:
        held = [(e.current if e.HasField("current") else e.table, e.rows) for e in listing.entries]
        held += [(table, 0) for table in listing.dropped]
        return {table.name: (self._spec_of(table), rows) for table, rows in held}

    def _spec_of(self, message: model_pb2.Table) -> TableSpec:
        """The known object if nothing has changed, since caches compare those at once."""
        known = self._known.get(message.name)
        return known if known and known.message == message else TableSpec.from_proto(message)

    def forget(self, names: Iterable[str]) -> None:
        """Ask for them again before their next use. One that no shard has keeps its settings."""
        self._doubted.update(name for name in names if name in self._known)

    def listed(self) -> list[Listed]:
        """The tables that any shard has just now, in the order of their names."""
        return [table for _, table in sorted(self._ask().items()) if not table.spec.is_dropped]

    def find(self, name: str) -> TableSpec | None:
        try:
            return self.specs([name])[0]
        except UnknownNameError:
            return None

    def was_ever_dropped(self, name: str) -> bool:
        """As far as this client has heard. It asks no shard."""
        spec = self._known.get(name)
        return spec is not None and (spec.is_dropped or spec.created > 0)

    def specs(self, names: Sequence[str]) -> list[TableSpec]:
        """As they were last known."""
        known = self._known
        if doubted := self._doubted and self._doubted.intersection(names):
            self._ask(doubted)
        if unknown := [name for name in names if name not in known or known[name].is_dropped]:
            self._ask(unknown)
            for name in unknown:
                _require_present(name, known.get(name))
        return [known[name] for name in names]

    def using(self, names: Sequence[str], action: Callable[[list[TableSpec]], T]) -> T:
        """Repeats `action` if it was refused because a table has been declared again."""
        specs = self.specs(names)
        try:
            return action(specs)
        except (InvalidArgumentError, UnknownNameError):
            self._ask(names)
            if self.specs(names) == specs:
                raise
        return action(self.specs(names))

    def declare(self, spec: TableSpec) -> None:
        """Shard 0 comes first, so of two clients with different settings one wins everywhere."""
        self.shards.require_rule(spec.optimizer)
        if spec.ttl is not None:
            self.shards.require(release.TABLES_IN_SERVICE, "ttl")
        spec.row_limit(Place(0, self.shard_count))
        # After a rollback, shard 0 may lack what the others have.
        held = None if self.attempt() else self._agreed(spec.name)
        if held and held.is_dropped:
            spec = spec.after(held)
        elif held:
            held.require_declared(spec)
            spec = held
        call = Call(table_message(spec, pb.TableCall.DECLARE, attempt=self.attempt()))
        others = self.shard_count - 1
        self.shards.run_as_reader([[call], *[[]] * others])
        if others:
            self.shards.run_as_reader([[], *[[call]] * others])
        self._known[spec.name] = spec

    def alter(self, name: str, settings: Mapping[str, object]) -> None:
        if fixed := [setting for setting in settings if setting not in Limits._fields]:
            raise InvalidArgumentError(
                f"alter_table changes max_rows, min_count and ttl, but not {fixed[0]}"
            )
        if settings.get("min_count", 1) is None:
            settings = {**settings, "min_count": 1}

        def altered(held: TableSpec) -> TableSpec:
            spec = held.altered(held.limits._replace(**settings))  # type: ignore[arg-type]
            spec.row_limit(Place(0, self.shard_count))
            self.require_room({spec: self._ask([name])[name].rows}, "with these settings")
            return spec

        self._redefine(name, altered, "alter_table")

    def drop(self, name: str) -> None:
        self._redefine(name, TableSpec.dropped, "drop_table")

    def _redefine(self, name: str, change: Callable[[TableSpec], TableSpec], feature: str) -> None:
        """Shard 0 takes only one definition of each generation."""
        self.shards.require(release.TABLES_IN_SERVICE, feature)
        while True:
            spec = change(_require_present(name, self._agreed(name)))
            if self._define(spec, 1) == spec:
                break
        self._define(spec, self.shard_count)
        self._known[name] = spec

    def _agreed(self, name: str) -> TableSpec | None:
        """The definition in force. It completes a change that was cut short."""
        table = self._ask([name]).get(name)
        if table and table.is_uneven and table.spec.generation:
            self._define(table.spec, self.shard_count)
        return table.spec if table else None

    def _define(self, spec: TableSpec, shards: int) -> TableSpec:
        """On so many of the first shards. Returns what shard 0 then has."""
        message, inboxes = (
            table_message(spec, pb.TableCall.DEFINE),
            [Inbox() for _ in range(shards)],
        )
        calls = [[Call(message, NOTHING, inbox)] for inbox in inboxes]
        self.shards.run_as_reader(calls + [[]] * (self.shard_count - shards))
        return TableSpec.from_proto(model_pb2.Table.FromString(inboxes[0].data.tobytes()))

    def require_room(self, rows: Mapping[TableSpec, Sequence[int]], when: str) -> None:
        """Raise unless each shard's memory would hold so many rows in place of the tables' own."""
        for shard in read_status(self.shards)["shards"]:
            if shard["error"]:
                continue  # the next call waits for it
            place, size = Place(shard["index"], self.shard_count), shard["memory_bytes"]
            for spec, counts in rows.items():
                kept = min(counts[place.shard], spec.row_limit(place) or MAX_SHARD_ROWS)
                row_bytes = spec.stores["rows"].row_bytes
                held = shard["table_rows"].get(spec.name, 0) * row_bytes
                size += kept * row_bytes - shard["tables"].get(spec.name, {}).get("bytes", held)
            if size > max(limit := shard["memory_limit_bytes"], shard["memory_bytes"]) and limit:
                raise ExhaustedError(
                    f"{when}, table {', '.join(spec.name for spec in rows)} would take {place} to "
                    f"{size} bytes, of its {limit}; add shards, raise --max-memory, or give "
                    "alter_table a lower max_rows"
                )


def _require_present(name: str, spec: TableSpec | None) -> TableSpec:
    if spec is None or spec.is_dropped:
        raise unknown_table(name, was_dropped=spec is not None)
    return spec
