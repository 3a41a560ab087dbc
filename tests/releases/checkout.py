"""An earlier release's source, from this clone's history."""

import os
import subprocess

from tests.support.harness import ROOT
from tests.support.tools import require

FIRST_RELEASE = "aad2525"


def unpack(revision, folder):
    require("git", "tar")
    archive = subprocess.run(["git", "archive", revision], cwd=ROOT, capture_output=True)
    assert archive.returncode == 0, f"this clone lacks {revision}: {archive.stderr.decode()}"
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder


def import_path(tree):
    """The PYTHONPATH under which a source tree wins over the installed packages."""
    return os.pathsep.join(str(tree / part) for part in ("", "proto", "optimizers"))
