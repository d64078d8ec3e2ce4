"""Write the tables and the chart of the docs from the stored runs."""

import re
import statistics
from collections.abc import Callable, Iterable
from pathlib import Path

from . import stored
from .stored import Row, figure, gains, select

ROOT = Path(__file__).parent.parent
PAGES = ("README.md", "docs/performance.md")
_BLOCK = re.compile(r"(<!-- generated: (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)
_GROUPS = {
    "forward": "Dense",
    "training": "Dense, training",
    "weighted": "Weighted",
    "segments": "Segments",
    "rescale": "Rescaling",
    "awkward": "Awkward layouts",
    "random": "Random dense",
    "random weighted": "Random weighted",
}
_CONTENDERS = "eager", "`torch.compile`", "ours", "ours, compiled"
# These say nothing that a listed case does not. The stored runs have them.
_UNLISTED = "small sum", "a masked sum", "100 numbers", "`out=`", "under `with"
_LARGE = 40  # microseconds of floor, which leaves out what a cache could hold


def spread(figures: list[float], worst: Callable[[list[float]], float] = min) -> str:
    return f"{statistics.geometric_mean(figures):.2f} ({worst(figures):.2f})" if figures else ""


def table(header: Iterable[str], rows: Iterable[Iterable[object]]) -> str:
    title, *names = header
    first, *others = ("| " + " | ".join(map(str, row)) + " |\n" for row in [[title, *names], *rows])
    return "".join([first, "|---|" + "---:|" * len(names) + "\n", *others])


def cost(milliseconds: float, mebibytes: float) -> str:
    return f"{milliseconds:.{1 if milliseconds > 10 else 2}f} ms, {mebibytes:,.0f} MiB"


def headline(gpu: Row) -> str:
    def in_microseconds(label: str, rows: list[Row], ours: str) -> list[str]:
        names = "eager", "compile", ours
        cells = (" / ".join(f"{figure(row, n, 'wall'):.0f}" for row in rows) for n in names)
        return [label, *(f"{cell} µs" for cell in cells), ""]

    large = (
        [job, *(cost(*each[n]) if n in each else "" for n in ("eager", "compile", "ours", "both"))]
        for job, each in stored.headline(gpu).items()
    )
    padded = [row for row in select(gpu, "loops") if row["name"].startswith("masked")]
    small = [
        in_microseconds("A masked mean on new sizes, forward / training", padded, "new"),
        in_microseconds("gelu_sum of (4, 14, 40)", select(gpu, "small", backward=False), "ours"),
    ]
    return table([f"On an {gpu['device'].split()[1]}", *_CONTENDERS], [*large, *small])


def check(gpu: Row) -> str:
    forward, training = (
        spread([1 / gain for gain in gains(rows, "unchecked", "wall", of="checked")], max)
        for rows in (select(gpu, "check", backward=backward) for backward in (False, True))
    )
    return (
        f"\nWith the default check, segment sums of 512 MiB take {forward} times as long as "
        f"without it, and {training} in training.\n"
    )


def machines(*runs: Row) -> str:
    return "".join(
        f"- {run['device']}, {run['threads']} host cores, copying {run['copy_rate'] / 1e9:,.0f} "
        f"GB/s; PyTorch {run['versions']['torch']}; seed {run['seed']}.\n"
        for run in runs
    )


def steps(gpu: Row) -> str:
    def cells(row: Row, names: Iterable[str], unit: str) -> list[str]:
        found = (row["results"].get(name) for name in names)
        return [f"{one[unit]:.3g}; {one['MiB']:,.0f}" if one else "" for one in found]

    nets = (
        [
            f"{row['library']}, batch {row['batch']}",
            *cells(row, ("eager", "compile", "ours", "both"), "wall ms"),
        ]
        for row in select(gpu, "convnext", batch=128)
    )
    examples = (
        [
            f"`{row['name']}`, {row['dtype']}",
            *cells(row, ("eager", "torch.compile", "numba_gelu_sum", "both"), "ms"),
        ]
        for row in select(gpu, "examples")
    )
    (timm,) = select(gpu, "convnext", library="timm", batch=128)
    kernels = (figure(timm, name, "ms") for name in ("eager", "compile", "ours", "both"))
    return table(["ms; peak MiB", *_CONTENDERS], [*nets, *examples]) + (
        "\nThe first row's kernels take {:.0f}, {:.0f}, {:.0f} and {:.0f} ms.\n".format(*kernels)
    )


def other_blocks(gpu: Row) -> str:
    def gain(name: str, part: str) -> str:
        rows = select(gpu, "blocks", name=name, part=part)
        return " / ".join(f"{gains(rows, 'eager', clock)[0]:.2f}" for clock in ("device", "wall"))

    (fusing,) = select(gpu, "fusing")
    parts = "GELU and GRN", "block"
    lines = ([name, *(gain(name, part) for part in parts)] for name in ("1-D", "3-D"))
    return table(["Gain over eager, device / wall", *parts], lines) + (
        f"\n`fuse_grn` itself takes {fusing['seconds']:.1f} s on ConvNeXt V2 tiny.\n"
    )


def large(gpu: Row) -> str:
    def cells(group: str, single: bool) -> list[str]:
        rows = [row for row in select(gpu, group) if (row["dtype"] == "float32") == single]
        rows = [row for row in rows if row["floor"] > _LARGE and row.get("all_peers", True)]
        floors = spread([figure(row, "ours") / row["floor"] for row in rows], max)
        return [floors, *(spread(gains(rows, peer)) for peer in ("eager", "compile"))]

    lines = ([label, *cells(group, True), *cells(group, False)] for group, label in _GROUPS.items())
    overs = "over eager", "over compile"
    header = "", "float32: times the floor", *overs, "half: times the floor", *overs
    dense = select(gpu, "forward", "awkward")
    ours, compiled, eager = (
        max(figure(row, name, "extra_bytes") for row in dense if name in row["results"]) / 2**20
        for name in ("ours", "compile", "eager")
    )
    return table(header, lines) + (
        "\nWhen `torch.compile` is given our polynomial, dense bfloat16 sums still gain "
        f"{spread(gains(dense, 'polynomial'))}.\nDense calls took at most {ours:.0f} MiB of "
        f"temporary memory, against {compiled:.1f} compiled and {eager:,.0f} eager.\n"
    )


def graphs(gpu: Row) -> str:
    def line(label: str, learned: bool, backward: bool, plain: bool = False) -> list[str]:
        rows = select(gpu, "graphs", backward=backward)
        rows = [row for row in rows if (row["weights"] != "none") == learned]
        clock = ("wall", "plain indices") if plain else ("device", "ours")
        each = ([row for row in rows if row["dtype"] == one] for one in ("float32", "bfloat16"))
        return [label, *(spread(gains(some, "compile", *clock)) for some in each)]

    lines = [
        line("Forward", False, False),
        line("Training", False, True),
        line("Training, learned weights", True, True),
        line("Forward, plain indices", False, False, plain=True),
        line("Training, plain indices", False, True, plain=True),
    ]
    more = max(
        figure(r, "ours", "MiB") - figure(r, "compile", "MiB") for r in select(gpu, "graphs")
    )
    return table(["Over compile", "float32", "bfloat16"], lines) + (
        f"\nOur peak memory was at most {more:.0f} MiB above the peer's.\n"
    )


def small(gpu: Row) -> str:
    (step,) = select(gpu, "small", backward=True)
    shown = (row for row in gpu["routes"] if not row["route"].startswith(_UNLISTED))
    rows = [(row["route"], row["ours"], row["eager"]) for row in shown]
    rows.append(
        ("a lone training call", figure(step, "ours", "wall"), figure(step, "eager", "wall"))
    )
    lines = ([route, f"{ours:.0f}", f"{eager:.0f}"] for route, ours, eager in rows)
    ours, eager = (
        sorted(figure(row, name) for row in select(gpu, "small weighted"))
        for name in ("ours", "eager")
    )
    return table(["Wall time, µs", "ours", "eager"], lines) + (
        f"\nSmall inputs with long weighted sums take {ours[0]:.1f} to {ours[-1]:.1f} µs of device "
        f"time, against eager's {eager[0]:.1f} to {eager[-1]:.1f}.\n"
    )


def loops(gpu: Row, cpu: Row) -> str:
    def shares(run: Row, name: str) -> list[str]:
        rows = select(run, "loops", name=name)
        each = (gains(rows, sizes, "wall", of="eager") for sizes in ("new", "repeated"))
        return [" / ".join(f"{share:.2f}" for share in pair) for pair in each]

    lines = (
        [f"{device}: {row['name']}", *shares(run, row["name"])]
        for device, run in (("GPU", gpu), ("CPU", cpu))
        for row in select(run, "loops", backward=False)
        if not row["name"].startswith(_UNLISTED)
    )
    repeatable = gains(select(gpu, "loops"), "deterministic", "wall", of="new")
    return table(["Forward / training", "new sizes", "repeated sizes"], lines) + (
        "\nIf eager must repeat its bits, as we do, its segments and graphs on the GPU take "
        f"{min(repeatable):.1f} to {max(repeatable):.1f} times as long as ours.\n"
    )


def on_the_cpu(cpu: Row) -> str:
    counts = sorted({row["threads"] for row in cpu["cases"]})

    def line(label: str, *groups: str, **wanted: object) -> list[str]:
        each = [select(cpu, *groups, threads=count, **wanted) for count in counts]
        overs = [
            *(gains(rows, "eager", "wall") for rows in each),
            gains(each[-1], "compile", "wall"),
        ]
        return [label, *map(spread, overs)]

    lines = [
        line("float32", "medium", "forward", dtype="float32", backward=False),
        line("bfloat16", "medium", "forward", dtype="bfloat16"),
        line("Training", "medium", "training", backward=True),
        line("Masked", "weighted"),
        line("Segments", "segments"),
        line("Graphs, training", "graphs", backward=True),
        line("`GeluGRN`", "rescale"),
        line("Random dense", "random"),
    ]
    overs = (f"over eager, {count} thread{'s' * (count > 1)}" for count in counts)
    (tiny,) = select(cpu, "small", backward=False, threads=counts[-1])
    ours, eager, compiled = (figure(tiny, n, "wall") for n in ("ours", "eager", "compile"))
    return table(["", *overs, f"over compile, {counts[-1]}"], lines) + (
        f"\nThe (4, 14, 40) job takes {ours:.0f} µs, against {eager:.0f} eager and "
        f"{compiled:.0f} compiled.\n"
    )


def waits(gpu: Row, cpu: Row) -> str:
    def line(row: Row) -> list[object]:
        peer = f"{row['compile']['seconds']:.1f}" if "compile" in row else ""
        return [row["scenario"], f"{row['ours']['seconds']:.1f}", row["ours"]["kernels"], peer]

    on_gpu, on_cpu = (run["first_calls"][0] for run in (gpu, cpu))
    header = "GPU, empty caches", "ours, s", "kernels", "compile, s"
    return table(header, map(line, gpu["waits"])) + (
        f"\nThe import and a first (4, 14, 40) call take {on_gpu['cold']:.1f} s on a GPU and "
        f"{on_cpu['cold']:.1f} on a CPU.\nFrom the cache, they take {on_gpu['warm']:.2f} and "
        f"{on_cpu['warm']:.2f}.\n"
    )


def rendered(page: str) -> str:
    gpu, cpu = stored.run("gpu"), stored.run("cpu")
    blocks = {
        "headline": headline(gpu),
        "machines": machines(gpu, cpu),
        "steps": steps(gpu),
        "blocks": other_blocks(gpu),
        "large": large(gpu) + check(gpu),
        "graphs": graphs(gpu),
        "loops": loops(gpu, cpu),
        "small": small(gpu),
        "cpu": on_the_cpu(cpu),
        "waits": waits(gpu, cpu),
    }
    text = (ROOT / page).read_text(encoding="utf-8")
    return _BLOCK.sub(lambda match: match[1] + blocks[match[2]] + match[3], text)


if __name__ == "__main__":
    from . import chart

    for name in PAGES:
        (ROOT / name).write_text(rendered(name), encoding="utf-8")
    chart.draw(stored.run("gpu"), ROOT / "docs" / "benchmark.png")
