"""Finding a job's shards in etcd, and following them when spares take over."""

import logging
import threading
from collections.abc import Callable, Sequence

from pserver_proto.errors import PServerError, UnavailableError
from pserver_proto.etcd.client import Access
from pserver_proto.etcd.directory import Claim, Directory, View, all_claims
from pserver_proto.etcd.revisions import revision_of
from pserver_proto.net.addresses import EtcdUrl
from pserver_proto.net.deadline import Deadline, persist
from trainer_client.transport.link import Link

log = logging.getLogger(__name__)

_RETRY_SECONDS = 0.2
_WATCH_SECONDS = 2.0  # a watch cannot tell a quiet etcd from a frozen one, so it is renewed


class Discovery:
    def __init__(self, url: EtcdUrl) -> None:
        self.url = url
        self.view = View()  # the latest
        self._directory = Directory(url, Access.from_variables())

    def refresh(self) -> View:
        self.view = self._directory.read()
        return self.view

    def wait_for_claims(self, deadline: Deadline) -> list[Claim]:
        """One for each shard, by index."""
        return persist(lambda: self._claims(self.refresh()), deadline, _RETRY_SECONDS)

    def _claims(self, view: View) -> list[Claim]:
        if view.shards is None:
            raise UnavailableError(f"{self.url} has no ps_desired: no daemon has started that job")
        return all_claims(view.claims, view.shards)

    def follow(self, links: Callable[[], Sequence[Link]], closed: threading.Event) -> None:
        """Keep the links, which are in order, on the latest claims. They never go back."""
        threading.Thread(
            target=self._follow, args=(links, closed), name="pserver-etcd", daemon=True
        ).start()

    def _follow(self, links: Callable[[], Sequence[Link]], closed: threading.Event) -> None:
        in_touch = True
        while not closed.is_set():
            try:
                claims, in_touch = self.refresh().claims, True
                for index, link in enumerate(links()):
                    claim = claims.get(index)
                    if claim and claim.revision > revision_of(link.channel.boot_id):
                        log.info("shard %d has moved to %s", index, claim.address)
                        link.move(*claim)
            except Exception as error:  # the shards are where they were, so training goes on
                if in_touch:
                    log.warning("no takeover can be followed until this passes: %s", error)
                in_touch = False
                closed.wait(_RETRY_SECONDS)
            else:
                self._wait_for_change(closed)

    def _wait_for_change(self, closed: threading.Event) -> None:
        try:
            self._directory.wait_for_change(self.view, _WATCH_SECONDS)
        except PServerError:  # the next read renews the login, or shows what is wrong
            closed.wait(_RETRY_SECONDS)
