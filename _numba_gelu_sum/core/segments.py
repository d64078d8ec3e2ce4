"""The jobs of a sum over segments or over a graph's edges, and the check of the offsets.

Each *edge* is a term: a row of the weight, of the bias and, unless it has a *source*, of x. Row s
of the result adds up the edges from offsets[s] to offsets[s + 1], or those an *order* lists there.
No plan depends on a value in any of these, and no value can lead a kernel outside its operands.

    the result, and a mean's totals     a sum for each segment
    x's gradient, with a source         a sum for each row of x, in the order that groups the source
    that of an input that edges share   one sum of them all
    any other gradient                  a result for each edge, which may add up some columns
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from . import program
from .jobs import (
    OUT,
    SEGMENTS_SHARE,
    Job,
    Segmented,
    Term,
    Terms,
    X,
    bare_sum,
    count,
    memory_budget,
    merge,
)
from .operands import ITEMSIZE, Operand, Role, View, accumulator, broadcast, extent, working_dtype
from .program import MOST_CHECKERS, Backend, Program
from .scratch import Roles, Scratch
from .symbolic import minimum

# Through which of these a job reads each operand's rows. Without it, a row is the edge's own.
THROUGH = {Role.X: Role.SOURCE} | dict.fromkeys(
    (Role.INCOMING, Role.TOTAL, Role.CENTRE), Role.INDEX
)
_VERDICTS = Operand(Role.VERDICTS, Role.VERDICTS, "int8")
_CHECKER_SEGMENTS = 512  # that are worth one more checker


class SegmentRequest(NamedTuple):
    """What the caller asked for, named as in the operators' schemas."""

    mean: bool
    approximate: str
    check: bool = False
    empty: float = 0.0  # the result of a segment with no rows, or with no weight


def forward(backend: Backend, views: Mapping[str, View], request: SegmentRequest) -> Program:
    """From "x", "offsets" and any others to a dense "out"."""
    jobs = [] if 0 in views["out"].shape else _Pass(views, request).forward()
    checkers = minimum(1 + views["offsets"].shape[0] // _CHECKER_SEGMENTS, MOST_CHECKERS)
    if request.check and jobs:
        jobs[0] = jobs[0]._replace(checkers=checkers)
    _, commands, scratch_bytes = program.build(backend, jobs, [Role.VERDICTS, *views])
    if not request.check:
        return Program(_run, (backend, commands), scratch_bytes)
    offsets = [*views].index("offsets"), views["offsets"], views["x"].shape[0]
    return Program(_run_checked, (backend, commands, checkers, *offsets), scratch_bytes)


def backward(
    backend: Backend, views: Mapping[str, View], request: SegmentRequest, of: Sequence[str]
) -> Program:
    """From those and "incoming" to the gradients `of` one or two inputs: "out" and "stored"."""
    outs = {name: views[view] for name, view in zip(of, ("out", "stored"), strict=False)}
    jobs = _Pass(views, request).backward(outs, backend)
    _, commands, scratch_bytes = program.build(backend, jobs, [Role.VERDICTS, *views])
    return Program(_run, (backend, commands), scratch_bytes)


def _run(planned: tuple[Backend, Any], stream: int, addresses: Sequence[int]) -> None:
    backend, commands = planned
    backend.run(commands, stream, [0, *addresses])


def _run_checked(planned: tuple[Any, ...], stream: int, addresses: Sequence[int]) -> None:
    backend, commands, checkers, offsets_at, offsets, rows = planned
    if not commands or backend.start_check(commands, checkers, stream, addresses)():
        check_offsets(_values(backend, addresses[offsets_at], offsets), rows)


class _Pass:
    def __init__(self, views: Mapping[str, View], request: SegmentRequest) -> None:
        self.views, self.request, self.x = views, request, views["x"]
        self.shape = views.get("index", self.x).shape[0], *self.x.shape[1:]  # of the terms
        self.dtype = working_dtype(self.x, views.values())
        self.segments, self.scratch = views["offsets"].shape[0] - 1, Scratch(self.x, self.dtype)
        self.weighted_mean = request.mean and "weight" in views
        self.inputs = {Role.X: self.x} | {
            role: broadcast(views[role], len(self.shape))
            for role in (Role.WEIGHT, Role.BIAS)
            if role in views
        }
        self.source = self._given(source="source")
        self.by_segment = self._given(groups="offsets", order="order")
        if self.shape[0] and not self.x.shape[0]:
            raise ValueError("source must name rows of x, which has none")

    def forward(self) -> list[Segmented]:
        if not self.weighted_mean:
            return [self._result(self.views["out"], {}, self.request.empty)]
        add_weights, totals = self._totals()
        with np.errstate(over="ignore"):  # the kernel holds it as it does a sum
            empty = float(np.array(self.request.empty).astype(self.scratch.dtype))
        return [add_weights, self._result(self.views["out"], {Role.DIVISOR: totals}, empty)]

    def backward(self, outs: Mapping[str, View], backend: Backend) -> list[Job]:
        if 0 in self.shape or not self.segments:
            return [self._zeros(out) for out in outs.values() if 0 not in out.shape]
        outs = {name: broadcast(out, len(self.shape)) for name, out in outs.items()}
        first: list[Job] = []
        roles = self.inputs | {Role.INCOMING: self.views["incoming"]}
        if self.weighted_mean:
            add_weights, totals = self._totals()
            first, roles[Role.TOTAL] = [add_weights], totals
            if "weight" in outs:  # the mean is computed again, since the result itself was rounded
                roles[Role.CENTRE] = self.scratch.take(self.views["incoming"].shape)
                first.append(self._result(roles[Role.CENTRE], {Role.DIVISOR: totals}, 0.0))
        # A gradient that has a slope for every term can be stored while the other is added up.
        slopes = "bias" if self.source else "x"
        if len(outs) == 2 and slopes in outs and outs[slopes].shape == self.shape:
            (name,) = outs.keys() - {slopes}
            both, after = self._gradient(name, outs[name], roles | {Role.STORED: outs[slopes]})
            if both.terms.summed and backend.fuses(both):
                return [*first, both, *after]
        for name, out in outs.items():
            job, after = self._gradient(name, out, roles)
            first += [job, *after]
        return first

    def _result(self, out: View, divisor: Roles, empty: float) -> Segmented:
        roles = self.inputs | self.source | self.by_segment | divisor
        job = self._job(out, roles, self._terms(Term.GELU, None), self.segments)
        return job._replace(mean=self.request.mean and not divisor, empty=empty)

    def _totals(self) -> tuple[Segmented, View]:
        """Columns that have the same weights share a total."""
        weight = self.inputs[Role.WEIGHT]
        columns = [size if weight.strides[d] else 1 for d, size in enumerate(weight.shape)][1:]
        totals = self.scratch.take((self.segments, *columns))
        roles = {Role.X: weight._replace(shape=(self.shape[0], *columns))} | self.by_segment
        return self._job(totals, roles, bare_sum(self.dtype), self.segments), totals

    def _gradient(self, name: str, out: View, roles: Roles) -> tuple[Segmented, list[Job]]:
        """Its job, and any that must follow."""
        term = Term.WEIGHT_SLOPE if name == "weight" else Term.SLOPE
        terms = self._terms(term, Term.SLOPE if Role.STORED in roles else None)
        roles = {role: roles[role] for role in roles if role != Role.CENTRE or name == "weight"}
        roles |= self.source | self._given(index="index")
        spread = self.request.mean and not self.weighted_mean
        if spread or Role.INDEX not in roles:
            roles |= self._given(offsets="offsets")

        after: list[Job] = []
        if name == "x" and self.source:
            by_source = self._given(groups="source_offsets", order="source_order")
            if not by_source:
                raise ValueError("source_offsets must be given for the gradient of x")
            job = self._job(out, roles | by_source, terms, out.shape[0])
        elif out.shape[0] == self.shape[0]:
            alone = out.shape == self.shape
            job = self._job(out, roles, self._terms(None, term) if alone else terms, 0)
        else:
            if out.shape[1:] != self.shape[1:]:
                row = self.scratch.take((1, *self.shape[1:]))
                out, after = row, [self.scratch.add_up(row, out)]
            job = self._job(out, roles, terms, 1)
        return job._replace(spread=spread), after

    def _job(self, out: View, roles: Roles, terms: Terms, sums: int) -> Segmented:
        x, roles = roles[Role.X], {Role.X: roles[Role.X], Role.OUT: out} | roles
        rank = len(x.shape)
        strides = [(*view.strides, *[0] * (rank - len(view.shape))) for view in roles.values()]
        steps, *others = zip(*strides, strict=True)
        axes = [axis for axis in zip(x.shape[1:], others, strict=True) if axis[0] != 1]
        columns = merge(sorted(axes, key=_folded_then_as_out), len(roles))
        operands = [Operand(r, v.array, v.dtype, v.phase, v.offset) for r, v in roles.items()]
        return Segmented(
            (*operands, _VERDICTS) if sums else (*operands,),
            *(terms, columns, steps, self.shape[0], sums),
            fold=count([axis for axis in columns if not axis.strides[OUT]]),
            sources=self.x.shape[0],
            segments=self.segments,
            mean=False,
            spread=False,
        )

    def _zeros(self, out: View) -> Job:
        """As a sum of no terms."""
        nothing = self.x._replace(shape=(0, *out.shape), strides=(0,) * (1 + len(out.shape)))
        return self.scratch.add_up(nothing, broadcast(out, len(nothing.shape)))

    def _terms(self, summed: Term | None, stored: Term | None) -> Terms:
        return Terms(summed, stored, self.request.approximate, self.dtype)

    def _given(self, **names: str) -> Roles:
        return {Role(role): self.views[name] for role, name in names.items() if name in self.views}


def _folded_then_as_out(axis: tuple[int, tuple[int, ...]]) -> tuple[int, ...]:
    return axis[1][OUT], abs(axis[1][X])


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
    if values[0] != 0 or values[-1] != rows:
        raise ValueError(
            f"offsets must start at 0 and end at len(x), {rows}, got {values[0]} and {values[-1]}. "
            "From a PyTorch Geometric batch pass its ptr, or give its batch vector to "
            "gelu_scatter_sum. To leave rows out, slice x or pass check=False"
        )


def seam_bytes(job: Segmented) -> int:
    """The scratch for one boundary between shares of rows: a row of sums on either side."""
    return 2 * count(job.columns) * ITEMSIZE[accumulator(job.terms.dtype)]


def scratch_room(job: Segmented) -> int:
    itemsize = min(ITEMSIZE[job.terms.dtype], ITEMSIZE[job.operands[X].dtype])
    return memory_budget(job.rows * count(job.columns) * itemsize, SEGMENTS_SHARE)


def empty_bits(job: Segmented) -> int:
    """A 64-bit word that is filled with the result of no rows."""
    value, dtype = job.empty, job.operands[OUT].dtype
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
