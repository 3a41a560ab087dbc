"""safetensors files, for checkpoints and for models."""
