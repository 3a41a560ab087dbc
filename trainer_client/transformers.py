"""Hugging Face's `Trainer` on pserver."""

import copy
import inspect
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from pserver_proto.errors import InvalidArgumentError
from pserver_proto.machine.launchers import no_cpu_process_group
from trainer_client import adapters
from trainer_client.cluster.losses import warn
from trainer_client.torch import DistributedOptimizer, accelerated
from trainer_client.torch.planned import PlannedEpochs
from trainer_client.torch.writer import Writer

__all__ = ["distribute"]

# On import, since TrainingArguments looks at the environment before `distribute` can be called.
os.environ.update(no_cpu_process_group(os.environ))


def distribute(trainer: transformers.Trainer, **options: Any) -> transformers.Trainer:
    """Make `trainer.train()` train as one of the job's trainers. Returns `trainer`.

    The trainers split the batches, `args.max_grad_norm` clips their mean gradient, and one of them
    logs and saves. `options` are those of `DistributedOptimizer`.
    """
    if not isinstance(trainer, transformers.Trainer):
        raise InvalidArgumentError(
            f"trainer must be a transformers.Trainer, not {type(trainer).__name__}"
        )
    if isinstance(trainer, _OnPServer):
        raise InvalidArgumentError("this trainer is distributed already")
    inspect.signature(DistributedOptimizer).bind(None, None, **options)
    accelerated.require_no_process_group()
    _require_supported(trainer)
    kind = type(trainer)
    trainer.__class__ = type(kind.__name__, (_OnPServer, kind), {})
    trainer._distribute(options)
    return trainer


def _require_supported(trainer: Any) -> None:
    overridden = vars(_OnPServer).keys() - vars(_Own).keys()
    if missing := sorted(name for name in overridden if not hasattr(trainer, name)):
        raise InvalidArgumentError(
            f"the Trainer of transformers {transformers.__version__} has no {missing[0]}, which "
            "distribute needs; install the version that the extra `transformers` names"
        )
    refused = {
        "DeepSpeed": trainer.is_deepspeed_enabled,
        "FSDP": trainer.is_fsdp_enabled,
        "auto_find_batch_size": trainer.args.auto_find_batch_size,
        "a DistributedOptimizer of your own": isinstance(trainer.optimizer, DistributedOptimizer),
    }
    if found := [name for name, is_used in refused.items() if is_used]:
        raise InvalidArgumentError(f"distribute does not work with {found[0]}; leave that out")


class _Batches:
    """What Trainer needs of its DataLoader."""

    def __init__(self, epochs: PlannedEpochs) -> None:
        self.epochs, self.dataset = epochs, epochs.loader.dataset
        self.number = self.done = 0  # the epoch, and how many of its batches to pass over

    def __len__(self) -> int:
        return len(self.epochs)

    def __iter__(self) -> Iterator[Any]:
        return self.epochs.epoch(self.number, self.done)


class _Own(transformers.Trainer):  # type: ignore[misc]
    """What `_OnPServer` adds to a Trainer. Its other names replace Trainer's."""

    def _distribute(self, options: dict[str, Any]) -> None:
        self._options, self._step_weight, self._grad_norm = options, 1.0, torch.zeros(())
        self._job_optimizer: Any = None
        self._backlog: list[Any] = []
        self._joined_at: int = 0  # the job's step, until a newcomer has adopted the best metric
        # A state of its own, since Accelerate's loaders fail in a lone process that is not first.
        self.args.distributed_state = copy.copy(self.args.distributed_state)
        self._writer = Writer(partial(accelerated.set_process_index, self.args.distributed_state))
        self.state.is_world_process_zero = self.state.is_local_process_zero = self.args.should_save

    def _join(self) -> None:
        limit = max(self.args.max_grad_norm or 0, 0) or None
        options: dict[str, Any] = {"max_grad_norm": limit} | self._options
        optimizer = DistributedOptimizer(self.model, self.create_optimizer(), **options)
        self.optimizer = self._job_optimizer = optimizer
        self._writer.follow(optimizer)
        optimizer.register_step_pre_hook(self._give_weight)
        if options["max_grad_norm"] is not None:
            self.accelerator.clip_grad_norm_ = self._leave_clipping_to_the_job
            optimizer.register_step_post_hook(self._note_grad_norm)
        self.accelerator.no_sync = lambda model: optimizer.no_sync()

    @property
    def _job_marker(self) -> str:
        """The empty file that marks a checkpoint as whole, and as this job's."""
        return f"pserver-job-{adapters.job_id(self._job_optimizer.client)}"

    def _adopt_best(self) -> None:
        """A newcomer takes the best metric of the steps that it missed from their last checkpoint,
        or as the writer it would delete the best one. That is whole after its first step."""
        joined_at, self._joined_at = self._joined_at, 0
        if not joined_at:
            return
        states = []
        for marker in Path(self.args.output_dir).glob(f"checkpoint-*/{self._job_marker}"):
            with suppress(FileNotFoundError):  # the writer may be deleting it
                file = marker.with_name("trainer_state.json")
                states.append(transformers.TrainerState.load_from_json(file))
        if missed := [state for state in states if state.global_step <= joined_at]:
            last = max(missed, key=lambda state: state.global_step)
            for name in ("best_metric", "best_global_step", "best_model_checkpoint"):
                setattr(self.state, name, getattr(last, name))

    def _give_weight(self, _: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return args, kwargs | {"weight": self._step_weight}

    def _leave_clipping_to_the_job(self, *_: Any) -> Any:
        """Trainer logs the tensor that this returns after the step, which fills it in."""
        self.accelerator.unscale_gradients()
        return self._grad_norm

    def _note_grad_norm(self, optimizer: Any, *_: Any) -> None:
        self._grad_norm.fill_(optimizer.grad_norm or 0.0)


class _OnPServer(_Own):
    """Goes before the Trainer's own class, so a subclass's methods are kept too."""

    def get_train_dataloader(self) -> Any:
        loader = super().get_train_dataloader()
        if not self.is_in_train:
            return loader
        # Accelerate's wrapper only looks ahead and moves batches, which training_step does too.
        plain = getattr(loader, "base_dataloader", loader)
        self._batches = _Batches(PlannedEpochs(plain, self._options.get("trainers")))
        if self.args.n_gpu > 1 and self._batches.epochs.trainers > 1:
            warn(
                f"this trainer uses all {self.args.n_gpu} GPUs that it sees, with a batch on each. "
                "For one GPU a trainer, as under DDP, set CUDA_VISIBLE_DEVICES from $RANK"
            )
        return self._batches

    def _init_training_state(
        self, max_steps: int, steps_in_epoch: int, epochs: int, *args: Any
    ) -> tuple[int, int]:
        """Joins the job, now that a checkpoint's weights are loaded, and finds where to go on."""
        is_new = self._job_optimizer is None or self.optimizer is None
        if is_new:
            self._join()
        position: tuple[int, int] = super()._init_training_state(
            max_steps, steps_in_epoch, epochs, *args
        )
        self._batches.epochs.join(self._job_optimizer)
        own = self.state.global_step
        step = self._batches.epochs.first_step(own, steps_in_epoch) if is_new else own
        self._missed_steps = min(step, max_steps) - own
        self._joined_at = step if step > own else 0
        if step == own:
            return position
        self.state.global_step = step
        epoch, steps = divmod(step, steps_in_epoch)
        return epoch if step < max_steps else epochs, steps * self.args.gradient_accumulation_steps

    def _prepare_for_training(self, *args: Any) -> Any:
        prepared = super()._prepare_for_training(*args)
        if not hasattr(self.lr_scheduler, "patience"):  # those step on a metric
            self.lr_scheduler.optimizer._opt_called = True  # or it warns of steps before the first
            for _ in range(self._missed_steps):
                self.lr_scheduler.step()
        return prepared

    def _run_epoch(self, **given: Any) -> None:
        self._batches.number, self._batches.done = given["epoch"], 0
        if given["steps_trained_in_current_epoch"] and given["resume_from_checkpoint"] is None:
            given["resume_from_checkpoint"] = self.args.output_dir  # or it would skip no batch
        try:
            super()._run_epoch(**given)
        except BaseException:
            self._batches.epochs.leave_epoch()
            raise
        self._batches.epochs.end_epoch()

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        dataloader.done = num_batches
        return dataloader

    def get_batch_samples(self, epoch_iterator: Any, num_batches: int, device: Any) -> Any:
        """A step also takes on batches of lost trainers, which `training_step` finds."""
        planned = [batch for _, batch in zip(range(num_batches), epoch_iterator, strict=False)]
        self._backlog = self._batches.epochs.take_backlog(self.args.gradient_accumulation_steps)
        whole = planned + self._backlog
        _, items = super().get_batch_samples(iter(whole), len(whole), device)
        self._step_weight = len(whole) / num_batches
        if items is not None and self.args.average_tokens_across_devices:
            # Each trainer's loss is the mean over its own labels, which DDP takes over all.
            self._step_weight = float(torch.as_tensor(items).max())
            items = torch.as_tensor(items).clamp(min=1)
        return planned, items

    def training_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        backlog, self._backlog, loss = self._backlog, [], 0
        if backlog:
            self.current_gradient_accumulation_steps += len(backlog)
        for batch in backlog:
            with self._job_optimizer.no_sync():
                loss += super().training_step(model, batch, *args, **kwargs)
        return loss + super().training_step(model, inputs, *args, **kwargs)

    def get_total_train_batch_size(self, args: Any) -> Any:
        trainers = self._batches.epochs.trainers if self.is_in_train else 1
        return super().get_total_train_batch_size(args) * trainers

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        if self.is_in_train and self._job_optimizer:
            self._job_optimizer._run.binding.pull_buffers()
        return super().evaluate(*args, **kwargs)

    def _determine_best_metric(self, *args: Any, **kwargs: Any) -> Any:
        self._adopt_best()
        return super()._determine_best_metric(*args, **kwargs)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        if self._writer.is_this_trainer:
            self._adopt_best()
            super()._save_checkpoint(model, trial)
            folder = Path(self._get_output_dir(trial), f"checkpoint-{self.state.global_step}")
            if folder.is_dir():  # a subclass may save elsewhere
                (folder / self._job_marker).touch()

    def _load_best_model(self) -> None:
        """No other trainer can tell when the writer has finished that checkpoint."""
        if self._writer.is_this_trainer:
            super()._load_best_model()

    def _finalize_training(self, *args: Any) -> Any:
        self._job_optimizer.flush()
        self._adopt_best()
        return super()._finalize_training(*args)
