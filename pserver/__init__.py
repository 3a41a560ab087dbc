"""The parameter server's daemon, and the tools that start it."""

from pserver.launch.cluster import LocalCluster

__all__ = ["LocalCluster"]
