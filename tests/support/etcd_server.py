"""A real etcd for tests, fetched into .tools/ if the machine has none.

$PSERVER_TEST_ETCD names another program, such as a later release.
"""

import base64
import functools
import http.client
import json
import os
import shutil
import subprocess
import tempfile
from contextlib import closing, suppress
from pathlib import Path

from tests.support import conda, tools
from tests.support.harness import reserve_port, wait_for
from tests.support.tools import TOOLS, missing


def _from_debian(folder):
    with tempfile.TemporaryDirectory() as scratch:
        subprocess.run(["apt-get", "download", "etcd-server"], cwd=scratch, check=True, timeout=120)
        subprocess.run(["dpkg", "-x", *Path(scratch).glob("*.deb"), folder], check=True)


def _from_conda_forge(folder):
    conda.create(folder, "etcd", timeout=150)


def fetch(folder, sources=(_from_debian, _from_conda_forge)):
    return tools.fetch("etcd", folder, sources)


@functools.cache
def _program():
    return os.environ.get("PSERVER_TEST_ETCD") or shutil.which("etcd") or fetch(TOOLS / "etcd")


def program():
    return _program() or missing("etcd is not installed, and neither apt nor conda could fetch it")


class EtcdServer:
    """One member. `tls` is a client's SSLContext, if `flags` turn TLS on."""

    def __init__(self, group, folder, *, host="127.0.0.1", flags=(), tls=None):
        self.host, self.port = host, reserve_port()
        self.address = f"{host}:{self.port}"
        self.peer = f"http://127.0.0.1:{reserve_port()}"
        self.folder, self.output = folder, []
        self._group, self._tls = group, tls
        url = f"{'https' if tls else 'http'}://{self.address}"
        self.command = [
            program(),
            f"--name=m{self.port}",
            f"--data-dir={folder}",
            f"--listen-client-urls={url}",
            f"--advertise-client-urls={url}",
            f"--listen-peer-urls={self.peer}",
            f"--initial-advertise-peer-urls={self.peer}",
            "--heartbeat-interval=50",
            "--election-timeout=500",
            *flags,
        ]

    def start(self, members=None):
        cluster = ",".join(f"m{member.port}={member.peer}" for member in members or [self])
        environment = {k: v for k, v in os.environ.items() if not k.startswith("ETCD_")}
        command = [*self.command, f"--initial-cluster={cluster}"]
        self.process = self._group.start(command, environment, self.output.append)
        return self

    def wait_until_ready(self):
        def answers():
            assert self.process.poll() is None, self.output
            with suppress(OSError, ValueError, http.client.HTTPException):
                reply = self.call("kv/range", key="/")
                return "header" in reply or reply.get("code") in (3, 7)  # or it wants a login
            return False

        wait_for(answers)
        return self

    def kill(self):
        self.process.kill()
        self.process.wait()

    def call(self, path, token=None, **fields):
        """Apart from the product's own client, so that tests see what etcd really holds."""
        for name in {"key", "value", "range_end"} & fields.keys():
            fields[name] = base64.b64encode(fields[name].encode()).decode()
        if self._tls:
            connection = http.client.HTTPSConnection(self.address, timeout=10, context=self._tls)
        else:
            connection = http.client.HTTPConnection(self.address, timeout=10)
        with closing(connection):
            headers = {"Authorization": token} if token else {}
            connection.request("POST", f"/v3/{path}", json.dumps(fields), headers)
            return json.load(connection.getresponse())

    def require_login(self, password):
        """As root."""
        self.call("auth/user/add", name="root", password=password)
        self.call("auth/role/add", name="root")
        self.call("auth/user/grant", user="root", role="root")
        assert "header" in self.call("auth/enable")

    def log_in(self, password):
        """A token of root's."""
        return self.call("auth/authenticate", name="root", password=password)["token"]

    def entry(self, key):
        return next(iter(self.call("kv/range", key=key).get("kvs", [])), None)

    def get(self, key):
        entry = self.entry(key)
        return entry and base64.b64decode(entry["value"]).decode()
