import secrets

import pytest

from pserver.launch.processes import ProcessGroup
from pserver_proto.files.locations import parse_location
from tests.support.s3_server import BUCKET, S3Server


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    group = ProcessGroup()
    try:
        server = S3Server(group, tmp_path_factory.mktemp("s3")).start()
        with pytest.MonkeyPatch.context() as patch:
            for name, value in server.variables.items():
                patch.setenv(name, value)
            yield server
    finally:
        group.kill()


@pytest.fixture
def store(s3):
    return parse_location(f"s3://{BUCKET}/{secrets.token_hex(4)}/job")


@pytest.fixture(params=["disk", pytest.param("s3", marks=[pytest.mark.s3, pytest.mark.extended])])
def root(request, tmp_path):
    """A --checkpoint-dir."""
    return tmp_path / "saved" if request.param == "disk" else request.getfixturevalue("store")
