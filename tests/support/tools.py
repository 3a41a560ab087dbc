"""Programs that tests need, some of which they fetch into .tools/ if the machine has none."""

import fcntl
import functools
import os
import shutil
import subprocess
import warnings
from contextlib import suppress

import pytest

from tests.support.harness import ROOT

TOOLS = ROOT / ".tools"


def missing(what):
    """Fail in CI. Elsewhere, skip loudly."""
    if os.environ.get("CI"):
        pytest.fail(what)
    warnings.warn(f"TESTS WERE SKIPPED: {what}", stacklevel=2)
    pytest.skip(what)


def require(*programs):
    for program in programs:
        if not shutil.which(program):
            missing(f"{program} is not installed")


@functools.cache
def _has_opencl():
    import pyopencl

    with suppress(pyopencl.Error):
        return any(platform.get_devices() for platform in pyopencl.get_platforms())
    return False


def require_opencl():
    if not _has_opencl():
        missing("no OpenCL driver is installed, such as PoCL")


def fetch(program, folder, sources):
    """Its path within `folder`, or None if none of the functions `sources` can put it there."""
    find = functools.partial(shutil.which, program, path=f"{folder}/usr/bin:{folder}/bin")
    folder.parent.mkdir(exist_ok=True)
    with open(folder.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # tests run in several processes
        for source in sources:
            if not find():
                with suppress(OSError, subprocess.SubprocessError):
                    source(folder)
    return find()
