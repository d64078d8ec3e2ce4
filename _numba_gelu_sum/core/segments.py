"""The jobs of a sum over segments, and the check of their offsets.

Row s of the result adds up rows offsets[s] to offsets[s + 1] of x. No plan depends on a value in
the offsets, and no value there can lead a kernel outside its operands.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from . import program
from .jobs import SEGMENTS_SHARE, Segmented, Term, Terms, count, memory_budget, merge
from .operands import ITEMSIZE, Operand, Role, View, accumulator, extent
from .program import Backend, Program


class SegmentRequest(NamedTuple):
    """What the caller asked for, named as in the operators' schemas."""

    mean: bool
    approximate: str
    check: bool = False
    empty: float = 0.0  # the result of a segment with no rows


def forward(backend: Backend, views: Mapping[str, View], request: SegmentRequest) -> Program:
    """From "x" and "offsets" to a dense "out"."""
    jobs = []
    if 0 not in views["out"].shape:
        job, alarm = _job(views, request, Term.GELU, None), Operand(Role.ALARM, "alarm", "int32")
        empty = _repeated_bits(request.empty, views["out"].dtype)
        jobs = [job._replace(operands=(*job.operands, alarm), empty=empty)]
    launch, scratch_bytes = program.build(backend, jobs, ["alarm", *views])
    offsets, offsets_at, rows = views["offsets"], [*views].index("offsets"), views["x"].shape[0]

    def run(stream: int, addresses: Sequence[int], alarm: int = 0) -> None:
        launch(stream, [alarm, *addresses])

    def run_checked(stream: int, addresses: Sequence[int]) -> None:
        if backend.sets_alarm(lambda alarm: run(stream, addresses, alarm), stream) or not jobs:
            check_offsets(_values(backend, addresses[offsets_at], offsets), rows)

    return Program(run_checked if request.check else run, scratch_bytes)


def backward(backend: Backend, views: Mapping[str, View], request: SegmentRequest) -> Program:
    """From those two and "incoming" to x's gradient, "out"."""
    jobs = [] if 0 in views["x"].shape else [_job(views, request, None, Term.SLOPE)]
    return program.build(backend, jobs, views)


def check_offsets(values: np.ndarray, rows: int) -> None:
    bad = (values < 0) | (values > rows)
    bad[1:] |= values[1:] < values[:-1]
    if bad.any():
        at = int(bad.argmax())
        after = f" after {values[at - 1]}" if 0 <= values[at] <= rows else ""
        raise ValueError(
            f"offsets must never fall, and lie within 0..{rows}, "
            f"got offsets[{at}] = {values[at]}{after}"
        )


def seam_bytes(job: Segmented) -> int:
    """The scratch for one boundary between shares of rows: a row of sums on either side."""
    return 2 * count(job.columns) * ITEMSIZE[accumulator(job.terms.dtype)]


def scratch_room(job: Segmented) -> int:
    return memory_budget(job.rows * count(job.columns) * ITEMSIZE[job.terms.dtype], SEGMENTS_SHARE)


def _job(
    views: Mapping[str, View], request: SegmentRequest, summed: Term | None, stored: Term | None
) -> Segmented:
    x, out, offsets = views["x"], views["out"], views["offsets"]
    views = {"x": x, "out": out, **views}  # in a job's order
    inner_first = sorted(range(1, len(x.shape)), key=out.strides.__getitem__)
    columns = [
        (x.shape[d], tuple([0 if view is offsets else view.strides[d] for view in views.values()]))
        for d in inner_first
    ]
    return Segmented(
        tuple([Operand(Role(name), name, view.dtype, view.phase) for name, view in views.items()]),
        Terms(summed, stored, request.approximate, x.dtype),
        merge(columns, len(views)),
        tuple([view.strides[0] for view in views.values()]),
        rows=x.shape[0],
        segments=offsets.shape[0] - 1,
        mean=request.mean,
    )


def _repeated_bits(value: float, dtype: str) -> int:
    """A 64-bit word that is filled with `value` as `dtype`."""
    with np.errstate(over="ignore"):
        element = np.array(value).astype("float32" if dtype == "bfloat16" else dtype)
    if dtype == "bfloat16":  # the upper half of a float32, rounded to nearest even
        bits = int(element.view(np.uint32))
        element = np.array((bits + 0x7FFF + (bits >> 16 & 1)) >> 16, np.uint16)
    return int.from_bytes(element.tobytes() * (8 // element.itemsize), "little", signed=True)


def _values(backend: Backend, address: int, view: View) -> np.ndarray:
    start, end = extent(view)
    memory = backend.read(address + start, end - start)
    return np.ndarray(view.shape, view.dtype, memory, -start, view.strides)
