"""What a trainer's environment must hold, whichever launcher made it."""

from collections.abc import Mapping


def no_cpu_process_group(environment: Mapping[str, str]) -> dict[str, str]:
    """The variables to add, so that Accelerate and Trainer start no process group that cannot meet.

    On the CPU, Accelerate starts one if `WORLD_SIZE` is above 1, and fails without `MASTER_ADDR`.
    It takes MVAPICH's name for that size first, so setting it leaves `WORLD_SIZE` to the script.
    """
    return {} if "MASTER_ADDR" in environment else {"MV2_COMM_WORLD_SIZE": "1"}
