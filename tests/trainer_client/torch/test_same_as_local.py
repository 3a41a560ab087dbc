"""Each scenario runs twice, with and without the server, and must end in the same weights."""

import psutil
import pytest
import torch
from safetensors.torch import load_file, load_model
from torch import nn, optim
from torch.optim import lr_scheduler as schedulers
from torch.utils.data import DataLoader, TensorDataset

from tests.trainer_client.torch.loops import (
    STEPS,
    assert_same,
    batch,
    loss_of,
    mlp,
    normed,
    train,
    unwrapped,
)
from trainer_client.torch import pull

# In PyTorch 2.4, SequentialLR itself passes the deprecated epoch parameter.
pytestmark = pytest.mark.filterwarnings(
    "error::UserWarning", "ignore:overlap is now off", "ignore:The epoch parameter"
)


class Branches(nn.ModuleList):
    """Many small networks in one model, so that one job covers many cases."""

    def __init__(self, count):
        super().__init__(mlp(seed) for seed in range(count))

    def forward(self, inputs):
        return sum(branch(inputs) for branch in self) / len(self)


GROUPS = {
    optim.SGD: [
        {},
        {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1},
        {"momentum": 0.8, "nesterov": True},
        {"maximize": True, "lr": torch.tensor(0.015625)},
    ],
    optim.Adagrad: [
        {},
        {"lr_decay": 0.1, "weight_decay": 0.1, "eps": 1e-3},
        {"initial_accumulator_value": 5.0},  # torch takes only the constructor's
    ],
    optim.RMSprop: [{}, {"centered": True, "momentum": 0.5, "alpha": 0.9, "weight_decay": 0.1}],
    optim.Adadelta: [{}, {"rho": 0.5, "lr": 1, "weight_decay": 0.1}],
    optim.Adam: [
        {"foreach": True},
        {"amsgrad": True, "betas": (0.5, 0.8), "eps": 1e-3, "weight_decay": 0.1},
        {"decoupled_weight_decay": True, "weight_decay": 0.1},
    ],
    optim.AdamW: [{}, {"weight_decay": 0, "maximize": True, "name": "of the user's own"}],
    optim.RAdam: [{}, {"betas": (0.5, 0.8), "decoupled_weight_decay": True, "weight_decay": 0.1}],
    optim.Adamax: [{}, {"betas": (0.5, 0.8), "maximize": True, "weight_decay": 0.1}],
}


@pytest.mark.mostly_extended
@pytest.mark.parametrize("kind", GROUPS, ids=lambda kind: kind.__name__)
def test_groups_and_their_state(wrap, kind):
    def run(wrap):
        model = Branches(len(GROUPS[kind]))
        groups = [{"params": b.parameters(), **g} for b, g in zip(model, GROUPS[kind], strict=True)]
        options = {"initial_accumulator_value": 0.1} if kind is optim.Adagrad else {}
        optimizer = wrap(model, kind(groups, lr=0.05, **options))
        assert isinstance(optimizer, optim.Optimizer)
        return train(model, optimizer), optimizer.state_dict()

    (model, state), (reference, expected) = run(wrap), run(unwrapped)
    assert_same(model, reference)
    assert state["param_groups"] == expected["param_groups"]
    for number, slots in expected["state"].items():
        assert_same({slot: state["state"][number][slot] for slot in slots}, slots)


SCHEDULERS = [
    lambda o: schedulers.OneCycleLR(o, 0.1, total_steps=STEPS + 1),
    lambda o: schedulers.CyclicLR(o, 0.01, 0.1, step_size_up=4),
    lambda o: schedulers.StepLR(o, 3, 0.5),
    lambda o: schedulers.MultiStepLR(o, [2, 9]),
    lambda o: schedulers.ExponentialLR(o, 0.9),
    lambda o: schedulers.PolynomialLR(o, 15),
    lambda o: schedulers.LambdaLR(o, lambda step: step / 10),
    lambda o: schedulers.MultiplicativeLR(o, lambda step: 0.9),
    lambda o: schedulers.CosineAnnealingLR(o, 7),
    lambda o: schedulers.CosineAnnealingWarmRestarts(o, 6),
    lambda o: schedulers.ChainedScheduler([schedulers.ConstantLR(o), schedulers.LinearLR(o)]),
    lambda o: schedulers.SequentialLR(o, [schedulers.LinearLR(o), schedulers.StepLR(o, 2)], [5]),
    lambda o: schedulers.ReduceLROnPlateau(o, patience=2),
    lambda o: optim.swa_utils.SWALR(o, 0.001),
]


@pytest.mark.mostly_extended
@pytest.mark.parametrize(("kind", "built"), [(optim.SGD, "before"), (optim.Adam, "after")])
def test_every_scheduler(wrap, kind, built):
    """They take turns on one job. OneCycleLR gives momentum to an SGD that began with none."""

    def run(wrap):
        model = mlp()
        inner = kind(model.parameters(), lr=0.05)
        early = SCHEDULERS[0](inner) if built == "before" else None
        optimizer = wrap(model, inner)
        for make in SCHEDULERS:
            scheduler, early = early or make(inner if built == "before" else optimizer), None
            arguments = [1.0] if isinstance(scheduler, schedulers.ReduceLROnPlateau) else []
            train(model, optimizer, after=lambda _, s=scheduler, a=arguments: s.step(*a))
            yield {name: tensor.clone() for name, tensor in model.state_dict().items()}
            optimizer.param_groups[0].pop("initial_lr", None)
            optimizer.param_groups[0]["lr"] = 0.05

    for weights, expected in zip(run(wrap), list(run(unwrapped)), strict=True):
        assert_same(weights, expected, 1e-7)


class Odd(nn.Module):
    """Has tied, frozen, unused and sparse parameters, and one that no optimizer trains."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.first, self.second = nn.Linear(6, 6), nn.Linear(6, 6)
        self.second.weight = self.first.weight
        self.frozen = nn.Linear(6, 3).requires_grad_(False)
        self.outside = nn.Linear(3, 3).requires_grad_(False)
        self.never, self.sometimes = nn.Linear(3, 3), nn.Linear(3, 3)
        self.lookup = nn.Embedding(70_000, 3, sparse=True)  # spans both shards
        self.scale = nn.Parameter(torch.tensor(1.5))
        self.register_buffer("calls", torch.tensor(0))
        self.register_buffer("mask", torch.tensor([0, -torch.inf]))
        self.register_buffer("scratch", torch.zeros(2), persistent=False)
        self.double()

    def forward(self, inputs):
        self.calls = self.calls + 1
        hidden = self.outside(self.frozen(self.second(self.first(inputs).tanh())))
        hidden = hidden * self.scale + self.lookup((inputs[:, 0] > 0) * 69_999)
        return self.sometimes(hidden) if self.calls % 3 else hidden


def test_tied_frozen_and_unused_parameters(wrap, cluster, connect, tmp_path):
    def run(wrap):
        model = Odd()
        decayed = [model.never, model.sometimes, model.frozen, model.first]
        groups = [
            {"params": nn.ModuleList(decayed).parameters(), "weight_decay": 0.1},
            {"params": [model.second.bias, model.lookup.weight, model.scale]},
        ]
        optimizer = wrap(model, optim.SGD(groups, lr=0.05, momentum=0.9))
        return train(model, optimizer, after=lambda step: model.frozen.requires_grad_(step >= 9))

    model = run(wrap)
    assert_same(model, run(unwrapped))
    assert model.second.weight is model.first.weight

    reader, pulled, loaded = connect(cluster), Odd(1), Odd(2)
    assert pull(pulled, reader) == STEPS
    assert_same(pulled, model, 0)
    reader.save_model(tmp_path / "model")
    load_model(loaded, tmp_path / "model")
    assert_same(loaded, model, 0)


def test_accumulation_closures_clipping_hooks_and_manual_changes(wrap):
    def run(wrap):
        model, seen = mlp(), []
        inner = optim.AdamW(model.parameters(), lr=0.05)
        inner.register_step_pre_hook(lambda *_: seen.append(-1.0))
        optimizer = wrap(model, inner)
        optimizer.register_step_post_hook(lambda *_: seen.append(-2.0))

        def closure():
            optimizer.zero_grad(set_to_none=False)
            for part in range(3):
                (loss := loss_of(model, 3 * step + part)).backward()
            if wrap is unwrapped or step % 2:
                seen.append(nn.utils.clip_grad_norm_(model.parameters(), 1.5).item())
            else:
                seen.append(optimizer.clip_grad_norm_(1.5).item())
            return loss

        for step in range(STEPS):
            group = (inner, optimizer)[step % 2].param_groups[0]
            group.update(lr=0.01 * (step % 4), weight_decay=step / 50, betas=(step / 30, 0.9))
            seen.append(optimizer.step(closure).item())
        return model, seen

    (model, seen), (reference, expected) = run(wrap), run(unwrapped)
    assert_same(model, reference)
    assert seen == pytest.approx(expected, rel=1e-6)


def test_weights_that_the_loop_edits(wrap):
    def run(wrap):
        model = mlp()

        def edit(step):
            model[0].weight.data.clamp_(-0.2, 0.2)
            if step == 14:
                model[2].load_state_dict(mlp(1)[2].state_dict())
            if step == 16:
                model[0].bias.data = model[0].bias.data * 2

        return train(model, wrap(model, optim.Adam(model.parameters(), lr=0.05)), after=edit)

    assert_same(run(wrap), run(unwrapped))


def test_grad_scaler_skips_steps(wrap):
    def run(wrap):
        model, scaler = mlp(dtype=torch.float32), torch.amp.GradScaler("cpu", growth_interval=4)
        optimizer = wrap(model, optim.SGD(model.parameters(), 0.05, 0.9, weight_decay=0.1))
        for step in range(STEPS):
            optimizer.zero_grad()
            scaler.scale(loss_of(model, step) * (1e38 if step in (0, 7, 8) else 1)).backward()
            if step % 2:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
        return model, scaler.get_scale()

    (model, scale), (reference, expected) = run(wrap), run(unwrapped)
    assert_same(model, reference, 1e-5)
    assert scale == expected == 2.0**16


def test_a_sparse_gradient_is_unscaled_and_clipped(wrap):
    model = nn.Embedding.from_pretrained(torch.zeros(3, 1), freeze=False, sparse=True)
    optimizer, scaler = wrap(model, optim.SGD(model.parameters(), 1)), torch.amp.GradScaler("cpu")
    scaler.scale(model(torch.tensor([0] * 3 + [2] * 4)).sum()).backward()
    scaler.step(optimizer)
    assert optimizer.clip_grad_norm_(1) == 5
    optimizer.step()
    assert model.weight[:, 0].tolist() == pytest.approx([-3.6, 0, -4.8])


def test_bfloat16_trains_on_float32_masters(wrap):
    model, reference = mlp(dtype=torch.bfloat16), mlp(dtype=torch.bfloat16)
    train(model, wrap(model, optim.Adam(model.parameters(), lr=0.01)))

    masters = [p.detach().float() for p in reference.parameters()]
    optimizer = optim.Adam(masters, lr=0.01)
    for step in range(STEPS):
        grads = torch.autograd.grad(loss_of(reference, step), list(reference.parameters()))
        for master, grad in zip(masters, grads, strict=True):
            master.grad = grad.float()
        optimizer.step()
        for tensor, master in zip(reference.parameters(), masters, strict=True):
            tensor.data.copy_(master)
    assert_same(model, reference, 2**-9)

    plain = mlp(dtype=torch.bfloat16)
    assert_same(model, train(plain, optim.Adam(plain.parameters(), lr=0.01)), 0.02)


def has_no_grpc_threads(worker):
    """They would abort a forked worker, though only now and then."""
    assert psutil.Process().num_threads() == 1


@pytest.mark.mostly_extended
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_channels_last_with_batch_norm_and_loader_workers(wrap, cluster, connect, tmp_path, device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")

    def build(seed):
        torch.manual_seed(seed)
        layers = nn.Conv2d(3, 4, 2, bias=False), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(16, 3)
        return nn.Sequential(*layers).to(device, torch.float64, memory_format=torch.channels_last)

    def run(wrap):
        model = build(0)
        optimizer = wrap(model, optim.Adam(model.parameters(), lr=0.01))
        data = TensorDataset(torch.randn(80, 3, 3, 3).double(), batch(0, 80)[1])
        for _ in range(2):
            for images, targets in DataLoader(
                data, 8, num_workers=1, worker_init_fn=has_no_grpc_threads
            ):
                optimizer.zero_grad()
                nn.functional.mse_loss(model(images.to(device)), targets.to(device)).backward()
                optimizer.step()
        return model

    model, reference, loaded = run(wrap), run(unwrapped), build(1)
    assert_same(model, reference)
    assert not model[0].weight.is_contiguous()
    connect(cluster).save_model(tmp_path / "model")
    loaded.load_state_dict(load_file(tmp_path / "model"))
    assert_same(loaded, reference)


def test_statistics_that_begin_to_move_late_reach_the_server(wrap, cluster, connect):
    model, evaluator = normed().eval(), normed(1)
    optimizer = wrap(model, optim.SGD(model.parameters(), lr=0.1))
    train(model, optimizer, after=lambda step: model.train(step > 15))
    loss_of(model, 0)
    model.eval()
    optimizer.flush()
    pull(evaluator, connect(cluster))
    assert evaluator[1].num_batches_tracked == 4
    assert_same(evaluator, model, 0)
