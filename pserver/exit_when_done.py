"""--exit-when-done: saving a job whose trainers have finished, and telling its other daemons."""

import logging
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

from pserver.checkpoints.coordinator import Checkpointer
from pserver.shard.shard import Shard
from pserver_proto.errors import PServerError
from pserver_proto.net.addresses import Address
from pserver_proto.net.channels import Channel
from pserver_proto.net.credentials import Credentials
from pserver_proto.net.deadline import Deadline, persist
from pserver_proto.service_pb2 import EndRequest

log = logging.getLogger(__name__)

_DEFER_SECONDS = 3.0
_SAVE_SECONDS = 60.0  # for a spare to replace a shard that the last checkpoint needs
_TELL_SECONDS = 3.0
_RETRY_SECONDS = 0.25


class ExitWhenDone:
    """Shard 0 ends the job. The others step in later, in case it died before it heard the news."""

    def __init__(self, shard: Shard, checkpointer: Checkpointer) -> None:
        self._job, self._checkpointer = shard.job, checkpointer
        self._patience = _DEFER_SECONDS if shard.place.shard else 0.0
        self._done_since: float | None = None

    def is_due(self) -> bool:
        """Call it several times a second. Once it is true, the job is saved, or cannot be."""
        now = time.monotonic()
        if not self._job.is_done():
            self._done_since = None
            return False
        if self._done_since is None:
            self._done_since = now
            log.info("the last trainer has finished")
        if now - self._done_since < self._patience:
            return False
        try:
            self._checkpointer.save_changes()
        except PServerError as error:
            if now - self._done_since < _SAVE_SECONDS:
                log.warning("cannot save the finished job yet: %s", error)
                self._patience = time.monotonic() - self._done_since + _DEFER_SECONDS
                return False
            log.error("cannot save the finished job: %s", error)
            return True
        return self._job.is_done()  # a newcomer may have joined meanwhile


def tell_of_the_end(daemons: Iterable[Address], cluster: str, credentials: Credentials) -> None:
    def tell(address: Address) -> None:
        with closing(Channel(address, credentials)) as channel:
            call = partial(channel.call, "End", EndRequest(cluster=cluster), _TELL_SECONDS)
            try:
                persist(call, Deadline(_TELL_SECONDS), _RETRY_SECONDS)
            except PServerError as error:
                log.warning("%s was not told that the job is done: %s", address, error)

    with ThreadPoolExecutor() as pool:
        list(pool.map(tell, daemons))
