"""Lightning on pserver."""

import inspect
import math
import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import BatchSizeFinder, LearningRateFinder
from lightning.pytorch.strategies import ParallelStrategy, Strategy
from lightning.pytorch.trainer.states import TrainerFn
from lightning_utilities.core.apply_func import apply_to_collection
from torch.utils.data import DataLoader

from pserver_proto.errors import InvalidArgumentError, StateError
from trainer_client.arrays import arguments
from trainer_client.cluster.losses import warn
from trainer_client.torch import DistributedOptimizer
from trainer_client.torch.planned import PlannedEpochs
from trainer_client.torch.writer import Writer

__all__ = ["PServerStrategy"]

_SPLIT_IT_YOURSELF = "Pass use_distributed_sampler=False to the Trainer, and split the data by hand"


class PServerStrategy(ParallelStrategy):  # type: ignore[misc]
    """Makes `Trainer.fit` train as one of the job's trainers, on one device.

    The trainers split the batches, `gradient_clip_val` clips their mean gradient, and one of them
    logs and saves. Each validates on all the data. `options` are those of `DistributedOptimizer`.
    """

    strategy_name = "pserver"
    optimizers: list[Any]
    parallel_devices: list[torch.device] | None

    def __init__(self, **options: Any) -> None:
        super().__init__()
        inspect.signature(DistributedOptimizer).bind(None, None, **options)
        self._options, self._writer = options, Writer()
        self._trainers = arguments.trainer_count(options.get("trainers"))
        self._optimizer: DistributedOptimizer | None = None
        self._batches: _Batches | None = None
        self._preparing = ExitStack()
        self._best: dict[str, Any] = {}  # a checkpoint, by its path

    # Ranks

    @property
    def global_rank(self) -> int:
        return arguments.rank() or 0

    @property
    def local_rank(self) -> int:
        """Nothing says which trainers share a machine, so each runs `prepare_data`, in turn."""
        return 0

    @property
    def node_rank(self) -> int:
        return 0

    @property
    def world_size(self) -> int:
        return self._trainers

    @property
    def is_global_zero(self) -> bool:
        return self._writer.is_this_trainer

    @property
    def root_device(self) -> torch.device:
        assert self.parallel_devices
        rank = int(os.environ.get("LOCAL_RANK", self.global_rank))
        return self.parallel_devices[rank % len(self.parallel_devices)]

    def model_to_device(self) -> None:
        assert self.model
        self.model.to(self.root_device)

    # There is no process group, so each collective call covers this trainer alone.

    def reduce(self, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        return tensor

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        return decision

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        return obj

    def all_gather(self, tensor: Any, group: Any = None, sync_grads: bool = False) -> Any:
        if self._trainer.training and self._trainers > 1:
            warn("all_gather gives only this trainer's values, since there is no process group")
        return apply_to_collection(tensor, torch.Tensor, lambda own: own.unsqueeze(0))

    def barrier(self, name: str | None = None) -> None:
        self._preparing.close()  # the first barrier follows prepare_data

    # Setting up

    @property
    def _trainer(self) -> Trainer:
        assert self.lightning_module
        return self.lightning_module.trainer

    def setup_environment(self) -> None:
        if self._layer_sync:
            raise InvalidArgumentError("sync_batchnorm needs a process group; leave it out")
        super().setup_environment()
        lock = Path(tempfile.gettempdir(), f"pserver-prepare-data-{os.getuid()}.lock")
        self._preparing.enter_context(FileLock(lock))

    def on_exception(self, exception: BaseException) -> None:
        self._preparing.close()
        if self._batches is not None:
            self._batches.epochs.leave_epoch()

    def setup(self, trainer: Trainer) -> None:
        super().setup(trainer)
        if trainer.state.fn != TrainerFn.FITTING:
            return
        if any(isinstance(optimizer, DistributedOptimizer) for optimizer in self.optimizers):
            raise InvalidArgumentError(
                "PServerStrategy wraps the optimizers; let configure_optimizers return plain ones"
            )
        if any(isinstance(c, BatchSizeFinder | LearningRateFinder) for c in trainer.callbacks):
            raise InvalidArgumentError(
                "the trial steps of a Tuner, LearningRateFinder or BatchSizeFinder would train the "
                "job; tune with a Trainer that has no PServerStrategy"
            )
        self._fits_again = self._optimizer is not None
        if self._optimizer:
            self._optimizer.close()
            self._batches = None
        is_by_norm = trainer.gradient_clip_algorithm in (None, "norm")
        limit = trainer.gradient_clip_val if is_by_norm else None
        options: dict[str, Any] = {"max_grad_norm": limit or None} | self._options
        assert self.lightning_module
        self._optimizer = DistributedOptimizer(self.lightning_module, self.optimizers, **options)
        self.optimizers = [*self._optimizer.parts]
        self._writer.follow(self._optimizer)
        self._leave_clipping_to_the_job(options["max_grad_norm"])

    def _leave_clipping_to_the_job(self, limit: float | None) -> None:
        plugin: Any = self.precision_plugin

        def clip(optimizer: Any, value: float = 0.0, gradient_clip_algorithm: str = "norm") -> None:
            if value <= 0 or (value == limit and gradient_clip_algorithm == "norm"):
                return
            warn(
                "this clips each trainer's own gradient, where DDP would clip their mean. To clip "
                "the mean by its norm, give PServerStrategy the same value as max_grad_norm"
            )
            type(plugin).clip_gradients(plugin, optimizer, value, gradient_clip_algorithm)

        plugin.clip_gradients = clip

    def process_dataloader(self, dataloader: object) -> object:
        trainer = self._trainer
        if not (trainer.training and trainer._accelerator_connector.use_distributed_sampler):
            return dataloader
        if not isinstance(dataloader, DataLoader):
            raise InvalidArgumentError(
                f"PServerStrategy cannot split a {type(dataloader).__name__}. {_SPLIT_IT_YOURSELF}"
            )
        try:
            return _Batches(self, PlannedEpochs(dataloader, self._trainers))
        except InvalidArgumentError as error:
            error.add_note(_SPLIT_IT_YOURSELF)
            raise

    # Training

    def on_train_start(self) -> None:
        """A trainer that joins a job under way moves its counts and schedulers to the job's."""
        trainer, module = self._trainer, self.lightning_module
        assert module
        if (batches := self._take_batches()) is None:
            return
        loop, per_step = trainer.fit_loop, trainer.accumulate_grad_batches
        in_epoch = math.ceil(trainer.num_training_batches / per_step)
        own = trainer.global_step
        if not module.automatic_optimization:
            if self._fits_again or batches.epochs.job_step(in_epoch) <= own:
                return
            raise StateError(
                "the job is under way, and under manual optimization its steps do not tell this "
                "trainer which batch is next. Start all trainers together on new shards, with "
                "`trainers` or $WORLD_SIZE set, and resume with ckpt_path"
            )
        if (first := batches.epochs.first_step(own, in_epoch)) == own:
            return
        for step in range(own, first):
            epoch, index = divmod(step, in_epoch)
            self._step_schedulers("step", (index + 1) * per_step)
            if index + 1 == in_epoch:
                self._step_schedulers("epoch", epoch + 1)
        epoch, index = divmod(first, in_epoch)
        loop.epoch_progress.increment_by(epoch - trainer.current_epoch)
        progress = loop.epoch_loop.automatic_optimization.optim_progress
        progress.optimizer.step.increment_by(first - own)
        batches.done = index * per_step

    def _step_schedulers(self, interval: str, count: int) -> None:
        assert self.lightning_module
        for config in self.lr_scheduler_configs:
            is_due = config.interval == interval and count % config.frequency == 0
            if is_due and not config.reduce_on_plateau:
                scheduler: Any = config.scheduler
                scheduler.optimizer._opt_called = True  # or it warns of steps before the first
                self.lightning_module.lr_scheduler_step(scheduler, None)

    def _take_batches(self) -> "_Batches | None":
        """The training loader, which Lightning may have built before the optimizer, or anew."""
        combined = self._trainer.fit_loop._combined_loader
        assert combined and self._optimizer
        first, *others = combined.flattened
        if not isinstance(first, _Batches):
            return None
        if others:
            raise InvalidArgumentError(
                f"PServerStrategy splits only one training loader. {_SPLIT_IT_YOURSELF}"
            )
        if first is not self._batches:
            self._end_epoch()
            first.epochs.join(self._optimizer)
            self._batches = first
        return first

    @contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        assert self._optimizer
        with self._optimizer.no_sync():
            yield

    def _end_epoch(self) -> None:
        if self._batches is not None:
            self._batches.epochs.end_epoch()

    def on_validation_start(self) -> None:
        """Early stopping and schedulers must decide alike on all trainers."""
        if self._optimizer and self._trainer.state.fn == TrainerFn.FITTING:
            self._optimizer._run.binding.pull_buffers()

    def on_train_end(self) -> None:
        assert self._optimizer
        self._end_epoch()
        self._optimizer.flush()

    # Only the writer knows when its files are whole, so the others keep the best weights here.

    def save_checkpoint(self, checkpoint: Any, filepath: Any, storage_options: Any = None) -> None:
        super().save_checkpoint(checkpoint, filepath, storage_options)
        if str(filepath) == getattr(self._trainer.checkpoint_callback, "best_model_path", None):
            self._best = {} if self.is_global_zero else {str(filepath): _on_cpu(checkpoint)}

    def load_checkpoint(self, checkpoint_path: Any, *args: Any, **kwargs: Any) -> Any:
        best = self._best.get(str(checkpoint_path))
        if best and self._trainer.state.fn != TrainerFn.FITTING:
            return _on_cpu(best)
        return super().load_checkpoint(checkpoint_path, *args, **kwargs)

    # The optimizers' state is on the shards, so Lightning must neither move it nor fetch it idly.

    def optimizer_state(self, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        return super().optimizer_state(optimizer) if self.is_global_zero else {}

    def load_optimizer_state_dict(self, checkpoint: Any) -> None:
        for optimizer, state in zip(self.optimizers, checkpoint["optimizer_states"], strict=True):
            optimizer.load_state_dict(state)

    def teardown(self) -> None:
        optimizers, self.optimizers = self.optimizers, []
        Strategy.teardown(self)  # ParallelStrategy's would also remove $WORLD_SIZE
        self.optimizers = optimizers


def _on_cpu(checkpoint: Any) -> Any:
    return apply_to_collection(
        checkpoint, torch.Tensor, lambda own: own.to("cpu", copy=True), allow_frozen=True
    )


class _Batches:
    """What Lightning needs of its training loader. Other attributes are the loader's own."""

    def __init__(self, strategy: PServerStrategy, epochs: PlannedEpochs) -> None:
        self._strategy, self.epochs = strategy, epochs
        self.done: int | None = None  # how many batches of its first epoch a newcomer has missed

    def __getattr__(self, name: str) -> Any:
        if name in ("epochs", "state_dict", "load_state_dict"):  # the job holds the position
            raise AttributeError(name)
        return getattr(self.epochs.loader, name)

    def __len__(self) -> int:
        return len(self.epochs)

    def __iter__(self) -> Iterator[Any]:
        """Lightning calls this before it knows the epoch, so all waits for the first batch."""
        self._strategy._take_batches()
        loop = self._strategy._trainer.fit_loop
        progress = loop.epoch_loop.batch_progress
        if self.done is not None:
            assert loop._data_fetcher
            loop._data_fetcher.fetched, missed = self.done, self.done - progress.current.ready
            progress.increment_by(missed)
            self.done = None
        yield from self.epochs.epoch(loop.trainer.current_epoch, progress.current.ready)
