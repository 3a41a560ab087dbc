"""Train a convolutional network with BatchNorm on handwritten digits, in PyTorch.

pserver run --shards 2 --trainers 2 examples/torch_cnn.py
"""

import argparse
import os

import torch
from digits import load_data
from torch import nn

from trainer_client.torch import DistributedOptimizer, pull


def build_model():
    return nn.Sequential(
        nn.Unflatten(1, (1, 8, 8)),
        nn.Conv2d(1, 16, 3, padding=1, bias=False),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, stride=2, padding=1, bias=False),
        nn.BatchNorm2d(32),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(32 * 4 * 4, 10),
    )


def main():
    parser = argparse.ArgumentParser(description="Train a CNN on handwritten digits.")
    parser.add_argument("--steps", type=int, default=300, help="of the job, not of this trainer")
    parser.add_argument("--save", metavar="FILE", help="write the weights here")
    args = parser.parse_args()

    (images, labels), (test_images, test_labels) = (map(torch.tensor, a) for a in load_data())
    torch.manual_seed(0)
    model = build_model()
    optimizer = torch.optim.AdamW(model.parameters())
    optimizer = DistributedOptimizer(model, optimizer)  # all else is a plain loop
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=args.steps)

    torch.manual_seed(int(os.environ.get("RANK", 0)))
    while optimizer.job_steps < args.steps:
        while scheduler.last_epoch < optimizer.job_steps:  # a replacement catches up here
            scheduler.step()
        batch = torch.randint(len(labels), (32,))
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(images[batch]), labels[batch])
        loss.backward()
        optimizer.step()
        if optimizer.job_steps % 100 == 0:
            print(f"step {optimizer.job_steps}: loss {loss.item():.3f}")

    evaluator = build_model().eval()  # as another process would have it
    pull(evaluator, optimizer.client)
    accuracy = (evaluator(test_images).argmax(1) == test_labels).float().mean()
    print(f"final held-out accuracy {accuracy:.1%}")
    if args.save:
        optimizer.client.save_model(args.save)
    optimizer.close()


if __name__ == "__main__":
    main()
