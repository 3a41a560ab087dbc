"""PyTorch on pserver: wrap the optimizer, and keep the training loop."""

from trainer_client.parallel.replicas import REPLICAS_BY_TRAINER
from trainer_client.torch.embeddings import Embedding, EmbeddingBag, EmbeddingCollection
from trainer_client.torch.optimizer import DistributedOptimizer
from trainer_client.torch.replicas import ModelReplicas
from trainer_client.torch.run import pull
from trainer_client.torch.sharing import share

REPLICAS_BY_TRAINER[DistributedOptimizer] = ModelReplicas

__all__ = [
    "DistributedOptimizer",
    "Embedding",
    "EmbeddingBag",
    "EmbeddingCollection",
    "pull",
    "share",
]
