import re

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


@pytest.mark.extended
def test_jax_network(run_trainers):
    assert [found > 96 for found in accuracies(run_trainers("examples/jax_mlp.py"))] == [True, True]


@pytest.mark.extended
def test_movielens_beats_the_biases(run_trainers):
    output = run_trainers("examples/movielens.py")
    *_, error, biases_only = map(float, re.findall(r"held-out RMSE ([\d.]+)", output))
    assert error <= min(0.90, biases_only - 0.005)
