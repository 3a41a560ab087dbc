"""One trainer whose model is on a GPU: on_gpu.py DEVICE CHECK. It fails unless the check holds."""

import gc
import math
import sys
import warnings

import torch
from torch import nn, optim

from benchmarks.steps.workloads import WORKLOADS
from tests.trainer_client.torch.loops import assert_same, batch, unwrapped, wide
from trainer_client import Client, adapters
from trainer_client.torch import DistributedOptimizer, gpu_copies, pull


class Mixed(nn.Module):
    """Several buckets, two types, buffers, and tensors that are strided, empty or single values."""

    def __init__(self, seed):
        super().__init__()
        self.body, self.norm = wide(seed), nn.BatchNorm1d(3).double()
        self.strided = nn.Parameter(torch.randn(3, 5).double().T)
        self.gain = nn.Parameter(torch.ones((), dtype=torch.float32))
        self.register_buffer("nothing", torch.zeros(0, 2))

    def forward(self, inputs):
        return self.norm(self.body(inputs)) * self.strided.sum(0) * self.gain


def train(device, wrap):
    model = Mixed(0).to(device)
    optimizer = wrap(model, optim.SGD(model.parameters(), lr=0.01, momentum=0.9, foreach=False))
    for step in range(6):
        inputs, targets = (tensor.to(device) for tensor in batch(step))
        optimizer.zero_grad()
        (model(inputs) - targets).square().mean().backward()
        optimizer.step()
        if step == 3:
            model.strided.data.mul_(0.5)  # an edit that only a search finds
    return model, optimizer


def on_host(model):
    return {name: tensor.cpu() for name, tensor in model.state_dict().items()}


def same_as_local(device, transport="auto", tolerance=1e-6, **options):
    client = Client(transport=transport, compression=options.pop("compression", None))
    model, optimizer = train(device, lambda *p: DistributedOptimizer(*p, client=client, **options))
    assert_same(on_host(model), on_host(train("cpu", unwrapped)[0]), tolerance)
    optimizer.flush()
    evaluator = Mixed(1).to(device)
    pull(evaluator, Client())
    assert_same(on_host(evaluator), on_host(model), tolerance)


class ResNetShapes(nn.Module):
    """ResNet-50's parameters and buffers. A forward pass changes all of the buffers."""

    def __init__(self):
        super().__init__()
        shapes = WORKLOADS["resnet50"].shapes
        self.weights = nn.ParameterList(torch.zeros(shape) for shape in shapes)
        self.norms = nn.ModuleList(nn.BatchNorm1d(s[0], affine=False) for s in shapes if s[2:])

    def forward(self):
        for buffer in self.buffers():
            buffer.add_(1)
        return sum(weight.sum() for weight in self.weights)


def copies_and_waits(device, **options):
    """Of the third step, with its backward pass."""
    from tests.trainer_client.torch import fake_gpu

    model = ResNetShapes().to(device)
    sgd, client = optim.SGD(model.parameters(), lr=1), Client()
    optimizer = DistributedOptimizer(model, sgd, client=client, **options)
    finish, late = gpu_copies.Uploads.finish, []

    def count_late_uploads(uploads):
        before = fake_gpu.counts["uploads"]
        finish(uploads)
        late.append(fake_gpu.counts["uploads"] - before)

    def note_offer(client, early, name, gradient, offer=adapters.offer_early):
        offer(client, early, name, gradient)
        offers.append((early, gradient.size))

    offers = []
    gpu_copies.Uploads.finish, adapters.offer_early = count_late_uploads, note_offer
    for _ in range(3):
        optimizer.zero_grad(set_to_none=False)
        loss = model()
        fake_gpu.counts.clear()
        offers.clear()
        loss.backward()
        optimizer.step()
    counts = fake_gpu.counts.copy()
    print(f"{len(model.state_dict())} tensors: {dict(counts)}")
    assert all((weight.cpu() == -3).all() for weight in model.parameters())
    assert not any(late), "uploads wait for the end of the pull"
    if options:
        gc.collect()
        kept = [each for each in gc.get_objects() if type(each) is gpu_copies._Bucket]
        gradients = {weight.grad.data_ptr() for weight in model.parameters()}
        assert not any(t.data_ptr() in gradients for bucket in kept for t in bucket.tensors)
        assert sum(size for _, size in offers) > 0.9 * WORKLOADS["resnet50"].size
        assert not any(early.redone for early, _ in offers)
    slabs = math.ceil(4 * WORKLOADS["resnet50"].size / gpu_copies.SLAB_BYTES)
    passes = 2 if options else 1  # the step downloads again what backward has sent
    assert 0 < counts["uploads"] <= slabs and 0 < counts["downloads"] <= passes * slabs
    assert counts["waits"] <= 6 + (passes - 1) * slabs


CHECKS = {
    "plain": same_as_local,
    "tcp": lambda device: same_as_local(device, "tcp"),
    "grpc": lambda device: same_as_local(device, "grpc"),
    "overlap": lambda device: same_as_local(device, overlap=True),
    "int8": lambda device: same_as_local(device, compression="int8", tolerance=0.02),
    "counts": copies_and_waits,
    "counts-with-overlap": lambda device: copies_and_waits(device, overlap=True),
}

if __name__ == "__main__":
    warnings.simplefilter("error", UserWarning)
    torch.set_num_threads(1)
    name, check = sys.argv[1:]
    if name == "fake":  # older releases of PyTorch cannot import it
        from tests.trainer_client.torch.fake_gpu import install

        install()
    CHECKS[check](torch.device(name, 0))
