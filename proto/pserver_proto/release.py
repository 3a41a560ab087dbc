"""What a shard says about its own software, so that clients of any release can use it."""

from pserver_proto.status_pb2 import Release

VERSION = "0.2.0"

THIS_RELEASE = Release(version=VERSION, capabilities=[], lane_version=1)
_FIRST_RELEASE = Release(version="0.1.0", lane_version=1)


def release_of(stated: Release) -> Release:
    """A shard that states no release is the first one, 0.1.0."""
    return stated if stated.version else _FIRST_RELEASE
