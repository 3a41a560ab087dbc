"""Warnings of what a wrapped model does otherwise than it would locally."""

import warnings
from collections.abc import Sequence

from torch import nn

from trainer_client.cluster.losses import PServerWarning
from trainer_client.torch.mirror import Mirror

_NAMES_SHOWN = 3


def caution(text: str) -> None:
    """Python shows each text once."""
    warnings.warn(text, PServerWarning, stacklevel=2)


def listed(names: Sequence[str]) -> str:
    rest = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {rest} more" if rest > 0 else "")


def of_what_the_job_lacks(mirror: Mirror) -> None:
    """For a model that is saved from the job, or pulled from it."""
    if names := mirror.find_new_tensors():
        caution(
            f"the job does not hold {listed(names)}, which came into the model after wrapping; "
            "finish the model first, with a forward pass if that adds tensors"
        )
    names = [
        name or "the model"
        for name, module in mirror.model.named_modules()
        if type(module).get_extra_state is not nn.Module.get_extra_state
    ]
    if names:
        caution(
            f"the job holds only parameters and buffers, and not the extra_state of {listed(names)}"
            "; register that as a buffer, or save the model's own state_dict"
        )
