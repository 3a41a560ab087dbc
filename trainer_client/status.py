"""The state of a job, as plain data."""

from typing import Any

from pserver_proto.status_pb2 import StatusRequest
from trainer_client.shards import Shards


def read_status(shards: Shards) -> dict[str, Any]:
    deadline = shards.deadline()
    reports = [link.call("Status", StatusRequest(), deadline) for link in shards.links]
    return {
        "shards": [
            {
                "version": report.version,
                "lost": report.lost,
                "parameter_bytes": report.parameter_bytes,
            }
            for report in reports
        ]
    }
