"""The errors that cross the wire, each with its gRPC status code."""

import logging
from typing import ClassVar

# Error text travels in gRPC metadata, percent-encoded, and that is limited to 8 KB.
_MAX_MESSAGE_BYTES = 2000


class PServerError(Exception):
    """Any failure that pserver reports."""

    code: ClassVar[int] = 2


class InvalidArgumentError(PServerError, ValueError):
    """A wrong argument. Nothing has changed."""

    code = 3


class DeadlineError(PServerError, TimeoutError):
    code = 4


class UnknownNameError(PServerError, KeyError):
    code = 5

    def __str__(self) -> str:
        return Exception.__str__(self)  # KeyError would add quotes


class ExhaustedError(PServerError):
    """Past a limit, or out of memory or disk."""

    code = 8


class StateError(PServerError):
    """The job's state does not allow this call."""

    code = 9


class EvictedError(PServerError):
    """The shard has dropped this trainer, which must rejoin under a new identity."""

    code = 10


class OutdatedError(StateError):
    """A scan or a load cannot go on, since its shard has lost its place. It may start again."""

    code = 11


class UnavailableError(PServerError):
    """The shard cannot be reached just now. Callers retry until their deadline."""

    code = 14


class DeniedError(PServerError):
    code = 16


_BY_CODE = {kind.code: kind for kind in PServerError.__subclasses__()}
_BY_CODE[OutdatedError.code] = OutdatedError


def unknown_parameter(name: object) -> UnknownNameError:
    return UnknownNameError(f"parameter: {name} does not exist")


def unknown_table(name: object, *, was_dropped: bool = False) -> UnknownNameError:
    cause = "; it was dropped, and only init_table brings it back" if was_dropped else ""
    return UnknownNameError(f"table: {name} does not exist{cause}")


def for_caller(error: Exception) -> PServerError:
    """What a daemon tells its caller. An unexpected error is logged with its traceback."""
    if isinstance(error, PServerError):
        return error
    logging.getLogger("pserver").error("a request failed", exc_info=error)
    return PServerError(f"the shard failed with {error!r}; its log has the traceback")


def from_wire(code: int, message: str) -> PServerError:
    return _BY_CODE.get(code, PServerError)(message)


def wire_message(error: Exception | str) -> str:
    return str(error).encode(errors="replace")[:_MAX_MESSAGE_BYTES].decode(errors="ignore")
