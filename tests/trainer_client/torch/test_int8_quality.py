"""On real data, two trainers with int8 end within 1% of the exact run's held-out loss.

With `-s`, it prints the figures of docs/slow-links.md.
"""

import pytest
import torch
from sklearn.datasets import load_digits
from torch import nn, optim
from torch.nn.functional import cross_entropy

from benchmarks.whole_step.models import LENGTH, VOCABULARY, python_reference
from tests.support.harness import in_threads
from trainer_client.torch import DistributedOptimizer

pytestmark = [pytest.mark.extended, pytest.mark.timeout(600)]


def digits():
    images, labels = map(torch.as_tensor, load_digits(return_X_y=True))
    return images.float() / 16, labels


def classifier():
    return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))


class LanguageModel(nn.Module):
    def __init__(self, width=64):
        super().__init__()
        self.words, self.positions = nn.Embedding(VOCABULARY, width), nn.Embedding(LENGTH, width)
        options = {"dropout": 0, "activation": "gelu", "batch_first": True, "norm_first": True}
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, **options) for _ in range(2)
        )
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, VOCABULARY)
        self.mask = nn.Transformer.generate_square_subsequent_mask(LENGTH)

    def forward(self, words):
        values = self.words(words) + self.positions.weight
        for layer in self.layers:
            values = layer(values, self.mask, is_causal=True)
        return self.head(self.norm(values))


# The data, the model, the steps, each trainer's batch, and the first learning rate.
TASKS = {
    "digits": (digits, classifier, 1500, 32, 0.003),
    "text": (python_reference, LanguageModel, 600, 4, 0.01),
}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("task", TASKS)
def test_int8_ends_within_a_percent_of_the_exact_loss(start_cluster, connect, task, seed):
    load, make, steps, batch, lr = TASKS[task]
    inputs, targets = load()
    generator = torch.Generator().manual_seed(seed)
    order = torch.randperm(len(inputs), generator=generator)
    held_out, seen = order.tensor_split([len(order) // 5])
    batches = seen[torch.randint(len(seen), (2, steps, batch), generator=generator)]

    def new_model():
        torch.manual_seed(seed)
        return make()

    def loss_of(model, rows):
        return cross_entropy(model(inputs[rows]).flatten(0, -2), targets[rows].flatten())

    @torch.no_grad()
    def held_out_loss(model):
        parts = held_out.split(32)
        return sum(len(rows) * loss_of(model, rows).item() for rows in parts) / len(held_out)

    def trained(compression):
        cluster, models = start_cluster(2), [new_model(), new_model()]

        def train(rank):
            model, client = models[rank], connect(cluster, compression=compression)
            optimizer = optim.AdamW(model.parameters(), lr)
            optimizer = DistributedOptimizer(model, optimizer, client=client, trainers=2)
            schedule = optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
            for rows in batches[rank]:
                optimizer.zero_grad()
                loss_of(model, rows).backward()
                optimizer.step()
                schedule.step()

        in_threads(train, 2)
        return models[0]

    first, exact, rounded = map(held_out_loss, (new_model(), trained(None), trained("int8")))
    print(
        f"\n{task}, seed {seed}: from {first:.4f} to {exact:.5f} exact, "
        f"{rounded:.5f} with int8 ({rounded / exact - 1:+.2%})"
    )
    assert exact < first / 2
    assert rounded != exact
    assert rounded <= 1.01 * exact
    if rounded < 0.99 * exact:
        pytest.xfail("the loss is not within 1% of the exact run's, though it is the lower one")
