"""Where weights live and rules run."""

from pserver_optimizers.cpu import HOST
from pserver_optimizers.device import Device

__all__ = ["Device", "open_device"]


def open_device(name: str) -> Device:
    """Raises ValueError, saying what to do, if the device cannot be had."""
    if name not in ("auto", "cpu"):
        raise ValueError(f"the device must be auto or cpu, not {name!r}")
    return HOST
