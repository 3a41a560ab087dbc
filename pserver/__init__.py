"""The parameter server's daemon, the tools that start it, and a copy of its model to serve from."""

from typing import TYPE_CHECKING, Any

from pserver.launch.cluster import LocalCluster

if TYPE_CHECKING:
    from pserver.local_copy import LocalCopy

__all__ = ["LocalCluster", "LocalCopy"]


def __getattr__(name: str) -> Any:
    """LocalCopy needs the client and Numba, which a daemon may never load."""
    if name != "LocalCopy":
        raise AttributeError(f"module 'pserver' has no attribute {name!r}")
    from pserver.local_copy import LocalCopy

    return LocalCopy
