"""Tables and a plot. `results` is {case: {model: {link: {contender: its row of figures}}}}."""

import statistics

from benchmarks.whole_step.contenders import EVEN, UNEVEN

LINKS = {"100mbit": "100 Mbit/s", "1gbit": "1 Gbit/s", "none": "no cap"}
_PEERS = {"ddp": "DDP", "ddp-float16": "DDP float16", "plain": "pserver plain"}
_PLOTTED = {
    "ddp": "#737373",
    "ddp-float16": "#bdbdbd",
    "plain": "#9ecae1",
    "overlap": "#4292c6",
    "overlap-int8": "#08519c",
}


def _speed(rows, name, peer):
    """The peer's time over this contender's: the median over the turns, which lie close in time."""
    pairs = zip(rows[peer]["seconds"], rows[name]["seconds"], strict=True)
    return statistics.median(theirs / own for theirs, own in pairs)


def _print_table(title, lines):
    """Each line is a dict of cells by their headings."""
    print(f"\n{title}\n")
    for cells in (lines[0], ["---"] * len(lines[0]), *(line.values() for line in lines)):
        print(f"| {' | '.join(cells)} |", flush=True)


def _label(entry, row):
    has_buckets = row["bucket"] and entry.options.get("hook") != "powersgd"
    return entry.label + (f" ({row['bucket']:g} MiB buckets)" if has_buckets else "")


def print_even(model, link, rows):
    lines = []
    for name, row in rows.items():
        times = [1000 * seconds for seconds in row["seconds"]]
        line = {"contender": _label(EVEN[name], row)}
        line["ms (range)"] = f"{statistics.median(times):.0f} ({min(times):.0f}–{max(times):.0f})"
        line["forward, backward, step"] = ", ".join(f"{1000 * s:.0f}" for s in row["phases"])
        for peer, heading in _PEERS.items():
            if peer in rows:
                line[f"{heading} ÷ this"] = f"{_speed(rows, name, peer):.2f}"
        line["MB each way"] = f"{row['bytes'] / 1e6:.2f}"
        line["held-out loss"] = f"{row['loss']:.4f}"
        unchecked = f"unchecked without {EVEN[name].equals}" if EVEN[name].equals else ""
        line["from DDP's weights"] = f"{row['distance']:.0e}" if "distance" in row else unchecked
        lines.append(line)
    _print_table(f"{model}, {LINKS[link]}", lines)


def print_uneven(model, link, rows):
    lines = []
    for name, row in rows.items():
        line = {"contender": _label(UNEVEN[name], row)}
        line["steps a second, fast + slow"] = " + ".join(f"{rate:.2f}" for rate in row["rates"])
        if "alone" in rows:
            line["of the two alone"] = f"{sum(row['rates']) / sum(rows['alone']['rates']):.1%}"
        line["MB each way a step"] = f"{row['bytes'] / 1e6:.2f}"
        lines.append(line)
    _print_table(f"{model}, {LINKS[link]}, with one slow trainer", lines)


def plot(results, path):
    """Each contender's speed beside DDP's, for every race that DDP was in."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    models = {
        model: {link: links[link] for link in LINKS if "ddp" in links.get(link, ())}
        for model, links in results.get("even", {}).items()
    }
    if not (models := {model: links for model, links in models.items() if links}):
        raise SystemExit("the plot needs a race of even trainers that has ddp")
    figure, bars = Figure(figsize=(9, 3.4), layout="constrained"), {}
    panels = figure.subplots(1, len(models), sharey=True, squeeze=False)[0]
    width = 0.85 / len(_PLOTTED)
    for axes, (model, links) in zip(panels, models.items(), strict=True):
        for place, rows in enumerate(links.values()):
            names = [name for name in _PLOTTED if name in rows]
            for number, name in enumerate(names):
                middle = place + (number - (len(names) - 1) / 2) * width
                bars[name] = axes.bar(
                    middle, _speed(rows, name, "ddp"), width, color=_PLOTTED[name]
                )
                axes.bar_label(bars[name], fmt="%.2f", fontsize=7, rotation=90, padding=2)
        axes.margins(y=0.1)
        axes.axhline(1, color="black", linewidth=0.6, zorder=0)
        axes.set(title=model, xticks=range(len(links)), xticklabels=[LINKS[k] for k in links])
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("whole steps a second ÷ DDP's")
    labels = [EVEN[name].label for name in bars]
    figure.legend(bars.values(), labels, loc="outside lower center", ncols=len(bars), frameon=False)
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, dpi=110)
