"""Telling a lane that has broken without a reset from one that waits for its shard."""

import socket
import sys
import time
from contextlib import closing, suppress

from pserver_proto import service_pb2 as pb
from pserver_proto.errors import PServerError
from pserver_proto.net.channels import Channel
from pserver_proto.net.deadline import Deadline
from trainer_client.transport.link import Link

_PROBE_EVERY_SECONDS = 2.0
_PROBE_SECONDS = 1.0
_IDLE_PROBES = 3  # one is not enough, since a frame may be on its way
_BYTE_COUNTS = slice(120, 136)  # in Linux's tcp_info: bytes acknowledged, and bytes received


class Silence:
    """A time in which a lane awaits a reply and gets no event. The shard is probed over gRPC.

    The lane is broken if the daemon has restarted, or if the daemon keeps saying that it has no
    request of the lane while no byte moves. A daemon that does not answer may only be paused, so
    its lane stays. For a lane over gRPC to the same daemon, gRPC's own pings decide.
    """

    def __init__(self, link: Link) -> None:
        self._link = link
        self._probe_at = time.monotonic() + _PROBE_EVERY_SECONDS
        self._idle_probes, self._byte_counts = 0, b""

    def lane_is_broken(self, deadline: Deadline) -> bool:
        """Call it several times a second. It blocks while it probes."""
        if time.monotonic() < self._probe_at or deadline.remaining() < 2 * _PROBE_SECONDS:
            return False
        try:
            return self._probe()
        finally:
            self._probe_at = time.monotonic() + _PROBE_EVERY_SECONDS

    def _probe(self) -> bool:
        link, channel = self._link, self._link.channel
        offer = self._ask(channel)
        if offer is None:
            self._idle_probes = 0
            has_moved = channel is not link.channel  # which has already broken the lane
            return not has_moved and self._replace_if_restarted(channel)
        if offer.shard.boot != link.lane_boot_id:
            return True
        assert link.lane
        before, self._byte_counts = self._byte_counts, _byte_counts(link.lane.socket)
        if not offer.lane_is_idle or before != self._byte_counts:
            self._idle_probes = 0
        self._idle_probes += offer.lane_is_idle
        return self._idle_probes >= _IDLE_PROBES

    def _replace_if_restarted(self, channel: Channel) -> bool:
        """The channel's connection may have fallen silent too, so this asks on a new one."""
        link = self._link
        with closing(channel.duplicate()) as fresh:
            offer = self._ask(fresh)
        if offer is None or offer.shard.boot == link.lane_boot_id:
            return False
        link.move(channel.address, channel.boot_id)
        return True

    def _ask(self, channel: Channel) -> pb.LaneOffer | None:
        request = pb.OpenLaneRequest(last_ticket=self._link.ticket)
        try:
            with self._link.noticing_resizes():
                offer: pb.LaneOffer = channel.call("OpenLane", request, _PROBE_SECONDS)
        except PServerError:
            return None
        return offer


def _byte_counts(connection: socket.socket) -> bytes:
    """Changes while a slow network moves a frame, which gives no event. Empty if unknown."""
    if sys.platform == "linux":
        with suppress(OSError):  # it is no TCP socket
            info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _BYTE_COUNTS.stop)
            return info[_BYTE_COUNTS]
    return b""
