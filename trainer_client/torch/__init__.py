"""PyTorch on pserver: wrap the optimizer, and keep the training loop."""

from trainer_client.torch.embeddings import Embedding, EmbeddingBag
from trainer_client.torch.optimizer import DistributedOptimizer, pull

__all__ = ["DistributedOptimizer", "Embedding", "EmbeddingBag", "pull"]
