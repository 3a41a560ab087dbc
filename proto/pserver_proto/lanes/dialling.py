"""Opening a lane from a daemon's offer."""

from pserver_proto.lanes.ends import GrpcLane, Lane, SocketLane
from pserver_proto.net.addresses import Address
from pserver_proto.net.channels import Channel
from pserver_proto.release import RDMA, VERSION
from pserver_proto.service_pb2 import LaneOffer

TRANSPORTS = ("auto", "shm", "tcp", "grpc", "rdma")


def candidates(transport: str) -> list[str]:
    """The transports to try, the best first. RDMA has not run on real hardware, so it is never one
    unless asked for."""
    return ["shm", "tcp", "grpc"] if transport == "auto" else [transport]


def dial(transport: str, channel: Channel, offer: LaneOffer, timeout: float) -> Lane:
    """Raises OSError if this transport does not lead to the daemon."""
    if transport == "grpc":
        return GrpcLane(channel)
    if transport == "shm":
        if not offer.unix_name:
            raise OSError("the shard offers no shared memory")
        return SocketLane.over_shared_memory(offer.unix_name, offer.ticket, timeout)
    host, tls = channel.address.host, channel.tls
    if transport == "rdma":
        if tls or offer.tls_port:
            raise OSError('RDMA is not encrypted, so it cannot be used with TLS; use "tcp"')
        if RDMA not in offer.shard.release.capabilities:
            raise OSError(f"the shard has no RDMA lane; upgrade it to {VERSION}")
        return SocketLane.over_rdma(Address(host, offer.tcp_port), offer.ticket, timeout)
    if not (port := offer.tls_port if tls else offer.tcp_port):
        raise OSError(f"the shard offers no direct lane {'under' if tls else 'without'} TLS")
    context = tls.get() if tls else None
    return SocketLane.over_tcp(Address(host, port), offer.ticket, timeout, context)


def is_refusal(error: OSError) -> bool:
    """Whether `dial` failed since one end rejects the other's certificate, which no retry mends."""
    reason = getattr(error, "reason", None) or ""  # an SSLError's
    return "CERTIFICATE" in reason or "UNKNOWN_CA" in reason
