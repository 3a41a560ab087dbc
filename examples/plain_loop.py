"""Classify handwritten digits in a plain PyTorch loop.

pserver run --shards 2 --trainers 2 examples/plain_loop.py --output digits

Without the lines marked `pserver`, this is an ordinary script, but for clipping: that would be a
call of `clip_grad_norm_` before the step.
"""

import argparse
import os
from pathlib import Path

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from trainer_client.torch import DistributedOptimizer, share  # pserver

TRAINED = 1408  # the other images are held out


def main():
    parser = argparse.ArgumentParser(description="Classify digits in a plain loop.")
    parser.add_argument("--output", type=Path, required=True, help="a folder for checkpoints")
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--resume", type=int, default=0, help="after this many epochs")
    args = parser.parse_args()

    torch.manual_seed(0)
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    images = images.float() / 16
    data = TensorDataset(images[:TRAINED], labels[:TRAINED])
    loader = DataLoader(data, batch_size=16, shuffle=True)
    model = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.9)
    optimizer = DistributedOptimizer(model, optimizer, max_grad_norm=0.5)  # pserver
    loader = share(loader, optimizer)  # pserver
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)

    saved = model, optimizer, scheduler
    if args.resume:
        states = torch.load(args.output / f"epoch-{args.resume}.pt")
        for each, state in zip(saved, states, strict=True):
            each.load_state_dict(state)
    for epoch in range(args.resume + 1, args.epochs + 1):
        for inputs, targets in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs), targets).backward()
            optimizer.step()
        scheduler.step()
        if os.environ.get("RANK", "0") == "0":
            accuracy = (model(images[TRAINED:]).argmax(1) == labels[TRAINED:]).float().mean()
            print(f"epoch {epoch}: held-out accuracy {accuracy:.1%}")
            args.output.mkdir(parents=True, exist_ok=True)
            torch.save([each.state_dict() for each in saved], args.output / f"epoch-{epoch}.pt")


if __name__ == "__main__":
    main()
