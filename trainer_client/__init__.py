"""The client of pserver: push gradients, pull weights."""

from pserver_proto.channels import TLS
from pserver_proto.errors import PServerError
from trainer_client.client import Client
from trainer_client.params import Params
from trainer_client.rows import Rows
from trainer_client.trainer import PServerWarning

__all__ = ["TLS", "Client", "PServerError", "PServerWarning", "Params", "Rows"]
