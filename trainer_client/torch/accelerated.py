"""What Hugging Face's Accelerate must be told, which takes each trainer for the only process."""

import sys
import weakref
from collections.abc import Callable
from typing import Any

from pserver_proto.errors import InvalidArgumentError
from trainer_client.arrays import arguments
from trainer_client.client import Client
from trainer_client.torch.optimizer import DistributedOptimizer
from trainer_client.torch.writer import Writer

_followed: weakref.WeakSet[Client] = weakref.WeakSet()


def _state() -> Any:
    """Accelerate's state, which all its objects share. None until the program has made one."""
    accelerate = sys.modules.get("accelerate")
    is_made = accelerate and accelerate.PartialState._shared_state
    return accelerate.PartialState() if accelerate and is_made else None


def require_no_process_group() -> None:
    if (state := _state()) and state.use_distributed:
        raise InvalidArgumentError(
            "Accelerate has seen torchrun's variables and started DistributedDataParallel, which "
            "would split the data and average the gradients again. Start the script with plain "
            "`pserver run`, or without LOCAL_RANK and MASTER_ADDR"
        )


def set_process_index(state: Any, is_writer: bool) -> None:
    state.process_index = state.local_process_index = 0 if is_writer else arguments.rank() or 1


def choose_main_process(optimizer: DistributedOptimizer) -> None:
    """If the program uses Accelerate, make the job's writer its only main process."""
    state = _state()
    if state is None or state.use_distributed or optimizer.client in _followed:
        return
    _followed.add(optimizer.client)
    # Outside a process group, Accelerate's own run the function whatever the index.
    state.on_main_process = state.on_local_main_process = _on_main_process
    Writer(lambda is_writer: set_process_index(state, is_writer)).follow(optimizer)


def _on_main_process(function: Callable[..., Any]) -> Callable[..., Any]:
    return function if _state().is_main_process else lambda *_, **__: None
