"""What torchrun tells its processes, beyond `RANK` and `WORLD_SIZE`."""

import re
import socket
import uuid

ADVICE = (
    "this script took RANK or WORLD_SIZE to mean torchrun, and looked for its other variables. "
    "Start it with `pserver run --torchrun`; for Trainer and Accelerate, see docs/frameworks.md"
)

_HOST = "127.0.0.1"
_MISSED = re.compile(r"Error.*\b(MASTER_ADDR|MASTER_PORT|LOCAL_RANK|LOCAL_WORLD_SIZE)\b")


def variables(trainers: int) -> list[dict[str, str]]:
    """For each rank of a group on one machine. Rank 0 serves the group's store."""
    with socket.create_server((_HOST, 0)) as probe:
        port = probe.getsockname()[1]
    shared = {
        "MASTER_ADDR": _HOST,
        "MASTER_PORT": str(port),
        "LOCAL_WORLD_SIZE": str(trainers),
        "GROUP_RANK": "0",
        "GROUP_WORLD_SIZE": "1",
        "ROLE_NAME": "default",
        "ROLE_WORLD_SIZE": str(trainers),
        "TORCHELASTIC_RUN_ID": str(uuid.uuid4()),
        "TORCHELASTIC_RESTART_COUNT": "0",
        "TORCHELASTIC_MAX_RESTARTS": "0",
        "TORCHELASTIC_USE_AGENT_STORE": "False",
    }
    return [shared | {"LOCAL_RANK": str(rank), "ROLE_RANK": str(rank)} for rank in range(trainers)]


def is_missed(line: str) -> bool:
    """Whether this line of output is an error about one of those variables."""
    return _MISSED.search(line) is not None
