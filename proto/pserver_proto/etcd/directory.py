"""A job's keys in etcd, which daemons write and clients follow.

/JOB/ps_desired     how many shards the job has
/JOB/ps_layout      the latest resize and any pending one, as JSON. It changes with ps_desired
/JOB/ps/I           the address of shard I, under its daemon's lease
/JOB/ps_claim/I     "BOOT_ID ADDRESS" of the last daemon to claim I. It outlives the lease, so that
                    a daemon that was frozen learns that it was replaced, however late.
/JOB/ps_spare/ID    the address of a spare, under its lease
/JOB/ps_record/I    with backups: which daemons hold shard I, as JSON. It changes with the claim
/JOB/ps_copy/ID     with backups: present under its lease for each daemon that may be in a record
"""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from pserver_proto.errors import InvalidArgumentError, UnavailableError
from pserver_proto.etcd.client import Access, Entry, Etcd
from pserver_proto.etcd.revisions import revision_of
from pserver_proto.limits import MAX_SHARDS
from pserver_proto.net.addresses import Address, EtcdUrl, parse_address
from pserver_proto.net.tls_files import TLS

_KEY = re.compile(
    r"ps_desired|ps_layout|ps(_claim|_record)?/(0|[1-9][0-9]{0,5})|ps_(spare|copy)/[0-9a-f]+"
)


class Claim(NamedTuple):
    address: Address
    boot_id: str

    @property
    def revision(self) -> int:
        return revision_of(self.boot_id)


def all_claims(claims: Mapping[int, Claim], shards: int) -> list[Claim]:
    """Every shard's claim, by index. Raises UnavailableError if one is missing."""
    if missing := [str(index) for index in range(shards) if index not in claims]:
        raise UnavailableError(f"no daemon has claimed shard {', '.join(missing)} in etcd")
    return [claims[index] for index in range(shards)]


@dataclass
class View:
    """The keys at one instant."""

    revision: int = 0
    entries: dict[str, Entry] = field(default_factory=dict)  # by key, less the job's prefix
    claims: dict[int, Claim] = field(default_factory=dict)
    spares: list[Address] = field(default_factory=list)

    @property
    def shards(self) -> int | None:
        if "ps_desired" not in self.entries:
            return None
        text = self.entries["ps_desired"].value.strip()
        if not re.fullmatch("[0-9]{1,9}", text) or not 1 <= int(text) <= MAX_SHARDS:
            raise InvalidArgumentError(
                f"ps_desired in etcd is {text[:40]!r}, not a number from 1 to {MAX_SHARDS}"
            )
        return int(text)

    def lease_on(self, index: int) -> int | None:
        """None if no daemon holds the index."""
        entry = self.entries.get(f"ps/{index}")
        return entry.lease if entry else None


class Directory:
    def __init__(self, url: EtcdUrl, access: Access) -> None:
        self.url = url
        if url.encrypted and not access.tls:
            access = replace(access, tls=TLS())
        self.etcd = Etcd(url.endpoints, access)
        self._root = f"/{url.job}/" if url.job else "/"

    def read(self) -> View:
        revision, entries = self.etcd.read(self._root + "ps")
        view = View(revision)
        for path, entry in entries.items():
            key = path.removeprefix(self._root)
            if not _KEY.fullmatch(key):  # it belongs to a job whose name begins like ours
                continue
            view.entries[key] = entry
            kind, _, name = key.partition("/")
            with suppress(InvalidArgumentError):  # a malformed value counts as absent
                if kind == "ps_claim":
                    boot_id, _, address = entry.value.partition(" ")
                    if revision_of(boot_id):
                        view.claims[int(name)] = Claim(parse_address(address), boot_id)
                elif kind == "ps_spare":
                    view.spares.append(parse_address(entry.value))
        return view

    def wait_for_change(self, view: View, seconds: float) -> None:
        self.etcd.wait_for_change(self._root + "ps", view.revision, seconds)

    def set_shards(self, view: View, shards: int) -> None:
        self._put(view, {"ps_desired": (str(shards), 0)})

    def swap_layout(self, revision: int, text: str, shards: int) -> None:
        """Unless the layout has changed since that revision."""
        values = {"ps_layout": (text, 0), "ps_desired": (str(shards), 0)}
        self._put_if(values, {"ps_layout": revision})

    def claim(self, view: View, index: int, claim: Claim, lease: int) -> None:
        self._put(view, _claim_keys(index, claim, lease))

    def swap_record(self, index: int, revision: int, text: str, claim: Claim, lease: int) -> None:
        """Write a record with its primary's claim, unless it has changed since that revision."""
        key = f"ps_record/{index}"
        self._put_if({key: (text, 0)} | _claim_keys(index, claim, lease), {key: revision})

    def announce_copy(self, copy: str, address: Address, lease: int) -> None:
        self._put_if({f"ps_copy/{copy}": (str(address), lease)}, {})

    def offer_spare(self, view: View, daemon: str, address: Address, lease: int) -> None:
        key = f"ps_spare/{daemon}"
        if key not in view.entries:
            self._put(view, {key: (str(address), lease)})

    def withdraw_spare(self, view: View, daemon: str) -> None:
        key = f"ps_spare/{daemon}"
        if key in view.entries:
            self.etcd.delete(self._root + key)

    def _put(self, view: View, values: dict[str, tuple[str, int]]) -> None:
        """Write, unless a key has changed since `view`. Read again to learn the outcome."""
        seen = {key: view.entries[key].revision if key in view.entries else 0 for key in values}
        self._put_if(values, seen)

    def _put_if(self, values: dict[str, tuple[str, int]], seen: dict[str, int]) -> None:
        self.etcd.put(
            {self._root + key: value for key, value in values.items()},
            {self._root + key: revision for key, revision in seen.items()},
        )


def _claim_keys(index: int, claim: Claim, lease: int) -> dict[str, tuple[str, int]]:
    text = f"{claim.boot_id} {claim.address}"
    return {f"ps/{index}": (str(claim.address), lease), f"ps_claim/{index}": (text, 0)}
