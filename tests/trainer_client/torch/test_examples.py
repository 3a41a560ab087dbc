import http.client
import json
import os
import re
import subprocess
import sys
import time
from contextlib import closing

import pytest
import torch
from safetensors.torch import load_file

from tests.support.harness import ROOT, in_threads, wait_for
from tests.support.tables import total
from trainer_client import adapters


def accuracies(output):
    return [float(found) for found in re.findall(r"final held-out accuracy ([\d.]+)%", output)]


@pytest.mark.extended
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


@pytest.mark.extended
def test_the_online_recommender_serves_fresh_rows_and_outlives_the_shards(
    start_cluster, connect, stack, tmp_path
):
    cluster = start_cluster(2, checkpoint_dir=tmp_path, checkpoint_every=3)
    ps, variables = connect(cluster), os.environ | {"PSERVER_ADDRESS": cluster.address}

    def start(*arguments):
        command = [sys.executable, ROOT / "examples/online_recommender.py", *arguments]
        process = subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, text=True)
        stack.enter_context(process), stack.callback(process.kill)
        return process

    def ask():
        with closing(http.client.HTTPConnection(address, timeout=10)) as connection:
            connection.request("GET", "/?user=user-15")
            return json.load(connection.getresponse())

    server, trainer = start("serve", "--port=0"), start("train", "--ttl=10s")
    address = server.stdout.readline().split()[-1]
    answers = set()
    while (version := ps.status()["version"]) < 1500:
        time.sleep(2)
        answer = ask()
        assert answer["version"] >= version and answer["seconds_behind"] < 2
        answers.add(tuple(answer["movies"]))
    assert len(answers) > 1 and total(ps, "users", "expiries") > 0
    cluster.kill(0), cluster.kill(1)
    wait_for(lambda: ask()["seconds_behind"] > 3)
    last = ask()
    assert len(last["movies"]) == 5
    in_threads(cluster.restart, 2)
    wait_for(
        lambda: (answer := ask())["version"] > last["version"] and answer["seconds_behind"] < 2
    )
    error, constant = map(float, re.findall(r"\d\.\d+", trainer.stdout.read()))
    assert trainer.wait() == 0 and error < 0.93 < constant
    assert adapters.held_table(connect(cluster), "users").ttl is None
    connect(cluster).drop_table("users")
    assert any(line.startswith("cannot serve until") for line in server.stdout)
    with closing(http.client.HTTPConnection(address, timeout=10)) as connection:
        connection.request("GET", "/?user=user-15")
        assert connection.getresponse().status == 503
