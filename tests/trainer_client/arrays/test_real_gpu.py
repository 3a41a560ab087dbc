"""Arrays on a real GPU. test_foreign.py has the same against a stand-in for the driver."""

import numpy as np
import pytest
import torch

from pserver_optimizers import SGD
from tests.optimizers.gpu import require_gpu
from tests.support.harness import join

VALUES = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.mark.gpu
@pytest.mark.parametrize("library", ["cupy", "torch"])
def test_arrays_in_and_out(start_cluster, connect, library):
    require_gpu()
    if library == "torch" and not torch.cuda.is_available():
        pytest.skip("this PyTorch was built without CUDA")
    make = (
        pytest.importorskip("cupy").asarray
        if library == "cupy"
        else lambda x: torch.tensor(x).cuda()
    )
    ps = join(connect(start_cluster(1)), {"w": VALUES}, SGD(1))
    out = make(np.zeros((3, 2), np.float32)).T
    ps.step({"w": make(3 * VALUES)}, out={"w": out})
    assert out.tolist() == (-2 * VALUES).tolist()
