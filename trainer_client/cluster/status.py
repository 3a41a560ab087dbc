"""The state of a job, as plain data. A shard that does not answer is reported, not waited for."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from typing import Any

from pserver_proto.errors import PServerError, StateError
from pserver_proto.model.specs import Policy
from pserver_proto.net.addresses import (
    Address,
    is_etcd_url,
    parse_address,
    parse_addresses,
    parse_etcd_url,
)
from pserver_proto.net.channels import Channel
from pserver_proto.net.credentials import Credentials
from pserver_proto.release import release_of
from pserver_proto.status_pb2 import ShardStatus, StatusRequest
from trainer_client.cluster.shards import Shards

_CALL_SECONDS = 3.0
_MAX_THREADS = 64
_PLAIN_FIELDS = (
    "device",
    "version",
    "lost",
    "updates_per_second",
    "parameter_bytes",
    "memory_bytes",
    "memory_limit_bytes",
    "received_bytes",
    "sent_bytes",
)

# A shard's index, if that is known without asking, and the way to it, if there is one.
_Target = tuple[int | None, Channel | None]
_Asked = tuple[_Target, ShardStatus | str]


def read_status(shards: Shards) -> dict[str, Any]:
    return _gather([(link.index, link.channel) for link in shards.links], _spares_of(shards))


def read_latest_status(shards: Shards) -> dict[str, Any]:
    """Also after a resize that the client has yet to follow."""
    links, number = shards.links, shards.layout
    if number is None or not (layout := shards.layout_after(number)):
        return read_status(shards)
    with ExitStack() as stack:
        others = [
            stack.enter_context(
                closing(Channel(parse_address(each.address), shards.credentials, each.boot))
            )
            for each in layout.shards[1:]
        ]
        return _gather([*enumerate([links[0].channel, *others])], _spares_of(shards))


def _spares_of(shards: Shards) -> list[Address]:
    return shards.discovery.view.spares if shards.discovery else []


def read_work(shards: Shards) -> tuple[int, int]:
    """How much of their checkpoint or resize the shards have done, and how much there is."""
    reports = [a for link in shards.links if isinstance(a := _ask(link.channel), ShardStatus)]
    return sum(each.work_done for each in reports), sum(each.work_total for each in reports)


def survey(address: str, credentials: Credentials) -> dict[str, Any]:
    """The same with no Client, which would need every shard in order to connect."""
    with ExitStack() as stack:

        def channel(address: Address, boot_id: str = "") -> Channel:
            return stack.enter_context(closing(Channel(address, credentials, boot_id)))

        if not is_etcd_url(address):
            return _gather(
                [(None, channel(each)) for each in parse_addresses(address)], [], channel
            )
        from trainer_client.cluster.discovery import Discovery

        view = Discovery(parse_etcd_url(address)).refresh()
        if view.shards is None:
            raise StateError(f"{address} has no ps_desired: no daemon has started that job")
        claims = view.claims
        targets = [(i, channel(*claims[i]) if i in claims else None) for i in range(view.shards)]
        return _gather(targets, view.spares)


def _gather(
    targets: Sequence[_Target],
    spares: Sequence[Address],
    connect: Callable[[Address], Channel] | None = None,
) -> dict[str, Any]:
    """With `connect`, the targets may be any copies of the shards."""
    with ThreadPoolExecutor(min(len(targets), _MAX_THREADS)) as pool:
        asked = [*zip(targets, pool.map(_ask, [channel for _, channel in targets]), strict=True)]
    asked = _primaries(asked, connect) if connect else asked
    rows, answers = [_row(*target, answer) for target, answer in asked], [a for _, a in asked]
    reports = sorted((a for a in answers if isinstance(a, ShardStatus)), key=lambda a: a.index)
    running = [report for report in reports if report.initialized]
    if any(report.version for report in running):
        for row, answer in zip(rows, answers, strict=True):
            if isinstance(answer, ShardStatus) and not answer.initialized:
                row["warnings"].insert(
                    0, "it has LOST its part of the model, and had no checkpoint"
                )
    policy = Policy.from_proto(running[0].policy) if running else None
    # Until the model is there, only shard 0 knows who was elected to bring it.
    waiting = running if len(running) == len(reports) else reports[:1]
    return {
        "mode": policy and policy.mode,
        "staleness": policy and policy.staleness,
        "version": min((report.version for report in running), default=None),
        "waiting_for": list(dict.fromkeys(who for each in waiting for who in each.waiting_for)),
        "shards": sorted(rows, key=lambda row: (row["index"] is None, row["index"])),
        "spares": sorted(map(str, spares)),
        "trainers": [_as_dict(trainer) for trainer in reports[0].trainers] if reports else [],
    }


def _primaries(asked: list[_Asked], connect: Callable[[Address], Channel]) -> list[_Asked]:
    """With backups, one for each shard. Silent daemons count only if a shard is missing."""
    copies = [(t, a) for t, a in asked if isinstance(a, ShardStatus) and a.HasField("protection")]
    if not copies:
        return asked
    by_index: dict[int, _Asked] = {}
    for target, status in sorted(
        copies, key=lambda c: (-c[1].protection.epoch, c[1].protection.primary)
    ):
        if status.index not in by_index:
            by_index[status.index] = target, status
            if primary := status.protection.primary:
                channel = connect(parse_address(primary))
                answer = _ask(channel)
                if isinstance(answer, ShardStatus) and answer.protection.primary:
                    answer = "a backup has just taken over"
                elif isinstance(answer, str) and status.protection.backups[0].in_sync:
                    answer += "; its backup answers, and takes over once it can reach the record"
                by_index[status.index] = (status.index, channel), answer
    is_whole = len(by_index) == copies[0][1].protection.shards
    return [
        *by_index.values(),
        *(pair for pair in asked if isinstance(pair[1], str) and not is_whole),
    ]


def _ask(channel: Channel | None) -> ShardStatus | str:
    """A shard's report, or why there is none."""
    if channel is None:
        return "no daemon has claimed it"
    try:
        report: ShardStatus = channel.call("Status", StatusRequest(), _CALL_SECONDS)
    except PServerError as error:
        return str(error)
    return report


def _row(index: int | None, channel: Channel | None, answer: ShardStatus | str) -> dict[str, Any]:
    address = channel and str(channel.address)
    if isinstance(answer, str):
        return {"index": index, "address": address, "error": answer}
    release = release_of(answer.release)
    return {
        "index": answer.index,
        "address": address,
        "error": None,
        "release": _as_dict(release) | {"capabilities": list(release.capabilities)},
        **{name: getattr(answer, name) for name in _PLAIN_FIELDS},
        "pid": answer.pid or None,
        "backups": [*map(_as_dict, answer.protection.backups)],
        "warnings": list(answer.warnings),
        "table_rows": dict(sorted(answer.table_rows.items())),
        "tables": {name: _as_dict(table) for name, table in sorted(answer.tables.items())},
        "checkpoint": _as_dict(answer.checkpoint) if answer.HasField("checkpoint") else None,
        "step_seconds": _as_dict(answer.step_seconds),
    }


def _as_dict(message: Any) -> dict[str, Any]:
    return {field.name: getattr(message, field.name) for field in message.DESCRIPTOR.fields}
