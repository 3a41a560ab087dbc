"""What a shard says about its own software, so that clients of any release can use it."""

from pserver_proto.errors import StateError
from pserver_proto.status_pb2 import Release

VERSION = "0.2.0"

# The rules that release 0.1.0 lacks, by the names of their classes.
RULE_CAPABILITIES = {
    "DelayedNesterov": "delayed_nesterov",
    "NAdam": "nadam",
    "RAdam": "radam",
    "Adamax": "adamax",
    "Lion": "lion",
}
INT8 = "int8"
TWO_PHASE = "two_phase"
MASKED_WRITES = "masked_writes"
WRITE_COUNTS = "write_counts"
TASKS = "tasks"
TABLES_IN_SERVICE = "tables_in_service"
BACKUPS = "backups"
RESIZING = "resizing"
RDMA = "rdma"

THIS_RELEASE = Release(
    version=VERSION,
    capabilities=[
        *RULE_CAPABILITIES.values(),
        *(INT8, TWO_PHASE, MASKED_WRITES, WRITE_COUNTS, TASKS, TABLES_IN_SERVICE),
        *(BACKUPS, RESIZING, RDMA),
    ],
    lane_version=1,
)
_FIRST_RELEASE = Release(version="0.1.0", lane_version=1)


def release_of(stated: Release) -> Release:
    """A shard that states no release is the first one, 0.1.0."""
    return stated if stated.version else _FIRST_RELEASE


def require_capability(stated: Release, capability: str, *, shard: object, feature: str) -> None:
    """`feature` is what the user asked for, in the words of the API."""
    release = release_of(stated)
    if capability not in release.capabilities:
        raise StateError(
            f'{feature} needs the capability "{capability}", which {shard} lacks: it runs pserver '
            f"{release.version}. Upgrade the shards to {VERSION}, or do without {feature}"
        )
