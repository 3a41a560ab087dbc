"""How a checkpoint's folder is begun, committed and removed: on a disk, and in a store.

Either way a commit and an `abandon` of one folder exclude each other, which fencing relies on.
"""

import os
import re
import secrets
import shutil
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from pathlib import Path

from pserver.checkpoints.files import Checkpoint
from pserver.checkpoints.manifest import MANIFEST, DamagedError, Manifest
from pserver_proto.errors import InvalidArgumentError, StateError
from pserver_proto.files.locations import Location, replace_durably, sync_folder, write_small
from pserver_proto.files.stores import StorePath

NAME = r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}"
NUMBERED = re.compile(rf"checkpoint-(?P<number>[0-9]{{6,}})(?:-(?P<name>{NAME}))?")
_PARTIAL = re.compile(r"partial-[0-9a-f]{16}")
_GROWTH = 1.05  # from one checkpoint to the next
_BEGUN = "begun"  # an empty file, so that a folder with no data is seen before its manifest
_WITHDRAWN = b'{"withdrawn": true}\n'  # in place of a manifest

Choose = Callable[[], str]
"""Gives the name for a new checkpoint's folder."""


class Folders(ABC):
    """Folders are named within `root`."""

    root: Location
    has_links: bool  # whether a folder can hold another's file without a copy of it

    @abstractmethod
    def create(self) -> None:
        """Raises unless files can be written here."""

    @abstractmethod
    def complete(self) -> list[str]: ...

    @abstractmethod
    def unfinished(self) -> list[str]: ...

    def numbered(self) -> list[str]:
        """All whose numbers are taken."""
        return self.complete()

    @abstractmethod
    def begin(self, choose: Choose) -> str: ...

    @abstractmethod
    def begun(self, folder: str) -> Location:
        """What `begin` has returned on shard 0. It is quick, since training may wait for it."""

    @abstractmethod
    def commit(
        self,
        folder: str,
        manifest: Manifest,
        base: Checkpoint | None,
        check: Callable[[], None],
        choose: Choose,
    ) -> Checkpoint:
        """Files that the folder lacks are those of `base`. `check` runs once `unfinished` lists the
        folder, and may raise."""

    @abstractmethod
    def abandon(self, folder: str) -> None:
        """Unless it has been committed."""

    @abstractmethod
    def remove(self, folders: Collection[str]) -> None:
        """These complete ones. Files stay for as long as another needs them."""

    def needs_room(self, newest: str, *, was_full: bool) -> bool:
        """Whether to remove checkpoints before the next is written. It is quick, too."""
        return False


def folders_in(root: Location) -> Folders:
    return DiskFolders(root) if isinstance(root, Path) else StoreFolders(root)


def _require_shared(checkpoint: Checkpoint) -> None:
    try:
        checkpoint.require_files()
    except DamagedError as error:
        raise StateError(f"{error}; all shards must share --checkpoint-dir") from None


class DiskFolders(Folders):
    """A checkpoint is written in a partial folder, and renamed once its manifest is on disk."""

    root: Path
    has_links = True

    def __init__(self, root: Path) -> None:
        self.root = root

    def create(self) -> None:
        self.root.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=self.root).close()

    def complete(self) -> list[str]:
        return [*filter(NUMBERED.fullmatch, os.listdir(self.root))]

    def unfinished(self) -> list[str]:
        return [*filter(_PARTIAL.fullmatch, os.listdir(self.root))]

    def _partial_path(self) -> Path:
        return self.root / f"partial-{secrets.token_hex(8)}"

    def begin(self, choose: Choose) -> str:
        (folder := self._partial_path()).mkdir()
        return folder.name

    def begun(self, folder: str) -> Path:
        _require_form(folder, _PARTIAL)
        if not (self.root / folder).is_dir():
            raise StateError(
                f"{self.root} lacks shard 0's folder: shards must share --checkpoint-dir"
            )
        return self.root / folder

    def commit(
        self,
        folder: str,
        manifest: Manifest,
        base: Checkpoint | None,
        check: Callable[[], None],
        choose: Choose,
    ) -> Checkpoint:
        partial = self.root / folder
        if base:
            for record in {*manifest.files()} & {*base.manifest.files()}:
                _link(self.root / base.folder.name / record.name, partial / record.name)
        write_small(partial / MANIFEST, manifest.encode(), may_make_folder=False)
        check()
        final = partial.rename(self.root / choose())
        sync_folder(self.root)
        return Checkpoint(final, manifest)

    def abandon(self, folder: str) -> None:
        # The rename comes first, so that half a folder can neither look complete nor be committed.
        with suppress(FileNotFoundError):
            shutil.rmtree((self.root / folder).rename(self._partial_path()), ignore_errors=True)

    def remove(self, folders: Collection[str]) -> None:
        for folder in folders:
            self.abandon(folder)

    def needs_room(self, newest: str, *, was_full: bool) -> bool:
        size = sum(path.stat().st_size for path in (self.root / newest).iterdir())
        return was_full or shutil.disk_usage(self.root).free <= size * _GROWTH


def _link(source: Path, target: Path) -> None:
    try:
        target.hardlink_to(source)
    except OSError:  # some file systems have no hard links
        with source.open("rb") as original, replace_durably(target) as copy:
            shutil.copyfileobj(original, copy)


class StoreFolders(Folders):
    """There is no rename, so a folder has its last name from the start. The commit creates the
    manifest if there is none, and `abandon` creates a withdrawn one if there is none.

    A withdrawn manifest goes only after a higher number is complete. So whatever a frozen daemon
    writes later cannot be the newest checkpoint.
    """

    root: StorePath
    has_links = False

    def __init__(self, root: StorePath) -> None:
        self.root = root

    def create(self) -> None:
        self.root.require_bucket()
        probe = self.root / f".probe-{secrets.token_hex(8)}"
        try:
            if not probe.create(b"1") or probe.create(b"2"):
                raise InvalidArgumentError(
                    f"{self.root} cannot hold checkpoints: its store ignores conditional writes"
                )
        finally:
            with suppress(OSError):
                probe.unlink()

    def _contents(self) -> dict[str, dict[str, int]]:
        """By folder, its files' sizes."""
        contents: dict[str, dict[str, int]] = {}
        for path, file in self.root.files().items():
            folder, _, name = path.partition("/")
            if name and NUMBERED.fullmatch(folder):
                contents.setdefault(folder, {})[name] = file.size
        return contents

    def complete(self) -> list[str]:
        return _complete(self._contents())

    def unfinished(self) -> list[str]:
        return [folder for folder, files in self._contents().items() if MANIFEST not in files]

    def numbered(self) -> list[str]:
        return [*self._contents()]

    def begin(self, choose: Choose) -> str:
        return choose()

    def begun(self, folder: str) -> StorePath:
        _require_form(folder, NUMBERED)
        return self.root / folder

    def commit(
        self,
        folder: str,
        manifest: Manifest,
        base: Checkpoint | None,
        check: Callable[[], None],
        choose: Choose,
    ) -> Checkpoint:
        if base:
            earlier = base.manifest.files()
            manifest = manifest.placed({r.name: r.folder or base.folder.name for r in earlier})
        path = self.root / folder
        (path / _BEGUN).write_bytes(b"")
        check()
        _require_shared(checkpoint := Checkpoint(path, manifest))
        if not (path / MANIFEST).create(manifest.encode()):
            raise StateError(f"{path} was given up, since a shard has restarted meanwhile")
        return checkpoint

    def abandon(self, folder: str) -> None:
        path = self.root / folder
        files = path.files()  # with a withdrawn manifest, it may still have files of a chain
        if files and MANIFEST not in files and (path / MANIFEST).create(_WITHDRAWN):
            for name in files:
                (path / name).unlink(missing_ok=True)

    def remove(self, folders: Collection[str]) -> None:
        for folder in folders:
            (self.root / folder / MANIFEST).write_bytes(_WITHDRAWN)
        contents = self._contents()
        complete = _complete(contents)
        needed, highest = self._needed_by(complete), max(map(number_of, complete), default=0)
        for folder, files in contents.items():
            if folder in complete or (MANIFEST not in files and number_of(folder) >= highest):
                continue
            kept = {name for name in files if self.root / folder / name in needed}
            kept |= {MANIFEST} if kept or number_of(folder) > highest else set()
            for name in sorted(files.keys() - kept, key=MANIFEST.__eq__):
                (self.root / folder / name).unlink(missing_ok=True)

    def _needed_by(self, folders: Iterable[str]) -> set[Location]:
        needed: set[Location] = set()
        for folder in folders:
            with suppress(DamagedError):
                checkpoint = Checkpoint.read(self.root / folder)
                needed.update(map(checkpoint.path, checkpoint.manifest.files()))
        return needed


def _complete(contents: dict[str, dict[str, int]]) -> list[str]:
    withdrawn = len(_WITHDRAWN)
    return [name for name, sizes in contents.items() if sizes.get(MANIFEST, withdrawn) != withdrawn]


def number_of(folder: str) -> int:
    return int(folder.split("-")[1])


def _require_form(folder: str, form: re.Pattern[str]) -> None:
    if not form.fullmatch(folder):
        raise InvalidArgumentError(
            f"{folder!r} is not the name of a checkpoint in progress; all shards must share "
            "--checkpoint-dir"
        )
