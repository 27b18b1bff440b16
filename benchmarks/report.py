"""Results as Markdown tables and as a chart."""

import math
import statistics

from matplotlib.figure import Figure

# A peer's time is that of its fastest contender. All other contenders are msjax's interfaces.
PEERS = {"stock": ["stock"], "PyTorch": ["PyTorch", "torch.compile"], "Lite": ["Lite"]}
COLOURS = {"stock": "#9aa5b1", "PyTorch": "#d9622b", "Lite": "#2b7bba"}
LEGENDS = {"stock": "stock JAX or Flax", "PyTorch": "PyTorch", "Lite": "MindSpore Lite"}


def speedups(row):
    """For each of msjax's interfaces, how many times as fast as each peer it is."""
    times = {name: each["ms"] for name, each in row["contenders"].items()}
    peers = {
        peer: min(times.pop(name, math.inf) for name in names)
        for peer, names in PEERS.items()
        if peer in times
    }
    return {ours: {peer: ms / times[ours] for peer, ms in peers.items()} for ours in times}


def line(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def header(labels, figures):
    print()
    line(*labels, *figures)
    line(*["---"] * len(labels), *["---:"] * len(figures))


def number(value, scale=1):
    return "" if value is None else f"{float(f'{value / scale:.3g}'):g}"


def show_kernel(row):
    each, ratios = row["contenders"].values(), speedups(row)["msjax"].values()
    line(
        row["family"],
        row["work"],
        *(number(one["ms"]) for one in each),
        *(f"{ratio:.2f}x" for ratio in ratios),
        f"{row['contenders']['msjax']['compile_s']:.1f}",
        " / ".join(number(one["peak_bytes"], 2**20) for one in each),
    )


def show_model(row):
    ratios = speedups(row)
    for name, each in row["contenders"].items():
        beside = ", ".join(f"{ratio:.2f}x {peer}" for peer, ratio in ratios.get(name, {}).items())
        figures = number(each["ms"]), number(each["compile_s"]), number(each["peak_bytes"], 2**20)
        line(row["work"], name, *figures, beside)


def by_family(rows):
    """The speedups over each peer, by family. Tiny shapes would flatter msjax, so they go apart."""
    families, sizeable = {}, [row for row in rows if not row["tiny"]]
    for row in sizeable:
        families.setdefault(row["family"], []).append(row)
    families |= {"all of these": sizeable, "tiny shapes": [row for row in rows if row["tiny"]]}
    return {
        name: {peer: [speedups(r)["msjax"][peer] for r in group] for peer in ("stock", "PyTorch")}
        for name, group in (families | {"all shapes": rows}).items()
        if group
    }


def show_summary(rows):
    header(["family"], ["vs stock", "worst", "vs PyTorch", "worst"])
    for name, peers in by_family(rows).items():
        pairs = ((statistics.geometric_mean(ratios), min(ratios)) for ratios in peers.values())
        line(name, *(f"{ratio:.2f}x" for pair in pairs for ratio in pair))


def chart(results, path):
    """One bar for each peer: of a kernel family's geometric mean, or of a model."""
    bars = {}
    if kernels := results.get("kernels float32"):
        for name, peers in by_family(kernels).items():
            bars[name] = {peer: statistics.geometric_mean(ratios) for peer, ratios in peers.items()}
        bars.pop("all shapes")
    for row in results.get("training", []) + results.get("inference", []):
        interface, ratios = next(iter(speedups(row).items()))
        bars[f"{row['work']}: {interface}"] = ratios

    figure = Figure(figsize=(7.5, 1 + 0.33 * len(bars)), layout="constrained")
    axes, handles = figure.subplots(), {}
    for position, ratios in enumerate(bars.values()):
        for index, (peer, ratio) in enumerate(ratios.items()):
            at = position + 0.4 * (index - (len(ratios) - 1) / 2)
            bar = axes.barh(at, ratio - 1, 0.38, left=1, color=COLOURS[peer])
            axes.bar_label(
                bar, [f"{ratio:.2f}" if ratio < 10 else f"{ratio:.0f}"], padding=2, size=7
            )
            handles[LEGENDS[peer]] = bar
    axes.set(xscale="log", xlim=(0.3, 90), ylim=(len(bars) - 0.4, -0.6))
    axes.set_xticks(ticks := [0.5, 1, 2, 5, 10, 20, 50], [f"{tick}x" for tick in ticks])
    axes.set_yticks(range(len(bars)), bars)
    axes.set_xlabel("msjax's speed over the peer's; left of 1x it is slower")
    axes.minorticks_off()
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(handles.values(), handles, loc="lower right", frameon=False)
    figure.savefig(path, dpi=130)
