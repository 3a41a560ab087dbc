"""Where a user's file is written, and the error if it cannot be."""

import os
from pathlib import Path
from typing import Any

from pserver_proto.errors import PServerError
from pserver_proto.files.locations import Location, parse_location


class FileError(PServerError, OSError):
    """A model file cannot be read or written."""


def file_to_write(value: Any) -> Location:
    """The file that `value` names or links to, once it is known that one can be put there."""
    path = parse_location(value)
    if isinstance(path, Path) and os.path.islink(path):
        path = Path(os.path.realpath(path))
    if str(value).endswith(os.sep) or _is_directory(path):
        problem = f"it names a directory; add a file's name, as in {path / 'model.safetensors'}"
    elif not isinstance(path, Path):
        return path
    elif os.path.lexists(path) and not os.path.isfile(path):
        problem = "it is not a regular file"
    elif not os.path.isdir(path.parent):
        problem = f"there is no directory {path.parent}"
    elif not os.access(path.parent, os.W_OK):
        problem = f"the directory {path.parent} is not writable"
    else:
        return path
    raise FileError(f"cannot write {value}: {problem}")


def _is_directory(path: Location) -> bool:
    try:
        if isinstance(path, Path):
            return os.path.isdir(path)
        path.require_bucket()
        return path.is_dir()
    except OSError as error:
        raise FileError(f"cannot write {path}: {error.strerror}") from None
