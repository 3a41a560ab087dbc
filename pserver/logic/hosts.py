"""Which machines a shard's backups should be on. A list of hosts has the primary's first."""

from collections.abc import Sequence


def has_place_for(host: str, hosts: Sequence[str], backups: int) -> bool:
    """For one more copy. On a new host it may replace a backup that shares another copy's."""
    if len(hosts) <= backups:
        return True
    return len(hosts) == backups + 1 and host not in hosts and len(set(hosts)) < len(hosts)


def need(host: str, hosts: Sequence[str], backups: int) -> tuple[bool, bool, int]:
    """Lower for the shard that a spare on `host` should go to first."""
    return len(hosts) > backups, host in hosts, len(hosts)


def surplus(hosts: Sequence[str], backups: int) -> int | None:
    """The position of a backup that can go, if there are too many."""
    if len(hosts) <= backups + 1:
        return None
    return next((k for k, host in enumerate(hosts) if host in hosts[:k]), len(hosts) - 1)
