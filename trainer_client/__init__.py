"""The client of pserver: push gradients, pull weights."""

from pserver_proto.errors import (
    DeadlineError,
    DeniedError,
    EvictedError,
    ExhaustedError,
    InvalidArgumentError,
    OutdatedError,
    PServerError,
    StateError,
    UnavailableError,
    UnknownNameError,
)
from pserver_proto.files.targets import FileError
from pserver_proto.net.tls_files import TLS
from trainer_client.client import Client
from trainer_client.cluster.losses import PServerWarning
from trainer_client.operations.initialiser import RestartedError
from trainer_client.parallel.executor import ParallelExecutor
from trainer_client.params import Params
from trainer_client.rows import Rows, hash_ids

__all__ = [
    "TLS",
    "Client",
    "DeadlineError",
    "DeniedError",
    "EvictedError",
    "ExhaustedError",
    "FileError",
    "InvalidArgumentError",
    "OutdatedError",
    "PServerError",
    "PServerWarning",
    "ParallelExecutor",
    "Params",
    "RestartedError",
    "Rows",
    "StateError",
    "UnavailableError",
    "UnknownNameError",
    "hash_ids",
]
