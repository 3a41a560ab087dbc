"""Two network namespaces that stand for two hosts, and the link between them."""

import subprocess
from contextlib import contextmanager
from typing import NamedTuple


class Host(NamedTuple):
    address: str
    device: str
    enter: list  # the words that run a command there

    def run(self, command):
        subprocess.run([*self.enter, *command.split()], check=True)


@contextmanager
def running(command, **options):
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def two_hosts():
    """The first is this program's own namespace, so call `contenders.isolate` before."""
    with running(["unshare", "--net", "sh", "-c", "echo; exec cat"], stdin=subprocess.PIPE) as held:
        held.stdout.readline()
        near = Host("10.99.0.1", "near", [])
        far = Host("10.99.0.2", "far", ["nsenter", f"--target={held.pid}", "--net"])
        near.run(f"ip link add near type veth peer far netns {held.pid}")
        for host in (near, far):
            host.run(f"ip address add {host.address}/24 dev {host.device}")
            host.run(f"ip link set {host.device} up")
            host.run("ip link set lo up")
        yield near, far


@contextmanager
def capped(hosts, rate):
    """`rate` holds each way, and is in tc's words, such as "1gbit"."""
    for host in hosts:
        host.run(f"tc qdisc add dev {host.device} root tbf rate {rate} burst 256kb latency 10ms")
    try:
        yield
    finally:
        for host in hosts:
            host.run(f"tc qdisc delete dev {host.device} root")
