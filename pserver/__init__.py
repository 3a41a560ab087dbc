"""The parameter server's daemon, and the tools that start it."""

from pserver.cluster import LocalCluster

__all__ = ["LocalCluster"]
