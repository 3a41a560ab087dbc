"""Tokens and TLS files, from arguments or from environment variables."""

import os
import re
from dataclasses import dataclass, field

from pserver_proto.errors import InvalidArgumentError
from pserver_proto.parsing import parse_path

_MAX_TOKEN_BYTES = 4096  # gRPC limits metadata to 8 KB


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


@dataclass(frozen=True)
class Credentials:
    token: str | None = field(default=None, repr=False)
    tls: TLS | None = None

    def __post_init__(self) -> None:
        token = self.token
        if token and not (
            isinstance(token, str) and re.fullmatch(f"[ -~]{{1,{_MAX_TOKEN_BYTES}}}", token)
        ):
            raise InvalidArgumentError(
                f"a token must be at most {_MAX_TOKEN_BYTES} printable ASCII characters, "
                "on one line"
            )

    @classmethod
    def for_client(cls, token: str | None, tls: TLS | bool | None) -> "Credentials":
        """An argument that is None is read from the environment."""
        if not isinstance(tls, TLS | bool | None):
            raise InvalidArgumentError(f"tls must be True or a trainer_client.TLS, not {tls!r}")
        if tls is None or tls is True:
            tls = tls_from_variables("PSERVER_TLS") or (TLS() if tls else None)
        token = read_secret("PSERVER_TOKEN") if token is None else token
        return cls(token.strip() if isinstance(token, str) else token, tls or None)


def read_secret(variable: str, path: str | os.PathLike[str] | None = None) -> str | None:
    """From the file at `path`, else from the one that VARIABLE_FILE names, else from VARIABLE."""
    path = path or os.environ.get(f"{variable}_FILE", "").strip()
    if not path:
        return os.environ.get(variable, "").strip() or None
    try:
        secret = parse_path(path).read_text("utf-8-sig").strip()
    except UnicodeError:
        raise InvalidArgumentError(f"{path} is not UTF-8 text; save it as that") from None
    except OSError as error:
        raise InvalidArgumentError(f"cannot read {path}: {error.strerror}") from None
    if not secret:
        raise InvalidArgumentError(f"{path} is empty, but should hold a secret")
    return secret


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
