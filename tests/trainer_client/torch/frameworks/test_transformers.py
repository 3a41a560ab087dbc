"""`distribute`, against Trainer itself under DDP and in one process."""

import json
import os
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from pserver_proto.errors import InvalidArgumentError, StateError
from tests.support.harness import wait_for
from tests.support.loopback import only_loopback
from tests.support.systems import linux_only
from tests.trainer_client.torch.frameworks.recorded import SAMPLES
from tests.trainer_client.torch.frameworks.runs import (
    recorded,
    results,
    run_alone,
    savers,
    times_seen,
)

pytestmark = [pytest.mark.extended, pytest.mark.timeout(1800)]


def logged(log, key):
    return [entry[key] for entry in log if key in entry]


@linux_only("network namespaces")
def test_distilgpt2_follows_ddp_across_a_resume(example, run_trainers, tmp_path):
    from huggingface_hub import snapshot_download
    from transformers import AutoModelForCausalLM

    files = ["*.safetensors", "config.json", "tokenizer*.json", "vocab.json", "merges.txt"]
    flags = [
        "--model",
        snapshot_download("distilbert/distilgpt2", allow_patterns=files),
        "--steps=6",
    ]
    ddp, served, resumed = (tmp_path / name for name in ("ddp", "served", "resumed"))
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    script = example("finetune_gpt2.py", plain=True)
    subprocess.run(
        [*only_loopback(), sys.executable, *torchrun, script, *flags, "--output", ddp],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        check=True,
    )
    script = example("finetune_gpt2.py")
    output = run_trainers(script, *flags, "--output", served)
    run_trainers(script, *flags, "--output", resumed, "--resume", served / "checkpoint-3")

    def norms(folder):
        state = json.loads((folder / "checkpoint-6/trainer_state.json").read_text())
        return logged(state["log_history"], "grad_norm")

    assert len(norms(ddp)) == 6 and min(norms(ddp)) > 1  # so each step is clipped
    assert norms(served) == pytest.approx(norms(ddp), rel=2e-3)
    assert norms(resumed) == pytest.approx(norms(served), rel=1e-6)
    assert "[trainer 0] {'loss'" in output and "[trainer 1] {" not in output

    tokens, load = torch.arange(200, 232)[None], AutoModelForCausalLM.from_pretrained
    first, *ends = (load(path)(tokens).logits.log_softmax(-1) for path in (flags[1], ddp, served))
    assert (ends[0] - first).abs().max() > 1
    assert_close(*ends, rtol=0, atol=0.01)
    assert_close(
        *(load_file(f / "model.safetensors") for f in (resumed, served)), rtol=0, atol=1e-7
    )


@pytest.mark.parametrize("options", [{}, {"overlap": True}], ids=["plain", "overlap"])
def test_uneven_labels_accumulation_and_evaluation_as_in_one_process(
    options, run_trainers, tmp_path
):
    local, served, resumed = (tmp_path / name for name in ("local", "served", "resumed"))
    arguments = {
        "num_train_epochs": 2,
        "gradient_accumulation_steps": 5,  # which leaves a short step at the end of each epoch
        "max_grad_norm": 0.6,
        "eval_strategy": "steps",
        "eval_steps": 1,
        "save_steps": 2,
        "load_best_model_at_end": True,
    }
    doubled = arguments | {"per_device_train_batch_size": 4}
    run_alone(*recorded("transformers", local, arguments=doubled))
    settings = {"arguments": arguments, "options": options}
    output = run_trainers(*recorded("transformers", served, **settings))
    checkpoint = str(served / "output/checkpoint-6")
    run_trainers(*recorded("transformers", resumed, resume=checkpoint, **settings))

    assert "PServerWarning" not in output or options
    assert times_seen(served) == dict.fromkeys(range(SAMPLES), 2)
    expected = results(local, "local")
    for folder in (served, resumed):
        found = results(folder, 0)
        assert savers(folder) == ["0"]
        assert_close(found["weights"], expected["weights"], rtol=0, atol=1e-5)
        for key in ("grad_norm", "eval_loss", "learning_rate"):
            assert logged(found["log"], key) == pytest.approx(
                logged(expected["log"], key), rel=1e-4
            )


def test_the_others_take_over_the_batches_and_the_saving_of_a_killed_trainer(
    start_trainer, tmp_path
):
    arguments = {"num_train_epochs": 1}
    script = recorded("transformers", tmp_path, arguments=arguments, options={}, kill=["0", 5])
    trainers = [start_trainer(rank, 3, *script) for rank in range(3)]
    assert [trainer.wait() for trainer in trainers] == [-9, 0, 0]

    first, second = results(tmp_path, 1), results(tmp_path, 2)
    assert first["step"] == second["step"] == 16
    assert_close(first["weights"], second["weights"], rtol=0, atol=0)
    seen = times_seen(tmp_path)
    assert len(seen) == SAMPLES and seen.total() <= SAMPLES + 2  # a filler
    assert savers(tmp_path) == ["1"]
    assert (tmp_path / "output/checkpoint-16/optimizer.pt").exists()


def test_a_replacement_goes_on_from_the_jobs_step(start_trainer, tmp_path):
    settings = {"arguments": {"num_train_epochs": 2}, "options": {}, "kill": ["1", 27], "await": 30}
    script = recorded("transformers", tmp_path, **settings)
    trainers = [start_trainer(rank, 2, *script) for rank in range(2)]
    wait_for((tmp_path / "waiting").exists, 300)
    trainers.append(start_trainer(9, 2, *script))
    assert [trainer.wait() for trainer in trainers] == [0, -9, 0]

    first, last = results(tmp_path, 0), results(tmp_path, 9)
    assert (first["step"], first["rate"]) == (last["step"], last["rate"]) == (48, 48)
    assert_close(first["weights"], last["weights"], rtol=0, atol=0)
    seen = times_seen(tmp_path)
    assert min(seen[sample] for sample in range(SAMPLES)) == 2
    assert savers(tmp_path) == ["0"]


@pytest.mark.parametrize("eval_steps", [2, 6], ids=["evaluates first", "saves first"])
def test_a_replacement_that_saves_keeps_the_best_checkpoint(eval_steps, start_trainer, tmp_path):
    arguments = {
        "max_steps": 12,
        "eval_strategy": "steps",
        "eval_steps": eval_steps,
        "save_steps": 2,
        "save_total_limit": 2,
        "load_best_model_at_end": eval_steps == 2,
        "metric_for_best_model": "step",
        "greater_is_better": False,  # so the first evaluation is the best
    }
    script = recorded("transformers", tmp_path, arguments=arguments, options={}, kill=["0", 7])
    assert start_trainer(0, 1, *script).wait() == -9
    of_another_job = tmp_path / "output/checkpoint-7"
    of_another_job.mkdir()
    (of_another_job / "trainer_state.json").write_text('{"global_step": 7, "best_metric": 99}')
    assert start_trainer(0, 1, *script).wait() == 0

    kept = {path.name for path in (tmp_path / "output").iterdir()}
    assert kept == {"checkpoint-12", f"checkpoint-{eval_steps}"}
    if arguments["load_best_model_at_end"]:
        best = load_file(tmp_path / "output/checkpoint-2/model.safetensors")
        assert_close({name: results(tmp_path, 0)["weights"][name] for name in best}, best)


@pytest.mark.parametrize("options", [{"mode": "async"}, {"local_steps": 5}], ids=str)
def test_other_modes_train_on_each_sample_once(options, run_trainers, tmp_path):
    arguments = {"num_train_epochs": 1}
    run_trainers(*recorded("transformers", tmp_path, arguments=arguments, options=options))
    assert times_seen(tmp_path) == dict.fromkeys(range(SAMPLES), 1)
    if "local_steps" in options:  # the last window is short
        assert_close(*(results(tmp_path, rank)["weights"] for rank in (0, 1)), rtol=0, atol=0)


def test_refusals(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())  # the import adds to it
    from transformers import Trainer, TrainingArguments

    from trainer_client.transformers import distribute

    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter([])

    def trainer(**arguments):
        arguments = TrainingArguments(tmp_path, max_steps=1, use_cpu=True, **arguments)
        return Trainer(torch.nn.Linear(1, 1), arguments, train_dataset=Stream())

    with pytest.raises(InvalidArgumentError, match=r"must be a transformers\.Trainer"):
        distribute(torch.nn.Linear(1, 1))
    with pytest.raises(TypeError, match="overlay"):
        distribute(trainer(), overlay=True)
    with pytest.raises(InvalidArgumentError, match="auto_find_batch_size"):
        distribute(trainer(auto_find_batch_size=True))
    with pytest.raises(InvalidArgumentError, match="distributed already"):
        distribute(distribute(trainer()))
    with pytest.raises(InvalidArgumentError, match="IterableDataset"):
        distribute(trainer()).train()


@pytest.fixture
def small_trainer(tmp_path, monkeypatch, cluster, connect):
    """small_trainer(**options): distributed, and of two steps in this process."""
    monkeypatch.setattr(os, "environ", os.environ.copy())
    from transformers import Trainer, TrainingArguments

    from trainer_client.transformers import distribute

    class Model(torch.nn.Linear):
        def forward(self, inputs):
            return {"loss": super().forward(inputs).square().mean()}

    client, data = connect(cluster), [{"inputs": torch.ones(1)}] * 16

    def make(**options):
        arguments = TrainingArguments(tmp_path, max_steps=2, use_cpu=True, save_strategy="no")
        trainer = Trainer(Model(1, 1), arguments, train_dataset=data)
        return distribute(trainer, client=client, **options)

    return make


@pytest.mark.filterwarnings("ignore:this process has already joined")
def test_a_second_trainer_in_one_process_is_refused(small_trainer):
    small_trainer().train()
    with pytest.raises(StateError, match="would skip its first 2 steps"):
        small_trainer().train()


def test_a_trainer_that_would_use_every_gpu_is_warned(small_trainer):
    trainer = small_trainer(trainers=2)
    trainer.is_in_train, trainer.args._n_gpu = True, 4
    with pytest.warns(match="all 4 GPUs"):
        trainer.get_train_dataloader()


@linux_only("network namespaces")
def test_a_process_group_is_refused(tmp_path):
    launcher = [
        sys.executable,
        "-m",
        "pserver",
        "run",
        "--device=cpu",
        "--trainers=2",
        "--torchrun",
    ]
    script = recorded("transformers", tmp_path, options={})
    result = subprocess.run(
        [*only_loopback(), *launcher, sys.executable, *script],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
    )
    assert result.returncode and "Start the script with plain `pserver run`" in result.stdout
