"""The client of pserver: push gradients, pull weights."""

from pserver_proto.channels import TLS
from pserver_proto.errors import PServerError
from trainer_client.client import Client
from trainer_client.executor import ParallelExecutor
from trainer_client.losses import PServerWarning
from trainer_client.params import Params
from trainer_client.rows import Rows

__all__ = ["TLS", "Client", "PServerError", "PServerWarning", "ParallelExecutor", "Params", "Rows"]
