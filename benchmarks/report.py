"""Write the tables and the chart of the docs from the JSON files in benchmarks/results/."""

import functools
import itertools
import json
import re
import statistics
from collections.abc import Iterable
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
    "awkward": "Odd sizes and transposes",
    "random": "Random dense",
    "random weighted": "Random weighted",
}
_LARGE = 40  # microseconds of floor, which leaves out what a cache could hold
_LEVEL = 0.97  # a speed-up from here to 1 is within the noise


def load(name: str) -> Row:
    return json.loads((ROOT / "benchmarks" / "results" / f"{name}.json").read_text())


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
    return f"{layout(row)}{operand}, {row['dtype']}{', backward' * row['backward']}"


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
    return f"{statistics.geometric_mean(figures):.2f} ({statistics.median(figures):.2f})"


def table(header: Iterable[str], rows: Iterable[Iterable[object]]) -> str:
    names = list(header)
    lines = [names, ["---"] + ["---:"] * (len(names) - 1), *rows]
    return "".join("| " + " | ".join(map(str, line)) + " |\n" for line in lines)


def machine(run: Row) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in run["versions"].items())
    threads = "" if "numba-cuda" in run["versions"] else f", {run['threads']} threads"
    rate = f"a copy moves {run['copy_rate'] / 1e9:,.0f} GB/s"
    return f"{run['device']}{threads}; {rate}. {versions}; seed {run['seed']}.\n"


def steps(run: Row, dtypes: tuple[str, ...], memory: bool) -> str:
    def cell(result: Row) -> str:
        return f"{result['ms']:.2f}" + f"; {result['MiB']:,.0f}" * memory

    names = "eager", "torch.compile", "numba_gelu_sum", "both"
    rows = (
        [f"`{row['name']}`, {row['dtype']}", *(cell(row["results"][name]) for name in names)]
        for dtype in dtypes
        for row in select(run, "examples", dtype=dtype)
    )
    title = "A training step, ms" + "; peak MiB" * memory
    return table([title, "eager", "`torch.compile`", "ours", "ours, compiled"], rows)


def large(run: Row, group: str, single: bool) -> list[Row]:
    rows = (row for row in select(run, group) if (row["dtype"] == "float32") == single)
    return [row for row in rows if row["floor"] > _LARGE and row.get("all_peers", True)]


def from_a_megabyte(host: Row) -> list[Row]:
    plain = {"dtype": "float32", "backward": False, "threads": host["threads"]}
    return [row for row in select(host, "medium", "forward", **plain) if row["x_bytes"] >= 1 << 20]


def headline(gpu: Row, host: Row) -> str:
    def line(label: str, rows: list[Row], clock: str = "device") -> list[str]:
        return [label, *(middle(gains(rows, peer, clock)) for peer in ("eager", "compile"))]

    (tiny,) = select(gpu, "small", backward=False)
    overs = (f"{speedup(tiny, peer, 'wall'):.2f}" for peer in ("eager", "compile"))
    lines = [["(4, 14, 40) float32, wall time", *overs]]
    for group, dtype in itertools.product(("forward", "weighted", "segments"), ("float32", "half")):
        lines.append(line(f"{_GROUPS[group]}, {dtype}", large(gpu, group, dtype == "float32")))
    lines.append(line(f"{host['threads']} CPU cores, float32", from_a_megabyte(host), "wall"))
    return table(["Speed-up of one call", "over eager", "over `torch.compile`"], lines)


def summary(run: Row) -> str:
    lines = []
    for (group, label), dtype in itertools.product(_GROUPS.items(), ("float32", "half")):
        rows = large(run, group, dtype == "float32")
        floors = [*map(ratio, rows)]
        overs = (middle(gains(rows, peer)) for peer in ("eager", "compile"))
        lines.append([f"{label}, {dtype}", len(rows), middle(floors), f"{max(floors):.2f}", *overs])
    header = ["Large inputs", "cases", "times the floor", "worst", "over eager", "over compile"]
    polynomial = gains(select(run, "forward"), "polynomial")
    return table(header, lines) + (
        f"\nGiven our polynomial, `torch.compile` takes {middle(polynomial)} times as long as we "
        "do on the dense bfloat16 cases.\n"
    )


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
    header = ["Lengths", "float32", "bfloat16", "With backward: float32", "bfloat16"]
    return table(header, rows)


def losses(run: Row) -> str:
    """Every case with a quicker peer, by the clock that a user waits for."""
    lines = []
    for row in select(run, *_GROUPS, "medium", "forms"):
        clock = "device" if "numba-cuda" in run["versions"] and row["floor"] > _LARGE else "wall"
        peers = [peer for peer in ("eager", "compile", "segment_reduce") if peer in row["results"]]
        peer = min(peers, key=functools.partial(speedup, row, clock=clock))
        if (gain := speedup(row, peer, clock)) < _LEVEL:
            threads = f", {row['threads']} thread(s)" * ("numba-cuda" not in run["versions"])
            lines.append([job(row) + threads, f"{peer}, {clock} time", f"{gain:.2f}"])
    title = f"Lost on the {run['device']}"
    return table([title, "to", "speed-up"], lines) if lines else f"{title}: no other case.\n"


def furthest(run: Row) -> str:
    rows = [
        row for group in _GROUPS for single in (True, False) for row in large(run, group, single)
    ]
    lines = (
        [job(row), *(f"{ratio(row, name):.2f}" for name in ("ours", "compile", "eager"))]
        for row in sorted(rows, key=ratio, reverse=True)
        if "compile" in row["results"]
    )
    return table(["Times the floor", "ours", "compile", "eager"], itertools.islice(lines, 8))


def small(run: Row) -> str:
    cases = select(run, "small", threads=run["threads"])
    names = [n for n in ("ours", "eager", "compile", "CUDA graph") if n in cases[0]["results"]]
    rows = (
        [
            f"{'forward and backward' if row['backward'] else 'forward'}, {clock} time",
            *(f"{time(row, name, clock):.1f}" for name in names),
        ]
        for row in cases
        for clock in ("wall", "device")
        if clock in row["results"]["ours"]
    )
    return table(["(4, 14, 40) float32, µs a call", *names], rows)


def routes(run: Row) -> str:
    rows = (
        [
            row["route"],
            *(f"{row[n]:.1f}" for n in ("ours", "eager")),
            f"{row['ours'] / row['eager']:.2f}",
        ]
        for row in run["routes"]
    )
    return table(["Wall time, µs a call", "ours", "eager", "ratio"], rows)


def memory(run: Row) -> str:
    def worst(name: str) -> str:
        rows = [row for row in select(run, "forward", "awkward") if name in row["results"]]
        most = max(row["results"][name]["extra_bytes"] for row in rows)
        share = max(row["results"][name]["extra_bytes"] / row["x_bytes"] for row in rows)
        return f"{most / 2**20:,.1f} MiB, {share:.1%} of x"

    names = ("ours", "compile", "eager")
    return table(["Peak memory", *names], [["the most in a large dense case", *map(worst, names)]])


def cpu(run: Row) -> str:
    counts = sorted({row["threads"] for row in run["cases"]})

    def line(label: str, *groups: str, **wanted: object) -> list[str]:
        each = [select(run, *groups, threads=count, **wanted) for count in counts]
        overs = [gains(rows, "eager", "wall") for rows in each]
        others = [gains(each[-1], peer, "wall") for peer in ("compile", "sum")]
        cells = (f"{middle(figures)}; {min(figures):.2f}" for figures in overs)
        return [label, *cells, *(middle(figures) if figures else "" for figures in others)]

    lines = [
        line("float32", "medium", "forward", dtype="float32", backward=False),
        line("bfloat16", "medium", "forward", dtype="bfloat16"),
        line("With backward", "medium", "training", backward=True),
        line("With a mask", "weighted"),
        line("Segments", "segments"),
        line("Random dense", "random"),
    ]
    header = [f"Over eager: {counts[0]} thread", *map(str, counts[1:])]
    return table(["Speed-up", *header, f"At {counts[-1]}: over compile", "over `x.sum`"], lines)


def start(*runs: Row) -> str:
    rows = (
        [f"{run['device']}, {tuple(call['shape'])}", f"{call['cold']:.1f}", f"{call['warm']:.2f}"]
        for run in runs
        for call in run["first_calls"]
    )
    return table(["Import and first call, s", "empty cache", "warm cache"], rows)


def rendered(page: str) -> str:
    gpu, host = load("gpu"), load("cpu")
    blocks = {
        "headline": f"{steps(gpu, ('bfloat16',), False)}\n{headline(gpu, host)}",
        "machines": f"- {machine(gpu)}- {machine(host)}",
        "steps": steps(gpu, ("bfloat16", "float32"), True),
        "summary": summary(gpu),
        "segments": segments(gpu),
        "small": f"{small(gpu)}\n{routes(gpu)}",
        "memory": memory(gpu),
        "cpu": f"{cpu(host)}\n{small(host)}",
        "losses": f"{losses(gpu)}\n{losses(host)}",
        "furthest": furthest(gpu),
        "start": start(gpu, host),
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
    draw_chart(load("gpu"))
