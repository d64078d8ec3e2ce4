"""`gelu_segment_sum` and `gelu_segment_mean`, which also serve jagged tensors and `graphs`.

An *edge* is one row of terms. It has its own row of the weight and of the bias, and also of x,
unless a *source* says which row of x it reads. Row s of the result adds up the edges from
offsets[s] to offsets[s + 1], or those that an *order* lists at these positions. No plan depends on
the values of offsets or indices, and no value can lead a kernel outside its operands.

    the result, or a mean's weight sums       a sum for each segment
    x's gradient, with a source               a sum for each row of x, with edges sorted by source
    the gradient of an input all edges share  one sum over all edges
    any other gradient                        a result for each edge, which may add up some columns
"""

import math
from collections.abc import Container, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..core import program
from ..core.jobs import OUT, Job, Segmented, Term, Terms, X, bare_sum, count, merge
from ..core.layout import Operand, Role, Shape, View, broadcast, extent, working_dtype
from ..core.program import MAX_CHECKERS, Backend, Program, Roles, Scratch
from ..core.symbolic import minimum
from ..frontend import torch_internals, unfused
from ..frontend.checks import (
    INDEX,
    REAL,
    Accepted,
    as_text,
    check_broadcasts,
    check_edges,
    checked_approximate,
    checked_axes,
    exports_dtype_as_text,
    flag,
    may_hold,
    same_shape,
)
from ..frontend.dispatch import eager, traced
from ..frontend.library import define
from ..frontend.operation import Call, Operation, Tensors, as_returned
from ..frontend.tensors import has_kernels
from ..frontend.torch_internals import is_jit_tracing
from ..frontend.unfused import BLOCK
from .indices import order_and_offsets

_INDICES = "index", "order", "source", "source_order", "source_offsets"  # parts of `Grouping`s
_OPTIONAL = *_INDICES, "weight", "bias"
_STATUS = Operand(Role.STATUS, Role.STATUS, "int8")
_SEGMENTS_PER_CHECKER = 512  # The check of the offsets is shared among parallel *checkers*.


class SegmentOptions(NamedTuple):
    """What the caller asked for, named as in the operators' schemas."""

    mean: bool
    approximate: str
    check: bool = False
    empty: float = 0.0  # the result of a segment with no rows, or with no weight


# ---- The call and its checks ----


def reduce_segments(
    arrays: dict[str, Any],
    weight: Any,
    bias: Any,
    mean: bool,
    approximate: Any,
    check: Any,
    empty: float,
    dtype: Any,
) -> Any:
    """Build the cache key and dispatch. `arrays` holds x, the offsets and any indices."""
    check = check if type(check) is bool else flag(check, "check")
    if weight is not None:
        arrays["weight"] = weight
    if bias is not None:
        arrays["bias"] = bias
    cache_key = SEGMENTS, dtype, (*arrays,), mean, approximate, check, empty
    return (traced if is_dynamo_compiling() else eager)(cache_key, (*arrays.values(),))


def over_ragged_axis(dense: Call, arrays: Tensors) -> Tensor:
    """Run a `gelu_sum` or `gelu_mean` call on a jagged x as a sum over segments."""
    x: Any = arrays["x"]
    (_, dim, keepdim, approximate, empty), mean = dense.options, dense.options.mean
    if len(arrays) > 1:
        raise TypeError("x must be dense to go with out, weight or bias, got a jagged tensor")
    if x.lengths() is not None:
        raise TypeError(
            "x must have no gaps, got a jagged tensor with some, as torch.nested.narrow makes: "
            "pass the padded tensor itself, with a mask as its weight"
        )
    ragged = torch_internals.ragged_axis(x)
    if checked_axes(dim, x.dim()) != (ragged,):
        raise TypeError(f"x is jagged, so dim must be its ragged axis, {ragged}, got {dim!r}")
    rows, empty = x.values().movedim(ragged - 1, 0), empty if mean else 0.0
    arrays = {"x": rows, "offsets": x.offsets()}
    result = reduce_segments(arrays, None, None, mean, approximate, False, empty, dense.dtype)
    return result.unsqueeze(ragged) if keepdim else result


def check_rows(x: Sequence[int]) -> None:
    if len(x) == 0:
        raise ValueError("x must have an axis of rows, got a 0-d array")


def _check(shapes: Mapping[str, Shape], options: SegmentOptions) -> tuple[SegmentOptions, Shape]:
    x, offsets, (mean, approximate, check, empty) = shapes["x"], shapes["offsets"], options
    check_rows(x)
    if len(offsets) != 1 or not may_hold(offsets[0] != 0):
        raise ValueError(f"offsets must be 1-d, with at least one entry, got {tuple(offsets)}")
    indices = tuple([name for name in _INDICES if name in shapes])
    if indices not in ((), _INDICES[:2], _INDICES[:3], _INDICES) or (indices and check):
        raise ValueError(f"indices must be those of groupings, and unchecked, got {indices}")
    edges = math.prod(shapes["index"]) if indices else x[0]
    for name in indices[:4]:
        check_edges(shapes[name], edges, name)
    if len(indices) == 2:
        check_edges(x[:1], edges, "x")
    if indices == _INDICES and not same_shape(shapes["source_offsets"], (x[0] + 1,)):
        size = math.prod(shapes["source_offsets"]) - 1
        raise ValueError(f"source must be grouped with x's length, {x[0]}, as its size, got {size}")
    for name in ("weight", "bias"):
        if name in shapes:
            whose = "the messages'" if "source" in shapes else "x's"
            check_broadcasts(shapes[name], (edges, *x[1:]), name, whose)
    approximate = checked_approximate(approximate)
    return SegmentOptions(mean, approximate, check, empty), (offsets[0] - 1, *x[1:])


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


# ---- The jobs that the kernels run ----


def _program(backend: Backend, views: Mapping[str, View], call: Call) -> Program:
    if call.wrt:
        return backward_program(backend, views, call.options, call.wrt)
    return forward_program(backend, views, call.options)


def forward_program(
    backend: Backend, views: Mapping[str, View], options: SegmentOptions
) -> Program:
    """Computes a dense "out" from "x", "offsets" and any optional arrays."""
    jobs = [] if 0 in views["out"].shape else _JobBuilder(views, options).forward()
    checkers = minimum(1 + views["offsets"].shape[0] // _SEGMENTS_PER_CHECKER, MAX_CHECKERS)
    if options.check and jobs:
        jobs[0] = jobs[0]._replace(checkers=checkers)
    _, commands, scratch_bytes = program.build(backend, jobs, [Role.STATUS, *views])
    if not options.check:
        return Program(_run, (backend, commands), scratch_bytes)
    offsets = [*views].index("offsets"), views["offsets"], views["x"].shape[0]
    return Program(_run_checked, (backend, commands, checkers, *offsets), scratch_bytes)


def backward_program(
    backend: Backend, views: Mapping[str, View], options: SegmentOptions, wrt: Sequence[str]
) -> Program:
    """Writes the gradient of the first input in `wrt` to "out", and of any second to "stored"."""
    outs = {name: views[view] for name, view in zip(wrt, ("out", "stored"), strict=False)}
    jobs = _JobBuilder(views, options).backward(outs, backend)
    _, commands, scratch_bytes = program.build(backend, jobs, [Role.STATUS, *views])
    return Program(_run, (backend, commands), scratch_bytes)


def _run(planned: tuple[Backend, Any], stream: int, addresses: Sequence[int]) -> None:
    backend, commands = planned
    backend.run(commands, stream, [0, *addresses])  # Without a check, the status has no address.


def _run_checked(planned: tuple[Any, ...], stream: int, addresses: Sequence[int]) -> None:
    """The host reads the offsets only to name a fault, or if there is no kernel to check them."""
    backend, commands, checkers, offsets_at, offsets, rows = planned
    if not commands or backend.start_check(commands, checkers, stream, addresses)():
        check_offsets(_read_offsets(backend, addresses[offsets_at], offsets), rows)


def _read_offsets(backend: Backend, address: int, view: View) -> np.ndarray:
    start, end = extent(view)
    memory = backend.read(address + start, end - start)
    return np.ndarray(view.shape, view.dtype, memory, -start, view.strides)


class _JobBuilder:
    """Forms the jobs of one forward or backward pass."""

    def __init__(self, views: Mapping[str, View], options: SegmentOptions) -> None:
        self.views, self.options, self.x = views, options, views["x"]
        self.shape = views.get("index", self.x).shape[0], *self.x.shape[1:]  # the terms' shape
        self.dtype = working_dtype(self.x, views.values())
        self.segments, self.scratch = views["offsets"].shape[0] - 1, Scratch(self.x, self.dtype)
        self.weighted_mean = options.mean and "weight" in views
        self.inputs = {Role.X: self.x} | {
            role: broadcast(views[role], len(self.shape))
            for role in (Role.WEIGHT, Role.BIAS)
            if role in views
        }
        self.source = self._given(source="source")
        self.by_segment = self._given(sum_offsets="offsets", order="order")
        if self.shape[0] and not self.x.shape[0]:
            raise ValueError("source must name rows of x, which has none")

    def forward(self) -> list[Segmented]:
        if not self.weighted_mean:
            return [self._result(self.views["out"], {}, self.options.empty)]
        sum_weights, weight_sums = self._weight_sums()
        with np.errstate(over="ignore"):  # The kernel holds `empty` in the dtype of its sums.
            empty = float(np.array(self.options.empty).astype(self.scratch.dtype))
        return [sum_weights, self._result(self.views["out"], {Role.DIVISOR: weight_sums}, empty)]

    def backward(self, outs: Mapping[str, View], backend: Backend) -> list[Job]:
        if 0 in self.shape or not self.segments:
            return [self._zeros(out) for out in outs.values() if 0 not in out.shape]
        outs = {name: broadcast(out, len(self.shape)) for name, out in outs.items()}
        jobs: list[Job] = []
        roles = self.inputs | {Role.GRAD_OUTPUT: self.views["grad_output"]}
        if self.weighted_mean:
            sum_weights, weight_sums = self._weight_sums()
            jobs, roles[Role.WEIGHT_SUM] = [sum_weights], weight_sums
            if "weight" in outs:  # The mean is computed again: the forward result was rounded.
                roles[Role.MEAN] = self.scratch.take(self.views["grad_output"].shape)
                jobs.append(self._result(roles[Role.MEAN], {Role.DIVISOR: weight_sums}, 0.0))
        # A gradient with an element for every term can be stored by the job that sums the other.
        stored = "bias" if self.source else "x"
        if len(outs) == 2 and stored in outs and outs[stored].shape == self.shape:
            (name,) = outs.keys() - {stored}
            both, after = self._gradient(name, outs[name], roles | {Role.STORED: outs[stored]})
            if both.terms.summed and backend.fuses(both):
                return [*jobs, both, *after]
        for name, out in outs.items():
            job, after = self._gradient(name, out, roles)
            jobs += [job, *after]
        return jobs

    def _result(self, out: View, divisor: Roles, empty: float) -> Segmented:
        roles = self.inputs | self.source | self.by_segment | divisor
        job = self._job(out, roles, self._terms(Term.GELU, None), self.segments)
        return job._replace(mean=self.options.mean and not divisor, empty=empty)

    def _weight_sums(self) -> tuple[Segmented, View]:
        """The job that sums each segment's weights, and its out. Broadcast columns share a sum."""
        weight = self.inputs[Role.WEIGHT]
        columns = [size if weight.strides[d] else 1 for d, size in enumerate(weight.shape)][1:]
        out = self.scratch.take((self.segments, *columns))
        roles = {Role.X: weight._replace(shape=(self.shape[0], *columns))} | self.by_segment
        return self._job(out, roles, bare_sum(self.dtype), self.segments), out

    def _gradient(self, name: str, out: View, roles: Roles) -> tuple[Segmented, list[Job]]:
        """The job for the gradient of the input `name`, and any jobs that must follow it."""
        term = Term.WEIGHT_GRAD if name == "weight" else Term.X_GRAD
        terms = self._terms(term, Term.X_GRAD if Role.STORED in roles else None)
        roles = {role: roles[role] for role in roles if role != Role.MEAN or name == "weight"}
        roles |= self.source | self._given(index="index")
        divides_terms = self.options.mean and not self.weighted_mean
        if divides_terms or Role.INDEX not in roles:
            roles |= self._given(offsets="offsets")

        after: list[Job] = []
        if name == "x" and self.source:
            by_source = self._given(sum_offsets="source_offsets", order="source_order")
            if not by_source:
                raise ValueError("source_offsets must be given for the gradient of x")
            job = self._job(out, roles | by_source, terms, out.shape[0])
        elif out.shape[0] == self.shape[0]:
            needs_no_sum = out.shape == self.shape
            job = self._job(out, roles, self._terms(None, term) if needs_no_sum else terms, 0)
        else:
            if out.shape[1:] != self.shape[1:]:
                row = self.scratch.take((1, *self.shape[1:]))
                out, after = row, [self.scratch.add_up(row, out)]
            job = self._job(out, roles, terms, 1)
        return job._replace(divides_terms=divides_terms), after

    def _job(self, out: View, roles: Roles, terms: Terms, sums: int) -> Segmented:
        """A job that cuts the edges into `sums` runs. With 0, it gives a result for each edge."""
        x, roles = roles[Role.X], {Role.X: roles[Role.X], Role.OUT: out} | roles
        rank = len(x.shape)
        strides = [(*view.strides, *[0] * (rank - len(view.shape))) for view in roles.values()]
        row_strides, *others = zip(*strides, strict=True)
        axes = [axis for axis in zip(x.shape[1:], others, strict=True) if axis[0] != 1]
        columns = merge(sorted(axes, key=_column_order), len(roles))
        operands = [
            Operand(r, v.array, v.dtype, v.misalignment, v.offset) for r, v in roles.items()
        ]
        return Segmented(
            (*operands, _STATUS) if sums else (*operands,),
            *(terms, columns, row_strides, self.shape[0], sums),
            summed_columns=count([axis for axis in columns if not axis.strides[OUT]]),
            sources=self.x.shape[0],
            segments=self.segments,
            mean=False,
            divides_terms=False,
        )

    def _zeros(self, out: View) -> Job:
        """A job that fills `out` with zeros, as a sum of no terms."""
        nothing = self.x._replace(shape=(0, *out.shape), strides=(0,) * (1 + len(out.shape)))
        return self.scratch.add_up(nothing, broadcast(out, len(nothing.shape)))

    def _terms(self, summed: Term | None, stored: Term | None) -> Terms:
        return Terms(summed, stored, self.options.approximate, self.dtype)

    def _given(self, **names: str) -> Roles:
        """Those of the named views that the call has, each under the role of its keyword."""
        return {Role(role): self.views[name] for role, name in names.items() if name in self.views}


def _column_order(axis: tuple[int, tuple[int, ...]]) -> tuple[int, ...]:
    """Summed axes, where out's stride is 0, go first. The rest follow in out's memory order."""
    return axis[1][OUT], abs(axis[1][X])


# ---- Calls through the operators, and the rule for vmap ----


def _for_gradient_of_x(tensors: Tensors) -> Tensors:
    """Add the edges sorted by source, unless a `Grouping` has supplied them."""
    if "source" not in tensors or "source_order" in tensors:
        return tensors
    order, offsets = order_and_offsets(tensors["source"], tensors["x"].shape[0])
    return {**tensors, "source_order": order, "source_offsets": offsets}


def _through_operator(tensors: Tensors, call: Call) -> Any:
    (mean, approximate, check, empty), wrt = call.options, call.wrt
    shared = tensors["x"], tensors["offsets"], mean, approximate
    others = [*map(tensors.get, _OPTIONAL)]
    if any([tensor is not None for tensor in others]):
        if not wrt:
            return gelu_edge_reduce(*shared, *others, check, *as_text(empty, call.dtype))
        operator = edge_backward if len(wrt) == 1 else edge_backward_pair
        return operator(tensors["grad_output"], *shared, *others, wrt[0])
    if wrt:
        return gelu_segment_reduce_backward(tensors["grad_output"], *shared)
    if -math.inf < empty < math.inf and call.dtype is not None and not exports_dtype_as_text():
        return gelu_segment_reduce(*shared, check, empty, call.dtype)
    return with_text(*shared, check, *as_text(empty, call.dtype))


def _batched(tensors: Tensors, call: Call, varying: Container[str]) -> tuple[Any, int]:
    """vmap's batch is one more axis of columns. If the indices vary, each sample runs alone."""
    indices, x = [name for name in ("offsets", *_INDICES) if name in tensors], tensors["x"]
    if len(x) and any(name in varying for name in indices):
        samples = [{name: tensor[k] for name, tensor in tensors.items()} for k in range(len(x))]
        per_sample = [_through_operator(sample, call) for sample in samples]
        stacks = zip(*per_sample, strict=True) if len(call.wrt) > 1 else [per_sample]
        return as_returned([torch.stack([*stack]) for stack in stacks]), 0
    if not len(x):  # An empty batch has no offsets to check, and zeros stand in for them.
        call = call._replace(options=call.options._replace(check=False))
    columns = {}
    for name, tensor in tensors.items():
        if name in indices:
            columns[name] = tensor[0] if len(x) else tensor.new_zeros(tensor.shape[1])
        else:
            columns[name] = unfused.with_rank(tensor, x.dim(), at=1).movedim(0, 1)
    results = _through_operator(columns, call)
    if not call.wrt:
        return results, 1
    named = zip(call.wrt, results if len(call.wrt) > 1 else [results], strict=True)
    return as_returned([grad.movedim(1, 0).reshape(tensors[n].shape) for n, grad in named]), 0


# ---- The same mathematics in PyTorch ----
# An edge's *group* is its segment plus 1. The first and last groups take edges outside any segment.


def _unfused(tensors: Tensors, options: SegmentOptions, accurate: bool) -> Tensor:
    x = tensors["x"]
    if options.check and not has_kernels(x):
        check_offsets(tensors["offsets"].cpu().numpy(), x.shape[0])
    elif options.check and not accurate:  # A lowered program must check the offsets itself.
        tensors = {**tensors, "offsets": _checked_by_lookup(tensors["offsets"], x.shape[0])}
    groups, z, weight = _edges(tensors, accurate)
    terms = unfused.gelu_for(x, accurate)(z, options.approximate)
    sums = _add_up(tensors, groups, terms if weight is None else terms * weight, accurate)
    if not options.mean:
        return sums
    return unfused.quotient(sums, _divisors(tensors, groups, z, weight, accurate), options.empty)


def _unfused_gradient(tensors: Tensors, options: SegmentOptions, wrt: str) -> Tensor:
    groups, z, weight = _edges(tensors, True)

    def of_each_edge(rows: Tensor) -> Tensor:
        return F.pad(rows.to(z.dtype), (0, 0) * (z.dim() - 1) + (1, 1))[groups]

    grad_output, divisor = of_each_edge(tensors["grad_output"]), z.new_ones(())
    if options.mean:
        divisor = of_each_edge(_divisors(tensors, groups, z, weight, True))
    mean_value = None
    if options.mean and wrt == "weight":
        mean_value = of_each_edge(_unfused(tensors, options._replace(check=False, empty=0.0), True))
    elif options.mean and weight is None:
        divisor = divisor.clamp(min=1)
    terms = unfused.gradient_terms(
        z, weight, grad_output, divisor, mean_value, options.approximate, wrt
    )
    if wrt == "x" and "source" in tensors:
        return _add_at(tensors["source"].long(), terms.double(), tensors["x"].shape[0])
    return unfused.summed_to(tensors[wrt], terms)


def _checked_by_lookup(offsets: Tensor, rows: int) -> Tensor:
    """Return the offsets through a lookup that fails if they are bad. ONNX has no assertion."""
    faults = (offsets[1:] < offsets[:-1]).sum() + (offsets[0] != 0) + (offsets[-1] != rows)
    return unfused.in_range(torch.where(faults > 0, -1, offsets), rows + 1)


def _edges(tensors: Tensors, accurate: bool) -> tuple[Tensor, Tensor, Tensor | None]:
    """Each edge's group, x + bias, and weight. The last two are 0 outside the segments."""
    x, offsets, weight = tensors["x"], tensors["offsets"], tensors.get("weight")
    wide = unfused.working_dtype(tensors)
    if "source" in tensors:  # A gather's gradient is a sum, so it needs float64 to be accurate.
        x = x.to(torch.float64 if accurate else wide)[tensors["source"].long()].to(wide)
    z = unfused.biased({**tensors, "x": x})
    weight = None if weight is None else unfused.with_rank(weight, z.dim())
    if "index" in tensors:
        groups = tensors["index"].long() + 1
    else:
        starts = offsets.long().clamp(0, x.shape[0])  # ONNX has no `searchsorted`, so we count.
        counts = starts.new_zeros(x.shape[0] + 1).scatter_add(0, starts, torch.ones_like(starts))
        groups = counts.cumsum(0)[:-1]
        inside = _as_rows((groups > 0) & (groups < offsets.shape[0]), x)
        z = torch.where(inside, z, 0)
        weight = None if weight is None else torch.where(inside, weight, torch.zeros_like(weight))
    return groups, unfused.without_masked(z, weight), None if weight is None else weight.to(wide)


def _divisors(
    tensors: Tensors, groups: Tensor, z: Tensor, weight: Tensor | None, accurate: bool
) -> Tensor:
    if weight is None:
        return _as_rows(tensors["offsets"][1:] - tensors["offsets"][:-1], z)
    return _add_up(tensors, groups, weight.expand(z.shape[0], *weight.shape[1:]), accurate)


def _add_up(tensors: Tensors, groups: Tensor, terms: Tensor, accurate: bool) -> Tensor:
    length = tensors["offsets"].shape[0] + 1
    if not accurate:
        return _scatter_add(groups, terms, length)[1:-1]
    if terms.dtype == torch.float64:
        if "order" in tensors:
            groups, terms = groups[tensors["order"]], terms[tensors["order"]]
        groups, terms = _in_blocks(groups, terms, length)
    return _add_at(groups, terms.double(), length)[1:-1]


def _scatter_add(groups: Tensor, terms: Tensor, length: int) -> Tensor:
    sums, rows = terms.new_zeros((length, *terms.shape[1:])), _as_rows(groups, terms)
    if not is_jit_tracing():
        return sums.scatter_add(0, rows.expand_as(terms), terms)
    # Before opset 16, ONNX's older exporter makes `scatter_add` overwrite, whereas it refuses
    # `scatter_reduce`. So we use the latter, and flatten, since it declares that result to be 1-d.
    columns = torch.arange(sums[0].numel(), device=terms.device)
    positions = groups[:, None] * columns.shape[0] + columns
    flat = sums.flatten().scatter_reduce(0, positions.flatten(), terms.flatten(), "sum")
    return flat.view(sums.shape)


def _in_blocks(groups: Tensor, terms: Tensor, group_count: int) -> tuple[Tensor, Tensor]:
    """Add up neighbours until each group has few terms left, since a long sum would drift."""
    longest = terms.shape[0]
    while longest > BLOCK:
        blocks = torch.arange(terms.shape[0], device=terms.device) // BLOCK + groups
        length, longest = terms.shape[0] // BLOCK + group_count, longest // BLOCK + 2
        terms = _add_at(blocks, terms, length)
        # An empty block joins the group before it, so that the groups stay sorted.
        groups = groups.new_zeros(length).scatter(0, blocks, groups).cummax(0).values
    return groups, terms


def _add_at(positions: Tensor, terms: Tensor, length: int) -> Tensor:
    """Unlike `index_add`, this adds in the same order every time."""
    sums = terms.new_zeros((length, *terms.shape[1:]))
    return sums.index_put((positions,), terms, accumulate=True)


def _as_rows(values: Tensor, like: Tensor) -> Tensor:
    return values[(..., *[None] * (like.dim() - 1))]


# ---- The operation, and its operators ----


SEGMENTS = Operation(
    options=SegmentOptions,
    dtypes={"offsets": INDEX, "weight": REAL}
    | dict.fromkeys(_INDICES, Accepted(frozenset(["int32"]), "int32")),
    check=_check,
    program=_program,
    through_operator=_through_operator,
    unfused=_unfused,
    unfused_gradient=_unfused_gradient,
    for_gradient_of_x=_for_gradient_of_x,
    keeps_order=lambda names, name: name != "x" or "source" not in names,
    batched=_batched,
)
_SHARED = "Tensor x, Tensor offsets, bool mean, str approximate"
_FORWARD = f"{_SHARED}, bool check, float empty, ScalarType dtype"
_WITH_TEXT = f"{_SHARED}, bool check, str empty, str dtype"
gelu_segment_reduce = define(SEGMENTS, "gelu_segment_reduce", _FORWARD)
with_text = define(SEGMENTS, "gelu_segment_reduce.text", _WITH_TEXT)
gelu_segment_reduce_backward = define(
    SEGMENTS, "gelu_segment_reduce_backward", f"Tensor incoming, {_SHARED}"
)
_EDGES = ", ".join([_SHARED, *(f"Tensor? {name}" for name in _OPTIONAL)])
_EDGE_BACKWARD = f"Tensor incoming, {_EDGES}, str of"
gelu_edge_reduce = define(
    SEGMENTS, "gelu_edge_reduce", f"{_EDGES}, bool check, str empty, str dtype"
)
edge_backward = define(SEGMENTS, "gelu_edge_reduce_backward", _EDGE_BACKWARD)
edge_backward_pair = define(SEGMENTS, "gelu_edge_reduce_backward_pair", _EDGE_BACKWARD, 2)
