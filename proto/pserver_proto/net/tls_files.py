"""The files of TLS, from arguments or from environment variables."""

import os
from dataclasses import dataclass

from pserver_proto.errors import InvalidArgumentError
from pserver_proto.parsing import parse_path


@dataclass(frozen=True, kw_only=True)
class TLS:
    """PEM files. `ca` vouches for the other side; without it, the system's authorities do.

    `cert` and `key` identify this side, for mutual TLS.
    """

    ca: str | os.PathLike[str] | None = None
    cert: str | os.PathLike[str] | None = None
    key: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        if (self.cert is None) != (self.key is None):
            raise InvalidArgumentError("a TLS certificate and its key must be given together")


def tls_from_variables(prefix: str) -> TLS | None:
    """From PREFIX_CA, PREFIX_CERT and PREFIX_KEY, if any is set."""
    files = {
        name: os.environ.get(f"{prefix}_{name.upper()}", "").strip() or None
        for name in ("ca", "cert", "key")
    }
    return TLS(**files) if any(files.values()) else None


def read_pem(path: str | os.PathLike[str] | None) -> bytes | None:
    if path is None:
        return None
    try:
        content = parse_path(path).read_text("utf-8", errors="replace")
    except OSError as error:
        raise InvalidArgumentError(f"cannot read the TLS file {path}: {error.strerror}") from None
    if "-----BEGIN " not in content:
        raise InvalidArgumentError(f"the TLS file {path} is not in PEM format, as UTF-8 text")
    return content.replace("\ufeff", "").encode()  # each file of a chain may have brought its mark
