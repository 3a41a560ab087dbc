"""Asking a job to change its number of shards."""

import time
from collections.abc import Sequence
from contextlib import closing, suppress
from functools import partial

from pserver_proto import release
from pserver_proto.errors import StateError, UnavailableError
from pserver_proto.net.credentials import Credentials
from pserver_proto.progress import showing
from pserver_proto.resize_pb2 import LayoutRequest, ResizeRequest, ResizeResponse
from trainer_client.cluster.shards import Shards
from trainer_client.cluster.status import read_work
from trainer_client.transport.link import RETRY_SECONDS, ResizedError

_OUTAGE_SECONDS = 30.0
_RESIZE_SECONDS = 7 * 24 * 3600.0  # pings notice a dead shard long before


def resize(
    address: str, count: int, credentials: Credentials, addresses: Sequence[str] = ()
) -> ResizeResponse:
    """`addresses` are as in ResizeRequest. If shard 0 is replaced, its successor is asked again."""
    with closing(shards := Shards(address, credentials, "auto", _OUTAGE_SECONDS)):
        shards.connect()
        shards.require(release.RESIZING, "resizing")
        if shards.layout is None:
            raise StateError("only a job with etcd, or a LocalCluster, can be resized")
        first, request = shards.links[0], ResizeRequest(shards=count, addresses=addresses)
        with showing(f"resizing to {count} shards", partial(read_work, shards)):
            while True:
                with suppress(UnavailableError):
                    reply: ResizeResponse = first.channel.call("Resize", request, _RESIZE_SECONDS)
                    return reply
                with suppress(ResizedError):  # this waits for shard 0 to answer again
                    first.call("GetLayout", LayoutRequest(), shards.deadline())
                time.sleep(RETRY_SECONDS)
