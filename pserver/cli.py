"""The `pserver` command. Each subcommand imports only what it needs, so that it starts quickly."""

import argparse
import json
import logging
import os
import sys
import time
from collections.abc import Sequence
from contextlib import closing

from pserver import flags
from pserver.monitoring.terminal import OneLineFormatter, inspection_text, printable, status_text
from pserver_proto.errors import InvalidArgumentError, PServerError, StateError, UnavailableError
from pserver_proto.files.locations import parse_location
from pserver_proto.limits import MAX_SHARDS, MAX_TRAINERS
from pserver_proto.net.addresses import is_etcd_url, parse_address
from pserver_proto.net.channels import Channel
from pserver_proto.net.credentials import Credentials
from pserver_proto.release import VERSION

_CHECKPOINT_FLAGS = ("checkpoint_dir", "checkpoint_every", "keep", "restore")
_RUN_FLAGS = (
    "backups",
    "device",
    "lease",
    *_CHECKPOINT_FLAGS,
    "max_memory",
)  # passed on to each shard
_OWN = ("pserver", "trainer_client")  # loggers
_HEALTH_SECONDS = 5.0
_WATCH_SECONDS = 1.0
_CLEAR_SCREEN = "\x1b[H\x1b[2J"


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    handler = logging.StreamHandler()
    handler.setFormatter(OneLineFormatter("%(asctime)s %(levelname)s %(message)s"))
    handler.addFilter(lambda record: record.levelno > logging.INFO or record.name.startswith(_OWN))
    logging.basicConfig(level=logging.INFO, handlers=[handler])
    try:
        return int(arguments.action(arguments))
    except BrokenPipeError:  # as with `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (PServerError, OSError) as error:
        print(f"pserver: {printable(str(error))}", file=sys.stderr)
        return 2 if isinstance(error, InvalidArgumentError) else 1
    except KeyboardInterrupt:
        return 130


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="pserver", description="A sharded parameter server.")
    parser.add_argument("--version", action="version", version=f"pserver {VERSION}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    # Abbreviated flags would stop working whenever a flag is added.
    def command(name: str, summary: str, action: object) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        added.set_defaults(action=action)
        return added

    serve = command("serve", "Run one shard.", _serve)
    serve.epilog = "Each flag is also a variable: --checkpoint-dir is PSERVER_CHECKPOINT_DIR."
    serve.epilog += " SECONDS may have units, as in 500ms, 10s, 5m or 1h30m."
    flags.add_flags(serve)
    serve.add_argument("--token", "--etcd-password", type=_refuse_secret, help=argparse.SUPPRESS)

    health = command("health", "Exit with 0 if a daemon, shard or spare, is serving.", _health)
    health.add_argument("address", nargs="?", help="(default: where `pserver serve` would listen)")

    status = command("status", "Show a job's shards and trainers.", _status)
    status.add_argument("address", nargs="?", help="as for Client (default: $PSERVER_ADDRESS)")
    status.add_argument("--json", action="store_true", help="print what Client.status() returns")
    status.add_argument("--watch", action="store_true", help="again every second, until Ctrl-C")

    run = command("run", "Run shards and trainers on this machine.", _run)
    shard_count, trainer_count = (flags.number(int, 1, n) for n in (MAX_SHARDS, MAX_TRAINERS))
    run.add_argument("--shards", type=shard_count, default=1, metavar="N", help="(default: 1)")
    run.add_argument("--trainers", type=trainer_count, default=1, metavar="N", help="(default: 1)")
    run.add_argument(
        "--torchrun",
        action="store_true",
        help="also set torchrun's variables, for a script that starts a process group",
    )
    flags.add_flags(run, _RUN_FLAGS)
    run.add_argument("script", help="a Python script, or a program")
    run.add_argument("arguments", nargs=argparse.REMAINDER, help="passed on to it")

    resize = command("resize", "Change a running job's number of shards.", _resize)
    resize.add_argument("address", nargs="?", help="etcd://… (default: $PSERVER_ADDRESS)")
    resize.add_argument("--shards", type=shard_count, required=True, metavar="N")

    export = command("export", "Write a checkpoint's weights as one safetensors file.", _export)
    export.add_argument("source", metavar="CHECKPOINT_DIR", help="or one checkpoint in it")
    export.add_argument("target", metavar="FILE")

    inspect = command("inspect", "Show what checkpoints or a model file hold.", _inspect)
    inspect.add_argument(
        "path", metavar="PATH", help="a --checkpoint-dir, one checkpoint or a file"
    )
    inspect.add_argument(
        "--verify", action="store_true", help="read all files; exit with 1 if one is damaged"
    )
    inspect.add_argument("--json", action="store_true", help="print JSON")
    return parser


def _refuse_secret(_: str) -> None:
    raise argparse.ArgumentTypeError(
        "every user can read a command line; set PSERVER_TOKEN or PSERVER_ETCD_PASSWORD, "
        "or use --token-file or --etcd-password-file"
    )


def _health(arguments: argparse.Namespace) -> int:
    listen = os.environ.get("PSERVER_LISTEN", "").strip() or "127.0.0.1"
    address = parse_address(arguments.address or listen)
    if address.is_wildcard:
        address = address._replace(host="::1" if ":" in address.host else "127.0.0.1")
    with closing(Channel(address, Credentials.for_client("", None))) as channel:
        if not channel.is_serving(_HEALTH_SECONDS):
            raise PServerError(f"{address} is not serving")
    print(f"{address} is serving")
    return 0


def _status(arguments: argparse.Namespace) -> int:
    from trainer_client.cluster.status import survey

    address = arguments.address or os.environ.get("PSERVER_ADDRESS", "").strip() or "127.0.0.1"
    credentials = Credentials.for_client(None, None)
    if not arguments.watch:
        status = survey(address, credentials)
        print(json.dumps(status, indent=2) if arguments.json else status_text(status))
        return int(any(shard["error"] for shard in status["shards"]))
    opening = "" if arguments.json else _CLEAR_SCREEN if sys.stdout.isatty() else "\n"
    while True:
        try:
            status = survey(address, credentials)
            text = json.dumps(status) if arguments.json else status_text(status)
        except (UnavailableError, StateError) as error:  # from etcd, which may recover
            text = json.dumps({"error": str(error)}) if arguments.json else printable(str(error))
        print(opening + text, flush=True)
        time.sleep(_WATCH_SECONDS)


def _serve(arguments: argparse.Namespace) -> int:
    from pserver.daemon import serve

    return serve(flags.Settings(**flags.given_flags(arguments)))


def _run(arguments: argparse.Namespace) -> int:
    from pserver.launch.run import run

    passed = {name: getattr(arguments, name) for name in _RUN_FLAGS}
    command = [arguments.script, *arguments.arguments]
    counts = {"shards": arguments.shards, "trainers": arguments.trainers}
    return run(command, **counts, flags=passed, as_torchrun=arguments.torchrun)


def _resize(arguments: argparse.Namespace) -> int:
    from trainer_client.cluster.resizing import resize

    address = arguments.address or os.environ.get("PSERVER_ADDRESS", "")
    if not is_etcd_url(address):
        raise InvalidArgumentError(
            "resize takes its daemons from etcd's spares, so it needs an address such as "
            "etcd://HOST:2379/JOB. Without etcd, use LocalCluster.resize, or stop the shards and "
            "start another number of them on the same --checkpoint-dir"
        )
    try:
        outcome = resize(address, arguments.shards, Credentials.for_client(None, None))
    except KeyboardInterrupt:
        news = "the resize is cancelled unless it has committed; `pserver status` shows the size"
        print(f"pserver: {news}", file=sys.stderr)
        raise
    saved = f", and is saved in {outcome.checkpoint}" if outcome.checkpoint else ""
    print(f"the job has {arguments.shards} shard{'s' * (arguments.shards > 1)}{saved}")
    if outcome.checkpoint_error:
        print(
            f"pserver: no checkpoint followed: {printable(outcome.checkpoint_error)}",
            file=sys.stderr,
        )
    return 0


def _export(arguments: argparse.Namespace) -> int:
    from pserver.checkpoints.restore import export
    from pserver_proto.files.targets import file_to_write

    folder, manifest = export(parse_location(arguments.source), file_to_write(arguments.target))
    print(f"wrote {arguments.target} from {folder}, at version {manifest.version}")
    return 0


def _inspect(arguments: argparse.Namespace) -> int:
    from pserver.checkpoints.inspection import inspect

    report = inspect(parse_location(arguments.path), verifies=arguments.verify)
    text = inspection_text(report, is_verified=arguments.verify)
    print(json.dumps(report, indent=2) if arguments.json else text)
    return int(bool(report["damaged"]))
