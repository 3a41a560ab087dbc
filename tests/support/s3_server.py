"""A real S3 server for tests: SeaweedFS, fetched from conda-forge into .tools/ if need be.

Run it only where there is no network but loopback, since AWS libraries may look for a cloud.
"""

import functools
import json
import os
import shutil
import sys
from contextlib import suppress

from tests.support import conda
from tests.support.harness import reserve_port, wait_for
from tests.support.loopback import has_only_loopback
from tests.support.tools import TOOLS, fetch, missing

BUCKET = "bucket"
_KEY, _SECRET = "tester", "not-a-secret"


def _from_conda_forge(folder):
    conda.create(folder, "seaweedfs>=4.18", timeout=170)  # its first with atomic conditions


@functools.cache
def _program():
    return shutil.which("weed") or fetch("weed", TOOLS / "seaweedfs", [_from_conda_forge])


def program():
    return _program() or missing("SeaweedFS is not installed, and conda could not fetch it")


class S3Server:
    """`variables` lead AWS libraries to it."""

    def __init__(self, group, folder):
        assert has_only_loopback()
        self._group, self.output = group, []
        parts = "master", "volume", "filer", "s3"
        ports = {f"{part}.port{kind}": reserve_port() for part in parts for kind in ("", ".grpc")}
        user = {"name": _KEY, "credentials": [{"accessKey": _KEY, "secretKey": _SECRET}]}
        (users := folder / "users.json").write_text(
            json.dumps({"identities": [user | {"actions": ["Admin"]}]})
        )
        flags = ports | {
            "dir": folder,
            "ip": "127.0.0.1",
            "master.peers": "none",
            "master.telemetry": "false",
            "master.volumeSizeLimitMB": 1024,
            "volume.max": 50,
            "volume.minFreeSpace": "100MiB",
            "filer.localSocket": folder / "filer",
            "s3": "true",
            "s3.config": users,
            "s3.localSocket": folder / "s3",
            "s3.port.iceberg": 0,
        }
        self._command = [program(), "server", *(f"-{name}={v}" for name, v in flags.items())]
        self.variables = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports['s3.port']}",
            "AWS_ACCESS_KEY_ID": _KEY,
            "AWS_SECRET_ACCESS_KEY": _SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "NO_PROXY": "127.0.0.1",
        }

    def start(self):
        self.process = self._group.start(self._command, os.environ, self.output.append)
        wait_for(self._takes_files, 120)
        return self

    def _takes_files(self):
        import s3fs

        assert self.process.poll() is None, self.output
        system = s3fs.S3FileSystem(
            key=_KEY,
            secret=_SECRET,
            endpoint_url=self.variables["AWS_ENDPOINT_URL"],
            client_kwargs={"region_name": "us-east-1"},
            config_kwargs={"retries": {"total_max_attempts": 1}},
        )
        with suppress(Exception):
            if not system.exists(BUCKET):
                system.mkdir(BUCKET)
            system.pipe_file(f"{BUCKET}/ready", b"1" * 100_000)
            return True
        return False

    def kill(self):
        self.process.kill()
        self.process.wait()


if __name__ == "__main__":
    print(_program() or sys.exit("SeaweedFS could not be fetched: install micromamba"))
