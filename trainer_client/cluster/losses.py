"""Telling the user what restarted shards have lost, and what else the shards warn of."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

from pserver_proto.etcd.revisions import state_id_of
from pserver_proto.model.specs import Policy
from pserver_proto.service_pb2 import ShardInfo
from pserver_proto.wire.messages import Outcome
from trainer_client.transport.link import Link

_UNKNOWN_LOSS = "from a checkpoint and may have lost updates, and any values set since then"


class PServerWarning(UserWarning):
    """Training goes on, but something was lost or may be, such as a shard's latest updates."""


@dataclass
class _Seen:
    state_id: str
    lost: int | None = None  # the shard's total, once it has given one
    warnings: tuple[str, ...] = ()


class Losses:
    """A client that trains or writes hears of every restart, and of the shards' warnings.
    Any other hears only of a restart that none of those has."""

    def __init__(self) -> None:
        self.is_author = False
        self._seen: dict[int, _Seen] = {}

    def meet(self, info: ShardInfo) -> None:
        seen, state_id = self._seen.get(info.index), state_id_of(info.boot)
        if seen is None or (seen.state_id != state_id and not self.is_author):
            # An unreported loss counts as a restart that this client has seen.
            unreported = info.HasField("lost_before_restart")
            first = _Seen("", info.lost_before_restart) if unreported else _Seen(state_id)
            self._seen[info.index] = first

    def meet_new_shards(self, first_boots: Sequence[str], *, is_next: bool) -> None:
        """After a resize, with each shard's boot id at its commit. Unless it `is_next` after the
        client's last layout, an index may have had other daemons in between."""
        known = {index: seen for index, seen in self._seen.items() if is_next or index == 0}
        self._seen = {
            index: known.get(index) or _Seen(state_id_of(boot_id))
            for index, boot_id in enumerate(first_boots)
        }

    def check_reply(self, link: Link, reply: Outcome) -> None:
        info, state_id = link.lane_shard, link.lane_state_id
        if self._seen[link.index].state_id != state_id:
            self.meet(info)
        seen = self._seen[link.index]
        earlier, seen.lost = seen.lost, reply.lost
        has_grown = self.is_author and earlier not in (None, reply.lost)
        if seen.state_id != state_id or has_grown:
            seen.state_id = state_id
            warn(f"{link} restarted {_what_was_lost(info, reply.lost - (earlier or 0))}")
        if reply.warnings != seen.warnings and self.is_author:
            shown, seen.warnings = seen.warnings, reply.warnings
            for text in reply.warnings:
                if text not in shown:
                    warn(f"{link}: {text}")

    def check_boot(self, link: Link, boot_id: str) -> None:
        """For a restart after a trainer's last call."""
        seen = self._seen[link.index]
        if boot_id and seen.state_id != state_id_of(boot_id):
            seen.state_id = state_id_of(boot_id)
            warn(f"{link} restarted {_UNKNOWN_LOSS}")


def warn(text: str) -> None:
    # Python shows a text only once for each registry, and each loss must show.
    warnings.warn_explicit(text, PServerWarning, "pserver", 0, registry={})


def _what_was_lost(info: ShardInfo, lost: int) -> str:
    if not info.initialized:
        return "before the job had a checkpoint, and lost all values set on it"
    if lost <= 0:
        return _UNKNOWN_LOSS
    known = f"from a checkpoint and lost {lost} update{'s' * (lost != 1)}"
    # A shard counts by what trainers tell it. Outside a sync job, one that has left knew more.
    more = "" if Policy.from_proto(info.policy).mode == "sync" else "; it may have lost more"
    return f"{known}, and any values set since then{more}"
