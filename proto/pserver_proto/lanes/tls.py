"""A direct lane's socket under TLS."""

import socket
import ssl
from collections.abc import Iterable
from typing import Any

_RECORD_BYTES = 16 << 10


class TlsSocket(ssl.SSLSocket):
    """It has the calls that lanes make on a plain socket. Only `shutdown` may come from a second
    thread.

    No record has bytes of two frames, so none waits in OpenSSL once a frame has been read whole.
    """

    read_ahead = _RECORD_BYTES + 256  # of a record that has not arrived whole

    def sendmsg(self, buffers: Iterable[Any], *_: Any) -> int:  # type: ignore[override]
        sent, write = 0, self.write
        try:
            for buffer in buffers:
                while buffer:
                    sent += (count := write(buffer))
                    buffer = buffer[count:]
        except (ssl.SSLWantWriteError, ssl.SSLWantReadError):
            if not sent:
                raise BlockingIOError from None
        return sent

    def recvmsg_into(self, buffers: Iterable[Any], *_: Any) -> tuple[int]:  # type: ignore[override]
        received, read = 0, self.read
        try:
            for buffer in buffers:
                while buffer:
                    count: Any = read(_RECORD_BYTES, buffer)
                    if not count:
                        return (received,)
                    received, buffer = received + count, buffer[count:]
        except (ssl.SSLWantReadError, ssl.SSLWantWriteError):
            if not received:
                raise BlockingIOError from None
        return (received,)

    def recv_into(self, buffer: Any, *_: Any, **__: Any) -> int:
        return self.recvmsg_into([buffer])[0]

    def recv(self, size: int = 1024, flags: int = 0) -> bytes:
        # wrap_socket reads from a connection that is reset already, without TLS.
        if self._sslobj is None:  # type: ignore[attr-defined]
            raise ConnectionResetError("the connection ended before its TLS handshake")
        try:
            return self.read(size)
        except (ssl.SSLWantReadError, ssl.SSLWantWriteError):
            raise BlockingIOError from None

    def shutdown(self, how: int) -> None:
        socket.socket.shutdown(self, how)  # SSLSocket's own would go on in plain text


def secure(connection: socket.socket, context: ssl.SSLContext, host: str | None) -> socket.socket:
    """Shake hands with the daemon whose certificate must name `host`, or with None as a daemon."""
    context.sslsocket_class = TlsSocket
    return context.wrap_socket(connection, server_side=host is None, server_hostname=host)
