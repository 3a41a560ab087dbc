import os
import subprocess
import sys

import pytest

from tests.support.harness import ROOT


@pytest.fixture
def example(tmp_path):
    """example(name, *changes, plain=False): a copy with each (old, new) replaced. A plain one
    lacks the lines marked `pserver`."""

    def copy(name, *changes, plain=False):
        lines = (ROOT / "examples" / name).read_text().splitlines(keepends=True)
        own = [line for line in lines if not line.endswith("# pserver\n")]
        assert 0 < len(lines) - len(own) <= 3
        text = "".join(own if plain else lines)
        for old, new in changes:
            assert text.count(old) == 1, old
            text = text.replace(old, new)
        (path := tmp_path / f"{'plain' if plain else 'served'}_{name}").write_text(text)
        return path

    return copy


@pytest.fixture
def start_trainer(cluster, stack):
    """start_trainer(rank, trainers, *arguments of python): a process, with no launcher."""

    def start(rank, trainers, *arguments):
        variables = {"RANK": str(rank), "WORLD_SIZE": str(trainers), "OMP_NUM_THREADS": "1"}
        variables |= os.environ | {"PSERVER_ADDRESS": cluster.address}
        process = subprocess.Popen([sys.executable, *map(str, arguments)], env=variables, cwd=ROOT)
        stack.callback(process.wait)
        stack.callback(process.kill)
        return process

    return start
