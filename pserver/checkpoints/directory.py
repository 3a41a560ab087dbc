"""The folders within --checkpoint-dir: making, choosing and removing them."""

import logging
import re
import secrets
import shutil
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from pserver.checkpoints.manifest import MANIFEST, DamagedError, FileRecord, Manifest
from pserver_proto.errors import InvalidArgumentError, StateError
from pserver_proto.etcd.revisions import revision_of
from pserver_proto.files.tensor_files import (
    Shapes,
    TensorFile,
    open_tensor_file,
    replace_durably,
    sync_folder,
)

log = logging.getLogger(__name__)

_NAME = r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}"
_COMPLETE = re.compile(rf"checkpoint-(?P<number>[0-9]{{6,}})(?:-(?P<name>{_NAME}))?")
_PARTIAL = re.compile(r"partial-[0-9a-f]{16}")
_CLAIMS = "claims"  # a folder with an empty file, INDEX-REVISION, for each shard with a revision
_GROWTH = 1.05  # from one checkpoint to the next
# Files that name a checkpoint's folder.
_RESTORED = "restored"  # then the highest number at that time; it is the newest until a higher one
_BEFORE_ROLLBACK = "before-rollback"  # the one that the latest unsaved shard went back to


class FencedError(StateError):
    def __init__(self, index: int) -> None:
        super().__init__(f"another daemon has taken over shard {index}")
        self.index = index


class DivergedError(StateError):
    def __init__(self, what: str) -> None:
        super().__init__(
            f"{what} has NaN or infinity, which must not displace the last good checkpoint; "
            "restart the shards to go back to that one"
        )


class Checkpoint(NamedTuple):
    folder: Path
    manifest: Manifest

    def open(self, record: FileRecord, shapes: Shapes, stack: ExitStack) -> TensorFile:
        """One of its files, which must hold just these tensors. `stack` closes it."""
        path = self.folder / record.name
        file = stack.enter_context(open_tensor_file(path))
        if file.shapes != shapes:
            raise DamagedError(f"{path} does not hold the tensors that the manifest lists")
        return file


class _Listed(NamedTuple):
    number: int
    name: str | None
    folder: Path


def check_checkpoint_name(name: str) -> None:
    if name and not re.fullmatch(_NAME, name):
        raise InvalidArgumentError(
            f"the checkpoint name {name!r} must have at most 128 letters, digits, '_', '.' "
            "and '-', and start with neither of the last two"
        )


def verified(folder: Path) -> Checkpoint:
    """Every shard checks every file, so that all of them choose the same checkpoint."""
    manifest = Manifest.read(folder)
    for entry in manifest.shards:
        for record in entry.files():
            record.verify(folder)
    return Checkpoint(folder, manifest)


class CheckpointDir:
    """A checkpoint is written in a partial folder, and renamed once its manifest is on disk.

    Fencing needs no etcd here. A successor records its revision, then removes the partial folders,
    then restores. A commit checks the records, then renames its folder. So a checkpoint with a
    replaced daemon's file is either complete before the successor looks, or never.
    """

    def __init__(self, root: Path) -> None:
        self.root = root
        self._whole: Path | None = None  # the latest that this daemon has checked or written

    def create(self) -> None:
        """Raises unless checkpoints can be written here."""
        if (self.root / MANIFEST).exists():
            raise InvalidArgumentError(
                f"{self.root} is one checkpoint: pass its parent as --checkpoint-dir, "
                f"and --restore {self.root.name}"
            )
        self.root.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=self.root).close()

    def _listed(self) -> list[_Listed]:
        """Newest first."""
        matches = ((_COMPLETE.fullmatch(path.name), path) for path in self.root.iterdir())
        listed = [
            _Listed(int(match["number"]), match["name"], path) for match, path in matches if match
        ]
        restored, highest = self._restored()
        stands = all(item.number <= highest for item in listed)
        return sorted(listed, key=lambda i: (not stands or i.folder.name != restored, -i.number))

    def _restored(self) -> tuple[str, int]:
        """The folder that --restore last chose, and the highest number at that time."""
        folder, _, highest = self._read(_RESTORED).partition(" ")
        return folder, int(highest) if highest.isdecimal() else 0

    def _highest_number(self) -> int:
        """So far. After --restore, `make_room` may have removed the checkpoint that had it."""
        return max([self._restored()[1], *(item.number for item in self._listed())])

    def _read(self, name: str) -> str:
        with suppress(FileNotFoundError):
            return (self.root / name).read_text()
        return ""

    def _write(self, name: str, text: str) -> None:
        with replace_durably(self.root / name) as file:
            file.write(text.encode())

    def make_newest(self, checkpoint: Checkpoint) -> None:
        """After --restore, so that a shard that restarts does not return to the abandoned run."""
        self._write(_RESTORED, f"{checkpoint.folder.name} {self._highest_number()}")

    def note_rollback(self, checkpoint: Checkpoint) -> None:
        self._write(_BEFORE_ROLLBACK, checkpoint.folder.name)

    def newest_manifest(self) -> Manifest | None:
        listed = self._listed()
        return Manifest.read(listed[0].folder) if listed else None

    def newest(self) -> tuple[str, float] | None:
        """Its folder's name, and the wall time at which it was written."""
        listed = self._listed()
        return (listed[0].folder.name, listed[0].folder.stat().st_mtime) if listed else None

    def choose(self, name: str | None = None) -> Checkpoint | None:
        """The one of that name, or else the newest that is whole. None if there never was one."""
        checkpoint = verified(self._named(name)) if name else self._newest_whole()
        self._whole = checkpoint and checkpoint.folder
        return checkpoint

    def _named(self, name: str) -> Path:
        listed = self._listed()
        for wanted in (name, self._read(name) if name == _BEFORE_ROLLBACK else name):
            for item in listed:
                if wanted in (item.name, item.folder.name):
                    return item.folder
        known = ", ".join(item.name or item.folder.name for item in listed) or "none"
        raise InvalidArgumentError(f"{self.root} has no checkpoint {name!r}; it has {known}")

    def _newest_whole(self) -> Checkpoint | None:
        problems = []
        for item in self._listed():
            try:
                return verified(item.folder)
            except DamagedError as error:
                log.warning("skipping %s: %s", item.folder.name, error)
                problems.append(str(error))
        if problems:
            raise DamagedError(f"no checkpoint in {self.root} is usable: {'; '.join(problems)}")
        return None

    def _records(self, index: int) -> dict[int, Path]:
        paths = (self.root / _CLAIMS).glob(f"{index}-*")
        return {int(tail): p for p in paths if (tail := p.name.partition("-")[2]).isdecimal()}

    def latest_revision(self, index: int) -> int:
        return max(self._records(index), default=0)

    def take_over(self, index: int, boot_id: str) -> None:
        """Shut earlier daemons of this index out of all later checkpoints."""
        if revision := revision_of(boot_id):
            (self.root / _CLAIMS).mkdir(exist_ok=True)
            (self.root / _CLAIMS / f"{index}-{revision}").touch()
            for earlier, path in self._records(index).items():
                if earlier < revision:
                    path.unlink(missing_ok=True)

    def _require_current(self, index: int, boot_id: str) -> None:
        if 0 < revision_of(boot_id) < self.latest_revision(index):
            raise FencedError(index)

    def sweep(self, index: int, boot_id: str) -> None:
        """Remove the partial folders."""
        # Listed before the check, so none can be a successor's.
        unfinished = [path for path in self.root.iterdir() if _PARTIAL.fullmatch(path.name)]
        self._require_current(index, boot_id)
        for path in unfinished:
            self._remove(path)

    def _remove(self, folder: Path) -> None:
        # The rename comes first, so that half a folder can neither look complete nor be committed.
        with suppress(FileNotFoundError):
            shutil.rmtree(folder.rename(self._partial_path()), ignore_errors=True)

    def begin(self, boot_id: str = "") -> Path:
        """A new partial folder for shard 0. What earlier saves left unfinished is removed."""
        self.sweep(0, boot_id)
        folder = self._partial_path()
        folder.mkdir()
        return folder

    def _partial_path(self) -> Path:
        return self.root / f"partial-{secrets.token_hex(8)}"

    def partial(self, name: str) -> Path:
        """The folder that shard 0 has begun."""
        if not _PARTIAL.fullmatch(name):
            raise InvalidArgumentError(f"{name!r} is not the name of a checkpoint in progress")
        if not (self.root / name).is_dir():
            raise StateError(
                f"{self.root} lacks shard 0's folder: shards must share --checkpoint-dir"
            )
        return self.root / name

    def commit(self, partial: Path, manifest: Manifest, name: str) -> Path:
        manifest.write(partial)
        for index, entry in enumerate(manifest.shards):
            self._require_current(index, entry.boot)
        self._require_job(manifest.job)
        number = self._highest_number() + 1
        folder = self._whole = partial.rename(
            self.root / f"checkpoint-{number:06}{name and '-'}{name}"
        )
        sync_folder(self.root)
        return folder

    def _require_job(self, job: str) -> None:
        with suppress(DamagedError):
            if (newest := self.newest_manifest()) and newest.job != job:
                raise StateError(
                    f"{self.root} now holds another job's checkpoints; give each job its own folder"
                )

    def has_room(self) -> bool:
        """Whether the disk would take another checkpoint like the newest."""
        sizes = [path.stat().st_size for i in self._listed()[:1] for path in i.folder.iterdir()]
        return shutil.disk_usage(self.root).free > sum(sizes) * _GROWTH

    def make_room(self, keep: int) -> None:
        """Remove now what the next checkpoint would displace, but never the last whole one."""
        self._prune(max(1, keep - 1), spared=self._whole)

    def prune(self, keep: int) -> None:
        self._prune(keep, spared=self.root / self._read(_BEFORE_ROLLBACK))

    def _prune(self, keep: int, spared: Path | None) -> None:
        """Keep the newest `keep` that have no name, and the newest of each name."""
        seen: dict[str | None, int] = {}
        for item in self._listed():
            seen[item.name] = seen.get(item.name, 0) + 1
            if seen[item.name] > (1 if item.name else keep) and item.folder != spared:
                self._remove(item.folder)
