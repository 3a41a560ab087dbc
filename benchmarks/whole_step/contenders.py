"""Who takes part, and the processes of each on the two hosts."""

import json
import os
import secrets
import sys
from typing import NamedTuple

from benchmarks.steps.contenders import TORCH_ENVIRONMENT, ports
from benchmarks.steps.turns import Contender

LOOSE, TIGHT = 1e4, 0.01  # norms that no step's gradient passes, and that every step's does
_LATER = ["sh", "-c", 'sleep 4; exec "$@"', "sh"]  # the first daemon of a shard is its primary


class Entry(NamedTuple):
    label: str
    kind: str  # "ddp", "pserver", or "alone" for trainers that exchange nothing
    options: dict  # for pserver, the keywords of DistributedOptimizer
    equals: str | None = None  # the contender whose weights it must end with


EVEN = {
    "ddp": Entry("DDP", "ddp", {}),
    "ddp-clipped": Entry("DDP, clipping at every step", "ddp", {"max_grad_norm": TIGHT}),
    "ddp-float16": Entry("DDP, float16 hook", "ddp", {"hook": "float16"}),
    "ddp-powersgd": Entry("DDP, PowerSGD hook", "ddp", {"hook": "powersgd"}),
    "plain": Entry("pserver", "pserver", {}, "ddp"),
    "overlap": Entry("pserver, overlap", "pserver", {"overlap": True}, "ddp"),
    "overlap-loose": Entry(
        "pserver, overlap, a norm that never clips",
        "pserver",
        {"overlap": True, "max_grad_norm": LOOSE},
        "ddp",
    ),
    "overlap-clipped": Entry(
        "pserver, overlap, clipping at every step",
        "pserver",
        {"overlap": True, "max_grad_norm": TIGHT},
        "ddp-clipped",
    ),
    "overlap-int8": Entry(
        "pserver, overlap, int8", "pserver", {"overlap": True, "compression": "int8"}
    ),
}

# With one trainer slower than the other.
UNEVEN = {
    "alone": Entry("each trainer alone", "alone", {}),
    "ddp": EVEN["ddp"],
    "local-seconds": Entry("pserver, local_seconds", "pserver", {}),
}


def launch(hosts, plan):
    """`plan` is a `trainer.Plan`."""
    return on_hosts(
        hosts,
        lambda host: ["benchmarks.whole_step.trainer", host.device, json.dumps(plan)],
        with_shards=plan["kind"] == "pserver",
        records=f"{plan['output']}.records" if plan.get("has_backups") else None,
    )


def on_hosts(hosts, trainer_on, *, with_shards, records=None):
    """A trainer on each host, perhaps with a shard. `trainer_on` gives its module and arguments.

    With a folder for `records`, each host also has the backup of the other's shard.
    """
    port, backup_port, commands = next(ports), next(ports), []
    shared = {
        "WORLD_SIZE": str(len(hosts)),
        "MASTER_ADDR": hosts[0].address,
        "MASTER_PORT": str(port),
        "PSERVER_ADDRESS": ",".join(f"{host.address}:{port}" for host in hosts),
        "PSERVER_TOKEN": secrets.token_hex(16),
    }
    for rank, host in enumerate(hosts):
        python = [*host.enter, "taskset", "--cpu-list", _cores(rank), sys.executable, "-m"]
        own = {"RANK": str(rank), "GLOO_SOCKET_IFNAME": host.device}
        trainer = [*python, *trainer_on(host)]
        commands.append((trainer, shared | own | TORCH_ENVIRONMENT))
        if with_shards:
            serve = [*python, "pserver", "serve", f"--shards={len(hosts)}", "--device=cpu"]
            serve += ["--exit-when-done", "--lease=1h"]  # it is frozen between its turns
            serve += ["--backups=1", f"--records={records}"] if records else []
            commands.append(
                ([*serve, f"--listen={host.address}:{port}", f"--index={rank}"], shared)
            )
            if records:
                own = [f"--listen={host.address}:{backup_port}", f"--index={1 - rank}"]
                commands.append(([*_LATER, *serve, *own], shared))
    return Contender(commands, len(hosts))


def _cores(rank):
    """Half of the cores, since one host cannot borrow the other's."""
    cores = sorted(os.sched_getaffinity(0))
    if len(cores) < 2:
        raise SystemExit("this benchmark needs a core for each of its two hosts")
    half = len(cores) // 2
    return ",".join(map(str, cores[rank * half : (rank + 1) * half]))
