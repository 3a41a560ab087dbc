"""Pickles of the first release name TLS by this module."""

from pserver_proto.net.tls_files import TLS

__all__ = ["TLS"]
