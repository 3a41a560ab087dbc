"""Opening a lane from a daemon's offer."""

from pserver_proto.lanes.ends import GrpcLane, Lane, SocketLane
from pserver_proto.net.addresses import Address
from pserver_proto.net.channels import Channel
from pserver_proto.service_pb2 import LaneOffer

TRANSPORTS = ("auto", "shm", "tcp", "grpc")


def candidates(transport: str, channel: Channel) -> list[str]:
    """The transports to try, the best first."""
    if transport != "auto":
        return [transport]
    return ["shm", "grpc"] if channel.credentials.tls else ["shm", "tcp", "grpc"]


def dial(transport: str, channel: Channel, offer: LaneOffer, timeout: float) -> Lane:
    """Raises OSError if this transport does not lead to the daemon."""
    if transport == "grpc":
        return GrpcLane(channel)
    if transport == "shm":
        if not offer.unix_name:
            raise OSError("the shard offers no shared memory")
        return SocketLane.over_shared_memory(offer.unix_name, offer.ticket, timeout)
    if channel.credentials.tls or not offer.tcp_port:
        raise OSError("under TLS, only gRPC may cross a network")
    return SocketLane.over_tcp(Address(channel.address.host, offer.tcp_port), offer.ticket, timeout)
