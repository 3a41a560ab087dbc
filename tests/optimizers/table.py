"""Every rule and option, each with a float64 reference that shares no code with it."""

import functools
import math
from typing import NamedTuple

import numpy as np
import torch

import pserver_optimizers as ours

STEPS = 50
SCALES = (1e-8, 1e-6, 1e-4, 1e-2, 1)
RUN = 203  # values at each scale; neither this nor the total is a multiple of a vector or a block
TOLERANCES = {"float32": 1e-5, "float64": 1e-10}


class Case(NamedTuple):
    optimizer: ours.Optimizer
    reference: object  # (w, gradients, pushes) -> (w, {state name: array})
    pushes: object = lambda k: {}  # the settings that push k replaces
    far_from_zero: bool = False  # sign(w) jumps at 0, where rounding would pick the side

    def optimizer_at(self, k):
        return self.optimizer.for_push(None, tuple(self.pushes(k).items()))


def torch_optimizer(name, w, **settings):
    optimizer = getattr(torch.optim, name)([w], **settings)
    if name == "NAdam":  # torch would keep its product in float32
        zeros = {key: torch.zeros_like(w) for key in ("exp_avg", "exp_avg_sq")}
        optimizer.state[w] = zeros | {"step": torch.tensor(0.0), "mu_product": w.new_ones(())}
    return optimizer


def like_torch(name, pushes=lambda k: {}, **settings):
    def reference(w, gradients, pushes):
        w = torch.tensor(w)
        optimizer = torch_optimizer(name, w, **settings)
        group = optimizer.param_groups[0]
        original = dict(group)
        for k, g in enumerate(gradients):
            group.update(original | pushes(k))
            if "beta1" in pushes(k):
                group["betas"] = pushes(k)["beta1"], original["betas"][1]
            w.grad = torch.tensor(g)
            optimizer.step()
        state = optimizer.state[w]
        return w.numpy(), {key: state[key].numpy() for key in state if state[key].ndim}

    return Case(getattr(ours, name)(**settings), reference, pushes)


def steps_of_torch(name, shape):
    """gradient -> what torch's rule then takes from the weights, at a rate of 1."""
    w = torch.zeros(shape, dtype=torch.float64)
    optimizer = functools.cache(lambda: torch_optimizer(name, w, lr=1))

    def step(g):
        w.zero_().grad = torch.tensor(g)
        optimizer().step()
        return -w.numpy()

    return step


def like_caffe(name, factor=lambda k: 1, **settings):
    """The multipliers, the schedules and L1."""
    get = settings.get
    decay = get("weight_decay", 0) * get("decay_mult", 1)
    l1 = get("regularization", "l2").lower() == "l1"

    def reference(w, gradients, pushes):
        m = h = d = 0
        unit_step = steps_of_torch(name, w.shape)
        for k, g in enumerate(gradients):
            rate = (settings | pushes(k))["lr"] * factor(k) * get("lr_mult", 1)
            penalty = decay * (np.sign(w) if l1 else w)
            w, g = (w - rate * penalty, g) if name in ("AdamW", "Lion") else (w, g + penalty)
            if name == "SGD":
                step = m = get("momentum", 0) * m + g
            elif name == "Adagrad":
                h = h + g**2
                step = g / (np.sqrt(h) + 1e-10)
            elif name == "RMSprop":
                h = 0.99 * h + 0.01 * g**2
                step = g / (np.sqrt(h) + 1e-8)
            elif name == "Adadelta":
                h = 0.9 * h + 0.1 * g**2
                step = g * np.sqrt((d + 1e-6) / (h + 1e-6))
                d = 0.9 * d + 0.1 * step**2
            elif name == "Lion":  # Algorithm 2 of Chen et al.
                (beta1, beta2), g = get("betas", (0.9, 0.99)), -g if get("maximize") else g
                step, m = np.sign(beta1 * m + (1 - beta1) * g), beta2 * m + (1 - beta2) * g
            elif name in ("NAdam", "RAdam", "Adamax"):
                step = unit_step(g)
            else:
                m, h = 0.9 * m + 0.1 * g, 0.999 * h + 0.001 * g**2
                step = m / (1 - 0.9 ** (k + 1)) / (np.sqrt(h / (1 - 0.999 ** (k + 1))) + 1e-8)
            w = w - rate * step
        return w, {}

    return Case(getattr(ours, name)(**settings), reference, far_from_zero=l1)


def scheduled(schedule, factor):
    return like_caffe("SGD", factor, lr=0.1, schedule=schedule)


def like_the_paper(lr, beta=1.0, l1=0.0, l2=0.0, initial_accumulator_value=0.0):
    """Algorithm 1 of McMahan et al., "Ad Click Prediction: a View from the Trenches"."""

    def reference(w, gradients, pushes):
        z, n = 0, initial_accumulator_value
        for g in gradients:
            z = z + g - (np.sqrt(n + g**2) - np.sqrt(n)) / lr * w
            n = n + g**2
            w = np.where(abs(z) <= l1, 0, (np.sign(z) * l1 - z) / ((beta + np.sqrt(n)) / lr + l2))
        return w, {"sum": n, "linear": z * lr}

    options = {"l1": l1, "l2": l2, "initial_accumulator_value": initial_accumulator_value}
    return Case(ours.Ftrl(lr, beta=beta, **options), reference)


def like_delayed_torch(lr, momentum, period):
    """After each period, the weights are those of torch's Nesterov on the period's mean."""

    def reference(w, gradients, pushes):
        w, whole = torch.tensor(w), len(gradients) // period * period
        optimizer = torch.optim.SGD([w], lr=lr, momentum=momentum, nesterov=True)
        for first in range(0, whole, period):
            w.grad = torch.tensor(gradients[first : first + period].mean(axis=0))
            optimizer.step()
        state = {"momentum_buffer": optimizer.state[w]["momentum_buffer"].numpy()}
        rest = gradients[whole:].sum(axis=0)
        return w.numpy() - lr * rest / period, state | ({"grad_sum": rest} if rest.any() else {})

    return Case(ours.DelayedNesterov(lr, momentum, period), reference)


def cosine(k, steps):
    return (1 + math.cos(math.pi * min(k, steps) / steps)) / 2


L1 = {"weight_decay": 0.05, "regularization": "l1"}
DECOUPLED = {"weight_decay": 0.2, "decoupled_weight_decay": True, "maximize": True}
MULTIPLIERS = {"weight_decay": 0.1, "lr_mult": 2.5, "decay_mult": 0.4}

CASES = {
    "sum": Case(ours.Sum(), lambda w, gradients, pushes: (w + gradients.sum(axis=0), {})),
    "sgd": like_torch("SGD", lr=0.1),
    "sgd-decay": like_torch("SGD", lr=0.1, weight_decay=0.2),
    "sgd-momentum": like_torch("SGD", lr=0.1, momentum=0.9),
    "sgd-dampening": like_torch("SGD", lr=0.1, momentum=0.9, dampening=0.3, weight_decay=0.1),
    "sgd-nesterov": like_torch("SGD", lr=0.1, momentum=0.8, nesterov=True, weight_decay=0.1),
    "sgd-maximize": like_torch("SGD", lr=0.1, momentum=0.5, maximize=True, weight_decay=0.1),
    "sgd-late-momentum": like_torch(
        "SGD", lambda k: {"momentum": 0.9} if k >= 7 and k % 10 else {}, lr=0.1, dampening=0.5
    ),
    "sgd-paused-nesterov": like_torch(
        "SGD", lambda k: {"momentum": k % 3 * 0.4}, lr=0.1, momentum=0.9, nesterov=True
    ),
    "adagrad": like_torch("Adagrad"),
    "adagrad-options": like_torch(
        "Adagrad", lr=0.1, lr_decay=0.05, weight_decay=0.1, eps=1e-6, maximize=True
    ),
    "adagrad-accumulator": like_torch("Adagrad", lr=0.1, initial_accumulator_value=0.1),
    "rmsprop": like_torch("RMSprop"),
    "rmsprop-momentum": like_torch("RMSprop", alpha=0.9, eps=1e-5, momentum=0.7),
    "rmsprop-centered": like_torch("RMSprop", centered=True),
    "rmsprop-options": like_torch(
        "RMSprop", lr=1e-3, centered=True, momentum=0.5, weight_decay=1e-6, maximize=True
    ),
    "adadelta": like_torch("Adadelta"),
    "adadelta-options": like_torch(
        "Adadelta", lr=3.0, rho=0.8, eps=1e-4, weight_decay=0.1, maximize=True
    ),
    "adam": like_torch("Adam"),
    "adam-options": like_torch("Adam", lr=0.01, betas=(0.5, 0.9), eps=1e-5, weight_decay=1e-3),
    "adam-amsgrad": like_torch("Adam", lr=0.01, betas=(0.9, 0.8), amsgrad=True, maximize=True),
    "adam-decoupled": like_torch("Adam", lr=0.05, weight_decay=0.2, decoupled_weight_decay=True),
    "adam-pushes": like_torch("Adam", lambda k: {"lr": k % 4 * 0.01, "beta1": 0.95 - k / 200}),
    "adamw": like_torch("AdamW", lr=0.05),
    "adamw-betas": like_torch("AdamW", lr=0.05, betas=(0.0, 0.99), eps=1e-6),
    "adamw-options": like_torch("AdamW", lr=0.05, weight_decay=0.3, amsgrad=True, maximize=True),
    "nadam": like_torch("NAdam"),
    "nadam-options": like_torch(
        "NAdam", lr=0.01, betas=(0.5, 0.9), eps=1e-5, momentum_decay=0.5, weight_decay=1e-3
    ),
    "nadam-decoupled": like_torch("NAdam", lr=0.05, **DECOUPLED),
    "nadam-pushes": like_torch("NAdam", lambda k: {"beta1": 0.95 - k % 5 / 10}),
    "radam": like_torch("RAdam", lr=0.1),
    "radam-options": like_torch("RAdam", lr=0.01, betas=(0.5, 0.9), eps=1e-5, weight_decay=1e-3),
    "radam-never-adaptive": like_torch("RAdam", lr=0.1, betas=(0.9, 0.6), **DECOUPLED),
    "adamax": like_torch("Adamax"),
    "adamax-options": like_torch(
        "Adamax", lr=0.01, betas=(0.5, 0.9), eps=1e-5, weight_decay=1e-3, maximize=True
    ),
    "lion": like_caffe("Lion", lr=0.01),
    "lion-options": like_caffe("Lion", lr=0.01, betas=(0.5, 0.8), weight_decay=0.5, maximize=True),
    "ftrl": like_the_paper(0.1),
    "ftrl-options": like_the_paper(0.5, beta=0.0, l1=1e-6, l2=0.3),
    "ftrl-sparse": like_the_paper(0.5, beta=0.2, l1=5.0, initial_accumulator_value=0.1),
    "delayed-nesterov": like_delayed_torch(0.7, 0.9, 4),
    "delayed-nesterov-undelayed": like_delayed_torch(0.1, 0.5, 1),
    "l1-sgd": like_caffe("SGD", lr=0.01, momentum=0.5, **L1 | {"weight_decay": 0.4}),
    "l1-adagrad": like_caffe("Adagrad", lr=0.05, **L1 | {"regularization": "L1"}),
    "l1-rmsprop": like_caffe("RMSprop", lr=0.005, **L1),
    "l1-adadelta": like_caffe("Adadelta", lr=2.0, **L1),
    "l1-adam": like_caffe("Adam", lr=0.01, **L1),
    "l1-nadam": like_caffe("NAdam", lr=0.01, **L1),
    "l1-radam": like_caffe("RAdam", lr=0.1, **L1),
    "l1-adamax": like_caffe("Adamax", lr=0.01, **L1),
    "l1-lion": like_caffe("Lion", lr=0.01, **L1 | {"weight_decay": 0.5}),
    "l1-adamw": like_caffe("AdamW", lr=0.01, **L1 | {"weight_decay": 0.5}),
    **{
        f"multipliers-{name.lower()}": like_caffe(
            name, lambda k: 0.97**k, lr=lr, schedule=ours.ExponentialDecay(0.97), **MULTIPLIERS
        )
        for name, lr in [
            ("SGD", 0.1),
            ("Adagrad", 1e-3),
            ("RMSprop", 1e-3),
            ("Adadelta", 5.0),
            ("Adam", 1e-3),
            ("AdamW", 0.05),
            ("NAdam", 1e-3),
            ("RAdam", 3e-3),
            ("Adamax", 1e-3),
            ("Lion", 0.01),
        ]
    },
    "step": scheduled(ours.StepDecay(7, 0.5), lambda k: 0.5 ** math.floor(k / 7)),
    "multistep": scheduled(
        ours.MultiStepDecay([30, 5, 30], 0.4), lambda k: 1 if k < 5 else 0.4 if k < 30 else 0.4**3
    ),
    "inverse": scheduled(ours.InverseDecay(0.1, 0.75), lambda k: 1 / (1 + 0.1 * k) ** 0.75),
    "polynomial": scheduled(
        ours.PolynomialDecay(40, 1.5), lambda k: (1 - k / 40) ** 1.5 if k < 40 else 0
    ),
    "sigmoid": scheduled(ours.SigmoidDecay(20, -0.3), lambda k: 1 / (1 + math.exp(0.3 * (k - 20)))),
    "linear": scheduled(ours.LinearDecay(30, floor=0.1), lambda k: np.interp(k, [0, 30], [1, 0.1])),
    "cosine": scheduled(ours.CosineDecay(40, floor=0.2), lambda k: 0.2 + 0.8 * cosine(k, 40)),
    "warmup": scheduled(ours.Warmup(10), lambda k: min(1, (k + 1) / 10)),
    "warmup-cosine": scheduled(
        ours.Warmup(8, then=ours.CosineDecay(35)),
        lambda k: (k + 1) / 8 if k < 8 else cosine(k - 8, 35),
    ),
    "schedule-with-pushes": scheduled(ours.StepDecay(9, 0.5), lambda k: 0.5 ** (k // 9))._replace(
        pushes=lambda k: {"lr": k % 3 * 0.2}
    ),
}


@functools.cache
def problem(name):
    """First weights, gradients, and the reference's weights and state. Inputs fit in float32."""
    case, rng = CASES[name], np.random.default_rng(0)
    scales = np.repeat(SCALES, RUN)
    # The weights scale too, or a small step would vanish in their rounding.
    first = 0.1 * scales * rng.standard_normal(scales.size)
    if case.far_from_zero:
        first = np.sign(first) * rng.uniform(1, 1.5, scales.size)
    gradients = scales * rng.standard_normal((STEPS, scales.size))
    gradients[1:12, ::9] = 0  # so that some state is exactly 0 when momentum begins
    first, gradients = (array.astype(np.float32).astype(np.float64) for array in (first, gradients))
    return first, gradients, *case.reference(first, gradients, case.pushes)


def worst_error(values, reference, first):
    """‖values − reference‖ / ‖reference − first‖, at whichever scale it is largest."""
    miss, path = (np.reshape(x, (len(SCALES), -1)) for x in (values - reference, reference - first))
    return (np.linalg.norm(miss, axis=1) / np.linalg.norm(path, axis=1)).max()
