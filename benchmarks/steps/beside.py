"""--beside: another commit's client and shards as one more contender, under today's workloads."""

import shutil
import statistics
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from os import environ, pathsep
from pathlib import Path

from tests.releases.checkout import import_path, unpack
from tests.support.harness import ROOT

_PACKAGES = ("pserver", "trainer_client", "pserver_proto", "pserver_optimizers")


@contextmanager
def checked_out(commit):
    """Yields the environment variables under which Python imports that commit's pserver."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            tree = unpack(commit, Path(folder))
        except AssertionError as error:
            raise SystemExit(f"--beside: {error}") from None
        shutil.rmtree(tree / "benchmarks", ignore_errors=True)
        variables = {
            "PYTHONPATH": f"{import_path(tree)}{pathsep}{ROOT}",
            "PYTHONSAFEPATH": "1",  # or `python -m` would prefer the current folder's packages
        }
        for package in _PACKAGES:
            probe = [sys.executable, "-c", f"import {package}; print({package}.__file__)"]
            found = subprocess.run(probe, env=environ | variables, stdout=subprocess.PIPE)
            if not found.stdout.startswith(bytes(tree)):
                raise SystemExit(f"--beside: {package} cannot be imported from {commit}")
        yield variables


def compare(ours, theirs):
    """Their time over ours in each pair of adjacent turns: the median, the quartiles, a verdict."""
    ratios = [other / own for own, other in zip(ours, theirs, strict=True)]
    low, middle, high = statistics.quantiles(ratios, method="inclusive")
    verdict = "**slower**" if high < 1 else "faster" if low > 1 else "within noise"
    return f"{middle:.3f} ({low:.3f}–{high:.3f})", verdict
