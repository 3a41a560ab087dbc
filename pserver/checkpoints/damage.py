"""How shards that each read only their own files agree on a checkpoint.

A shard that finds a file damaged leaves a note with its name, before it serves. The others check
the noted files too. A note is only a hint, so one that is out of date does no harm.
"""

from contextlib import suppress

from pserver.checkpoints.directory import Use
from pserver.checkpoints.files import Checkpoint
from pserver.checkpoints.manifest import DamagedError
from pserver_proto.files.locations import Location, list_files, write_small

_FOLDER = "damaged"


class DamageNotes:
    def __init__(self, root: Location) -> None:
        self._folder = root / _FOLDER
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
            self._trusted = {record.name for record in records} - noted.keys()

        return checked

    def found_since(self) -> str | None:
        """A file of the restored checkpoint that another shard has since found damaged."""
        with suppress(OSError):
            return min(self._trusted & list_files(self._folder).keys(), default=None)
        return None
