"""Choices, durations and paths as people type them, in arguments, flags and variables."""

import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from pserver_proto.errors import InvalidArgumentError

_UNITS = {
    0.001: ("ms",),
    1: ("s", "sec", "secs", "second", "seconds"),
    60: ("m", "min", "mins", "minute", "minutes"),
    3600: ("h", "hr", "hrs", "hour", "hours"),
    86400: ("d", "day", "days"),
}
_SECONDS_IN = {name: seconds for seconds, names in _UNITS.items() for name in names}
_TERM = re.compile(r"([0-9]+(?:\.[0-9]*)?|\.[0-9]+) *([a-z]+) *")

# Beginnings that the system would take for a relative path, though nobody means one.
_NOT_PATHS = {
    r"""\s*["'“”‘’]""": "still has its quotes; remove them, since no shell has",
    r"\s*\$[\w{(]": "starts with a variable that was not expanded; write its value",
    r"\s*[A-Za-z][\w+.:-]+://": "is a URL, but only a local path works here",
    r"\s*[A-Za-z][\w+.:-]+:/": "is a URL that has lost a slash, as in a Path; write it with two",
}


def parse_choice(value: Any, choices: Collection[str], what: str) -> str:
    """One of `choices`, which are in lower case. `value` may be in any."""
    if isinstance(value, str) and (choice := value.strip().lower()) in choices:
        return choice
    *others, last = (f'"{choice}"' for choice in choices)
    raise InvalidArgumentError(f"{what} must be {', '.join(others)} or {last}, not {value!r:.80}")


def parse_seconds(text: str) -> float:
    """Read "90", "90s", "1.5m" or "1m30s"."""
    spelt = text.strip().lower()
    try:
        if _TERM.sub("", spelt) or not spelt:
            return float(spelt)
        return sum(float(count) * _SECONDS_IN[unit] for count, unit in _TERM.findall(spelt))
    except (ValueError, KeyError):
        raise InvalidArgumentError(f"{text!r} is not a duration such as 10, 10s or 5m") from None


def parse_path(value: Any) -> Path:
    """A local path, with `~` expanded."""
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str) or "\0" in text:
        raise InvalidArgumentError(f"path must be a file's name, not {value!r:.80}")
    for pattern, problem in _NOT_PATHS.items():
        if re.match(pattern, text):
            raise InvalidArgumentError(f"the path {text} {problem}")
    try:
        return Path(text).expanduser()
    except RuntimeError:
        raise InvalidArgumentError(f"the path {text} starts with an unknown home folder") from None
