"""Learning which shard each listed address leads to."""

from contextlib import suppress

from pserver_proto import service_pb2 as pb
from pserver_proto.errors import InvalidArgumentError, StateError, UnavailableError
from pserver_proto.etcd.revisions import revision_of
from pserver_proto.net.deadline import Deadline, persist
from trainer_client.transport.link import RETRY_SECONDS, Link

_FIRST_SECONDS, _LATER_SECONDS = 1.0, 5.0  # for one attempt


def identify(links: list[Link], deadline: Deadline) -> dict[Link, pb.ShardInfo]:
    """Waits until all have answered or, in a job with backups, one copy of each shard. Once a job
    has been resized, only shard 0 is returned: it knows the others."""
    infos: dict[Link, pb.ShardInfo] = {}
    patience = iter([_FIRST_SECONDS])

    def ask_the_rest() -> None:
        seconds, failure = next(patience, _LATER_SECONDS), None
        for link in [link for link in links if link not in infos]:
            try:
                infos[link] = _identity(link, max(deadline.remaining(seconds), _FIRST_SECONDS))
            except UnavailableError as error:
                failure = failure or error
        if first := [link for link, info in infos.items() if info.layout and info.index == 0]:
            for link in infos.keys() - {*first}:
                del infos[link]
            return
        zeros = [link for link, info in infos.items() if info.index == 0]
        if zeros and any(info.layout for info in infos.values()):
            failure = UnavailableError("the job is being resized")
        copied = {info.index for info in infos.values() if info.copies.boot and not info.layout}
        if failure and not any(len(copied) == info.shards for info in infos.values()):
            for link in zeros:  # a resize may be the cause
                del infos[link]
            raise failure

    persist(ask_the_rest, deadline, RETRY_SECONDS)
    return {link: infos[link] for link in links if link in infos}


def _identity(link: Link, seconds: float) -> pb.ShardInfo:
    """From a backup, it has only `copies` and the fields that they repeat."""
    with suppress(StateError), link.naming_errors():
        info: pb.ShardInfo = link.channel.call("Describe", pb.DescribeRequest(), seconds)
        return info
    copies = link.channel.call("Locate", pb.LocateRequest(), seconds)
    if not copies.boot:
        raise UnavailableError(f"{link.address} holds no copy of a shard just now")
    own = {name: getattr(copies, name) for name in ("index", "shards", "cluster", "boot")}
    return pb.ShardInfo(**own, copies=copies)


def _recency(info: pb.ShardInfo) -> tuple[int, bool]:
    return revision_of(info.boot), info.copies.is_primary


def one_link_each(infos: dict[Link, pb.ShardInfo]) -> list[Link]:
    """By index. It gives each link its index, and raises unless they make up one job."""
    first_link, first = next(iter(infos.items()))
    by_index: dict[int, Link] = {}
    for link, info in infos.items():
        pair = f"{first_link.address} and {link.address}"
        if info.shards != first.shards:
            raise InvalidArgumentError(
                f"{pair} belong to different jobs, of {first.shards} and {info.shards} shards"
            )
        if info.cluster != first.cluster:
            raise InvalidArgumentError(f"{pair} belong to different jobs")
        other = by_index.get(info.index)
        if other and not (info.copies.boot and infos[other].copies.boot):
            same = infos[other].boot == info.boot
            raise InvalidArgumentError(
                f"{other.address} and {link.address} are both shard {info.index}: "
                + ("one daemon is listed twice" if same else "they belong to different jobs")
            )
        if not other or _recency(info) > _recency(infos[other]):
            by_index[info.index], link.index = link, info.index
    if first.layout and 0 in by_index:
        return [by_index[0]]
    if missing := [str(index) for index in range(first.shards) if index not in by_index]:
        raise InvalidArgumentError(
            f"the job at {first_link.address} has {first.shards} shards, "
            f"but the address list lacks shard {', '.join(missing)}"
        )
    return [by_index[index] for index in range(first.shards)]
