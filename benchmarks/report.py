"""Write the tables and the chart of the docs from the JSON files in benchmarks/results/.

Each file is one run, which may hold only some groups. It gets the tables that it has rows for.
"""

import functools
import itertools
import json
import re
import statistics
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parent.parent
PAGES = ("README.md", "docs/performance.md")
Row = dict[str, Any]
_BLOCK = re.compile(r"(<!-- generated: (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)
_OPERANDS = {"mask": "a mask", "lengths": "a mask", "weights": "weights", "bias": "a bias"}
_GROUPS = {
    "forward": "Dense",
    "training": "Dense, with backward",
    "weighted": "Masks, weights or a bias",
    "segments": "Segments",
    "awkward": "Awkward layouts",
    "random": "Random dense",
    "random weighted": "Random weighted",
}
_LARGE = 40  # microseconds of floor, which leaves out what a cache could hold
_LEVEL = 0.97  # a speed-up from here to 1 is within the noise


def stored_runs() -> list[Row]:
    paths = sorted((ROOT / "benchmarks" / "results").glob("*.json"))
    return [json.loads(path.read_text()) for path in paths]


def on_gpu(run: Row) -> bool:
    return "numba-cuda" in run["versions"]


def place(run: Row) -> str:
    words = run["device"].replace("(R)", "").split()
    return words[1] if on_gpu(run) else f"{run['threads']} {' '.join(words[:2])} cores"


def select(run: Row, *groups: str, **wanted: object) -> list[Row]:
    rows = (row for row in run["cases"] if row["group"] in groups)
    return [row for row in rows if all(row[key] == value for key, value in wanted.items())]


def layout(row: Row) -> str:
    if row["group"] == "segments":
        return f"({row['rows']}, {row['width']}), lengths {row['lengths']}"
    dim = row["dim"][0] if len(row["dim"]) == 1 else tuple(row["dim"])
    order = "" if row["layout"] == "contiguous" else f" {row['layout']}"
    return f"{tuple(row['shape'])}{order}, dim {dim}"


def job(row: Row) -> str:
    operand = f", {_OPERANDS[row['kind']]} {tuple(row['operand_shape'])}" if "kind" in row else ""
    form = ", tanh" * (row.get("form") == "tanh")
    return f"{layout(row)}{operand}, {row['dtype']}{form}{', backward' * row['backward']}"


def time(row: Row, name: str, clock: str = "device") -> float:
    """`compile` stands for the better of torch.compile's modes."""
    names = ("compile", "autotune") if name == "compile" else (name,)
    return min(row["results"][n][clock] for n in names if n in row["results"])


def ratio(row: Row, name: str = "ours") -> float:
    return time(row, name) / row["floor"]


def speedup(row: Row, peer: str, clock: str = "device") -> float:
    return time(row, peer, clock) / time(row, "ours", clock)


def gains(rows: Iterable[Row], peer: str, clock: str = "device") -> list[float]:
    return [speedup(row, peer, clock) for row in rows if peer in row["results"]]


def middle(figures: list[float]) -> str:
    if not figures:
        return ""
    if len(figures) == 1:
        return f"{figures[0]:.2f}"
    return f"{statistics.geometric_mean(figures):.2f} ({statistics.median(figures):.2f})"


def table(run: Row, header: Iterable[str], rows: Iterable[Iterable[object]]) -> str:
    """Without its empty columns. With no rows, nothing."""
    title, *names = header
    columns = zip([f"{place(run)}: {title}", *names], *rows, strict=True)
    kept = [[name, "---:" if c else "---", *cells] for c, (name, *cells) in enumerate(columns)]
    lines = zip(*(column for column in kept if any(column[2:])), strict=True)
    return "".join("| " + " | ".join(map(str, line)) + " |\n" for line in lines)


def machines(runs: list[Row]) -> str:
    def line(run: Row) -> str:
        versions = ", ".join(f"{name} {version}" for name, version in run["versions"].items())
        where = run["device"] if on_gpu(run) else f"{run['device']}, {run['threads']} cores"
        rate = f"a copy moves {run['copy_rate'] / 1e9:,.0f} GB/s"
        return f"- {where}; {rate}. {versions}; seed {run['seed']}.\n"

    return "".join(dict.fromkeys(map(line, runs)))


def steps(run: Row, dtypes: tuple[str, ...], memory: bool) -> str:
    def cell(result: Row) -> str:
        return f"{result['ms']:.2f}" + f"; {result['MiB']:,.0f}" * memory

    names = "eager", "torch.compile", "numba_gelu_sum", "both"
    rows = (
        [f"`{row['name']}`, {row['dtype']}", *(cell(row["results"][name]) for name in names)]
        for dtype in dtypes
        for row in select(run, "examples", dtype=dtype)
    )
    title = "a training step, ms" + "; peak MiB" * memory
    return table(run, [title, "eager", "`torch.compile`", "ours", "ours, compiled"], rows)


def large(run: Row, group: str, single: bool) -> list[Row]:
    rows = (row for row in select(run, group) if (row["dtype"] == "float32") == single)
    return [row for row in rows if row["floor"] > _LARGE and row.get("all_peers", True)]


def headline(run: Row) -> str:
    def line(label: str, rows: list[Row], clock: str) -> list[str]:
        return [label, *(middle(gains(rows, peer, clock)) for peer in ("eager", "compile"))]

    kinds = [("(4, 14, 40) float32, wall time", select(run, "small", backward=False), "wall")]
    if on_gpu(run):
        groups = "forward", "training", "weighted", "segments"
        for group, dtype in itertools.product(groups, ("float32", "half")):
            rows = large(run, group, dtype == "float32")
            kinds.append((f"{_GROUPS[group]}, {dtype}", rows, "device"))
    else:
        plain = {"dtype": "float32", "backward": False, "threads": run["threads"]}
        rows = [
            row for row in select(run, "medium", "forward", **plain) if row["x_bytes"] >= 1 << 20
        ]
        kinds = [("From 1 MB up, float32", rows, "wall")]
    lines = (line(label, rows, clock) for label, rows, clock in kinds if rows)
    return table(run, ["speed-up of one call", "over eager", "over `torch.compile`"], lines)


def summary(run: Row) -> str:
    lines = []
    for (group, label), dtype in itertools.product(_GROUPS.items(), ("float32", "half")):
        if rows := large(run, group, dtype == "float32"):
            floors = [*map(ratio, rows)]
            overs = (middle(gains(rows, peer)) for peer in ("eager", "compile", "polynomial"))
            lines.append(
                [f"{label}, {dtype}", len(rows), middle(floors), f"{max(floors):.2f}", *overs]
            )
    peers = "over eager", "over compile", "over compile with our polynomial"
    return table(run, ["large inputs", "cases", "times the floor", "worst", *peers], lines)


def segments(run: Row) -> str:
    def cell(row: Row) -> str:
        peers = [name for name in ("eager", "compile", "segment_reduce") if name in row["results"]]
        return f"{ratio(row):.2f} ({min(ratio(row, name) for name in peers):.1f})"

    kinds = itertools.product((False, True), ("float32", "bfloat16"))
    columns = [select(run, "segments", backward=backward, dtype=dtype) for backward, dtype in kinds]
    rows = (
        [f"{line[0]['lengths']}; {line[0]['width']} wide", *map(cell, line)]
        for line in zip(*columns, strict=True)
        if line[0]["floor"] > 1
    )
    header = ["lengths", "float32", "bfloat16", "With backward: float32", "bfloat16"]
    return table(run, header, rows)


def convnext(run: Row) -> str:
    def cell(result: Row | None) -> str:
        return f"{result['ms']:.1f}; {result['wall ms']:.1f}; {result['MiB']:,}" if result else ""

    names = "eager", "ours", "compile", "both"
    rows = (
        [f"{row['library']}, batch {row['batch']}", *(cell(row["results"].get(n)) for n in names)]
        for row in select(run, "convnext")
    )
    header = "kernel ms; wall ms; peak MiB", "eager", "`fuse_grn`", "compiled", "both"
    return table(run, header, rows)


def rescaling(run: Row) -> str:
    lines = []
    for kind, last, backward in itertools.product(("GRN", "gate"), (True, False), (True, False)):
        if rows := select(run, "rescale", kind=kind, channels_last=last, backward=backward):
            label = f"{kind}, channels {'last' if last else 'first'}{', backward' * backward}"
            floors, overs = [*map(ratio, rows)], (gains(rows, n) for n in ("eager", "compile"))
            lines.append([label, middle(floors), f"{max(floors):.2f}", *map(middle, overs)])
    return table(
        run, ["one layer", "times the floor", "worst", "over eager", "over compile"], lines
    )


def small_rescaling(run: Row) -> str:
    def line(label: str, rows: list[Row], clocks: Iterable[str]) -> list[str]:
        figures = (gains(rows, "eager", clock) for clock in clocks)
        return [label, *(f"{middle(each)}; {min(each):.2f}" for each in figures)]

    groups: dict[str, list[Row]] = {}
    for row in select(run, "small rescale" if on_gpu(run) else "rescale"):
        label = f"batch {row['shape'][0]}{', backward' * row['backward']}"
        if not on_gpu(run):
            order = "last" if row["channels_last"] else "first"
            label = f"{row['threads']} thread(s), channels {order}"
        groups.setdefault(label, []).append(row)
    clocks = ["device", "wall"] if on_gpu(run) else ["wall"]
    lines = (line(label, rows, clocks) for label, rows in groups.items())
    return table(run, ["`GeluGRN` over eager", *(f"{clock} time" for clock in clocks)], lines)


def waits(run: Row) -> str:
    def line(row: Row) -> list[object]:
        ours, peer = row["ours"], f"{row['compile']['seconds']:.1f}" if "compile" in row else ""
        later = sum(step > 0 for step in ours["pauses at"]) if "pauses at" in ours else ""
        return [row["scenario"], f"{ours['seconds']:.1f}", ours["kernels"], str(later), peer]

    header = "empty caches", "ours, s", "kernels", "pauses after the first step", "compile, s"
    return table(run, header, map(line, run.get("waits", ())))


def losses(run: Row) -> str:
    """Every case with a quicker peer, by the clock that a user waits for."""
    lines = []
    for row in select(run, *_GROUPS, "medium", "forms"):
        clock = "device" if on_gpu(run) and row["floor"] > _LARGE else "wall"
        peers = [peer for peer in ("eager", "compile", "segment_reduce") if peer in row["results"]]
        peer = min(peers, key=functools.partial(speedup, row, clock=clock))
        if (gain := speedup(row, peer, clock)) < _LEVEL:
            threads = "" if on_gpu(run) else f", {row['threads']} thread(s)"
            lines.append([job(row) + threads, f"{peer}, {clock} time", f"{gain:.2f}"])
    return table(run, ["lost", "to", "speed-up"], lines)


def furthest(run: Row) -> str:
    names = "ours", "compile", "eager"
    groups = _GROUPS.keys() - {"segments"}  # those have a table of their own
    rows = (row for row in select(run, *groups, "forms") if row["floor"] > _LARGE)
    lines = (
        [job(row), *(f"{ratio(row, n):.2f}" if n in row["results"] else "" for n in names)]
        for row in sorted(rows, key=ratio, reverse=True)[:8]
    )
    return table(run, ["times the floor", *names], lines)


def small(run: Row) -> str:
    names = "ours", "eager", "compile", "CUDA graph"
    rows = (
        [
            f"{'forward and backward' if row['backward'] else 'forward'}, {clock} time",
            *(f"{time(row, n, clock):.1f}" if n in row["results"] else "" for n in names),
        ]
        for row in select(run, "small")
        for clock in ("wall", "device")
        if clock in row["results"]["ours"] and (on_gpu(run) or row["threads"] == run["threads"])
    )
    return table(run, ["(4, 14, 40) float32, µs a call", *names], rows)


def routes(run: Row) -> str:
    rows = (
        [
            row["route"],
            *(f"{row[n]:.1f}" for n in ("ours", "eager")),
            f"{row['ours'] / row['eager']:.2f}",
        ]
        for row in run.get("routes", ())
    )
    return table(run, ["wall time, µs a call", "ours", "eager", "ratio"], rows)


def memory(run: Row) -> str:
    def worst(name: str) -> str:
        rows = [row for row in select(run, "forward", "awkward") if name in row["results"]]
        most = max(row["results"][name]["extra_bytes"] for row in rows)
        share = max(row["results"][name]["extra_bytes"] / row["x_bytes"] for row in rows)
        return f"{most / 2**20:,.1f} MiB, {share:.1%} of x"

    if not gains(select(run, "forward"), "compile"):
        return ""
    names = "ours", "compile", "eager"
    line = ["the most in a large dense case", *map(worst, names)]
    return table(run, ["peak memory", *names], [line])


def cpu(run: Row) -> str:
    counts = sorted({row["threads"] for row in run["cases"]})

    def line(label: str, *groups: str, **wanted: object) -> list[str]:
        each = [select(run, *groups, threads=count, **wanted) for count in counts]
        overs = [gains(rows, "eager", "wall") for rows in each]
        cells = (f"{middle(figures)}; {min(figures):.2f}" if figures else "" for figures in overs)
        return [label, *cells, *(middle(gains(each[-1], n, "wall")) for n in ("compile", "sum"))]

    if not select(run, "medium"):
        return ""
    lines = [
        line("float32", "medium", "forward", dtype="float32", backward=False),
        line("bfloat16", "medium", "forward", dtype="bfloat16"),
        line("With backward", "medium", "training", backward=True),
        line("With a mask", "weighted"),
        line("Segments", "segments"),
        line("Random dense", "random"),
    ]
    overs = [f"Over eager: {counts[0]} thread", *map(str, counts[1:])]
    return table(run, ["speed-up", *overs, f"At {counts[-1]}: over compile", "over `x.sum`"], lines)


def start(run: Row) -> str:
    rows = (
        [tuple(call["shape"]), f"{call['cold']:.1f}", f"{call['warm']:.2f}"]
        for call in run.get("first_calls", ())
    )
    return table(run, ["import and first call, s", "empty cache", "warm cache"], rows)


def rendered(page: str) -> str:
    def tables(runs: list[Row], *makers: Callable[[Row], str]) -> str:
        return "\n".join(filter(None, (make(run) for make in makers for run in runs)))

    runs = sorted(stored_runs(), key=on_gpu, reverse=True)
    gpus, hosts = [*filter(on_gpu, runs)], [*itertools.filterfalse(on_gpu, runs)]
    blocks = {
        "headline": tables(runs, lambda run: steps(run, ("bfloat16",), False), headline),
        "machines": machines(runs),
        "steps": tables(gpus, lambda run: steps(run, ("bfloat16", "float32"), True)),
        "summary": tables(gpus, summary, segments),
        "memory": tables(gpus, memory),
        "small": tables(gpus, small, routes),
        "cpu": tables(hosts, cpu, small),
        "convnext": tables(gpus, convnext),
        "rescaling": tables(gpus, rescaling) + "\n" + tables(runs, small_rescaling),
        "start": tables(runs, start, waits),
        "losses": tables(runs, losses) or "None in the stored runs.\n",
        "furthest": tables(gpus, furthest),
    }
    text = (ROOT / page).read_text(encoding="utf-8")
    return _BLOCK.sub(lambda match: match[1] + blocks[match[2]] + match[3], text)


def draw_chart(run: Row) -> None:
    from matplotlib.figure import Figure

    styles = {
        "ours": ("numba_gelu_sum", "#0072B2"),
        "compile": ("torch.compile", "#E69F00"),
        "eager": ("eager", "#BBBBBB"),
    }
    figure = Figure(figsize=(10, 5.2), layout="constrained")
    for axis, dtype in zip(
        figure.subplots(1, 2, sharex=True, sharey=True), ("float32", "bfloat16"), strict=True
    ):
        rows = select(run, "forward", dtype=dtype)
        for shift, (name, (label, colour)) in enumerate(styles.items(), -1):
            positions = [i + 0.27 * shift for i in range(len(rows))]
            axis.barh(positions, [ratio(r, name) for r in rows], 0.27, color=colour, label=label)
        axis.axvline(1, color="black", linestyle="--", linewidth=1)
        axis.set_yticks(range(len(rows)), [layout(row) for row in rows], fontsize=9)
        axis.set(title=dtype, xlabel="device time / memory floor (less is better)")
        axis.set_ylim(len(rows) - 0.4, -0.6)
        axis.spines[["top", "right"]].set_visible(False)
    figure.legend(
        *axis.get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False
    )
    figure.suptitle(f"F.gelu(x).sum(dim) on an {run['device']}")
    figure.savefig(ROOT / "docs" / "benchmark.png", dpi=110)


if __name__ == "__main__":
    for name in PAGES:
        (ROOT / name).write_text(rendered(name), encoding="utf-8")
    gpus = filter(on_gpu, stored_runs())
    draw_chart(next(run for run in gpus if gains(select(run, "forward"), "compile")))
