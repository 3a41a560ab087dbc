import pytest
import torch
from torch import optim

from tests.support.harness import in_threads
from tests.trainer_client.torch.loops import STEPS, assert_same, batch, mlp


@pytest.mark.mostly_extended
@pytest.mark.parametrize(
    ("scenario", "trainers"),
    [
        ("dense", 2),
        ("tables", 2),
        pytest.param("overlapped", 2, marks=pytest.mark.extended),
        pytest.param("overlapped", 3, marks=pytest.mark.extended),
        pytest.param("clipped", 2, marks=pytest.mark.extended),
        pytest.param("clipped", 3, marks=pytest.mark.extended),
    ],
)
def test_trainers_beside_ddp_on_gloo(run_trainers, scenario, trainers):
    script = "tests.trainer_client.torch.beside_ddp"
    assert run_trainers("-m", script, scenario, trainers=trainers).count("matches DDP") == trainers


def test_weights_give_the_mean_over_uneven_batches_and_an_overflow_sits_out(wrap):
    models = [mlp(dtype=torch.float32) for _ in range(3)]
    parts = [slice(0, 3), slice(3, 8)]

    def loss(model, step, rows):
        inputs, targets = batch(step, dtype=torch.float32)
        return (model(inputs[rows]) - targets[rows]).square().mean()

    def run(rank):
        model, scaler = models[rank], torch.amp.GradScaler("cpu")
        optimizer = wrap(model, optim.SGD(model.parameters(), 0.1, 0.9), trainers=2)
        for step in range(STEPS):
            optimizer.zero_grad()
            factor = 1e38 if (rank, step) == (1, 5) else 1
            scaler.scale(loss(model, step, parts[rank]) * factor).backward()
            scaler.step(optimizer, weight=(3, 5)[rank])
            scaler.update()
            if rank == 0:  # alone
                assert optimizer.state_dict()["state"][0]["step"] == step + 1
        return optimizer.job_steps

    assert in_threads(run, 2) == [STEPS, STEPS]
    optimizer = optim.SGD(models[2].parameters(), 0.1, 0.9)
    for step in range(STEPS):
        optimizer.zero_grad()
        loss(models[2], step, parts[0] if step == 5 else slice(8)).backward()
        optimizer.step()
    assert_same(models[0], models[1], 0)
    assert_same(models[0], models[2], 1e-5)
