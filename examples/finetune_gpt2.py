"""Fine-tune distilgpt2 on Python's language reference, under Hugging Face's Trainer.

pip install '.[transformers]'
pserver run --shards 2 --trainers 2 examples/finetune_gpt2.py --output tuned

Without the lines marked `pserver`, this is an ordinary script.
"""

import argparse
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

from trainer_client.transformers import distribute  # pserver

LENGTH = 64  # tokens in an example


def load_examples(tokenizer):
    """From the text behind `help()`, which ships with Python."""
    tokens = tokenizer("\n".join(topics.values()), return_tensors="pt", verbose=False).input_ids[0]
    rows = tokens[: len(tokens) // LENGTH * LENGTH].view(-1, LENGTH)
    return [{"input_ids": row, "labels": row} for row in rows]


def main():
    parser = argparse.ArgumentParser(description="Fine-tune distilgpt2.")
    parser.add_argument("--output", required=True, help="a folder for the results")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--resume", metavar="CHECKPOINT", help="a folder that Trainer has saved")
    args = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokenizer.pad_token = tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(args.model)
    settings = TrainingArguments(
        args.output,
        max_steps=args.steps,
        per_device_train_batch_size=2,
        learning_rate=1e-4,
        warmup_steps=2,
        logging_steps=1,
        save_steps=max(1, args.steps // 2),
        disable_tqdm=True,
        use_cpu=not torch.cuda.is_available(),
    )
    examples = load_examples(tokenizer)
    trainer = Trainer(model, settings, train_dataset=examples, processing_class=tokenizer)
    distribute(trainer)  # pserver
    trainer.train(resume_from_checkpoint=args.resume)
    trainer.save_model()


if __name__ == "__main__":
    main()
