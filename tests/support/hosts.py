"""Network namespaces that stand for machines on one switch."""

import os
import subprocess

from tests.support.harness import wait_for
from tests.support.tools import missing, require


class Host:
    """A network namespace that only a process holds, so nothing outlives the test.

    The first is the switch, and owns the user namespace that lets anyone run this without root.
    """

    def __init__(self, group, switch=None):
        self._group, self._switch = group, switch
        unshare = ["unshare", "--net"] if switch else ["unshare", "--net", "--map-root-user"]
        lines = []
        holder = [*unshare, "sh", "-c", "echo ready; exec sleep 600"]
        self.pid = (switch or group).start(holder, os.environ, lines.append).pid
        if wait_for(lambda: lines)[0] != "ready":
            missing(f"this machine does not allow network namespaces: {lines[0]}")
        self._enter = ["nsenter", f"--target={self.pid}", "-U", "-n", "--preserve-credentials"]
        self.ip("link set lo up")

    def start(self, command, environment, on_line):
        return self._group.start([*self._enter, *command], environment, on_line)

    def ip(self, *commands):
        batch = "\n".join(commands) + "\n"
        subprocess.run([*self._enter, "ip", "-batch", "-"], input=batch, text=True, check=True)

    def plug_in(self, number):
        self.address, self._port = f"10.7.0.{number}", f"port{number}"
        self._switch.ip(f"link add {self._port} up type veth peer name eth0 netns {self.pid}")
        self.ip(f"address add {self.address}/24 dev eth0", "link set eth0 up")
        self.set_connected(True)
        return self

    def set_connected(self, connected):
        """Cut off, its packets vanish and no connection is reset."""
        self._switch.ip(f"link set {self._port} {'master bridge0' if connected else 'nomaster'}")

    def set_route(self, other, is_open):
        """Between two hosts alone. Packets to an unknown card vanish, and nothing is reset."""
        for near, far in ((self, other), (other, self)):
            wrong = f"replace {far.address} lladdr 02:00:00:00:00:01"
            near.ip(f"neighbour {f'delete {far.address}' if is_open else wrong} dev eth0")


def network(group, count):
    require("ip", "unshare", "nsenter")
    switch = Host(group)
    switch.ip("link add bridge0 up type bridge")
    return [Host(group, switch).plug_in(number + 1) for number in range(count)]
