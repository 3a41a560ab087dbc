"""Small Trainer and Lightning scripts that record what they do: `recorded.py KIND FOLDER SETTINGS`.

In FOLDER, seen-RANK lists the samples that a trainer has had, and end-RANK has its results.
"""

import json
import os
import signal
import sys
from pathlib import Path

import torch

from tests.support.harness import wait_for
from trainer_client import Client

SAMPLES = 96
RANK = os.environ.get("RANK", "local")


def record(samples):
    with (folder / f"seen-{RANK}").open("a") as file:
        print(*samples.tolist(), file=file)


def after_step(step):
    """`kill` is [rank, step]. At the step `await`, the others wait until a newcomer has joined."""
    if [RANK, step] == settings.get("kill"):
        os.kill(os.getpid(), signal.SIGKILL)
    if step == settings.get("await"):
        (folder / "waiting").touch()
        with Client() as client:
            wait_for(lambda: "trainer 9" in [t["name"] for t in client.status()["trainers"]], 300)


def finish(model, **results):
    torch.save({"weights": model.state_dict(), **results}, folder / f"end-{RANK}")


def under_transformers():
    import transformers

    if "options" in settings:
        from trainer_client.transformers import distribute

    class Model(transformers.GPT2LMHeadModel):
        def forward(self, input_ids, labels=None, **kwargs):
            if self.training:
                record(input_ids[:, 0])
            return super().forward(input_ids, labels=labels, **kwargs)

    class Steps(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            after_step(state.global_step)

        def on_evaluate(self, args, state, control, metrics, **_):
            metrics["eval_step"] = state.global_step

    torch.manual_seed(0)
    rows = torch.randint(SAMPLES, (SAMPLES, 8))
    rows[:, 0] = torch.arange(SAMPLES)
    # Batches differ in their number of labels.
    labels = rows.masked_fill(torch.arange(8) > torch.randint(1, 8, (SAMPLES, 1)), -100)
    data = [{"input_ids": row, "labels": own} for row, own in zip(rows, labels, strict=True)]
    no_dropout = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    config = transformers.GPT2Config(
        vocab_size=SAMPLES, n_positions=8, n_embd=16, n_layer=1, n_head=2, **no_dropout
    )
    given = {
        "per_device_train_batch_size": 2,
        "learning_rate": 0.01,
        "adam_epsilon": 0.01,  # so that the scale of a gradient shows
        "logging_steps": 1,
        "disable_tqdm": True,
        "use_cpu": True,
    } | settings.get("arguments", {})
    arguments = transformers.TrainingArguments(folder / "output", **given)
    model = Model(config)
    model.loss_type = "ForCausalLM"
    trainer = transformers.Trainer(
        model, arguments, train_dataset=data, eval_dataset=data[:8], callbacks=[Steps()]
    )
    if "options" in settings:
        distribute(trainer, **settings["options"])
    trainer.train(settings.get("resume"))
    trainer.save_model(folder / f"saved-{RANK}")
    state = trainer.state
    finish(
        model, step=state.global_step, rate=trainer.lr_scheduler.last_epoch, log=state.log_history
    )


def under_lightning():
    import lightning

    from trainer_client.lightning import PServerStrategy

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.first, self.second = torch.nn.Linear(4, 8), torch.nn.Linear(8, 1)
            self.automatic_optimization = not settings.get("manual")
            self.validations = 0

        def loss(self, batch):
            return (self.second(self.first(batch[1]).tanh()).float() - batch[2]).square().mean()

        def training_step(self, batch):
            record(batch[0])
            if self.automatic_optimization:
                return self.loss(batch)
            for optimizer in self.optimizers():
                self.toggle_optimizer(optimizer)
                optimizer.zero_grad()
                self.manual_backward(self.loss(batch))
                self.clip_gradients(optimizer, 0.1)
                optimizer.step()
                self.untoggle_optimizer(optimizer)
            return None

        def on_train_batch_end(self, *_):
            after_step(self.global_step)

        def validation_step(self, batch):
            self.validations += not self.trainer.sanity_checking

        def configure_optimizers(self):
            if not self.automatic_optimization:
                first, second = self.first.parameters(), self.second.parameters()
                return torch.optim.SGD(first, 0.1, 0.9), torch.optim.Adam(second, 0.01, eps=0.01)
            optimizer = torch.optim.Adam(self.parameters(), 0.01, eps=0.01)
            by_step = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
            by_epoch = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)
            return [optimizer], [{"scheduler": by_step, "interval": "step"}, by_epoch]

    torch.manual_seed(0)
    inputs = torch.randn(SAMPLES, 4)
    data = torch.utils.data.TensorDataset(torch.arange(SAMPLES), inputs, inputs.sum(1, True))
    given = {"enable_progress_bar": False, "logger": False} | settings.get("arguments", {})
    if "options" in settings:
        given["strategy"] = PServerStrategy(**settings["options"])
    if settings.get("scaler"):  # on the CPU, Lightning has none of its own
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**20)
        given["plugins"] = lightning.pytorch.plugins.MixedPrecision("16-mixed", "cpu", scaler)
    trainer, module = (
        lightning.Trainer(default_root_dir=folder / f"saved-{RANK}", **given),
        Module(),
    )
    loader = torch.utils.data.DataLoader(data, settings.get("batch", 2))
    trainer.fit(module, loader, torch.utils.data.DataLoader(data, SAMPLES))
    rate = trainer.optimizers[0].param_groups[0]["lr"]
    finish(module, step=trainer.global_step, rate=rate, validations=module.validations)


if __name__ == "__main__":
    folder, settings = Path(sys.argv[2]), json.loads(sys.argv[3])
    folder.mkdir(exist_ok=True)
    {"transformers": under_transformers, "lightning": under_lightning}[sys.argv[1]]()
