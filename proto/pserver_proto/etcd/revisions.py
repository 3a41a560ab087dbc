"""The boot id of a shard that claimed its index in etcd starts with the claim's revision."""

import re

_CLAIMED = re.compile(r"r([0-9]{1,19})-[0-9a-f]{1,32}")


def claimed_boot_id(revision: int, daemon: str) -> str:
    return f"r{revision}-{daemon}"


def revision_of(boot_id: str) -> int:
    """The revision in a boot id, or 0 without etcd. Later claims on an index have higher ones."""
    match = _CLAIMED.fullmatch(boot_id)
    return int(match[1]) if match else 0
