"""Whether a job's new shards have room for it. Rows are taken to hash evenly."""

from collections.abc import Collection, Mapping, Sequence

from pserver.storage.model import stored_bytes
from pserver_proto.errors import ExhaustedError
from pserver_proto.model.placement import Place
from pserver_proto.model.specs import ParameterSpec
from pserver_proto.model.table_specs import TableSpec
from pserver_proto.resize_pb2 import Survey


def require_room(
    surveys: Sequence[Survey],
    before: int,
    after: int,
    parameters: Collection[ParameterSpec],
    tables: Mapping[str, TableSpec],
) -> None:
    """`surveys` are by index, and `before` and `after` are numbers of shards."""
    for index, survey in enumerate(surveys[:after]):
        place = Place(index, after)
        for table in tables.values():
            if not table.is_dropped:
                table.row_limit(place)
        rows = {
            source: _share(Place(source, before), place) * sum(surveys[source].table_bytes.values())
            for source in place.row_sources(before)
        }
        dense = sum(stored_bytes(spec, place) for spec in parameters)
        if (size := dense + int(sum(rows.values()))) > survey.memory_limit_bytes:
            raise ExhaustedError(
                f"{place} would hold {size} bytes, of its {survey.memory_limit_bytes}; choose more "
                "shards, or raise --max-memory"
            )
        if (peak := survey.memory_bytes + size - int(rows.get(index, 0))) > survey.machine_bytes:
            raise ExhaustedError(
                f"{place} would hold {peak} bytes until the resize commits, and its machine has "
                f"{survey.machine_bytes}; resize in smaller steps, or give it more memory"
            )


def _share(source: Place, target: Place) -> float:
    """Of the source's range of hashes, the part that is in the target's."""
    start = max(source.shard / source.shards, target.shard / target.shards)
    end = min((source.shard + 1) / source.shards, (target.shard + 1) / target.shards)
    return (end - start) * source.shards
