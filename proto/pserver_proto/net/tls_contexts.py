"""OpenSSL's contexts for direct lanes, with the certificates and checks of gRPC."""

import ssl
from typing import Any

from pserver_proto.net.tls_files import TLS, read_pem
from pserver_proto.parsing import parse_path


def _context(protocol: Any, tls: TLS) -> ssl.SSLContext:
    """Raises OSError, which names the file."""
    context = ssl.SSLContext(protocol)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    # As in gRPC, `ca` need not be a root, and Python 3.13's stricter checks do not apply.
    context.verify_flags = ssl.VERIFY_X509_TRUSTED_FIRST | ssl.VERIFY_X509_PARTIAL_CHAIN
    try:
        if authority := read_pem(tls.ca):
            context.load_verify_locations(cadata=authority.decode("ascii", "ignore"))
    except ssl.SSLError:
        raise OSError(f"{tls.ca} should hold an authority's certificate, but has none") from None
    try:
        if tls.cert and tls.key:
            context.load_cert_chain(parse_path(tls.cert), parse_path(tls.key), password="")
    except ssl.SSLError as error:
        raise OSError(
            f"OpenSSL refuses the certificate {tls.cert} with the key {tls.key} "
            f"({error.reason or 'they must be just that, with no password'})"
        ) from None
    return context


def for_daemon(tls: TLS) -> ssl.SSLContext:
    """With `tls.ca`, it admits only callers whose certificate that authority has signed."""
    context = _context(ssl.PROTOCOL_TLS_SERVER, tls)
    context.verify_mode = ssl.CERT_REQUIRED if tls.ca else ssl.CERT_NONE
    context.num_tickets = 0  # no session is ever resumed
    return context


class CallerContext:
    """A caller's files, loaded: as `pems` for gRPC, and as a context for direct lanes.

    gRPC takes some that OpenSSL refuses, so a `problem` with them is raised only by `get`.
    """

    def __init__(self, tls: TLS) -> None:
        self.pems = read_pem(tls.ca), read_pem(tls.key), read_pem(tls.cert)
        self.problem, self._lacks_authorities = "", not tls.ca
        try:
            self._context = _context(ssl.PROTOCOL_TLS_CLIENT, tls)
        except OSError as error:
            self.problem = str(error)

    def get(self) -> ssl.SSLContext:
        if self.problem:
            raise OSError(self.problem)
        if self._lacks_authorities:  # the system's take long to load
            self._context.load_default_certs()
            self._lacks_authorities = False
        return self._context
