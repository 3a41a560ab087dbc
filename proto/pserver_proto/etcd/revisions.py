"""With etcd or backups, a shard's boot id starts with the revision of its daemon's claim."""

import re

_CLAIMED = re.compile(r"r([0-9]{1,19})-[0-9a-f]{1,32}")


def claimed_boot_id(revision: int, state_id: str) -> str:
    return f"r{revision}-{state_id}"


def state_id_of(boot_id: str) -> str:
    """What a takeover leaves as it is, and a restart does not."""
    return boot_id.rpartition("-")[2]


def revision_of(boot_id: str) -> int:
    """The revision in a boot id, or 0 if it has none. Later claims on an index have higher ones."""
    match = _CLAIMED.fullmatch(boot_id)
    return int(match[1]) if match else 0
