"""max_grad_norm, overlap and int8 on each device, with parameters of every float type."""

import numpy as np
import pytest
import torch
from torch import nn, optim

from tests.support.harness import in_threads
from tests.support.in_process import empty_shard, served
from trainer_client.torch import DistributedOptimizer

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

TYPES = torch.float16, torch.bfloat16, torch.float32, torch.float64
SIZE = 140_003  # more than a block
SCALES = 1, 1, 16, 1, 1, 1  # of each step's gradients
LIMIT = 1000.0  # which only the large step exceeds
SETTINGS = {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.01}  # Adam would hide a wrong scale


def values(seed):
    """A row for each type, which is exact in all."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(-64, 64, (len(TYPES), SIZE), generator=generator).double() / 64


def gradients(step, rank):
    return SCALES[step] * values(1 + 2 * step + rank)


def reference(limit):
    """Plain torch in float64: the weights and the norm after each step."""
    weights, history = values(0), []
    optimizer = optim.SGD([weights], **SETTINGS)
    for step in range(len(SCALES)):
        weights.grad = (gradients(step, 0) + 2 * gradients(step, 1)) / 3
        norm = nn.utils.clip_grad_norm_(weights, limit).item() if limit else None
        optimizer.step()
        history.append((weights.clone(), norm))
    return history


@pytest.fixture
def shard_on_device(request, device, start_cluster, stack):
    """shard_on_device(): a new shard's address. CuPy's stand-in exists only in this process."""

    def start():
        if (name := request.node.callspec.params["device"]) == "fake-cuda":
            return stack.enter_context(served(empty_shard(device, 1 << 30)))
        return start_cluster(1, device=name).address

    return start


def train(clients, **options):
    """Returns the weights and the norm after each step, which both trainers must agree on, and
    the shard's state in the end."""
    torch.set_num_threads(1)

    def loop(rank):
        model, history = nn.ParameterList(map(torch.Tensor.to, values(0), TYPES)), []
        inner, client = optim.SGD(model.parameters(), **SETTINGS), clients[rank]
        optimizer = DistributedOptimizer(model, inner, client=client, trainers=2, **options)
        for step in range(len(SCALES)):
            optimizer.zero_grad()
            sum((w * g).sum() for w, g in zip(model, gradients(step, rank), strict=True)).backward()
            early = options["overlap"] and optimizer._updates.overlap.forecast.early
            optimizer.step(weight=1 + rank)
            assert not (options["overlap"] and step and early.redone)
            history.append((torch.stack([w.detach().double() for w in model]), optimizer.grad_norm))
        return history

    history, other = in_threads(loop, 2)
    assert_equal(history, other)
    return history, clients[0].get_state()


def assert_equal(history, other):
    for (weights, norm), (other_weights, other_norm) in zip(history, other, strict=True):
        assert torch.equal(weights, other_weights) and norm == other_norm


@pytest.mark.mostly_extended
@pytest.mark.parametrize(
    ("compression", "limit"),
    [
        (None, LIMIT),
        ("int8", LIMIT),
        pytest.param(None, None, marks=pytest.mark.extended),
        pytest.param("int8", None, marks=pytest.mark.extended),
    ],
)
def test_steps_match_torch_and_overlap_changes_no_bit(shard_on_device, connect, compression, limit):
    def run(overlap):
        address = shard_on_device()
        clients = [connect(address, compression=compression) for _ in range(2)]
        return train(clients, max_grad_norm=limit, overlap=overlap)

    (history, state), (overlapped, overlapped_state) = run(False), run(True)
    assert_equal(history, overlapped)
    np.testing.assert_equal(state, overlapped_state)

    expected = reference(limit)
    assert not limit or [norm > limit for _, norm in expected] == [s > 1 for s in SCALES]
    # The push and the pull each round by half of 1/127 of their largest value. The pull is of the
    # weights' move, which momentum makes larger than lr times the gradient.
    move = torch.stack([weights for weights, _ in expected]).diff(dim=0).abs().max().item()
    error = (SETTINGS["lr"] * max(SCALES) + move) / 254 if compression else 1e-6
    for (weights, norm), (exact, exact_norm) in zip(history, expected, strict=True):
        assert norm == (limit and pytest.approx(exact_norm, rel=0.01 if compression else 1e-6))
        for dtype, got, wanted in zip(TYPES, weights, exact, strict=True):
            torch.testing.assert_close(got, wanted, rtol=torch.finfo(dtype).eps / 2, atol=error)
    (weights, _), (exact, _) = history[1], expected[1]  # the norm's rounding has not yet come in
    assert torch.allclose(weights[-1], exact[-1], rtol=0, atol=1e-14) == (compression is None)
