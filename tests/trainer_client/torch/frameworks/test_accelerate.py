"""Accelerate with `DistributedOptimizer` and `share`, against Accelerate in one process."""

import re

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from tests.trainer_client.torch.frameworks.runs import run_alone

pytestmark = [pytest.mark.extended, pytest.mark.timeout(900)]

EXAMPLE = "accelerate_digits.py"
CLIP = """if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 0.5)
                optimizer.step()"""


def last_weights(folder):
    return load_file(folder / "epoch-6/model.safetensors")


def test_the_example_follows_one_process(example, run_trainers, tmp_path):
    local, served, in_order = tmp_path / "local", tmp_path / "served", (", shuffle=True", "")
    changes = in_order, ("size=16", "size=32"), ("optimizer.step()", CLIP)
    run_alone(example(EXAMPLE, *changes, plain=True), "--output", local)
    run_trainers(example(EXAMPLE, in_order), "--output", served)
    assert_close(last_weights(served), last_weights(local), rtol=0, atol=1e-4)


def test_the_example_resumes_and_one_trainer_writes(example, run_trainers, tmp_path):
    own_folder = ('args.output / f"epoch-{epoch + 1}"', 'args.output / os.environ["RANK"]')
    output = run_trainers(example(EXAMPLE), "--output", tmp_path)
    assert [float(found) > 88 for found in re.findall(r"accuracy ([\d.]+)%", output)] == [True]
    assert "PServerWarning" not in output

    script = example(EXAMPLE, own_folder, ("import argparse", "import argparse, os"))
    run_trainers(script, "--output", tmp_path, "--resume=2")
    resumed = load_file(tmp_path / "0/model.safetensors")
    assert_close(resumed, last_weights(tmp_path), rtol=0, atol=1e-6)
    assert [path.name for path in (tmp_path / "1").iterdir()] == ["random_states_1.pkl"]


OVERFLOWS = """
import os, sys, torch
from accelerate import Accelerator
from accelerate.tracking import GeneralTracker
from trainer_client.torch import DistributedOptimizer, share

class Tracker(GeneralTracker):
    name, requires_logging_directory, tracker = "test", False, None
    def log(self, values, step=None):
        print("tracked", values)

rank = int(os.environ["RANK"])
accelerator = Accelerator(cpu=True, log_with=Tracker())
accelerator.scaler = torch.amp.GradScaler("cpu")  # on the CPU, Accelerate has none of its own
accelerator.init_trackers("test")
model = torch.nn.Linear(1, 1)
optimizer = DistributedOptimizer(model, torch.optim.Adam(model.parameters()))
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
loader = torch.utils.data.DataLoader(torch.ones(8, 1))
model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)
skipped = []
for batch, overflowing in zip(share(loader, optimizer), [(0, 1), (), (1,), (0, 1)]):
    optimizer.zero_grad()
    accelerator.backward(model(batch).sum() * (1e38 if rank in overflowing else 1))
    optimizer.step()
    scheduler.step()
    skipped.append(optimizer.step_was_skipped)
print(skipped, scheduler.get_last_lr())
accelerator.log({"rank": rank})
"""


def test_a_step_was_skipped_only_if_the_job_took_none(run_trainers):
    output = run_trainers("-c", OVERFLOWS)
    assert output.count("[True, False, False, True] [0.00025]") == 2, output
    assert re.findall("tracked .*", output) == ["tracked {'rank': 0}"]


def test_a_local_step_is_skipped_on_an_overflow(wrap):
    from accelerate import Accelerator

    accelerator, model = Accelerator(cpu=True), torch.nn.Linear(1, 1)
    accelerator.scaler = torch.amp.GradScaler("cpu")
    optimizer = wrap(model, torch.optim.SGD(model.parameters(), 0.1), local_steps=2)
    optimizer = accelerator.prepare(optimizer)
    for factor in (1e38, 1, 1, 1e38):
        optimizer.zero_grad()
        accelerator.backward(model(torch.ones(1)).sum() * factor)
        optimizer.step()
        assert optimizer.step_was_skipped == (factor != 1)
