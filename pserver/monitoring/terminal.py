"""Formatting of reports and the log. All escape control characters in names."""

import logging
import math
from collections.abc import Sequence
from typing import Any


def printable(text: str) -> str:
    """`text` with line breaks, escape sequences and other control characters spelt out."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


class OneLineFormatter(logging.Formatter):
    """One line for each event. Tracebacks are indented, so that they cannot imitate an event."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        return printable(super().formatMessage(record))

    def formatException(self, ei: Any) -> str:
        return "\n".join(f"  {printable(line)}" for line in super().formatException(ei).split("\n"))


def status_text(status: dict[str, Any]) -> str:
    """`status` is what Client.status() returns."""
    shards, trainers = status["shards"], status["trainers"]
    lines = [_headline(status), ""]
    lines += _table(
        ("SHARD", "ADDRESS", "DEVICE", "MEMORY", "VERSION", "UPDATES/S", "LAST CHECKPOINT"),
        [_shard_row(shard) for shard in shards],
    )
    lines += [f"spare  {address}" for address in status["spares"]]
    if copies := [row for shard in shards for row in _backup_rows(shard)]:
        lines += ["", *_table(("BACKUP OF", "ADDRESS", "STATE", "LAG"), copies)]
    if tables := sorted({name for shard in shards for name in shard.get("table_rows", ())}):
        counts = [(*_row_counts(name, shards), *_table_totals(name, shards)) for name in tables]
        headings = "TABLE", "ROWS", "BY SHARD", "MEMORY", "ADMISSIONS", "EVICTIONS", "EXPIRIES"
        lines += ["", *_table((*headings, "IN METRICS"), counts)]
    if trainers:
        rows = [
            (each["name"], each["round"], each["staleness"], _ago(each["seconds_since_seen"]))
            for each in trainers
        ]
        lines += ["", *_table(("TRAINER", "ROUND", "STALENESS", "LAST SEEN"), rows)]
    notes = [f"Waiting for {', '.join(status['waiting_for'])}."] * bool(status["waiting_for"])
    for shard in shards:
        name = shard["address"] if shard["index"] is None else shard["index"]
        if shard["error"]:
            notes.append(f"Shard {name}: {shard['error']}")
        elif shard["lost"]:
            notes.append(f"Shard {name} was restored, and lost {shard['lost']} updates.")
        notes += [f"Shard {name}: {warning}" for warning in shard.get("warnings", ())]
    return "\n".join(map(printable, [*lines, "", *notes])).rstrip()


def _headline(status: dict[str, Any]) -> str:
    if all(shard["error"] for shard in status["shards"]):
        return "No shard answers."
    count = len(status["trainers"])
    trainers = f"{count} trainer{'s' * (count != 1)}"
    if status["mode"] is None:
        return f"Not initialised, {trainers}"
    bound = "" if status["staleness"] is None else f" with staleness {status['staleness']}"
    return f"Mode {status['mode']}{bound}, version {status['version']}, {trainers}"


def _shard_row(shard: dict[str, Any]) -> tuple[object, ...]:
    start = "?" if shard["index"] is None else shard["index"], shard["address"] or "-"
    if shard["error"]:
        return *start, "unreachable", "-", "-", "-", "-"
    checkpoint = shard["checkpoint"]
    return (
        *start,
        shard["device"],
        f"{_size(shard['memory_bytes'])} of {_size(shard['memory_limit_bytes'])}",
        shard["version"],
        f"{shard['updates_per_second']:.1f}",
        f"{checkpoint['name']}, {_ago(checkpoint['age_seconds'])}" if checkpoint else "none",
    )


def _backup_rows(shard: dict[str, Any]) -> list[tuple[object, ...]]:
    return [
        (
            shard["index"],
            b["address"],
            "in sync" if b["in_sync"] else "copying",
            f"{b['lag_seconds']:.3f} s",
        )
        for b in shard.get("backups", ())
    ]


def _row_counts(table: str, shards: Sequence[dict[str, Any]]) -> tuple[str, str, str]:
    counts = [None if shard["error"] else shard["table_rows"].get(table, 0) for shard in shards]
    total = None if None in counts else sum(filter(None, counts))
    texts = ["?" if count is None else f"{count:,}" for count in (total, *counts)]
    return table, texts[0], " + ".join(texts[1:])


def _table_totals(table: str, shards: Sequence[dict[str, Any]]) -> list[str]:
    if any(shard["error"] or (shard["table_rows"] and not shard["tables"]) for shard in shards):
        return ["?"] * 5  # a shard is down, or of release 0.1.0
    parts = [shard["tables"][table] for shard in shards if table in shard["tables"]]
    size, *counts = (
        sum(part[key] for part in parts) for key in ("bytes", "admissions", "evictions", "expiries")
    )
    return [_size(size), *(f"{count:,}" for count in counts), parts[0]["label"]]


def inspection_text(report: dict[str, Any], *, is_verified: bool) -> str:
    """`report` is what `pserver inspect --json` prints. Contents are those of the newest."""
    model: dict[str, Any] = report.get("model", {})
    if model:
        lines = [f"A file of {_size(model['bytes'])}, written {_ago(model['age_seconds'])}"]
        verdict = "Its header and length are sound. A model file has no checksum."
    else:
        headings = "CHECKPOINT", "WRITTEN", "VERSION", "SHARDS", "SIZE", "PARAMETERS", "TABLES", ""
        lines = _table(headings, [*map(_checkpoint_row, report["checkpoints"])])
        model = next((each for each in report["checkpoints"] if "tables" in each), {})
        lines += ["", f"{model['folder']} holds:"] if model else []
        verdict = "All files match their checksums."
    if parameters := model.get("parameters"):
        rows = [(name, each["dtype"], tuple(each["shape"])) for name, each in parameters.items()]
        lines += ["", *_table(("PARAMETER", "TYPE", "SHAPE"), rows)]
    if tables := model.get("tables"):
        rows = [(name, f"{each['rows']:,}", each["dim"]) for name, each in tables.items()]
        lines += ["", *_table(("TABLE", "ROWS", "DIM"), rows)]
    notes = [f"Damaged: {problem}" for problem in report["damaged"]] or [verdict] * is_verified
    return "\n".join(map(printable, [*lines, "", *notes])).rstrip()


def _checkpoint_row(checkpoint: dict[str, Any]) -> tuple[object, ...]:
    state = "DAMAGED" if checkpoint["damaged"] else ""
    if "tables" not in checkpoint:
        return checkpoint["folder"], *"------", state
    parameters, tables = checkpoint["parameters"].values(), checkpoint["tables"].values()
    return (
        checkpoint["folder"],
        _ago(checkpoint["age_seconds"]),
        checkpoint["version"],
        checkpoint["shards"],
        _size(checkpoint["bytes"]),
        f"{len(parameters)} ({sum(math.prod(each['shape']) for each in parameters):,} values)",
        f"{len(tables)} ({sum(each['rows'] for each in tables):,} rows)",
        state,
    )


def _table(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> list[str]:
    cells = [[printable(str(cell)) for cell in row] for row in (headings, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def _size(count: int) -> str:
    for power, unit in ((40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if count >> power:
            return f"{count / (1 << power):.1f} {unit}"
    return f"{count} B"


def _ago(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.1f} s ago"
    return f"{seconds / 60:.0f} min ago" if seconds < 6000 else f"{seconds / 3600:.1f} h ago"
