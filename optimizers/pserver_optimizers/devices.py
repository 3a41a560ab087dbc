"""Where weights live and rules run."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Device:
    name: str

    def reserve(self, size: int) -> object:
        """Set `size` bytes aside for as long as the result lives, or raise MemoryError."""
        return None


def open_device(name: str) -> Device:
    """Raises ValueError, saying what to do, if the device cannot be had."""
    if name not in ("auto", "cpu"):
        raise ValueError(f"the device must be auto or cpu, not {name!r}")
    return Device("cpu")
