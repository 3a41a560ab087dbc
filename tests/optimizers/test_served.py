"""Rules and devices behind real daemons."""

import re
import subprocess
import sys

import numpy as np
import pytest
import torch

from pserver_optimizers import SGD, Adam, DelayedNesterov
from pserver_optimizers.dtypes import BFLOAT16, FLOAT16
from tests.optimizers.gpu import require_gpu
from tests.optimizers.table import CASES, STEPS, TOLERANCES, problem, worst_error
from tests.support.harness import ROOT, join
from tests.support.tools import require_opencl
from trainer_client import PServerError


@pytest.fixture(params=["cpu", "opencl", pytest.param("cuda", marks=pytest.mark.gpu)])
def device_name(request):
    if request.param == "cuda":
        require_gpu()
    if request.param == "opencl":
        require_opencl()
    return request.param


@pytest.mark.extended
def test_the_table_through_a_shard(start_cluster, connect, device_name):
    firsts = {name: problem(name)[0].astype(np.float32) for name in CASES}
    optimizers = {name: case.optimizer for name, case in CASES.items()}
    client = join(connect(start_cluster(1, device=device_name)), firsts, optimizers)
    for k in range(STEPS):
        params = client.step(
            {name: problem(name)[1][k] for name in CASES},
            settings={name: case.pushes(k) for name, case in CASES.items()},
        )
    for name in CASES:
        first, _, expected, _ = problem(name)
        assert worst_error(params[name], expected, first) <= TOLERANCES["float32"], name


@pytest.mark.mostly_extended
def test_large_parameters_of_every_float_type(start_cluster, connect, device_name):
    rng, size = np.random.default_rng(0), 700_001  # several blocks, and a ragged last one
    types = {str(dtype): dtype for dtype in map(np.dtype, (FLOAT16, BFLOAT16, "f4", "f8"))}
    first, *gradients = rng.integers(-64, 64, (4, size)) / 64  # exact in each type
    firsts = {name: first.astype(dtype) for name, dtype in types.items()}
    client = join(connect(start_cluster(2, device=device_name)), firsts, Adam(0.1))
    reference = torch.tensor(first)
    adam = torch.optim.Adam([reference], lr=0.1)
    for gradient in gradients:
        params = client.step({name: gradient.astype(dtype) for name, dtype in types.items()})
        reference.grad = torch.tensor(gradient)
        adam.step()
    for name, rounding in {
        "float16": 2**-11,
        "bfloat16": 2**-8,
        "float32": 0,
        "float64": 0,
    }.items():
        assert params[name].dtype == types[name]
        np.testing.assert_allclose(params[name].astype(float), reference, rtol=rounding, atol=1e-6)


def test_a_momentum_buffer_from_torch_has_begun_even_where_it_is_zero(start_cluster, connect):
    sgd, ones = SGD(1, momentum=0.5, dampening=0.75), np.ones(2, np.float32)
    client = join(connect(start_cluster(1)), {"begun": 0 * ones, "new": 0 * ones}, sgd)
    state = client.get_state()
    state["begun"]["momentum_buffer"] = np.float32([0, 2])
    client.set_state(state)
    params = client.step({"begun": ones, "new": ones})
    assert params["begun"].tolist() == [-0.25, -1.25]
    assert params["new"].tolist() == [-1, -1]


def test_delayed_nesterov_resumes_in_the_middle_of_a_period(start_cluster, connect, tmp_path):
    first, gradients, expected, _ = problem("delayed-nesterov")
    cluster = start_cluster(1, checkpoint_dir=tmp_path)
    client = join(connect(cluster), {"w": first}, DelayedNesterov(0.7, 0.9, 4))
    for gradient in gradients[:7]:
        client.send_grads({"w": gradient})
    client.save_checkpoint()
    client.close()
    cluster.kill(0)
    client = connect(start_cluster(2, checkpoint_dir=tmp_path))
    assert not client.begin_init_params()
    for gradient in gradients[7:]:
        params = client.step({"w": gradient})
    assert worst_error(params["w"], expected, first) <= TOLERANCES["float64"]


def test_a_full_device_refuses_the_parameter_and_keeps_serving(start_cluster, connect, monkeypatch):
    require_opencl()
    monkeypatch.setenv("OCL_ICD_VENDORS", "/etc/OpenCL/vendors/pocl.icd")  # even beside a GPU
    monkeypatch.setenv("POCL_MEMORY_LIMIT", "1")  # GiB
    cluster = start_cluster(1, device="opencl")
    client = connect(cluster)
    assert client.begin_init_params()
    with pytest.raises(
        PServerError, match=r"parameter huge needs \d+ bytes, and opencl .* is full"
    ):
        client.init_param("huge", np.zeros(70_000_000, FLOAT16), Adam(amsgrad=True))
    client.init_param("small", np.zeros(2, np.float32), SGD(1))
    client.finish_init_params()
    assert client.step({"small": np.ones(2)})["small"].tolist() == [-1, -1]


@pytest.mark.extended
@pytest.mark.parametrize(
    "device_name", ["opencl", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)
def test_the_demo_trains(device_name):
    pytest.importorskip("sklearn")
    command = f"run --shards 2 --trainers 2 --device {device_name} examples/digits.py --steps 300"
    done = subprocess.run(
        [sys.executable, "-m", "pserver", *command.split()],
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    output = done.stdout + done.stderr
    assert done.returncode == 0, output
    assert output.count(f"weights live on {device_name}") == 2
    accuracies = re.findall(r"final held-out accuracy ([\d.]+)%", output)
    assert len(accuracies) == 2 and min(map(float, accuracies)) > 94
