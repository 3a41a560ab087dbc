"""Starting recorded.py, and reading what it leaves."""

import json
import subprocess
import sys
from collections import Counter

import torch

from tests.support.harness import ROOT


def recorded(kind, folder, **settings):
    """The arguments of python."""
    return (
        "-m",
        "tests.trainer_client.torch.frameworks.recorded",
        kind,
        folder,
        json.dumps(settings),
    )


def run_alone(*arguments):
    subprocess.run([sys.executable, *arguments], cwd=ROOT, check=True)


def results(folder, rank):
    return torch.load(folder / f"end-{rank}")


def times_seen(folder):
    return Counter(int(each) for file in folder.glob("seen-*") for each in file.read_text().split())


def savers(folder):
    return sorted(path.name.removeprefix("saved-") for path in folder.glob("saved-*"))
