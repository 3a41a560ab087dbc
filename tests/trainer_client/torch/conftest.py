import os
import subprocess
import sys

import pytest
import torch

from tests.support.harness import ROOT
from trainer_client.torch import DistributedOptimizer


@pytest.fixture(autouse=True)
def one_thread():
    torch.set_num_threads(1)


@pytest.fixture
def cluster(start_cluster):
    return start_cluster(2)


@pytest.fixture
def wrap(cluster, connect):
    """wrap(model, optimizer, **options): a new trainer of the test's job."""

    def wrap(model, optimizer, **options):
        return DistributedOptimizer(model, optimizer, client=connect(cluster), **options)

    return wrap


@pytest.fixture
def run_trainers(tmp_path):
    """run_trainers(*arguments of python): the output of trainers under `pserver run`."""

    def run(*arguments, trainers=2):
        launcher = [sys.executable, "-m", "pserver", "run", "--shards=2", f"--trainers={trainers}"]
        result = subprocess.run(
            [*launcher, sys.executable, *map(str, arguments)],
            cwd=ROOT,
            env=os.environ | {"MEETING_FILE": str(tmp_path / "meeting"), "PSERVER_DEVICE": "cpu"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert result.returncode == 0, result.stdout
        return result.stdout

    return run
