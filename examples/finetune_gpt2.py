"""Fine-tune distilgpt2 on Python's language reference, under Hugging Face's Trainer.

pip install transformers accelerate
pserver run --shards 2 --trainers 1 examples/finetune_gpt2.py --output tuned
"""

import argparse
import os
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

from trainer_client.torch import DistributedOptimizer

MODEL = "distilbert/distilgpt2"
LENGTH = 64  # tokens in an example


def load_examples(tokenizer):
    """From the text behind `help()`, which ships with Python."""
    tokens = tokenizer("\n".join(topics.values()), return_tensors="pt", verbose=False).input_ids[0]
    rows = tokens[: len(tokens) // LENGTH * LENGTH].view(-1, LENGTH)
    return [{"input_ids": row, "labels": row} for row in rows]


def main():
    parser = argparse.ArgumentParser(description="Fine-tune distilgpt2.")
    parser.add_argument("--output", type=Path, required=True, help="a folder for the results")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--resume", metavar="CHECKPOINT", help="a folder that Trainer has saved")
    parser.add_argument("--local", action="store_true", help="train with no server, to compare")
    args = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    if not args.local:
        optimizer = DistributedOptimizer(model, optimizer)

    # Seeing these, Trainer would start DistributedDataParallel as well.
    rank, trainers = int(os.environ.pop("RANK", 0)), int(os.environ.pop("WORLD_SIZE", 1))
    os.environ.pop("LOCAL_RANK", None)
    examples = load_examples(tokenizer)[rank::trainers]
    settings = TrainingArguments(
        args.output,
        max_steps=args.steps,
        per_device_train_batch_size=2,
        warmup_steps=3,
        logging_steps=1,
        save_strategy="no" if rank else "steps",
        save_steps=max(1, args.steps // 2),
        report_to="none",
        disable_tqdm=True,
        dataloader_pin_memory=False,
    )
    trainer = Trainer(model, settings, train_dataset=examples, optimizers=(optimizer, None))
    trainer.train(resume_from_checkpoint=args.resume)

    if rank == 0 and not args.local:  # a folder for from_pretrained
        model.config.save_pretrained(args.output)
        tokenizer.save_pretrained(args.output)
        optimizer.client.save_model(args.output / "model.safetensors")


if __name__ == "__main__":
    main()
