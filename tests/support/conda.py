"""Programs and Pythons from conda-forge."""

import shutil
import subprocess


def program():
    return next(filter(shutil.which, ("micromamba", "mamba", "conda")), None)


def create(folder, *packages, timeout=None):
    """Raises OSError if there is no conda."""
    command = [program() or "conda", "create", "-qy", "-p", folder]
    channel = ["--override-channels", "-c", "conda-forge"]
    subprocess.run([*command, *channel, *packages], check=True, timeout=timeout)
