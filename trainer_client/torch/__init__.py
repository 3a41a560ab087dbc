"""PyTorch on pserver: wrap the optimizer, and keep the training loop."""

import os

from trainer_client.torch.embeddings import Embedding, EmbeddingBag
from trainer_client.torch.optimizer import DistributedOptimizer, pull

__all__ = ["DistributedOptimizer", "Embedding", "EmbeddingBag", "pull"]

# gRPC would restart its threads in each forked DataLoader worker, where they can abort the process.
# It reads this when the first channel opens.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
