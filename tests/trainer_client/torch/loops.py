"""Small models and training loops, written once for plain torch and for the server."""

import torch
from torch import nn

STEPS = 20


def mlp(seed=0, dtype=torch.float64):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 3)).to(dtype)


def wide(seed=0, dtype=torch.float64):
    """It has several slabs on each of two shards."""
    torch.manual_seed(seed)
    layers = [nn.Linear(6, 520), nn.Tanh(), nn.Linear(520, 520), nn.Tanh(), nn.Linear(520, 520)]
    return nn.Sequential(*layers, nn.Tanh(), nn.Linear(520, 3)).to(dtype)


def normed(seed=0):
    torch.manual_seed(seed)
    layers = nn.Linear(6, 16, bias=False), nn.BatchNorm1d(16), nn.Tanh(), nn.Linear(16, 3)
    return nn.Sequential(*layers).double()


def batch(number, rows=8, dtype=torch.float64):
    generator = torch.Generator().manual_seed(number)
    values = torch.randn(rows, 9, generator=generator).to(dtype)
    return values[:, :6], values[:, 6:]


def loss_of(model, number):
    inputs, targets = batch(number, dtype=next(model.parameters()).dtype)
    return (model(inputs) - targets).square().mean()  # 2.4's mse_loss takes no bfloat16


def train(model, optimizer, steps=range(STEPS), after=lambda step: None):
    for step in steps:
        optimizer.zero_grad()
        loss_of(model, step).backward()
        optimizer.step()
        after(step)
    return model


def unwrapped(model, optimizer):
    return optimizer


def assert_same(model, reference, tolerance=1e-9):
    states = [m.state_dict() if isinstance(m, nn.Module) else m for m in (model, reference)]
    torch.testing.assert_close(*states, rtol=tolerance, atol=tolerance)
