"""What both PyTorch peers share: pieces, and fused Adam with no Optimizer object's overhead."""

import torch

from benchmarks.steps import workloads

PIECE_VALUES = 1 << 20  # 4 MiB


def piece_shapes(workload):
    """The model as flat pieces. The peers keep it so throughout, and never pay for flattening."""
    whole, rest = divmod(workload.size, PIECE_VALUES)
    return [(PIECE_VALUES,)] * whole + [(rest,)] * bool(rest)


def tensors(arrays):
    return [torch.from_numpy(array).clone() for array in arrays]  # aligned as torch likes


class FusedAdam:
    """Takes the sum of the trainers' gradients. Scaling ε to match saves a pass for the mean."""

    def __init__(self, weights, trainers):
        self.weights, self._eps = weights, workloads.EPS * trainers
        self._moments = [[torch.zeros_like(weight) for weight in weights] for _ in range(2)]
        self._count = torch.zeros(())

    def step(self, gradients):
        self._count += 1
        torch._fused_adam_(
            self.weights,
            gradients,
            *self._moments,
            [],
            [self._count] * len(gradients),
            lr=workloads.LR,
            beta1=workloads.BETAS[0],
            beta2=workloads.BETAS[1],
            weight_decay=0,
            eps=self._eps,
            amsgrad=False,
            maximize=False,
        )
