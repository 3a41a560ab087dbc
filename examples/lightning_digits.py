"""Classify handwritten digits under Lightning.

pip install '.[demo,lightning]'
pserver run --shards 2 --trainers 2 examples/lightning_digits.py --output digits

Without the lines marked `pserver`, this is an ordinary script.
"""

import argparse

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from trainer_client.lightning import PServerStrategy  # pserver

TRAINED = 1408  # the other images are held out


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 10))

    def training_step(self, batch):
        images, labels = batch
        return nn.functional.cross_entropy(self.layers(images), labels)

    def validation_step(self, batch):
        images, labels = batch
        self.log("accuracy", (self.layers(images).argmax(1) == labels).float().mean())

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.3, momentum=0.9)
        steps = self.trainer.estimated_stepping_batches
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.3, total_steps=steps)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def main():
    parser = argparse.ArgumentParser(description="Classify digits under Lightning.")
    parser.add_argument("--output", required=True, help="a folder for logs and checkpoints")
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--resume", metavar="CHECKPOINT", help="a file that Lightning has saved")
    args = parser.parse_args()

    lightning.seed_everything(0)
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    images = images.float() / 16
    data = TensorDataset(images[:TRAINED], labels[:TRAINED])
    held_out = DataLoader(TensorDataset(images[TRAINED:], labels[TRAINED:]), 512)
    trainer = lightning.Trainer(
        strategy=PServerStrategy(),  # pserver
        max_epochs=args.epochs,
        accumulate_grad_batches=2,
        gradient_clip_val=0.5,
        logger=CSVLogger(args.output),
        callbacks=ModelCheckpoint(args.output, "{step}", every_n_train_steps=33, save_top_k=-1),
        log_every_n_steps=10,
        enable_progress_bar=False,
    )
    loader = DataLoader(data, batch_size=16, shuffle=True)
    trainer.fit(Classifier(), loader, held_out, ckpt_path=args.resume)
    if trainer.is_global_zero:
        print(f"held-out accuracy {trainer.callback_metrics['accuracy']:.1%}")


if __name__ == "__main__":
    main()
