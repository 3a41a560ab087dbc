"""Checks on the client's plain arguments. Each failure names the argument."""

import math
import numbers
import operator
import os
import socket
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import timedelta
from typing import Any, cast

from pserver_proto.errors import InvalidArgumentError
from pserver_proto.limits import MAX_TRAINERS
from pserver_proto.model.clipping import check_max_norm
from pserver_proto.model.tensors import BFLOAT16, FLOAT16, INT8, DType
from pserver_proto.parsing import parse_choice, parse_seconds

Names = str | Iterable[str] | None

_COMPRESSIONS = {
    "float16": FLOAT16,
    "fp16": FLOAT16,
    "bfloat16": BFLOAT16,
    "bf16": BFLOAT16,
    "int8": INT8,
}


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


def number_in(value: Any, what: str, lowest: int, highest: int) -> int:
    if not lowest <= (number := whole_number(value, what)) <= highest:
        raise InvalidArgumentError(f"{what} must be from {lowest} to {highest}, not {number}")
    return number


def duration(value: Any, what: str) -> float:
    """Seconds above zero, from a number, a timedelta, or text such as "5m"."""
    if isinstance(value, timedelta):
        value = value.total_seconds()
    elif isinstance(value, str):
        try:
            value = parse_seconds(value)
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"{what} must be a number of seconds: {error}") from None
    if (seconds := finite_number(value, what)) <= 0:
        raise InvalidArgumentError(f"{what} must be a number of seconds above 0, not {seconds:g}")
    return seconds


def optional_duration(value: Any, what: str) -> float | None:
    return None if value is None else duration(value, what)


def compression_type(value: Any) -> DType | None:
    if value is None:
        return None
    return _COMPRESSIONS[parse_choice(value, _COMPRESSIONS, "compression")]


def max_norm(value: Any) -> float | None:
    """Infinity clips nothing, as in torch, but has the norm measured."""
    if value is None:
        return None
    return check_max_norm(math.inf if value == math.inf else finite_number(value, "max_grad_norm"))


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
    return number_in(value, what, 1, MAX_TRAINERS)


def rank() -> int | None:
    text = os.environ.get("RANK", "").strip()
    return int(text) if text.isdecimal() and int(text) < 1 << 32 else None


def default_name() -> str:
    rank = os.environ.get("RANK")
    return f"trainer {rank}" if rank else f"{socket.gethostname()}:{os.getpid()}"
