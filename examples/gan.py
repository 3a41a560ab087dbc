"""Generate handwritten digits with a GAN, whose two networks have an optimizer each.

pserver run --shards 2 --trainers 2 examples/gan.py --output gan

Without the lines marked `pserver`, this is an ordinary script, but for clipping: that would be a
call of `clip_grad_norm_` before each step.
"""

import argparse
import os
from pathlib import Path

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import softplus
from torch.utils.data import DataLoader

from trainer_client.torch import DistributedOptimizer, share  # pserver

NOISE = 16


def main():
    parser = argparse.ArgumentParser(description="Generate digits with a GAN.")
    parser.add_argument("--output", type=Path, required=True, help="a folder for checkpoints")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--resume", type=int, default=0, help="after this many epochs")
    args = parser.parse_args()

    rank = int(os.environ.get("RANK", 0))
    torch.manual_seed(rank)  # for other noise on each trainer. All start from rank 0's weights
    images = torch.tensor(load_digits().data[:1792]).float() / 16
    loader = DataLoader(images, batch_size=32, shuffle=True)
    generator = nn.Sequential(nn.Linear(NOISE, 128), nn.SiLU(), nn.Linear(128, 64), nn.Sigmoid())
    critic = nn.Sequential(nn.Linear(64, 128), nn.SiLU(), nn.Linear(128, 1))
    both = nn.ModuleList([generator, critic])
    optimizers = [torch.optim.Adam(each.parameters(), 1e-3, (0.5, 0.999)) for each in both]
    optimizers = DistributedOptimizer(both, optimizers, max_grad_norm=0.2).parts  # pserver
    loader = share(loader, optimizers[0])  # pserver

    def descend(loss, optimizer):
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    saved = both, *optimizers
    if args.resume:
        states = torch.load(args.output / f"epoch-{args.resume}.pt")
        for each, state in zip(saved, states, strict=True):
            each.load_state_dict(state)
    for epoch in range(args.resume + 1, args.epochs + 1):
        for real in loader:
            made = generator(torch.randn(len(real), NOISE))
            errors = softplus(-critic(real)) + softplus(critic(made.detach()))
            descend(errors.mean(), optimizers[1])
            descend(softplus(-critic(made)).mean(), optimizers[0])
        if rank == 0:
            error = (made.mean(0) - images.mean(0)).abs().mean()
            print(f"epoch {epoch}: the mean image is off by {error:.3f} a pixel")
            args.output.mkdir(parents=True, exist_ok=True)
            torch.save([each.state_dict() for each in saved], args.output / f"epoch-{epoch}.pt")


if __name__ == "__main__":
    main()
