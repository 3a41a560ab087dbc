"""Classify handwritten digits under Hugging Face's Accelerate.

pip install '.[demo,transformers]'
pserver run --shards 2 --trainers 2 examples/accelerate_digits.py --output digits

Without the lines marked `pserver`, this is an ordinary script, but for clipping: that would be a
call of `accelerator.clip_grad_norm_` before the step.
"""

import argparse
from pathlib import Path

import torch
from accelerate import Accelerator
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from trainer_client.torch import DistributedOptimizer, share  # pserver

TRAINED = 1408  # the other images are held out


def main():
    parser = argparse.ArgumentParser(description="Classify digits under Accelerate.")
    parser.add_argument("--output", type=Path, required=True, help="a folder for checkpoints")
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--resume", type=int, default=0, help="after this many epochs")
    args = parser.parse_args()

    accelerator = Accelerator(gradient_accumulation_steps=2, cpu=not torch.cuda.is_available())
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    images = images.float() / 16
    data = TensorDataset(images[:TRAINED], labels[:TRAINED])
    loader = DataLoader(data, batch_size=16, shuffle=True)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3, momentum=0.9)
    optimizer = DistributedOptimizer(model, optimizer, max_grad_norm=0.5)  # pserver
    loader = share(loader, optimizer)  # pserver
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.98)
    model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)

    if args.resume:
        accelerator.load_state(args.output / f"epoch-{args.resume}")
    for epoch in range(args.resume, args.epochs):
        loader.set_epoch(epoch)
        for inputs, targets in loader:
            with accelerator.accumulate(model):
                accelerator.backward(nn.functional.cross_entropy(model(inputs), targets))
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
        accelerator.save_state(args.output / f"epoch-{epoch + 1}")

    guesses = model(images[TRAINED:].to(accelerator.device)).argmax(1).cpu()
    accelerator.print(f"held-out accuracy {(guesses == labels[TRAINED:]).float().mean():.1%}")


if __name__ == "__main__":
    main()
