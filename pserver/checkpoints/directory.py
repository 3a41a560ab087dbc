"""The checkpoints within --checkpoint-dir: their order, fencing, and which are kept."""

import logging
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from pserver.checkpoints.files import Checkpoint
from pserver.checkpoints.folders import NAME, NUMBERED, folders_in, number_of
from pserver.checkpoints.manifest import MANIFEST, DamagedError, Manifest
from pserver_proto.errors import InvalidArgumentError, StateError
from pserver_proto.etcd.revisions import revision_of
from pserver_proto.files.locations import Location, list_files, modified, write_small

log = logging.getLogger(__name__)

_CLAIMS = "claims"  # a folder with an empty file, INDEX-REVISION, for each shard with a revision
# Files that name a checkpoint's folder.
_RESTORED = "restored"  # then the highest number at that time; it is the newest until a higher one
_BEFORE_ROLLBACK = "before-rollback"  # the one that the latest unsaved shard went back to

Use = Callable[[Checkpoint], object]
"""Reads a checkpoint. After a DamagedError it is called again, with an older one."""


class FencedError(StateError):
    def __init__(self, index: int) -> None:
        super().__init__(f"another daemon has taken over shard {index}")
        self.index = index


class Listed(NamedTuple):
    name: str | None
    folder: str


def check_checkpoint_name(name: str) -> None:
    if name and not re.fullmatch(NAME, name):
        raise InvalidArgumentError(
            f"the checkpoint name {name!r} must have at most 128 letters, digits, '_', '.' "
            "and '-', and start with neither of the last two"
        )


def is_checkpoint(folder: Location) -> bool:
    return (folder / MANIFEST).exists()


class CheckpointDir:
    """Fencing needs no etcd here. A successor records its revision, then abandons the unfinished
    folders, then restores. A commit checks the records, then completes its folder. So a checkpoint
    with a replaced daemon's file is either complete before the successor looks, or never.
    """

    def __init__(self, root: Location) -> None:
        self.root, self.folders = root, folders_in(root)
        self._whole: str | None = None  # the latest that this daemon has read or written

    def create(self) -> None:
        """Raises unless checkpoints can be written here."""
        if is_checkpoint(self.root):
            advice = f"pass its parent as --checkpoint-dir, and --restore {self.root.name}"
            if not NUMBERED.fullmatch(self.root.name):
                advice = "move it to NEW_FOLDER/checkpoint-000001, and pass NEW_FOLDER"
            raise InvalidArgumentError(f"{self.root} is one checkpoint: {advice}")
        self.folders.create()

    # Order

    def listed(self) -> list[Listed]:
        """Newest first."""
        folders, (restored, highest) = self.folders.complete(), self._restored()
        stands = all(number_of(folder) <= highest for folder in folders)
        folders.sort(key=lambda folder: (not stands or folder != restored, -number_of(folder)))
        return [Listed(m["name"], m[0]) for m in map(NUMBERED.fullmatch, folders) if m]

    def _restored(self) -> tuple[str, int]:
        """The folder that --restore last chose, and the highest number at that time."""
        folder, _, highest = self._read(_RESTORED).partition(" ")
        return folder, int(highest) if highest.isdecimal() else 0

    def _highest_number(self) -> int:
        """So far. After --restore, `make_room` may have removed the checkpoint that had it."""
        return max([self._restored()[1], *map(number_of, self.folders.numbered())])

    def _next_folder(self, name: str) -> str:
        return f"checkpoint-{self._highest_number() + 1:06}{name and '-'}{name}"

    def _read(self, name: str) -> str:
        with suppress(FileNotFoundError):
            return (self.root / name).read_bytes().decode(errors="replace")
        return ""

    def make_newest(self, checkpoint: Checkpoint) -> None:
        """After --restore, so that a shard that restarts does not return to the abandoned run."""
        text = f"{checkpoint.folder.name} {self._highest_number()}"
        write_small(self.root / _RESTORED, text.encode())

    def note_rollback(self, checkpoint: Checkpoint) -> None:
        write_small(self.root / _BEFORE_ROLLBACK, checkpoint.folder.name.encode())

    def newest_manifest(self) -> Manifest | None:
        listed = self.listed()
        return Manifest.read(self.root / listed[0].folder) if listed else None

    def newest(self) -> tuple[str, float] | None:
        """Its folder's name, and the wall time at which it was written."""
        listed = self.listed()
        return (
            (listed[0].folder, modified(self.root / listed[0].folder / MANIFEST))
            if listed
            else None
        )

    # Choosing

    def choose(self, name: str | None = None, use: Use = Checkpoint.verify) -> Checkpoint | None:
        """The one of that name, or else the newest that is whole. None if there never was one."""
        if name:
            return self._use(self._named(name), use)
        problems = []
        for item in self.listed():
            try:
                return self._use(item.folder, use)
            except DamagedError as error:
                log.warning("skipping %s: %s", item.folder, error)
                problems.append(str(error))
        if problems:
            raise DamagedError(f"no checkpoint in {self.root} is usable: {'; '.join(problems)}")
        return None

    def _use(self, folder: str, use: Use) -> Checkpoint:
        checkpoint = Checkpoint.read(self.root / folder)
        checkpoint.require_files()
        use(checkpoint)
        self._whole = folder
        return checkpoint

    def _named(self, name: str) -> str:
        listed = self.listed()
        for wanted in (name, self._read(name) if name == _BEFORE_ROLLBACK else name):
            for item in listed:
                if wanted in item:
                    return item.folder
        known = ", ".join(item.name or item.folder for item in listed) or "none"
        raise InvalidArgumentError(f"{self.root} has no checkpoint {name!r}; it has {known}")

    # Fencing

    def _revisions(self) -> dict[int, list[int]]:
        revisions: dict[int, list[int]] = {}
        for name in list_files(self.root / _CLAIMS):
            index, _, revision = name.partition("-")
            if index.isdecimal() and revision.isdecimal():
                revisions.setdefault(int(index), []).append(int(revision))
        return revisions

    def latest_revision(self, index: int) -> int:
        return max(self._revisions().get(index, [0]))

    def take_over(self, index: int, boot_id: str) -> None:
        """Shut earlier daemons of this index out of all later checkpoints."""
        if revision := revision_of(boot_id):
            write_small(self.root / _CLAIMS / f"{index}-{revision}", b"")
            for earlier in self._revisions().get(index, ()):
                if earlier < revision:
                    (self.root / _CLAIMS / f"{index}-{earlier}").unlink(missing_ok=True)

    def _require_current(self, boot_ids: dict[int, str]) -> None:
        revisions = self._revisions()
        for index, boot_id in boot_ids.items():
            if 0 < revision_of(boot_id) < max(revisions.get(index, [0])):
                raise FencedError(index)

    def sweep(self, index: int, boot_id: str) -> None:
        """Abandon the unfinished folders."""
        unfinished = self.folders.unfinished()  # before the check, so none can be a successor's
        self._require_current({index: boot_id})
        for folder in unfinished:
            self.folders.abandon(folder)

    # Saving

    def begin(self, boot_id: str = "", name: str = "") -> str:
        """A new folder for shard 0. What earlier saves left unfinished is abandoned."""
        self.sweep(0, boot_id)
        return self.folders.begin(partial(self._next_folder, name))

    def commit(
        self, folder: str, manifest: Manifest, name: str, base: Checkpoint | None = None
    ) -> Checkpoint:
        def check() -> None:
            self._require_current(dict(enumerate(entry.boot for entry in manifest.shards)))
            self._require_job(manifest.job)

        choose = partial(self._next_folder, name)
        checkpoint = self.folders.commit(folder, manifest, base, check, choose)
        self._whole = checkpoint.folder.name
        return checkpoint

    def _require_job(self, job: str) -> None:
        with suppress(DamagedError):
            if (newest := self.newest_manifest()) and newest.job != job:
                raise StateError(
                    f"{self.root} now holds another job's checkpoints; give each job its own folder"
                )

    # Retention

    def make_room(self, keep: int, *, was_full: bool) -> None:
        """If the disk is short, remove now what the next checkpoint would displace, but never the
        last whole one."""
        with suppress(FileNotFoundError):
            if self._whole and self.folders.needs_room(self._whole, was_full=was_full):
                self._prune(max(1, keep - 1), spared=self._whole)

    def prune(self, keep: int) -> None:
        self._prune(keep, spared=self._read(_BEFORE_ROLLBACK))

    def _prune(self, keep: int, spared: str) -> None:
        """Keep the newest `keep` that have no name, and the newest of each name."""
        seen: dict[str | None, int] = {}
        surplus = []
        for name, folder in self.listed():
            seen[name] = seen.get(name, 0) + 1
            if seen[name] > (1 if name else keep) and folder != spared:
                surplus.append(folder)
        self.folders.remove(surplus)
