"""`pserver run --torchrun`, against torchrun and DistributedDataParallel themselves."""

import os
import subprocess
import sys

import pytest
import torch

from tests.support.loopback import only_loopback
from tests.support.systems import linux_only

RUN = [sys.executable, "-m", "pserver", "run", "--device=cpu", "--trainers=2"]

DDP_WRAPPER = "model = nn.parallel.DistributedDataParallel(model)"
OUR_WRAPPER = """from trainer_client.torch import DistributedOptimizer
optimizer = DistributedOptimizer(model, optimizer)"""
SCRIPT = f"""
import os, sys, torch
from torch import distributed, nn
from torch.utils.data import DataLoader, DistributedSampler

assert int(os.environ.get("RANK", -1)) != -1 and distributed.is_torchelastic_launched()
distributed.init_process_group("gloo")
rank = int(os.environ["LOCAL_RANK"])
torch.manual_seed(0)
data = torch.randn(96, 5, dtype=torch.float64)
loader = DataLoader(data, 8, sampler=DistributedSampler(data))
torch.manual_seed(rank)
raw = model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1)).double()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
{DDP_WRAPPER}
losses = []
for epoch in range(3):
    loader.sampler.set_epoch(epoch)
    for batch in loader:
        optimizer.zero_grad()
        loss = (model(batch[:, :4]) - batch[:, 4:]).square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
        distributed.all_reduce(losses[-1])
if rank == 0:
    torch.save([raw.state_dict(), losses], sys.argv[1])
distributed.barrier()
distributed.destroy_process_group()
"""


def run(*command):
    variables = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    return subprocess.run(command, env=variables, capture_output=True, text=True, timeout=170)


@pytest.mark.extended
@linux_only("network namespaces")
def test_a_ddp_script_runs_with_only_the_wrapper_changed(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    for name, launcher, wrapper in [
        ("ddp", [*torchrun, "--master-addr=127.0.0.1"], DDP_WRAPPER),
        ("ours", [*RUN, "--torchrun"], OUR_WRAPPER),
    ]:
        (script := tmp_path / f"{name}.py").write_text(SCRIPT.replace(DDP_WRAPPER, wrapper))
        result = run(*only_loopback(), *launcher, script, tmp_path / name)
        assert result.returncode == 0, result.stdout + result.stderr
    ours, ddp = (torch.load(tmp_path / name) for name in ("ours", "ddp"))
    torch.testing.assert_close(ours, ddp, rtol=1e-9, atol=1e-9)


def test_a_script_that_needs_the_flag_is_told_so():
    script = [sys.executable, "-c", "import os; print('is', os.environ['LOCAL_RANK'])"]
    result = run(*RUN, *script)
    assert result.returncode == 1 and "`pserver run --torchrun`" in result.stdout
    result = run(*RUN, "--torchrun", *script)
    assert result.returncode == 0 and "[trainer 1] is 1" in result.stdout


def test_a_trainer_that_fails_before_the_rendezvous_ends_the_job():
    script = "import os, signal; signal.pause() if os.environ['RANK'] == '0' else os._exit(3)"
    result = run(*RUN, "--torchrun", sys.executable, "-c", script)
    assert result.returncode == 3 and "ended before it joined" in result.stdout
