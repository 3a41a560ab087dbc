"""How shards that each read only their own files agree on a checkpoint.

A shard that finds a file damaged leaves a note with its name, before it serves. The others check
the noted files too: when they restore, and before each call until the job is under way. A note is
only a hint, so one that is out of date does no harm.
"""

import logging
from contextlib import suppress

from pserver.checkpoints.directory import Use
from pserver.checkpoints.files import Checkpoint
from pserver.checkpoints.manifest import DamagedError
from pserver.shard.shard import Shard
from pserver.threads import call_within
from pserver_proto.files.locations import Location, list_files, write_small

log = logging.getLogger(__name__)

_FOLDER = "damaged"
_LISTING_SECONDS = 2.0


class DamageNotes:
    def __init__(self, root: Location, shard: Shard) -> None:
        self.must_go_back = False
        self._folder, self._job, self._version = root / _FOLDER, shard.job, 0
        self._is_alone = shard.place.shards == 1
        self._trusted: set[str] = set()  # the restored checkpoint's files that had no note

    def heeding(self, use: Use) -> Use:
        """`use`, with the noted files checked first, and with a note of any damage."""

        def checked(checkpoint: Checkpoint) -> None:
            noted, records = list_files(self._folder), checkpoint.manifest.files()
            try:
                checkpoint.verify(record for record in records if record.name in noted)
                use(checkpoint)
            except DamagedError as error:
                if error.file:
                    with suppress(OSError):  # a full disk must not stop a restart
                        write_small(self._folder / error.file, b"")
                raise
            if not self._is_alone:
                self._trusted = {record.name for record in records} - noted.keys()
                self._version = self._job.outcome()[0]

        return checked

    def check(self) -> bool:
        """Sets and returns `must_go_back`: whether another shard has since found the restored
        checkpoint damaged. A shard that has trained on from it stays as it is."""
        version, trainers, _ = self._job.outcome()
        if trainers or self._job.writes or version != self._version:
            self._trusted = set()
        if self._trusted and not self.must_go_back:
            noted = call_within(_LISTING_SECONDS, lambda: {*list_files(self._folder)}, set[str]())
            if damaged := self._trusted & noted:
                log.warning("another shard has found %s damaged", min(damaged))
                self.must_go_back = True
        return self.must_go_back
