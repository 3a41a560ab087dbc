import importlib.metadata

import pytest

from pserver_proto.errors import StateError
from pserver_proto.release import THIS_RELEASE, VERSION, release_of, require_capability
from pserver_proto.service_pb2 import ShardInfo
from tests.support.daemons import command


def test_the_command_the_package_and_each_shard_state_one_release(start_cluster, connect):
    assert command("--version").stdout == f"pserver {importlib.metadata.version('pserver')}\n"
    ps = connect(start_cluster(1))
    (info,) = ps._shards.describe(ps._shards.deadline())
    assert info.release == THIS_RELEASE
    assert ps.status()["shards"][0]["release"] == {
        "version": VERSION,
        "capabilities": list(THIS_RELEASE.capabilities),
        "lane_version": 1,
    }


def test_a_shard_that_states_nothing_is_the_first_release():
    release = release_of(ShardInfo().release)
    assert (release.version, list(release.capabilities), release.lane_version) == ("0.1.0", [], 1)


def test_a_missing_capability_is_named():
    for capability in THIS_RELEASE.capabilities:
        require_capability(THIS_RELEASE, capability, shard="shard 1", feature="this")
        with pytest.raises(StateError, match=f'"{capability}", which shard 1 lacks.* 0.1.0'):
            require_capability(ShardInfo().release, capability, shard="shard 1", feature="this")
