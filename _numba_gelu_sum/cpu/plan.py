"""How the CPU kernels walk an array. Pure, and blind to the thread count, so bits repeat."""

from typing import Any, NamedTuple

import numpy as np

from ..core.jobs import ITEMSIZE, Axis, Gradient, Reduction, ceil_div, count, most_parts, split

LANES = 2048  # running sums in a tile: they stay in the first-level cache
_WRAP = 512  # lanes over which a long row is wrapped; they are added up at its end
_SHORT_RUN = 8  # below this, a strided run along a longer axis vectorises better
_BATCH = 1 << 16  # elements that a thread claims at once
_ENOUGH_TASKS = 256
_MAX_AXES = 64


def _record(scalars: str, tables: str) -> np.dtype[Any]:
    fields: list[Any] = [(name, np.int64) for name in ("tasks", "batch", *scalars.split())]
    for name in tables.split():
        fields += [(f"{name}_rank", np.int64), (name, np.int64, (_MAX_AXES, len(Axis._fields)))]
    return np.dtype([*fields, ("scale", np.float64)])


# A tile is one evenly spaced run of x, seen as (outer, rows, inner) with rows reduced.
REDUCE_ARGUMENTS = _record(
    "step inner inner_chunk inner_out rows rows_chunk outer outer_chunk outer_out "
    "tiles steps part_steps part_stride divisor",
    "kept reduced",
)
BACKWARD_ARGUMENTS = _record("count", "x incoming")


class Variant(NamedTuple):
    """What is fixed when a kernel is compiled."""

    kernel: str  # "reduce" or "backward"
    source: str
    other: str  # the dtype of the result, or of the incoming gradient
    form: str


class Launch(NamedTuple):
    variant: Variant
    arguments: np.ndarray[Any, Any]
    x_offset: int = 0
    out_offset: int = 0
    dense_out_bytes: int = 0  # of a gradient, which the kernel writes from end to end

    @property
    def batches(self) -> int:
        return ceil_div(int(self.arguments["tasks"]), int(self.arguments["batch"]))

    @property
    def parts(self) -> int:
        return int(self.arguments["tasks"] // self.arguments["tiles"])

    def describe(self) -> dict[str, str]:
        step, size = int(self.arguments["step"]), ITEMSIZE[self.variant.source]
        return {
            "kernel": "cpu tiles",
            "grid": f"{int(self.arguments['tasks'])} task(s) in {self.batches} batch(es)",
            "load width": "the CPU's vectors" if step == size else f"{size} bytes, gathered",
        }


def plan_reduction(job: Reduction) -> tuple[Launch, ...]:
    whole = _reduce(job, 1)
    elements = count(job.kept) * count(job.reduced)
    tiles, steps = int(whole.arguments["tiles"]), int(whole.arguments["steps"])
    parts = min(_ENOUGH_TASKS, elements // (2 * _BATCH)) // tiles
    parts = min(parts, steps // 16, most_parts(job))
    if parts < 2:
        return (whole,)
    parts = ceil_div(steps, ceil_div(steps, parts))
    first, second = split(job, parts)
    return _reduce(first, parts), _reduce(second, 1)


def plan_gradient(job: Gradient) -> Launch:
    elements = count(job.x.axes)
    # The kernel walks two axes at a time.
    x, incoming = ((*o.axes, Axis(1, 0))[: max(2, len(o.axes))] for o in (job.x, job.incoming))
    arguments = _fill(
        BACKWARD_ARGUMENTS,
        {"x": x, "incoming": incoming},
        tasks=ceil_div(elements, LANES),
        batch=2 * _BATCH // LANES,
        count=elements,
        scale=job.scale,
    )
    variant = Variant("backward", job.x.dtype, job.incoming.dtype, job.form)
    return Launch(variant, arguments, dense_out_bytes=elements * ITEMSIZE[job.x.dtype])


def _reduce(job: Reduction, parts: int) -> Launch:
    kept, reduced = list(job.kept), list(job.reduced)
    step, inner, rows, outer = _take_run(kept, reduced)
    inner_chunk = ceil_div(inner.size, ceil_div(inner.size, LANES))
    rows_chunk = outer_chunk = 1
    if inner.size * rows.size <= _WRAP:
        rows_chunk = rows.size
        outer_chunk = min(outer.size, LANES // (inner.size * rows.size))
    elif inner.size <= _WRAP:
        rows_chunk = _WRAP // inner.size

    tiles = ceil_div(inner.size, inner_chunk) * ceil_div(outer.size, outer_chunk) * count(kept)
    steps = ceil_div(rows.size, rows_chunk) * count(reduced)
    task_elements = count(job.kept) * count(job.reduced) // (tiles * parts)
    arguments = _fill(
        REDUCE_ARGUMENTS,
        {"kept": tuple(kept), "reduced": tuple(reduced)},
        tasks=tiles * parts,
        batch=ceil_div(_BATCH, max(task_elements, 1)),
        step=step,
        inner=inner.size,
        inner_chunk=inner_chunk,
        inner_out=inner.out_stride,
        rows=rows.size,
        rows_chunk=rows_chunk,
        outer=outer.size,
        outer_chunk=outer_chunk,
        outer_out=outer.out_stride,
        tiles=tiles,
        steps=steps,
        part_steps=ceil_div(steps, parts),
        part_stride=count(job.kept) * ITEMSIZE[job.target],
        divisor=job.divisor,
        scale=job.repeats,
    )
    variant = Variant("reduce", job.source, job.target, job.form)
    return Launch(variant, arguments, job.x_offset, job.out_offset)


def _take_run(kept: list[Axis], reduced: list[Axis]) -> tuple[int, Axis, Axis, Axis]:
    """Remove the (inner, rows, outer) axes that form the best evenly spaced run."""

    def run_from(step: int) -> tuple[Axis, ...]:
        run: list[Axis] = []
        for group in (kept, reduced, kept):
            stride = step * count(run)
            fits = (a for a in group if a.stride == stride and a.size > 1 and a not in run)
            run.append(next(fits, Axis(1, 0)))
        return tuple(run)

    steps = sorted({a.stride for a in kept + reduced}, key=lambda step: (step == 0, step))
    step = max(steps, key=lambda step: min(count(run_from(step)), _SHORT_RUN))
    inner, rows, outer = run_from(step)
    for group, axis in ((kept, inner), (reduced, rows), (kept, outer)):
        if axis.size > 1:
            group.remove(axis)
    return step, inner, rows, outer


def _fill(
    record: np.dtype[Any], tables: dict[str, tuple[Axis, ...]], **scalars: float
) -> np.ndarray[Any, Any]:
    arguments = np.zeros((), record)
    for name, value in scalars.items():
        arguments[name] = value
    for name, axes in tables.items():
        arguments[f"{name}_rank"] = len(axes)
        if axes:
            arguments[name][: len(axes)] = axes
    return arguments
