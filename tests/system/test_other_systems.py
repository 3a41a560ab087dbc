"""Systems that lack some of Linux: each is stood in for by taking those things away."""

import os
import subprocess
import sys
import tomllib

import pytest
from packaging.requirements import Requirement

from tests.support.harness import ROOT

PRELUDE = """
import errno, fcntl, mmap, os, socket, sys

def remove(module, *prefixes):
    for name in dir(module):
        if name.startswith(prefixes):
            delattr(module, name)

def forbid(*_):
    raise OSError(errno.EPERM, "Operation not permitted")

def remove_abstract_sockets():
    bind = socket.socket.bind
    socket.socket.bind = lambda self, to: forbid() if to[0] == "\\0" else bind(self, to)
"""
SYSTEMS = {
    "macos": """
remove(os, "memfd_", "MFD_", "posix_f", "sched_", "SCHED_", "fdatasync", "pidfd_", "eventfd")
remove(socket, "MSG_NOSIGNAL", "SOCK_NONBLOCK", "SOCK_CLOEXEC", "TCP_KEEPIDLE", "TCP_USER_")
remove(fcntl, "F_ADD_SEALS", "F_SEAL_")
remove(mmap, "MADV_HUGEPAGE", "MAP_POPULATE")
remove_abstract_sockets()
sys.modules["cupy"] = None
""",
    "conda": 'remove(os, "memfd_", "MFD_"); remove(fcntl, "F_ADD_SEALS", "F_SEAL_")',
    "no-seals": 'remove(fcntl, "F_ADD_SEALS", "F_SEAL_")',
    "no-abstract-sockets": "remove_abstract_sockets()",
    "sandbox": "os.memfd_create = os.sched_getscheduler = os.sched_setscheduler = forbid",
}
TRAINER = """
import numpy as np
from pserver_optimizers import SGD
from trainer_client import Client, PServerError

for transport in ("auto", "grpc"):
    with Client(transport=transport) as ps:
        if ps.begin_init_params():
            ps.init_param("w", np.zeros(1 << 21, np.float32), SGD(lr=1))
            ps.finish_init_params()
        w = ps.step({"w": np.full(1 << 21, -1, np.float32)})["w"]
        print(transport, "took", ps._shards.links[0].transport_in_use, "to", np.unique(w))
try:
    Client(transport="shm").get_params()
except PServerError as error:
    print(error)
"""


def run_on(system, folder, *arguments):
    """The output of a `pserver run` that succeeds."""
    (folder / "sitecustomize.py").write_text(PRELUDE + SYSTEMS[system])
    path = os.pathsep.join([str(folder), *filter(None, [os.environ.get("PYTHONPATH")])])
    result = subprocess.run(
        [sys.executable, "-m", "pserver", "run", *arguments],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
        timeout=100,
    )
    output = result.stdout + result.stderr
    assert result.returncode == 0 and "Traceback" not in output, output
    return output


@pytest.mark.parametrize(
    "system",
    [pytest.param(s, marks=() if s == "macos" else pytest.mark.extended) for s in SYSTEMS],
)
def test_the_next_transport_serves(tmp_path, system):
    (tmp_path / "train.py").write_text(TRAINER)
    output = run_on(system, tmp_path, "--checkpoint-dir=job", "train.py")
    assert "auto took tcp to [1.]" in output and "grpc took grpc to [2.]" in output
    assert "this shard offers no shared memory: " in output
    assert "cannot be reached by transport shm: the shard offers no shared memory" in output


@pytest.mark.extended
def test_the_demo_trains_on_what_a_mac_has(tmp_path):
    arguments = ["--shards=2", "--trainers=2", ROOT / "examples/digits.py", "--steps=300"]
    output = run_on("macos", tmp_path, *arguments)
    assert "offers no shared memory" in output and "final held-out accuracy 9" in output


def required(extra, system):
    """The names of what pip installs directly for an extra, on a system with these markers."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for line in project["dependencies"] + project["optional-dependencies"][extra]:
        requirement = Requirement(line)
        if not requirement.marker or requirement.marker.evaluate(system):
            yield requirement.name
            for nested in requirement.extras if requirement.name == "pserver" else ():
                yield from required(nested, system)


def test_a_mac_is_asked_to_install_nothing_of_cuda():
    def of_cuda(extra, platform):
        names = required(extra, {"sys_platform": platform})
        return {name for name in names if name.startswith(("cupy", "nvidia"))}

    assert not of_cuda("demo", "darwin") and not of_cuda("dev", "darwin")
    assert "cupy-cuda12x" in of_cuda("dev", "linux")
