"""A checkpoint of each format must open, whole, for good. Never regenerate tests/fixtures."""

import shutil

import ml_dtypes
import numpy as np
import pytest

from tests.support.harness import ROOT, reference_adam
from trainer_client import Rows

# Format 1 was written by 2 shards in sync mode, after 3 pushes of GRADS.
GRADS = {
    "layer/weight": np.array([[1, -2, 3], [0.5, 0, -1]], np.float32),
    "half": np.array([1, 2], ml_dtypes.bfloat16),
    "count": np.int64(7),
    "items": Rows([5, -(2**63)], np.array([[1, 2], [4, -8]], np.float32)),
}


@pytest.mark.parametrize("shards", [2, 3])
def test_format_1(start_cluster, connect, tmp_path, shards):
    shutil.copytree(ROOT / "tests/fixtures/format-1", tmp_path, dirs_exist_ok=True)
    ps = connect(start_cluster(shards, checkpoint_dir=tmp_path))
    assert not ps.begin_init_params(mode="sync")
    params = ps.step(GRADS)
    assert (params.version, params["count"], params["mask"].tolist()) == (4, 28, [True, False])
    weight = {"layer/weight": GRADS["layer/weight"]}  # Adam(lr=0.1), from zeros
    expected = reference_adam({"layer/weight": np.zeros((2, 3))}, [weight] * 4, lr=0.1)
    assert np.allclose(params["layer/weight"], expected["layer/weight"], atol=1e-6)
    # SGD(lr=1, momentum=0.5, schedule=StepDecay(size=2, gamma=0.5)), from zeros
    travelled = 1 + 1.5 + 0.5 * (1.75 + 1.875)
    assert ps.get_state("half")["half"]["master"].tolist() == [-travelled, -2 * travelled]
    # Adagrad(lr=1) from zeros, admitted at the second push
    moved = -sum(n**-0.5 for n in (1, 2, 3)) * np.array([[1, 1], [1, -1]])
    assert np.allclose(ps.get_rows("items", GRADS["items"].ids), moved, atol=1e-6)
