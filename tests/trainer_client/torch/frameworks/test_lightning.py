"""`PServerStrategy`, against Lightning itself in one process with batches of twice the size."""

import re

import pytest
import torch
from torch.testing import assert_close

from pserver_proto.errors import InvalidArgumentError, StateError
from tests.support.harness import wait_for
from tests.trainer_client.torch.frameworks.recorded import SAMPLES
from tests.trainer_client.torch.frameworks.runs import (
    recorded,
    results,
    run_alone,
    savers,
    times_seen,
)
from trainer_client.torch import DistributedOptimizer

pytestmark = [pytest.mark.extended, pytest.mark.timeout(900)]

EXAMPLE = "lightning_digits.py"


def last_weights(folder):
    return torch.load(folder / "step=132.ckpt")["state_dict"]


def test_the_example_follows_one_process(example, run_trainers, tmp_path):
    local, served, in_order = tmp_path / "local", tmp_path / "served", (", shuffle=True", "")
    run_alone(example(EXAMPLE, in_order, ("size=16", "size=32"), plain=True), "--output", local)
    run_trainers(example(EXAMPLE, in_order), "--output", served)
    assert_close(last_weights(served), last_weights(local), rtol=0, atol=1e-4)
    files = [sorted(path.relative_to(f) for path in f.rglob("*")) for f in (local, served)]
    assert files[0] == files[1]


@pytest.mark.parametrize("step", [33, 66], ids=["in mid-epoch", "between epochs"])
def test_the_example_resumes(step, example, run_trainers, tmp_path):
    whole, resumed = tmp_path / "whole", tmp_path / "resumed"
    output = run_trainers(example(EXAMPLE), "--output", whole)
    run_trainers(example(EXAMPLE), "--output", resumed, "--resume", whole / f"step={step}.ckpt")
    assert_close(last_weights(resumed), last_weights(whole), rtol=0, atol=1e-6)
    assert [float(found) > 88 for found in re.findall(r"accuracy ([\d.]+)%", output)] == [True]
    assert "PServerWarning" not in output


def test_two_optimizers_that_clip_by_hand(run_trainers, tmp_path):
    settings = {"manual": True, "arguments": {"max_epochs": 2}}
    run_alone(*recorded("lightning", tmp_path, batch=4, **settings))
    run_trainers(*recorded("lightning", tmp_path, options={"max_grad_norm": 0.1}, **settings))
    expected = results(tmp_path, "local")
    for rank in (0, 1):
        assert_close(results(tmp_path, rank), expected, rtol=0, atol=1e-5)
    assert savers(tmp_path) == ["0", "local"]


@pytest.mark.parametrize("precision", ["bfloat16", "float16 with overflows"])
def test_mixed_precision_with_clipping(precision, run_trainers, tmp_path):
    arguments = {"max_epochs": 1, "gradient_clip_val": 0.1}
    arguments |= {"precision": "bf16-mixed"} if precision == "bfloat16" else {}
    settings = {"arguments": arguments, "scaler": precision != "bfloat16"}
    run_alone(*recorded("lightning", tmp_path, **settings))
    run_trainers(*recorded("lightning", tmp_path, options={}, **settings), trainers=1)
    assert_close(results(tmp_path, 0), results(tmp_path, "local"), rtol=0, atol=1e-4)


def test_a_killed_trainer_is_replaced(start_trainer, tmp_path):
    settings = {"arguments": {"max_epochs": 3}, "options": {}, "kill": ["0", 27], "await": 30}
    script = recorded("lightning", tmp_path, **settings)
    trainers = [start_trainer(rank, 2, *script) for rank in range(2)]
    wait_for((tmp_path / "waiting").exists, 300)
    trainers.append(start_trainer(9, 2, *script))
    assert [trainer.wait() for trainer in trainers] == [-9, 0, 0]

    first, last = results(tmp_path, 1), results(tmp_path, 9)
    assert (first.pop("validations"), last.pop("validations"), last["step"]) == (3, 2, 72)
    assert_close(first, last, rtol=0, atol=0)
    assert savers(tmp_path) == ["0", "1"]
    assert list(tmp_path.glob("saved-1/checkpoints/epoch=2-step=72.ckpt"))


def test_a_replacement_under_manual_optimization_is_refused(start_trainer, tmp_path, capfd):
    settings = {"manual": True, "arguments": {"max_epochs": 1}, "kill": ["0", 6]}
    script = recorded("lightning", tmp_path, options={"max_grad_norm": 0.1}, **settings)
    assert [start_trainer(0, 1, *script).wait() for _ in range(2)] == [-9, 1]
    assert "under manual optimization its steps" in capfd.readouterr().err


def test_an_epoch_keeps_its_steps_with_more_trainers_than_planned(start_trainer, tmp_path, capfd):
    script = recorded(
        "lightning", tmp_path, arguments={"max_epochs": 2}, options={}, **{"await": 8}
    )
    trainers = [start_trainer(0, 1, *script)]
    wait_for((tmp_path / "waiting").exists, 300)
    trainers.append(start_trainer(9, 1, *script))
    assert [trainer.wait() for trainer in trainers] == [0, 0]
    assert_close(results(tmp_path, 0), results(tmp_path, 9), rtol=0, atol=0)
    assert (results(tmp_path, 0)["step"], results(tmp_path, 0)["validations"]) == (96, 2)
    assert len(times_seen(tmp_path)) == SAMPLES
    assert "fillers follow" in capfd.readouterr().err


def test_batches_that_are_left_over_are_reported(start_trainer, tmp_path, capfd):
    script = recorded("lightning", tmp_path, arguments={"max_epochs": 1}, options={}, kill=["1", 5])
    trainers = [start_trainer(rank, 2, *script) for rank in range(2)]
    assert [trainer.wait() for trainer in trainers] == [0, -9]
    assert "before all its batches were trained on" in capfd.readouterr().err


@pytest.fixture
def fit(tmp_path):
    """fit(wrap, data, **arguments of Trainer): the weights after one epoch in this process."""
    import lightning

    def fit(wrap=lambda _, optimizer: optimizer, data=None, **arguments):
        class Module(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(4, 1)

            def training_step(self, batch):
                return (self.layer(batch).float() - 3).square().mean()

            def configure_optimizers(self):
                return wrap(self, torch.optim.SGD(self.parameters(), 0.1))

        torch.manual_seed(0)
        module, loader = Module(), torch.utils.data.DataLoader(torch.randn(32, 4), 4)
        trainer = lightning.Trainer(max_epochs=1, barebones=True, **arguments)
        trainer.fit(module, data(loader) if data else loader)
        return module.state_dict()

    return fit


def test_an_optimizer_wrapped_by_hand_clips_under_mixed_precision(fit, cluster, connect):
    def wrap(module, optimizer):
        return DistributedOptimizer(module, optimizer, client=connect(cluster))

    arguments = {"precision": "bf16-mixed", "gradient_clip_val": 0.5}
    assert_close(fit(wrap, **arguments), fit(**arguments))


def test_what_cannot_be_done_is_said(fit, cluster, connect):
    from lightning.pytorch.callbacks import LearningRateFinder

    from trainer_client.lightning import PServerStrategy

    client = connect(cluster)
    with pytest.raises(TypeError, match="overlay"):
        PServerStrategy(overlay=True)
    with pytest.raises(InvalidArgumentError, match="sync_batchnorm"):
        fit(strategy=PServerStrategy(client=client), sync_batchnorm=True)
    with pytest.raises(InvalidArgumentError, match="only one training loader"):
        fit(data=lambda loader: [loader, loader], strategy=PServerStrategy(client=client))
    with pytest.raises(InvalidArgumentError, match="use_distributed_sampler=False"):
        fit(data=iter, strategy=PServerStrategy(client=client))
    with pytest.raises(InvalidArgumentError, match="tune with a Trainer that has no"):
        fit(strategy=PServerStrategy(client=client), callbacks=LearningRateFinder())
    by_value = {"gradient_clip_val": 0.5, "gradient_clip_algorithm": "value"}
    unsplit = {"data": iter, "use_distributed_sampler": False}
    with pytest.warns(match="each trainer's own gradient"):
        weights = fit(strategy=PServerStrategy(client=client), **unsplit, **by_value)
    assert_close(weights, fit(**by_value))
    with pytest.raises(StateError, match="would skip its first 8 steps"):
        fit(strategy=PServerStrategy(client=client))


STOPS_EARLY = """
import dataclasses, sys, lightning, torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.plugins import TorchCheckpointIO
from trainer_client.lightning import PServerStrategy

@dataclasses.dataclass(frozen=True)
class Config:
    rate: float = 0.1

torch.serialization.add_safe_globals([Config])

class Module(lightning.LightningModule):
    def __init__(self, config=Config()):
        super().__init__()
        self.save_hyperparameters()
        self.layers = torch.nn.Sequential(torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 1))
    def training_step(self, batch):
        return (self.layers(batch[:, :4]) - batch[:, 4:]).square().mean()
    def validation_step(self, batch):
        self.log("loss", self.training_step(batch))
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

class WritersDisk(TorchCheckpointIO):
    def load_checkpoint(self, *args, **kwargs):
        assert trainer.is_global_zero
        return super().load_checkpoint(*args, **kwargs)

torch.manual_seed(0)
data, held_out = (torch.utils.data.DataLoader(torch.randn(32, 5), size) for size in (4, 32))
best = ModelCheckpoint(sys.argv[1], monitor="loss")
trainer = lightning.Trainer(
    strategy=PServerStrategy(), max_epochs=30, callbacks=[EarlyStopping("loss"), best],
    plugins=WritersDisk(), logger=False, enable_progress_bar=False,
)
trainer.fit(module := Module(), data, held_out)
(found,) = trainer.validate(module, held_out, ckpt_path="best", verbose=False)
assert found["loss"] == best.best_model_score and trainer.current_epoch < 30
print("best", found["loss"])
"""


def test_trainers_with_batch_norm_stop_together_and_find_the_best_weights(run_trainers, tmp_path):
    first, second = re.findall(r"\] best (.*)", run_trainers("-c", STOPS_EARLY, tmp_path))
    assert first == second
