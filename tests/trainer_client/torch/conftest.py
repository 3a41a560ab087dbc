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


_OVERLAP_MARKS = [pytest.mark.extended, pytest.mark.filterwarnings("ignore:overlap is now off")]
_RULE_OUT_OVERLAP = {"mode", "local_steps", "local_seconds"}


@pytest.fixture(params=["plain", pytest.param("overlap", marks=_OVERLAP_MARKS)])
def wrap(request, cluster, connect):
    """wrap(model, optimizer, **options): a new trainer of the test's job. The extended tests run
    every such loop again with overlap."""

    def wrap(model, optimizer, **options):
        if request.param == "overlap" and not _RULE_OUT_OVERLAP & options.keys():
            options["overlap"] = True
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
