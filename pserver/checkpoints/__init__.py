"""Job-wide checkpoints. docs/checkpoint-format.md describes what is on disk."""
