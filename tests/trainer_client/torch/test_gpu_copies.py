"""A model on a GPU, and on a stand-in that counts copies and waits. on_gpu.py has the checks."""

import pytest
import torch

from tests.optimizers.gpu import require_gpu

SCRIPT = "-m", "tests.trainer_client.torch.on_gpu"
RESULTS = ["overlap", "plain", "tcp", "grpc", "int8"]
with_the_stand_in = pytest.mark.skipif(
    not hasattr(torch._C, "_acc"), reason="this PyTorch takes no device written in Python"
)


@with_the_stand_in
@pytest.mark.mostly_extended
@pytest.mark.parametrize("check", RESULTS)
def test_training_on_the_stand_in_equals_that_on_the_cpu(run_trainers, check):
    run_trainers(*SCRIPT, "fake", check, trainers=1)


@with_the_stand_in
@pytest.mark.mostly_extended
@pytest.mark.parametrize("check", ["counts", "counts-with-overlap"])
def test_resnet50_crosses_the_bus_a_bucket_at_a_time(run_trainers, check):
    assert "320 tensors" in run_trainers(*SCRIPT, "fake", check, trainers=1)


@pytest.mark.gpu
@pytest.mark.parametrize("check", RESULTS)
def test_training_on_a_gpu_equals_that_on_the_cpu(run_trainers, check):
    require_gpu()
    run_trainers(*SCRIPT, "cuda", check, trainers=1)
