"""The benchmark's reference accepts a right float32 run, and refuses the nearly right ones."""

import numpy as np
import pytest

from benchmarks.steps import workloads
from benchmarks.steps.fused import FusedAdam, tensors


def trained(workload, *, divisor=2, rounding="float32", skipped=0):
    weights = tensors(workloads.initial_weights(workload.shapes))
    sent = [workloads.gradients(workload.shapes, trainer) for trainer in range(2)]
    adam = FusedAdam(weights, divisor)
    for index in range(workload.total_steps - skipped):
        total = sum(own[index % 2][0].astype(rounding).astype(np.float32) for own in sent)
        adam.step(tensors([total]))
    return [weight.numpy() for weight in weights]


@pytest.mark.parametrize("name", ["big", "resnet50", "small", "tiny", "big, capped"])
def test_a_wrong_run_fails(name):
    real = workloads.WORKLOADS[name]
    workload = workloads.Workload([(min(real.size, 20_000),)], real.steps, real.warm_up, real.turns)
    workloads.check_weights(trained(workload), workload, 2)
    for mistake in ({"divisor": 1}, {"skipped": 1}):
        with pytest.raises(AssertionError, match="from the reference"):
            workloads.check_weights(trained(workload, **mistake), workload, 2)


@pytest.mark.parametrize("compression", ["float16", "bfloat16"])
def test_a_run_must_round_as_the_replay_does(compression):
    real = workloads.WORKLOADS["big, capped"]
    workload = workloads.Workload([(20_000,)], real.steps, real.warm_up)
    workloads.check_weights(trained(workload, rounding=compression), workload, 2, compression)
    with pytest.raises(AssertionError, match="from the reference"):
        workloads.check_weights(trained(workload), workload, 2, compression)
