"""The jobs of a sum over segments, and the check of their offsets.

Row s of the result adds up rows offsets[s] to offsets[s + 1] of x. No plan depends on a value in
the offsets, and no value there can lead a kernel outside its operands.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from . import program
from .jobs import OFFSETS, Segmented, Term, count, merge
from .operands import ITEMSIZE, Operand, View, accumulator, extent
from .program import Backend, Program

ALARM = "alarm"  # a word that the forward kernel sets if the offsets are bad, or a null address


class SegmentRequest(NamedTuple):
    """What the caller asked for, checked."""

    mean: bool
    form: str
    check: bool = False
    empty: float = 0.0  # the result of a segment with no rows


def forward(backend: Backend, views: Mapping[str, View], request: SegmentRequest) -> Program:
    """From "x" and "offsets" to a dense "out". A call supplies their addresses in job order."""
    jobs = []
    if 0 not in views["out"].shape:
        job = _job(views, Term("gelu", request.form, views["x"].dtype), request.mean)
        empty = _repeated_bits(request.empty, views["out"].dtype)
        jobs = [job._replace(operands=(*job.operands, Operand(ALARM, ALARM, "int32")), empty=empty)]
    launch, scratch_bytes = program.build(backend, jobs, [*views, ALARM])
    arrays, offsets, rows = len(views), views["offsets"], views["x"].shape[0]

    def run(stream: int, addresses: Sequence[int], alarm: int = 0) -> None:
        launch(stream, [*addresses[:arrays], alarm, *addresses[arrays:]])

    def run_checked(stream: int, addresses: Sequence[int]) -> None:
        if backend.sets_alarm(lambda alarm: run(stream, addresses, alarm), stream) or not jobs:
            check_offsets(_values(backend, addresses[OFFSETS], offsets), rows)

    return Program(run_checked if request.check else run, scratch_bytes)


def backward(backend: Backend, views: Mapping[str, View], request: SegmentRequest) -> Program:
    """From those two and "incoming" to x's gradient, "out"."""
    term = Term("slope", request.form, views["x"].dtype)
    jobs = [] if 0 in views["x"].shape else [_job(views, term, request.mean)]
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
    return 2 * count(job.columns) * ITEMSIZE[accumulator(job.term.dtype)]


def scratch_room(job: Segmented) -> int:
    """What the memory promise allows, with room for an allocator's rounding."""
    return max(6 << 20, job.rows * count(job.columns) * ITEMSIZE[job.term.dtype] // 125)


def _job(views: Mapping[str, View], term: Term, mean: bool) -> Segmented:
    x, out, offsets = views["x"], views["out"], views["offsets"]
    inner_first = sorted(range(1, len(x.shape)), key=out.strides.__getitem__)
    columns = [
        (x.shape[d], tuple([0 if view is offsets else view.strides[d] for view in views.values()]))
        for d in inner_first
    ]
    return Segmented(
        tuple([Operand(role, view.array, view.dtype, view.phase) for role, view in views.items()]),
        term,
        merge(columns, len(views)),
        tuple([view.strides[0] for view in views.values()]),
        rows=x.shape[0],
        segments=offsets.shape[0] - 1,
        mean=mean,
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
