"""Telling a trainer what restarted shards have lost."""

import warnings
from dataclasses import dataclass

from pserver_proto.wire.messages import Outcome
from trainer_client.transport.link import Link


class PServerWarning(UserWarning):
    """Training goes on, but something was lost: a push, or a shard's latest updates."""


@dataclass
class _Seen:
    boot_id: str
    lost: int | None = None  # the shard's total, once it has given one


class Rollbacks:
    """Outlives the trainer's identities, so that no restart goes unreported."""

    def __init__(self) -> None:
        self._seen: dict[int, _Seen] = {}

    def meet(self, link: Link, boot_id: str) -> None:
        self._seen.setdefault(link.index, _Seen(boot_id))

    def check_reply(self, link: Link, reply: Outcome) -> None:
        seen = self._seen[link.index]
        if seen.boot_id == link.lane_boot_id and seen.lost in (None, reply.lost):
            seen.lost = reply.lost
            return
        lost = max(0, reply.lost - (seen.lost or 0))
        seen.boot_id, seen.lost = link.lane_boot_id, reply.lost
        _warn_of_restart(link, f"{lost} update{'s' * (lost != 1)}")

    def check_boot(self, link: Link, boot_id: str) -> None:
        """For a restart after the trainer's last call."""
        seen = self._seen.get(link.index)
        if seen and seen.boot_id != boot_id:
            seen.boot_id = boot_id
            _warn_of_restart(link, "its later updates")


def warn(text: str) -> None:
    # Python shows a text only once for each registry, and each loss must show.
    warnings.warn_explicit(text, PServerWarning, "pserver", 0, registry={})


def _warn_of_restart(link: Link, what: str) -> None:
    warn(f"{link} restarted from a checkpoint and lost {what}, and any values set since then")
