import json
import re
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

from tests.support.harness import ROOT


def accuracies(output):
    return [float(found) for found in re.findall(r"final held-out accuracy ([\d.]+)%", output)]


def test_cnn_with_batch_norm(run_trainers, tmp_path, monkeypatch):
    output = run_trainers("examples/torch_cnn.py", "--steps=150", "--save", tmp_path / "cnn")
    assert [accuracy > 97 for accuracy in accuracies(output)] == [True, True]

    monkeypatch.syspath_prepend(ROOT / "examples")
    from torch_cnn import build_model, load_data

    model, (images, labels) = build_model().eval(), map(torch.tensor, load_data()[1])
    model.load_state_dict(load_file(tmp_path / "cnn"))
    assert (model(images).argmax(1) == labels).float().mean() > 0.97


def test_jax_network(run_trainers):
    assert [found > 96 for found in accuracies(run_trainers("examples/jax_mlp.py"))] == [True, True]


def test_movielens_beats_the_biases(run_trainers):
    output = run_trainers("examples/movielens.py")
    *_, error, biases_only = map(float, re.findall(r"held-out RMSE ([\d.]+)", output))
    assert error <= min(0.90, biases_only - 0.005)


@pytest.mark.extended
@pytest.mark.timeout(1800)
def test_distilgpt2_follows_the_local_run_across_a_resume(run_trainers, tmp_path):
    transformers = pytest.importorskip("transformers")
    script = ROOT / "examples/finetune_gpt2.py"
    local, served, resumed = (tmp_path / name for name in ("local", "served", "resumed"))
    subprocess.run([sys.executable, script, "--local", "--output", local], check=True)
    run_trainers(script, "--output", served, trainers=1)
    run_trainers(script, "--output", resumed, "--resume", served / "checkpoint-10", trainers=1)

    def losses(folder):
        history = json.loads((folder / "checkpoint-20/trainer_state.json").read_text())
        return [entry["loss"] for entry in history["log_history"]]

    print(*map(losses, (local, served, resumed)), sep="\n")
    assert len(losses(local)) == 20
    assert losses(served) == pytest.approx(losses(local), abs=1e-3)
    assert losses(resumed) == pytest.approx(losses(served), abs=1e-5)

    load = transformers.AutoModelForCausalLM.from_pretrained
    model, report = load(resumed, output_loading_info=True)
    assert not any(report.values())
    assert model.lm_head.weight is model.transformer.wte.weight
    tokens = transformers.AutoTokenizer.from_pretrained(resumed)(
        "The class statement defines a class object.", return_tensors="pt"
    ).input_ids
    expected = load(local / "checkpoint-20")(tokens).logits.log_softmax(-1)
    torch.testing.assert_close(model(tokens).logits.log_softmax(-1), expected, rtol=0, atol=0.01)
