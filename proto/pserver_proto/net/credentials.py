"""What a caller shows to a daemon: a token and TLS, from arguments or environment variables."""

import os
import re
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

from pserver_proto.errors import InvalidArgumentError
from pserver_proto.net.tls_files import TLS, tls_from_variables
from pserver_proto.parsing import parse_path

if TYPE_CHECKING:
    from pserver_proto.net.tls_contexts import CallerContext

_MAX_TOKEN_BYTES = 4096  # gRPC limits metadata to 8 KB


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

    @cached_property
    def loaded_tls(self) -> "CallerContext | None":
        """The files are read once, since a takeover or a resize may come when they are gone."""
        if not self.tls:
            return None
        from pserver_proto.net.tls_contexts import CallerContext  # ssl is slow to import

        return CallerContext(self.tls)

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
