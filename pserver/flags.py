"""The flags of `pserver serve`. Each is also a PSERVER_* variable, which the flag overrides."""

import argparse
import math
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from pserver_proto.errors import InvalidArgumentError
from pserver_proto.files.locations import Location, parse_location
from pserver_proto.limits import MAX_BACKUPS, MAX_SHARDS
from pserver_proto.net.addresses import Address, EtcdUrl, parse_address, parse_etcd_url
from pserver_proto.net.credentials import Credentials, read_secret
from pserver_proto.net.tls_files import TLS
from pserver_proto.parsing import parse_path, parse_seconds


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


def _duration(kind: type[int | float], low: float, high: float = math.inf) -> Callable[[str], Any]:
    """An argparse type for seconds, which may also be given with units."""

    def parse(text: str) -> Any:
        seconds = _as_flag_type(parse_seconds)(text)
        try:
            return number(kind, low, high)(repr(seconds).removesuffix(".0"))
        except argparse.ArgumentTypeError as error:
            raise argparse.ArgumentTypeError(f"in seconds, {error}") from None

    return parse


def _as_flag_type(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    def checked(text: str) -> Any:
        try:
            return parse(text)
        except InvalidArgumentError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return checked


def _size(text: str) -> int:
    match = re.fullmatch(r"([0-9]{1,20}(?:\.[0-9]+)?) ?(?:([KMGT])I?)?B?", text.strip().upper())
    size = int(float(match[1]) * 1024 ** " KMGT".index(match[2] or " ")) if match else 0
    if not 0 < size < 1 << 63:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 512M or 8G")
    return size


def _truth(text: str) -> bool:
    if text.lower() not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise argparse.ArgumentTypeError(f"{text!r} is neither true nor false")
    return text.lower() in ("1", "true", "yes", "on")


_path = _as_flag_type(parse_path)


def _rdma_port(text: str) -> str:
    from pserver_proto.lanes.verbs import Port

    Port.parse(text)
    return text


def _checkpoint_name(text: str) -> str:
    return text.rstrip("/") or text  # a shell completes a folder's name with a slash


def _flag(default: Any, parse: Callable[[str], Any], metavar: str, help: str) -> Any:
    if default not in (None, ""):
        help += f" (default: {default})"
    return field(default=default, metadata={"type": parse, "metavar": metavar, "help": help})


def _switch(help: str) -> Any:
    options = {"type": _truth, "nargs": "?", "const": True, "metavar": "true|false", "help": help}
    return field(default=False, metadata=options)


def _file(help: str) -> Any:
    return _flag(None, _path, "FILE", help)


@dataclass(frozen=True)
class Settings:
    listen: Address = _flag(
        parse_address("127.0.0.1"),
        _as_flag_type(parse_address),
        "HOST:PORT",
        "where gRPC listens; port 0 is any",
    )
    lane_port: int = _flag(0, number(int, 0, 65535), "PORT", "where direct lanes listen; 0 is any")
    rdma_device: str = _flag(
        "",
        _as_flag_type(_rdma_port),
        "DEVICE[:PORT[:GID]]",
        "for RDMA lanes (default: the first active port)",
    )
    index: int | None = _flag(None, number(int, 0), "I", "which shard this is (default: 0)")
    shards: int | None = _flag(
        None, number(int, 1, MAX_SHARDS), "N", "how many shards the job has (default: etcd's, or 1)"
    )
    backups: int = _flag(
        0,
        number(int, 0, MAX_BACKUPS),
        "N",
        f"how many more daemons hold each shard's whole state, up to {MAX_BACKUPS}",
    )
    records: Path | None = _flag(None, _path, "DIR", argparse.SUPPRESS)  # from LocalCluster
    cluster: str = _flag("", str, "LABEL", "clients refuse to mix shards whose labels differ")
    device: str = _flag("auto", str, "DEVICE", "auto, cpu, cuda[:N] or opencl")
    lease: float = _flag(
        10.0, _duration(float, 0.5), "SECONDS", "how long a trainer may stay silent"
    )
    checkpoint_dir: Location | None = _flag(
        None,
        _as_flag_type(parse_location),
        "DIR",
        "a folder that all shards share, or a URL such as s3://bucket/job",
    )
    checkpoint_every: float = _flag(
        60.0, _duration(float, 0), "SECONDS", "time between checkpoints; 0 for no regular ones"
    )
    keep: int = _flag(3, number(int, 1), "N", "how many checkpoints without a name are kept")
    restore: str | None = _flag(
        None, _checkpoint_name, "NAME", "start from this checkpoint, not the newest"
    )
    max_memory: int | None = _flag(
        None, _size, "SIZE", "the most to store, such as 8G (default: a share of what there is)"
    )
    exit_when_done: bool = _switch("save and exit once the job's trainers have finished")
    metrics_port: int | None = _flag(
        None, number(int, 0, 65535), "PORT", "serve Prometheus metrics here; 0 is any"
    )
    etcd: EtcdUrl | None = _flag(
        None, _as_flag_type(parse_etcd_url), "URL", "claim an index at etcd://HOST:PORT[,...]/JOB"
    )
    advertise: Address | None = _flag(
        None,
        _as_flag_type(partial(parse_address, default_port=0)),
        "HOST[:PORT]",
        "the address to publish (default: that of --listen, or the one that faces etcd)",
    )
    etcd_lease: int = _flag(
        5, _duration(int, 2, 86400), "SECONDS", "how long a silent daemon keeps its index"
    )
    etcd_user: str | None = _flag(None, str, "NAME", "log in to etcd as this user")
    etcd_password_file: Path | None = _file("holds the password; or set PSERVER_ETCD_PASSWORD")
    etcd_ca: Path | None = _file("the authority that vouches for etcd")
    etcd_cert: Path | None = _file("the certificate to show to etcd")
    etcd_key: Path | None = _file("the key of --etcd-cert")
    token_file: Path | None = _file("holds the token that callers must show; or set PSERVER_TOKEN")
    tls_cert: Path | None = _file("serve TLS with this certificate")
    tls_key: Path | None = _file("the key of --tls-cert")
    tls_ca: Path | None = _file("the authority that vouches for the other shards")
    tls_client_ca: Path | None = _file("admit only callers that this authority vouches for")
    insecure: bool = _switch("listen beyond loopback although anyone may then connect")

    def __post_init__(self) -> None:
        for setting, needed in _NEEDS:
            if getattr(self, setting) and not getattr(self, needed):
                raise InvalidArgumentError(
                    f"{flag_name(setting)} needs {flag_name(needed)} "
                    f"(it is also read from PSERVER_{setting.upper()})"
                )
        if problem := self._problem():
            raise InvalidArgumentError(problem)

    def _problem(self) -> str | None:
        if self.etcd and self.index is not None:
            return "--index cannot go with --etcd, which hands out the indices"
        if (self.index or 0) >= (self.shards or 1) and not self.records:  # or it awaits a resize
            return f"--index {self.index} must be below --shards {self.shards or 1}"
        if self.advertise and self.advertise.is_wildcard:
            return f"--advertise needs an address that others can reach, not {self.advertise.host}"
        if self.backups and not (self.etcd or self.records_folder):
            return (
                "--backups needs a place for the record of which daemon is the primary: "
                "--etcd, or a --checkpoint-dir on a disk that all daemons share"
            )
        if self.backups and self.listen.is_wildcard and not (self.etcd or self.advertise):
            return f"--backups with --listen {self.listen} needs --advertise HOST"
        if self.is_exposed and not self.insecure:
            return (
                f"anyone who reaches {self.listen} could read and change the model: "
                "set PSERVER_TOKEN or --token-file, or accept that with --insecure"
            )
        return None

    @property
    def is_exposed(self) -> bool:
        return not (self.credentials.token or self.tls_client_ca or self.listen.is_loopback)

    @property
    def records_folder(self) -> Path | None:
        folder = self.checkpoint_dir
        return self.records or (folder / ".records" if isinstance(folder, Path) else None)

    @property
    def device_to_open(self) -> str:
        """A backup repeats its primary's updates, so a timing must not give them two devices."""
        name = self.device.strip().lower()
        return "cpu" if self.backups and name == "auto" else name

    def shared_flags(self, shards: int) -> dict[str, str]:
        """Those on which the copies of a shard must agree, as a user would read them."""
        own = {
            name: getattr(self, name) for name in ("backups", "lease", "etcd_lease", "max_memory")
        }
        own |= {
            "shards": shards,
            "cluster": self.label,
            "device": self.device_to_open.partition(":")[0],
        }
        own["checkpoint_dir"] = self.checkpoint_dir and "set"  # machines may mount it anywhere
        return {name: str(value or "unset") for name, value in own.items()}

    def advertised(self, bound: Address, facing: str = "") -> Address:
        """How others reach this daemon. `facing` is the local host of a connection to etcd."""
        host, port = self.advertise or bound
        return Address(
            facing if bound.is_wildcard and not self.advertise else host, port or bound.port
        )

    @property
    def label(self) -> str:
        """The cluster label, which is the same on all daemons of a job."""
        return self.cluster or (f"etcd:/{self.etcd.job}" if self.etcd else "")

    @cached_property
    def credentials(self) -> Credentials:
        """The token that callers must show, and what this daemon shows when it calls another."""
        tls = TLS(ca=self.tls_ca or self.tls_client_ca, cert=self.tls_cert, key=self.tls_key)
        token = read_secret("PSERVER_TOKEN", self.token_file)
        return Credentials(token, tls if self.tls_cert else None)

    @property
    def served_tls(self) -> TLS:
        return TLS(ca=self.tls_client_ca, cert=self.tls_cert, key=self.tls_key)

    @property
    def etcd_tls(self) -> TLS | None:
        tls = TLS(ca=self.etcd_ca, cert=self.etcd_cert, key=self.etcd_key)
        return tls if self.etcd_ca or self.etcd_cert else None

    @property
    def etcd_password(self) -> str | None:
        return read_secret("PSERVER_ETCD_PASSWORD", self.etcd_password_file)


_NEEDS = [
    ("restore", "checkpoint_dir"),
    ("tls_cert", "tls_key"),
    ("tls_key", "tls_cert"),
    ("tls_ca", "tls_cert"),
    ("tls_client_ca", "tls_cert"),
    ("etcd_cert", "etcd_key"),
    ("etcd_key", "etcd_cert"),
]


def flag_name(setting: str) -> str:
    return "--" + setting.replace("_", "-")


def add_flags(parser: argparse.ArgumentParser, names: tuple[str, ...] | None = None) -> None:
    for setting in fields(Settings):
        if names is None or setting.name in names:
            variable = os.environ.get(f"PSERVER_{setting.name.upper()}", "").strip()
            options = {"default": variable or None, **setting.metadata}
            parser.add_argument(flag_name(setting.name), **options)


def given_flags(arguments: argparse.Namespace) -> dict[str, Any]:
    values = {setting.name: getattr(arguments, setting.name, None) for setting in fields(Settings)}
    return {name: value for name, value in values.items() if value is not None}
