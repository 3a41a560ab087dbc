"""`load_model` of files as safetensors and transformers write them."""

import json

import pytest
import torch
from safetensors.torch import save_file, save_model
from torch import nn

from pserver import LocalCluster
from tests.trainer_client.torch.loops import assert_same
from trainer_client import Client, PServerError
from trainer_client.torch import DistributedOptimizer, pull

INDEX = "model.safetensors.index.json"


def tied(seed):
    torch.manual_seed(seed)
    model = nn.ModuleDict()
    model["tokens"], model["head"] = nn.Embedding(6, 4), nn.Linear(4, 6)
    model["second"] = nn.Linear(4, 6, bias=False)
    model["head"].weight = model["second"].weight = model["tokens"].weight
    return model


def tensors(model, *left_out):
    return {name: t.clone() for name, t in model.state_dict().items() if name not in left_out}


def save_in_parts(state, folder):
    places = {
        name: f"model-{n + 1:05}-of-{len(state):05}.safetensors" for n, name in enumerate(state)
    }
    for name, part in places.items():
        save_file({name: state[name]}, folder / part)
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": places}))
    return [folder / part for part in places.values()]


@pytest.fixture(scope="module")
def client():
    with LocalCluster(2, device="cpu") as cluster, Client(cluster.address) as client:
        model = tied(0)
        DistributedOptimizer(model, torch.optim.Adam(model.parameters()), client=client)
        yield client


def held(client):
    pull(model := tied(0), client)
    return model


@pytest.mark.parametrize(
    "left_out", [(), ("tokens.weight",), ("tokens.weight", "head.weight"), ("head.weight",)]
)
def test_a_tied_weight_loads_under_any_of_its_names(client, tmp_path, left_out):
    saved = tied(1 + len("".join(left_out)))
    save_file(tensors(saved, *left_out), tmp_path / "model")
    client.load_model(tmp_path / "model")
    assert_same(held(client), saved, 0)


def test_a_client_without_the_model_follows_the_ties_that_safetensors_notes(client, tmp_path):
    save_model(saved := tied(101), tmp_path / "model")
    with Client([shard["address"] for shard in client.status()["shards"]]) as other:
        other.load_model(tmp_path / "model")
    assert_same(held(client), saved, 0)


def test_a_model_loads_by_its_index_or_its_folder(client, tmp_path):
    for seed, path in enumerate([tmp_path / INDEX, tmp_path], 200):
        save_in_parts(tensors(saved := tied(seed), "tokens.weight"), tmp_path)
        client.load_model(path)
        assert_same(held(client), saved, 0)
    (other := tmp_path / "other").mkdir()
    for seed, folder, name in [(1, tmp_path, "model"), (2, other, "diffusion_pytorch_model")]:
        save_model(saved := tied(seed), folder / f"{name}.safetensors")
        client.load_model(folder)
        assert_same(held(client), saved, 0)


def test_a_model_file_may_be_named_like_an_index(client, tmp_path):
    client.save_model(tmp_path / INDEX)
    client.load_model(tmp_path / INDEX)


def test_what_does_not_fit_is_refused_by_name_and_changes_nothing(client, tmp_path):
    before, state = held(client), tensors(tied(300))

    def refuses(path, message):
        with pytest.raises(PServerError, match=message):
            client.load_model(path)

    refuses(tmp_path, "no safetensors file")
    torch.save(state, tmp_path / "pytorch_model.bin")
    refuses(tmp_path, "pytorch_model.bin is a pickle")
    refuses(tmp_path / "pytorch_model.bin", "torch.save")

    file = tmp_path / "one"
    save_file(state | {"head.weight": state["head.weight"] + 1}, file)
    refuses(file, r"head.weight and \w+.weight are one tied tensor, but differ")
    save_file({f"module.{name}": tensor for name, tensor in state.items()}, file)
    refuses(file, "module.head.bias differs from the job's head.bias by a prefix")

    parts = save_in_parts(state, tmp_path)
    refuses(parts[0], "lacks the parameters head.bias; .* index")
    save_file({"other": torch.zeros(1)}, parts[2])
    refuses(tmp_path, "puts head.bias in .*00003.*, which lacks it")
    parts[2].unlink()
    refuses(tmp_path, "lists .*00003.*, which is not a file")
    (tmp_path / INDEX).write_text('{"weight_map": [1]}')
    refuses(tmp_path, "not an index")
    (tmp_path / INDEX).unlink()
    refuses(tmp_path, "has model-00001.*; give the path of one")
    assert_same(held(client), before, 0)
