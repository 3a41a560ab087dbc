"""The flags of `pserver serve`. Each is also a PSERVER_* variable, and the flag wins."""

import argparse
import math
import os
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from pserver_proto.addresses import DEFAULT_PORT, Address, parse_address
from pserver_proto.errors import InvalidArgumentError
from pserver_proto.limits import MAX_SHARDS


def number(kind: type[int | float], low: float, high: float = math.inf) -> Callable[[str], Any]:
    """An argparse type."""

    def parse(text: str) -> Any:
        try:
            value = kind(text)
        except ValueError:
            value = math.nan
        if not low <= value <= high or math.isinf(value):
            noun = "a whole number" if kind is int else "a number"
            span = f"of at least {low}" if math.isinf(high) else f"from {low} to {high}"
            raise argparse.ArgumentTypeError(f"{text!r} is not {noun} {span}")
        return value

    return parse


def _address(text: str) -> Address:
    try:
        return parse_address(text)
    except InvalidArgumentError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _path(text: str) -> Path:
    return Path(text).expanduser()


def _flag(default: Any, parse: Callable[[str], Any], metavar: str, help: str) -> Any:
    if default not in (None, ""):
        help += f" (default: {default})"
    return field(default=default, metadata={"type": parse, "metavar": metavar, "help": help})


@dataclass(frozen=True)
class Settings:
    listen: Address = _flag(
        Address("127.0.0.1", DEFAULT_PORT),
        _address,
        "HOST:PORT",
        "where gRPC listens; port 0 is any",
    )
    lane_port: int = _flag(0, number(int, 0, 65535), "PORT", "where direct lanes listen; 0 is any")
    index: int = _flag(0, number(int, 0), "I", "which shard this is")
    shards: int = _flag(1, number(int, 1, MAX_SHARDS), "N", "how many shards the job has")
    cluster: str = _flag("", str, "LABEL", "clients refuse to mix shards whose labels differ")
    device: str = _flag("auto", str, "DEVICE", "auto, cpu, cuda[:N] or opencl")
    lease: float = _flag(10.0, number(float, 0.5), "SECONDS", "how long a trainer may stay silent")
    checkpoint_dir: Path | None = _flag(None, _path, "DIR", "a folder that all shards share")
    checkpoint_every: float = _flag(
        60.0, number(float, 0), "SECONDS", "time between checkpoints; 0 for no regular ones"
    )
    keep: int = _flag(3, number(int, 1), "N", "how many checkpoints without a name are kept")
    restore: str | None = _flag(None, str, "NAME", "start from this checkpoint, not the newest")

    def __post_init__(self) -> None:
        if self.index >= self.shards:
            raise InvalidArgumentError(f"--index {self.index} must be below --shards {self.shards}")
        if self.restore and not self.checkpoint_dir:
            raise InvalidArgumentError("--restore needs --checkpoint-dir")


def flag_name(setting: str) -> str:
    return "--" + setting.replace("_", "-")


def add_flags(parser: argparse.ArgumentParser, names: tuple[str, ...] | None = None) -> None:
    for setting in fields(Settings):
        if names is None or setting.name in names:
            variable = os.environ.get(f"PSERVER_{setting.name.upper()}", "").strip()
            parser.add_argument(
                flag_name(setting.name), default=variable or None, **setting.metadata
            )


def given_flags(arguments: argparse.Namespace) -> dict[str, Any]:
    values = {setting.name: getattr(arguments, setting.name, None) for setting in fields(Settings)}
    return {name: value for name, value in values.items() if value is not None}
