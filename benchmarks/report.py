"""Write the tables and the chart of the docs from the JSON files in benchmarks/results/."""

import json
import re
import statistics
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parent.parent
PAGES = ("README.md", "docs/performance.md")
Row = dict[str, Any]
_KINDS = {"mask": "a mask", "weights": "weights", "bias": "a bias"}
_BLOCK = re.compile(r"(<!-- generated: (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)


def load(name: str) -> Row:
    return json.loads((ROOT / "benchmarks" / "results" / f"{name}.json").read_text())


def select(run: Row, group: str, **wanted: object) -> list[Row]:
    rows = (row for row in run["cases"] if row["group"] == group)
    return [row for row in rows if all(row[key] == value for key, value in wanted.items())]


def job(row: Row) -> str:
    dim = row["dim"][0] if len(row["dim"]) == 1 else tuple(row["dim"])
    layout = "" if row["layout"] == "contiguous" else f" {row['layout']}"
    return f"{tuple(row['shape'])}{layout}, dim {dim}"


def time(row: Row, name: str, clock: str = "device") -> float:
    """`compile` stands for the better of torch.compile's two modes."""
    names = ("compile", "autotune") if name == "compile" else (name,)
    return min(row["results"][n][clock] for n in names if n in row["results"])


def ratio(row: Row, name: str = "ours") -> float:
    return time(row, name) / row["floor"]


def speedup(row: Row, peer: str, clock: str) -> float:
    return time(row, peer, clock) / time(row, "ours", clock)


def table(header: Iterable[str], rows: Iterable[Iterable[object]]) -> str:
    names = list(header)
    lines = [names, ["---"] + ["---:"] * (len(names) - 1), *rows]
    return "".join("| " + " | ".join(map(str, line)) + " |\n" for line in lines)


def machine(run: Row) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in run["versions"].items())
    threads = "" if "numba-cuda" in run["versions"] else f", {run['threads']} threads"
    return (
        f"{run['device']}{threads}; a copy moves {run['copy_rate'] / 1e9:,.0f} GB/s. {versions}.\n"
    )


def against_floor(run: Row, group: str) -> str:
    def cells(single: Row, brain: Row, half: Row) -> list[str]:
        peers = [
            f"{ratio(row, n):.2f}" for row in (single, brain) for n in ("ours", "compile", "eager")
        ]
        return [job(single), *peers, f"{ratio(half):.2f}"]

    columns = (select(run, group, dtype=dtype) for dtype in ("float32", "bfloat16", "float16"))
    header = ["Shape", "float32: ours", "compile", "eager", "bfloat16: ours", "compile", "eager"]
    return table([*header, "float16: ours"], map(cells, *columns))


def small(run: Row, clocks: tuple[str, ...]) -> str:
    cases = [row for row in select(run, "small") if row.get("threads") in (None, run["threads"])]
    names = [name for name in ("ours", "compile", "eager") if name in cases[0]["results"]]
    rows = (
        [
            f"{'forward and backward' if row['backward'] else 'forward'}, {clock}",
            *(f"{time(row, name, clock):.1f}" for name in names),
        ]
        for row in cases
        for clock in clocks
    )
    return table(["(4, 14, 40) float32, µs a call", *names], rows)


def routes(run: Row) -> str:
    rows = (
        [
            row["route"],
            f"{row['ours']:.1f}",
            f"{row['eager']:.1f}",
            f"{row['ours'] / row['eager']:.2f}",
        ]
        for row in run["routes"]
    )
    return table(["Wall time, µs a call", "ours", "eager", "ratio"], rows)


def weighted(run: Row, backward: bool) -> str:
    kinds = {"mask": "mask, a tenth False", "lengths": "mask, uniform lengths"}
    names = "ours", "compile", "eager"

    def cells(single: Row, brain: Row) -> list[str]:
        operand = f"{tuple(single['operand_shape'])} {kinds.get(single['kind'], single['kind'])}"
        ratios = (f"{ratio(row, name):.2f}" for row in (single, brain) for name in names)
        return [f"{job(single)}; {operand}", *ratios]

    columns = (
        select(run, "weighted", dtype=dtype, backward=backward) for dtype in ("float32", "bfloat16")
    )
    header = [f"{t}: {n}" if n == "ours" else n for t in ("float32", "bfloat16") for n in names]
    return table(["Forward and backward" if backward else "Forward", *header], map(cells, *columns))


def memory(run: Row) -> str:
    def worst(group: str, name: str) -> str:
        rows = [row for row in select(run, group) if name in row["results"]]
        most = max(row["results"][name]["extra_bytes"] for row in rows)
        share = max(row["results"][name]["extra_bytes"] / row["x_bytes"] for row in rows)
        return f"{most / 2**20:,.1f} MiB, {share:.1%} of x"

    names = ("ours", "compile", "eager")
    rows = ([group, *(worst(group, name) for name in names)] for group in ("forward", "training"))
    return table(["The most in any large case", *names], rows)


def beside_eager(*rows: Row) -> list[str]:
    return [f"{ratio(row, name):.2f}" for row in rows for name in ("ours", "eager")]


def awkward(run: Row) -> str:
    columns = (select(run, "awkward", dtype=dtype) for dtype in ("float32", "bfloat16"))
    rows = (
        [
            job(pair[0]) + ", with backward" * pair[0]["backward"],
            *(f"{ratio(row, name):.2f}" for row in pair for name in ("ours", "compile", "eager")),
        ]
        for pair in zip(*columns, strict=True)
    )
    header = ["Shape", "float32: ours", "compile", "eager", "bfloat16: ours", "compile", "eager"]
    return table(header, rows)


def forms(run: Row) -> str:
    pairs = zip(select(run, "forms", form="none"), select(run, "forms", form="tanh"), strict=True)
    rows = ([f"{job(erf)}, {erf['dtype']}", *beside_eager(erf, tanh)] for erf, tanh in pairs)
    return table(["Shape", "erf: ours", "eager", "tanh: ours", "eager"], rows)


def sweep(run: Row) -> str:
    dense, weighted = select(run, "random"), select(run, "random weighted")
    large = [row for row in dense if row["x_bytes"] >= 1 << 28]

    def line(label: str, rows: list[Row], figure: Callable[[Row], float], pick: Any) -> list[str]:
        worst, figures = pick(rows, key=figure), [*map(figure, rows)]
        middles = statistics.geometric_mean(figures), statistics.median(figures)
        cells = (f"{number:.2f}" for number in (*middles, figure(worst)))
        return [f"{label} ({len(rows)} cases)", *cells, full_job(worst)]

    def gain(peer: str, clock: str) -> Callable[[Row], float]:
        return lambda row: speedup(row, peer, clock)

    lines = [
        line("Speed-up over eager, device time", dense, gain("eager", "device"), min),
        line("Speed-up over eager, wall time", dense, gain("eager", "wall"), min),
    ]
    for kind, rows in (("Large", large), ("Large and weighted", weighted)):
        for name, single in (("float32", True), ("half", False)):
            own = [row for row in rows if (row["dtype"] == "float32") == single]
            lines.append(line(f"{kind}, {name}: multiple of the floor", own, ratio, max))
            label = f"{kind}, {name}: speed-up over compile"
            lines.append(line(label, own, gain("compile", "device"), min))
    return table(["Random cases", "geometric mean", "median", "worst", "at"], lines)


def segments_job(row: Row) -> str:
    return f"{row['lengths']}; {row['width']} wide"


def segments(run: Row, backward: bool) -> str:
    def cells(row: Row) -> list[str]:
        others = [ratio(row, n) for n in ("compile", "segment_reduce") if n in row["results"]]
        best = f"{min(others):.2f}" if others else ""
        return [f"{ratio(row):.2f}", f"{ratio(row, 'eager'):.2f}", best]

    columns = (
        [row for row in select(run, "segments", dtype=dtype, backward=backward) if row["floor"] > 1]
        for dtype in ("float32", "bfloat16")
    )
    rows = ([segments_job(a), *cells(a), *cells(b)] for a, b in zip(*columns, strict=True))
    header = [n for t in ("float32", "bfloat16") for n in (f"{t}: ours", "`index_add`", "others")]
    return table(["Forward and backward" if backward else "Forward", *header], rows)


def small_segments(run: Row) -> str:
    rows = (
        [
            f"({row['rows']}, {row['width']}) float32" + ", with backward" * row["backward"],
            *(f"{time(row, name, 'wall'):.1f}" for name in ("ours", "checked", "eager")),
        ]
        for row in select(run, "segments", dtype="float32")
        if row["floor"] <= 1
    )
    return table(["Wall time, µs a call", "ours", "with `check=True`", "`index_add`"], rows)


def cpu_segments(run: Row) -> str:
    counts = sorted({row["threads"] for row in run["cases"]})
    columns = [
        select(run, "segments", threads=count, backward=backward)
        for backward in (False, True)
        for count in counts
    ]
    rows = (
        [
            f"{segments_job(line[0])}; {line[0]['rows']:,} rows",
            *(f"{speedup(row, 'eager', 'wall'):.2f}" for row in line),
        ]
        for line in zip(*columns, strict=True)
    )
    first, *more = map(str, counts)
    header = [f"Forward: {first} thread(s)", *more, f"With backward: {first}", *more]
    return table(["Speed-up over `index_add`, float32", *header], rows)


def full_job(row: Row) -> str:
    extras = (f" with {_KINDS[row['kind']]}" if "kind" in row else "") + " with backward" * row[
        "backward"
    ]
    return f"{job(row)}, {row['dtype']}{extras}"


def cpu(run: Row) -> str:
    by_job: dict[str, dict[int, Row]] = {}
    for row in run["cases"]:
        if row["group"] not in ("small", "random", "segments"):
            by_job.setdefault(full_job(row), {})[row["threads"]] = row
    counts = sorted({row["threads"] for row in run["cases"]})

    def cells(name: str, rows: dict[int, Row]) -> list[str]:
        most = rows[counts[-1]]
        over_eager = (f"{speedup(rows[count], 'eager', 'wall'):.2f}" for count in counts)
        over_others = (
            f"{speedup(most, peer, 'wall'):.2f}" if peer in most["results"] else ""
            for peer in ("compile", "sum")
        )
        return [name, *over_eager, *over_others, f"{time(most, 'ours', 'wall'):,.0f}"]

    header = [f"Speed-up over eager: {counts[0]} thread(s)", *map(str, counts[1:])]
    header += [f"At {counts[-1]}: over compile", "over `x.sum`", "ours, µs"]
    return table(["Shape", *header], (cells(*item) for item in by_job.items()))


def cpu_sweep(run: Row) -> str:
    lines = []
    for count in sorted({row["threads"] for row in run["cases"]}):
        rows = select(run, "random", threads=count)
        gains = [speedup(row, "eager", "wall") for row in rows]
        least, typical = min(gains), statistics.geometric_mean(gains)
        worst = full_job(rows[gains.index(least)])
        lines.append([f"{count} thread(s)", f"{typical:.2f}", f"{least:.2f}", worst])
    title = f"Speed-up over eager, {len(rows)} random dense cases"
    return table([title, "geometric mean", "worst", "at"], lines)


def start(*runs: Row) -> str:
    rows = (
        [f"{run['device']}, {tuple(call['shape'])}", f"{call['cold']:.1f}", f"{call['warm']:.2f}"]
        for run in runs
        for call in run["first_calls"]
    )
    return table(["Import and first call, s", "empty cache", "warm cache"], rows)


def headline(gpu: Row, host: Row) -> str:
    def gains(rows: list[Row], clock: str) -> list[str]:
        return [
            f"{statistics.geometric_mean(speedup(row, peer, clock) for row in rows):.1f}"
            for peer in ("eager", "compile")
        ]

    rows = [
        ["(4, 14, 40) float32, wall time", *gains(select(gpu, "small", backward=False), "wall")]
    ]
    for group, label in (("forward", "Large"), ("training", "Large, with backward")):
        for dtype in ("float32", "bfloat16"):
            rows.append([f"{label}, {dtype}", *gains(select(gpu, group, dtype=dtype), "device")])
    for dtype in ("float32", "bfloat16"):
        masked = select(gpu, "weighted", dtype=dtype, backward=True)
        rows.append(
            [f"With a mask, weights or a bias, and backward, {dtype}", *gains(masked, "device")]
        )
    for dtype in ("float32", "bfloat16"):
        in_segments = select(gpu, "segments", dtype=dtype, backward=True, all_peers=True)
        rows.append([f"Segments, with backward, {dtype}", *gains(in_segments, "device")])
    plain = {"dtype": "float32", "backward": False, "threads": host["threads"]}
    on_cpu = select(host, "medium", **plain) + select(host, "forward", **plain)
    on_cpu = [row for row in on_cpu if row["x_bytes"] >= 1 << 20]
    label = f"From 1 MB up, float32, on {host['threads']} {host['device']} cores"
    rows.append([label, *gains(on_cpu, "wall")])
    return table([f"Speed-up on an {gpu['device']}", "over eager", "over `torch.compile`"], rows)


def rendered(page: str) -> str:
    gpu, host = load("gpu"), load("cpu")
    blocks = {
        "headline": headline(gpu, host),
        "gpu": machine(gpu),
        "small": small(gpu, ("wall", "host", "device")),
        "forward": against_floor(gpu, "forward"),
        "training": against_floor(gpu, "training"),
        "routes": routes(gpu),
        "weighted": f"{weighted(gpu, False)}\n{weighted(gpu, True)}",
        "memory": memory(gpu),
        "forms": forms(gpu),
        "awkward": awkward(gpu),
        "sweep": sweep(gpu),
        "segments": f"{segments(gpu, False)}\n{segments(gpu, True)}\n{small_segments(gpu)}",
        "cpu-segments": cpu_segments(host),
        "cpu": f"{machine(host)}\n{small(host, ('wall',))}\n{routes(host)}",
        "cpu-cases": f"{cpu(host)}\n{cpu_sweep(host)}",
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
        axis.set_yticks(range(len(rows)), [job(row) for row in rows], fontsize=9)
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
