"""A daemon's registration in etcd: it waits as a spare, claims an index, and keeps the claim."""

import logging
import secrets
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from pserver.discovery.etcd_layouts import KnownLayout, open_directory
from pserver.discovery.layouts import JobLayout
from pserver.flags import Settings
from pserver_proto.errors import InvalidArgumentError, PServerError, UnavailableError
from pserver_proto.etcd.directory import Claim, Directory, View
from pserver_proto.etcd.revisions import claimed_boot_id
from pserver_proto.net.addresses import Address

log = logging.getLogger(__name__)

_RETRY_SECONDS = 0.2
_RENEWALS_PER_LEASE = 4


class Won(NamedTuple):
    shard: int
    boot_id: str
    layout: JobLayout


def choose_address(settings: Settings, bound: Address, directory: Directory) -> Address:
    """After a call to etcd."""
    address = settings.advertised(bound, directory.etcd.local_host)
    if bound.is_wildcard and not settings.advertise and address.is_loopback:
        log.warning("other machines cannot reach %s; name this one with --advertise", address.host)
    return address


class Registration:
    """One thread talks to etcd. It sets the public fields, which others may read at any time.

    A daemon keeps its index while etcd is unreachable: only a later claim takes the index away.
    `recorded_revision` gives an index's highest revision in the checkpoint folder, so that
    revisions rise even if etcd has lost its data.
    """

    def __init__(
        self, settings: Settings, bound: Address, recorded_revision: Callable[[int], int]
    ) -> None:
        self.won: Won | None = None
        self.was_spare = False
        self.successor: Claim | None = None  # once this daemon has been replaced
        self.failure: Exception | None = None  # an error that must end the daemon
        self.claims: dict[int, Claim] = {}  # the latest claim seen on each index
        self.spares: list[Address] = []
        self._directory = open_directory(settings)
        self._settings, self._bound, self._recorded_revision = settings, bound, recorded_revision
        self._daemon = secrets.token_hex(8)
        self._address: Address | None = None
        self._layout = KnownLayout(self._directory, settings.shards)
        self._lease = 0
        self._free_since: dict[int, float] = {}
        self._trouble: type[Exception] | None = None
        self._lock = threading.Lock()  # so that nothing is written after `release`
        self._released = threading.Event()
        threading.Thread(target=self._run, name="etcd", daemon=True).start()

    @property
    def in_touch(self) -> bool:
        return bool(self._lease) and self._trouble is None

    def release(self) -> None:
        """Free the index now, and not when the lease ends."""
        self._released.set()
        with self._lock, suppress(PServerError):
            if self._lease:
                self._directory.etcd.revoke(self._lease)

    def _run(self) -> None:
        while not (self._released.is_set() or self.successor):
            try:
                with self._lock:
                    view = None if self._released.is_set() else self._step()
                if view:
                    self._wait(view)
            except Exception as error:
                # A wrong setting ends a daemon at its start. Later errors are only retried.
                if not isinstance(error, UnavailableError) and not (self.won or self.was_spare):
                    self.failure = error
                    return
                if self._trouble is not type(error):  # one line for each outage
                    self._trouble = type(error)
                    log.warning("retrying etcd after an error: %s", error)
                self._free_since.clear()  # the grace period starts again once etcd is back
                self._released.wait(_RETRY_SECONDS)

    def _wait(self, view: View) -> None:
        seconds = min(self._settings.etcd_lease / _RENEWALS_PER_LEASE, 5)
        try:
            self._directory.wait_for_change(view, _RETRY_SECONDS if self._free_since else seconds)
        except PServerError:
            self._released.wait(_RETRY_SECONDS)

    def _step(self) -> View:
        etcd = self._directory.etcd
        if not self._lease or not etcd.renew(self._lease):
            self._lease = etcd.grant(self._settings.etcd_lease)
        view = self._directory.read()
        if self._trouble:
            self._trouble = None
            log.info("etcd answers again")
        self._address = self._address or choose_address(
            self._settings, self._bound, self._directory
        )
        self._note(view)
        if layout := self._layout.agree(view):
            if self.won:
                self._keep(view, self.won.shard, Claim(self._address, self.won.boot_id))
            else:
                self._seek(view, self._address, layout)
        return view

    def _note(self, view: View) -> None:
        known = self.claims
        self.claims = known | {
            index: claim
            for index, claim in view.claims.items()
            if index not in known or claim.revision >= known[index].revision
        }
        self.spares = view.spares

    def _seek(self, view: View, address: Address, layout: JobLayout) -> None:
        if any(key.startswith("ps_copy/") for key in view.entries):
            raise InvalidArgumentError(
                f"other daemons of {self._directory.url} have --backups; give all of them the same"
            )
        now, indices = time.monotonic(), range(len(layout.places))
        for index, claim in view.claims.items():
            if claim.boot_id.endswith(self._daemon):
                self._free_since.clear()
                self._directory.withdraw_spare(view, self._daemon)
                if index in indices:
                    log.info(
                        "claimed shard %d as %s, at revision %d", index, address, claim.revision
                    )
                    self.won = Won(index, claim.boot_id, layout)
                else:  # the resize that had this index is over
                    self._daemon = secrets.token_hex(8)
                    self._directory.etcd.revoke(self._lease)
                return
        free = [index for index in indices if view.lease_on(index) is None]
        self._free_since = {index: self._free_since.get(index, now) for index in free}
        if not free:
            self._directory.offer_spare(view, self._daemon, address, self._lease)
            self.was_spare = True
        # An owner that only lost touch with etcd has the grace period to take its key back.
        grace = self._settings.etcd_lease / 2
        due = [
            index
            for index in free
            if now - self._free_since[index] >= grace
            or layout.is_joining(index)
            or not self._last_revision(index)
        ]
        if due:
            own = (i for i in due if i in self.claims and self.claims[i].address == address)
            index = next(own, due[0])
            revision = max(view.revision, self._last_revision(index)) + 1
            claim = Claim(address, claimed_boot_id(revision, self._daemon))
            self._directory.claim(view, index, claim, self._lease)

    def _last_revision(self, index: int) -> int:
        """0 if the index was never claimed."""
        seen = self.claims[index].revision if index in self.claims else 0
        return max(seen, self._recorded_revision(index))

    def _keep(self, view: View, index: int, own: Claim) -> None:
        latest = self.claims[index]
        if latest != own:
            self.successor = latest
        elif view.lease_on(index) != self._lease or view.claims.get(index) != own:
            log.warning("the key of shard %d in etcd had lapsed; taking it back", index)
            self._directory.claim(view, index, own, self._lease)
        self._directory.withdraw_spare(view, self._daemon)
