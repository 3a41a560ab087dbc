"""Pickles of the first release name TLS by this module."""

from pserver_proto.net.credentials import TLS

__all__ = ["TLS"]
