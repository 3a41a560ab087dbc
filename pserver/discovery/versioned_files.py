"""A value with compare-and-swap, in a folder that daemons share.

Each version is a file with its number. link() publishes it, and fails if another has that number,
so none may be removed while the job runs.
"""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pserver_proto.errors import UnavailableError
from pserver_proto.files.locations import sync_folder


@contextmanager
def reaching(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UnavailableError(f"the records in {folder} are out of reach: {error}") from None


def read_latest(folder: Path) -> tuple[str, int] | None:
    """Its text and its version."""
    with reaching(folder):
        names = []
        with suppress(FileNotFoundError):
            names = os.listdir(folder)
        version = max((int(name) for name in names if name.isdecimal()), default=0)
        return ((folder / str(version)).read_text(), version) if version else None


def write_after(folder: Path, version: int, text: str) -> None:
    """Nothing happens unless that version is the latest."""
    draft = folder / f".{secrets.token_hex(8)}"
    with reaching(folder):
        folder.mkdir(exist_ok=True)
        try:
            with draft.open("x") as file:
                file.write(text)
                file.flush()
                os.fsync(file.fileno())
            with suppress(FileExistsError):
                os.link(draft, folder / str(version + 1))
        finally:
            draft.unlink(missing_ok=True)
        sync_folder(folder)
