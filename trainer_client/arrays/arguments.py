"""Checks on the client's plain arguments. Each failure names the argument."""

import math
import numbers
import operator
import os
import socket
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

from pserver_proto.errors import InvalidArgumentError
from pserver_proto.limits import MAX_TRAINERS

Names = str | Iterable[str] | None


def require_mapping(value: Any, what: str) -> None:
    if not isinstance(value, dict) and not isinstance(value, Mapping):  # the first is quicker
        raise InvalidArgumentError(f"{what} must be a dict by name, not {type(value).__name__}")


def finite_number(value: Any, what: str) -> float:
    if type(value) is float or isinstance(value, numbers.Real) or hasattr(value, "item"):
        try:
            if math.isfinite(number := float(value)):
                return number
        except (TypeError, ValueError, OverflowError, RuntimeError):
            pass
    raise InvalidArgumentError(f"{what} must be a finite number, not {value!r:.80}")


def whole_number(value: Any, what: str) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise InvalidArgumentError(f"{what} must be a whole number, not {value!r:.80}") from None


def file_path(value: Any) -> Path:
    try:
        return Path(value).expanduser()
    except TypeError:
        raise InvalidArgumentError(f"path must be a file's name, not {value!r:.80}") from None


def chosen_names(
    names: Names, out: Mapping[str, Any] | None, every: Iterable[str]
) -> Iterable[str]:
    """`names`; by default those in `out`, or else `every` one."""
    if out is not None:
        require_mapping(out, "out")
    if names is None:
        return every if out is None else out
    listed = [names] if isinstance(names, str) or not isinstance(names, Iterable) else list(names)
    if not all(isinstance(name, str) for name in listed):
        raise InvalidArgumentError(f"names must be strings, not {names!r:.80}")
    return listed


def trainer_count(trainers: int | None) -> int:
    what, value = "trainers", cast(object, trainers)
    if trainers is None:
        what, value = "WORLD_SIZE", os.environ.get("WORLD_SIZE", "").strip() or "1"
        with suppress(ValueError):
            value = int(str(value))
    count = whole_number(value, what)
    if not 1 <= count <= MAX_TRAINERS:
        raise InvalidArgumentError(f"{what} must be from 1 to {MAX_TRAINERS}, not {count}")
    return count


def default_name() -> str:
    rank = os.environ.get("RANK")
    return f"trainer {rank}" if rank else f"{socket.gethostname()}:{os.getpid()}"
