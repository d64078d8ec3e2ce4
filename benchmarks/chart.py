"""The README's picture."""

from pathlib import Path

from matplotlib.figure import Figure

from .stored import Row, headline

_STYLES = {
    "eager": ("eager", "#BBBBBB"),
    "compile": ("torch.compile", "#E69F00"),
    "ours": ("numba_gelu_sum", "#56B4E9"),
    "both": ("numba_gelu_sum inside torch.compile", "#0072B2"),
}


def draw(gpu: Row, path: Path) -> None:
    jobs, figure = headline(gpu), Figure(figsize=(10, 3.8), layout="constrained")
    for unit, axis in enumerate(figure.subplots(1, 2, sharey=True)):
        for place, (name, (label, colour)) in enumerate(_STYLES.items()):
            shares = {
                row + 0.2 * (place - 1.5): job[name][unit] / job["eager"][unit]
                for row, job in enumerate(jobs.values())
                if name in job
            }
            bars = axis.barh([*shares], [*shares.values()], 0.2, color=colour, label=label)
            axis.bar_label(bars, fmt="{:.0%}", padding=3, fontsize=8)
        axis.set_yticks(range(len(jobs)), [job.replace(", ", ",\n", 1) for job in jobs])
        axis.set(title=("Time", "Peak memory")[unit], xticks=[], ylim=(len(jobs) - 0.5, -0.5))
        axis.spines[["top", "right", "bottom"]].set_visible(False)
    figure.legend(
        *axis.get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False
    )
    figure.suptitle(f"As a share of eager PyTorch's, on an {gpu['device']} (less is better)")
    figure.savefig(path, dpi=110)
