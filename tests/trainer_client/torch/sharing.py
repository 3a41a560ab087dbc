"""A model whose weights count how often each sample was trained on, and loops over it."""

from itertools import islice

import torch
from torch import nn
from torch.utils.data import DataLoader

from trainer_client.torch import DistributedOptimizer, share


class Counter(nn.Module):
    """Under SGD at rate 1, each sample of a step adds its trainer's share of the mean."""

    def __init__(self, samples):
        super().__init__()
        self.counts = nn.Parameter(torch.zeros(samples, dtype=torch.float64))

    def forward(self, batch):
        return -self.counts[batch].sum()


class Trainer:
    def __init__(self, client, samples, *, loader=None, batch_size=2, **options):
        self.client, self.model = client, Counter(samples)
        plain = torch.optim.SGD(self.model.parameters(), lr=1)
        self.optimizer = DistributedOptimizer(self.model, plain, client=client, **options)
        if loader is None:
            generator = torch.Generator().manual_seed(0)
            loader = DataLoader(range(samples), batch_size, shuffle=True, generator=generator)
        self.loader = share(loader, self.optimizer)

    def step(self, *batches):
        self.optimizer.zero_grad()
        for batch in batches:
            self.model(batch).backward()
        self.optimizer.step()
        return [sample for batch in batches for sample in batch.reshape(-1).tolist()]

    def epoch(self, batches=None):
        """The samples of each step."""
        return [self.step(batch) for batch in (self.loader if batches is None else batches)]


def die(trainer):
    """The shards see a trainer that has failed."""
    trainer.client._close(finished=False)


def in_order(client, samples, **options):
    return Trainer(client, samples, loader=DataLoader(range(samples)), **options)


def counts(client):
    return client.get_params()["counts"].tolist()


def flat(*runs):
    """The samples of several trainers' steps, sorted."""
    return sorted(sample for steps in runs for step in steps for sample in step)


def looking_ahead(batches):
    """Fetches each batch before it yields the one before, as Accelerate's loaders do."""
    held = []
    for batch in batches:
        yield from held
        held = [batch]
    yield from held


def begin(client, samples, *, workers=0, **options):
    """For a Remote, as are the functions below."""
    torch.set_num_threads(1)
    loader = DataLoader(range(samples), 2, shuffle=True, num_workers=workers)
    client.trainer = Trainer(client, samples, loader=loader, **options)
    client.batches = (batch for _ in range(2) for batch in client.trainer.loader)


def train(client, steps=None):
    return client.trainer.epoch(islice(client.batches, steps))


def fetch(client):
    return next(client.batches).tolist()
