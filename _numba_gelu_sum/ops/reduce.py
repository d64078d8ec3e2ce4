"""`gelu_sum` and `gelu_mean`: sums over whole axes, with an optional weight and bias.

The result sums GELU over the reduced axes. An input's gradient sums a derivative over the axes
along which that input is broadcast, so x's gradient needs no sum. A weighted mean divides by its
*weight sums*, which its backward pass adds up first.
"""

import math
from collections.abc import Container, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..core import jobs, program
from ..core.jobs import Job, Reduction, Term, Terms
from ..core.layout import Role, Shape, View, broadcast, result_shape, working_dtype
from ..core.program import Fuses, Roles, Scratch, constant_axes
from ..core.symbolic import maximum
from ..frontend import unfused
from ..frontend.checks import (
    REAL,
    as_text,
    check_broadcasts,
    checked_approximate,
    checked_axes,
    checked_keepdim,
    dim_tuple,
    exports_dtype_as_text,
)
from ..frontend.dispatch import eager, traced
from ..frontend.library import define
from ..frontend.operation import Call, Operation, Tensors, as_returned, unpack
from . import segments

_MIN_FOR_TWO_STAGES = 1 << 18  # From this many elements of x, a gradient is summed in two stages.
# The first stage's results are cheap to store if each sum is this long, or if they are this few.
_LONG_SUM, _FEW_SUMS = 16, 1 << 16


class ReduceOptions(NamedTuple):
    """What the caller asked for, named as in the operators' schemas."""

    divisor: int | None  # 1 for a sum, None for a mean, or the global count for a sharded mean
    dim: tuple[int, ...]  # the reduced axes, which the check sorts
    keepdim: bool
    approximate: str
    empty: float = math.nan  # the result of a mean with no elements or no weight

    @property
    def mean(self) -> bool:
        return self.divisor is None


# ---- The call and its checks ----


def reduce(
    x: Any,
    divisor: int | None,
    dim: Any,
    keepdim: Any,
    approximate: Any,
    empty: float,
    dtype: Any,
    out: Any,
    weight: Any,
    bias: Any,
) -> Any:
    """Build the cache key and dispatch. Every call runs this, so it is written for speed."""
    if type(dim) is not int:  # In a cache key, a bad dim of 1.0 would match 1.
        dim = dim_tuple(dim)
    if type(keepdim) is not bool:
        keepdim = checked_keepdim(keepdim)
    names: Any = ("x",)
    arrays: Any = (x,)
    if out is not None:
        names, arrays = ("x", "out"), (x, out)
    if weight is not None:
        names, arrays = names + ("weight",), arrays + (weight,)  # noqa: RUF005 (`*` is slower)
    if bias is not None:
        names, arrays = names + ("bias",), arrays + (bias,)  # noqa: RUF005
    cache_key = REDUCE, dtype, names, divisor, dim, keepdim, approximate, empty
    if type(x) is not Tensor and isinstance(x, Tensor) and x.layout == torch.jagged:
        return segments.over_ragged_axis(*unpack(cache_key, arrays))
    return (traced if is_dynamo_compiling() else eager)(cache_key, arrays)


def _check(shapes: Mapping[str, Shape], options: ReduceOptions) -> tuple[ReduceOptions, Shape]:
    divisor, dim, keepdim, approximate, empty = options
    approximate, dims = checked_approximate(approximate), checked_axes(dim, len(shapes["x"]))
    for name in ("weight", "bias"):
        if name in shapes:
            check_broadcasts(shapes[name], shapes["x"], name)
    options = ReduceOptions(divisor, dims, keepdim, approximate, empty)
    return options, result_shape(shapes["x"], dims, keepdim)


# ---- The jobs that the kernels run ----


def _program(backend: program.Backend, views: Mapping[str, View], call: Call) -> program.Program:
    if call.wrt:
        planned = backward_jobs(views, call.options, call.wrt[0], backend.fuses)
    else:
        planned = forward_jobs(views, call.options, backend.fuses)
    return program.build(backend, planned, views)


def forward_jobs(views: Mapping[str, View], options: ReduceOptions, fuses: Fuses) -> list[Job]:
    """The jobs that compute the view "out" from "x" and any "weight" and "bias"."""
    x = views["x"]
    if 0 in views["out"].shape:
        return []
    terms = Terms(Term.GELU, None, options.approximate, working_dtype(x, views.values()))
    roles = {Role.X: x, Role.OUT: _along_x(views["out"], options)}
    if 0 not in x.shape:
        roles |= _optional_roles(views)
    elif options.mean and not math.isnan(options.empty):  # Only a weighted mean can give `empty`.
        roles[Role.WEIGHT] = x._replace(strides=(0,) * len(x.shape))
    if not (options.mean and Role.WEIGHT in roles):
        return [jobs.reduction(roles, terms, options.dim, options.divisor)]
    if fuses(job := _counting_mean(roles, terms, options)):
        return [job]
    scratch = Scratch(x, terms.dtype)

    def in_two_jobs(part: Roles) -> list[Job]:
        sums = scratch.take(_weight_sums_shape(part, options))
        return [_sum_weights(part, sums, options, scratch), _mean(part, terms, sums, options)]

    return scratch.in_pieces(roles, lambda part: [_weight_sums_shape(part, options)], in_two_jobs)


def backward_jobs(
    views: Mapping[str, View], options: ReduceOptions, wrt: str, fuses: Fuses
) -> list[Job]:
    """The jobs that write the gradient of `wrt` ("x", "weight" or "bias") to the view "out".

    A view "stored" gets x's gradient as well, from the same job if the back end `fuses` the two.
    """
    x, out = views["x"], broadcast(views["out"], len(views["x"].shape))
    gelu = Terms(Term.GELU, None, options.approximate, working_dtype(x, views.values()))
    scratch = Scratch(x, gelu.dtype)
    if 0 in out.shape:
        return []
    if 0 in x.shape:  # A sum of no terms fills the gradient with zeros.
        return [scratch.add_up(x, out)]
    roles = {Role.X: x, Role.OUT: out, Role.GRAD_OUTPUT: _along_x(views["grad_output"], options)}
    roles |= _optional_roles(views)
    weighted_mean = options.mean and Role.WEIGHT in roles
    # A weighted mean is divided by its weight sums, and not by a count.
    divisor = 1 if weighted_mean else options.divisor or math.prod(x.shape[d] for d in options.dim)

    def temporaries(part: Roles) -> list[Shape]:
        if not weighted_mean:
            return []
        means = [_collapsed(part[Role.X].shape, options.dim)] if wrt == "weight" else []
        return [_weight_sums_shape(part, options), *means]

    def gradient(part: Roles, wrt: str) -> Sequence[Job]:
        if wrt == "x" and part[Role.X] is x:  # Elementwise jobs need a dense out, not a slice.
            terms = gelu._replace(summed=None, stored=Term.X_GRAD)
            return [jobs.elementwise(part, terms, 1 / divisor)]
        terms = gelu._replace(summed=Term.WEIGHT_GRAD if wrt == "weight" else Term.X_GRAD)
        if Role.STORED not in part:
            return _sum_into_out(part, terms, options, divisor, scratch)
        used = scratch.used
        both, *rest = _sum_into_out(part, terms._replace(stored=Term.X_GRAD), options, 1, scratch)
        if _same_layout(part[Role.STORED], part[Role.X]) and fuses(both):
            return [both._replace(alpha=1 / divisor), *rest]
        scratch.used = used
        alone = _without(part, Role.STORED)
        grad_x = _without(alone, Role.MEAN) | {Role.OUT: part[Role.STORED]}
        return [*gradient(grad_x, "x"), *gradient(alone, wrt)]

    def work(part: Roles) -> list[Job]:
        if not weighted_mean:
            return [*gradient(part, wrt)]
        first, added = _prepare_mean_gradient(part, gelu, options, wrt, scratch, fuses)
        return [*first, *gradient(part | added, wrt)]

    return scratch.in_pieces(roles, temporaries, work)


def _prepare_mean_gradient(
    roles: Roles, gelu: Terms, options: ReduceOptions, wrt: str, scratch: Scratch, fuses: Fuses
) -> tuple[list[Job], Roles]:
    """The jobs that a weighted mean's gradient starts with, and the operands that they add."""
    sums = scratch.take(_weight_sums_shape(roles, options))
    planned, added = [_sum_weights(roles, sums, options, scratch)], {Role.WEIGHT_SUM: sums}
    if wrt == "weight":  # The mean is computed again, since the forward result was rounded.
        added[Role.MEAN] = scratch.take(_collapsed(roles[Role.X].shape, options.dim))
        inputs = _without(roles, Role.GRAD_OUTPUT, Role.STORED) | {Role.OUT: added[Role.MEAN]}
        options = options._replace(empty=0.0)
        counting = _counting_mean(inputs, gelu, options)
        planned.append(counting if fuses(counting) else _mean(inputs, gelu, sums, options))
    return planned, added


def _weight_sums_shape(roles: Roles, options: ReduceOptions) -> Shape:
    """Outputs that have the same weights share one weight sum."""
    _, _, shape, strides, _, _ = roles[Role.WEIGHT]
    return _collapsed(shape, [*options.dim, *(d for d, s in enumerate(strides) if s == 0)])


def _sum_weights(roles: Roles, out: View, options: ReduceOptions, scratch: Scratch) -> Job:
    shape = [roles[Role.X].shape[d] if d in options.dim else n for d, n in enumerate(out.shape)]
    return scratch.add_up(roles[Role.WEIGHT]._replace(shape=tuple(shape)), out)


def _mean(roles: Roles, terms: Terms, weight_sums: View, options: ReduceOptions) -> Job:
    job = jobs.reduction(roles | {Role.DIVISOR: weight_sums}, terms, options.dim, 1)
    return job._replace(empty=options.empty)


def _counting_mean(roles: Roles, terms: Terms, options: ReduceOptions) -> Reduction:
    """A weighted mean that adds up its own weights. Any `repeats` cancel in the quotient."""
    job = jobs.reduction(roles, terms._replace(also_summed=Term.WEIGHT), options.dim, 1)
    return job._replace(repeats=1, empty=options.empty)


def _sum_into_out(
    roles: Roles, terms: Terms, options: ReduceOptions, divisor: int, scratch: Scratch
) -> list[Reduction]:
    """Sum a gradient's terms, in two stages where that is cheap.

    The first stage sums only axes along which grad_output is constant, as the forward pass does.
    """
    x, out = roles[Role.X], roles[Role.OUT]
    dims = constant_axes(out)
    first_dims = [d for d in dims if d in options.dim]
    shape = _collapsed(x.shape, first_dims)
    if (
        shape != out.shape
        and math.prod(shape) <= maximum(_FEW_SUMS, math.prod(x.shape) // _LONG_SUM)
        and scratch.used + scratch.bytes_for(shape) <= scratch.budget
    ):
        used, partial = scratch.used, scratch.take(shape)
        stage = jobs.reduction(roles | {Role.OUT: partial}, terms, first_dims, 1)
        if jobs.is_pooling(stage) or math.prod(x.shape) >= _MIN_FOR_TWO_STAGES:
            return [stage, scratch.add_up(partial, out, divisor)]
        scratch.used = used
    return [jobs.reduction(roles, terms, dims, divisor)]


def _optional_roles(views: Mapping[str, View]) -> Roles:
    rank = len(views["x"].shape)
    roles = Role.WEIGHT, Role.BIAS, Role.STORED
    return {role: broadcast(views[role], rank) for role in roles if role in views}


def _without(roles: Roles, *unwanted: Role) -> Roles:
    return {role: view for role, view in roles.items() if role not in unwanted}


def _same_layout(a: View, b: View) -> bool:
    return a.misalignment == b.misalignment and all(
        a.strides[d] == b.strides[d] for d, n in enumerate(a.shape) if n > 1
    )


def _along_x(result: View, options: ReduceOptions) -> View:
    """Give an array of the result's shape x's rank, with stride 0 along the reduced axes."""
    array, dtype, shape, strides, misalignment, offset = result
    for d in options.dim:
        after = d + options.keepdim
        shape, strides = (*shape[:d], 1, *shape[after:]), (*strides[:d], 0, *strides[after:])
    return View(array, dtype, shape, strides, misalignment, offset)


def _collapsed(shape: Shape, dims: Sequence[int]) -> Shape:
    return result_shape(shape, dims, keepdim=True)


# ---- Calls through the operators, and the rules for vmap and DTensor ----


def _through_operator(tensors: Tensors, call: Call) -> Any:
    (divisor, dim, keepdim, approximate, empty), x, wrt = call.options, tensors["x"], call.wrt
    if divisor is None and not wrt and hasattr(x, "device_mesh"):
        return _sharded_mean(tensors, call)
    options = divisor, list(dim_tuple(dim)), keepdim, approximate
    others = tensors.get("weight"), tensors.get("bias")
    dense = "weight" not in tensors and "bias" not in tensors
    if wrt and dense:
        return gelu_reduce_backward(tensors["grad_output"], x, *options)
    if wrt:
        operator = weighted_backward if len(wrt) == 1 else weighted_backward_pair
        return operator(tensors["grad_output"], x, *options, *others, wrt[0])
    # Only the `.text` overloads take an `empty` other than NaN, or leave the dtype open.
    if empty == empty or call.dtype is None or exports_dtype_as_text():
        text = as_text(empty, call.dtype)
        if dense:
            return with_text(x, *options, *text)
        return weighted_with_text(x, *options, *others, *text)
    if dense:
        return gelu_reduce(x, *options, call.dtype)
    return gelu_reduce_weighted(x, *options, call.dtype, *others)


def _sharded_mean(tensors: Tensors, call: Call) -> Tensor:
    """A DTensor's mean. Each shard must divide by the whole tensor's count or weight sum."""
    x, options, weight = tensors["x"], call.options, tensors.get("weight")
    count = math.prod([x.shape[d] for d in options.dim])
    if weight is None and count:
        return _through_operator(tensors, call._replace(options=options._replace(divisor=count)))
    wide = torch.promote_types(unfused.working_dtype(tensors), call.dtype)
    sums = _through_operator(tensors, Call(REDUCE, options._replace(divisor=1), wide))
    weight_sums = unfused.with_rank(sums.new_zeros(()) if weight is None else weight, x.dim())
    for d in reversed(options.dim):  # Going by axis avoids expanding the weight to x's size.
        repeats = x.shape[d] if weight_sums.shape[d] == 1 else 1
        weight_sums = weight_sums.sum(d, options.keepdim, dtype=wide) * repeats
    return unfused.quotient(sums, weight_sums, options.empty).to(call.dtype)


def _batched(tensors: Tensors, call: Call, varying: Container[str]) -> tuple[Any, int]:
    """vmap's batch becomes one more kept axis. A 0-d sample gets an axis to reduce."""
    options, rank = call.options, tensors["x"].dim()
    dims = tuple([d + 1 for d in options.dim]) or (1,)
    call = call._replace(options=options._replace(dim=dims, keepdim=options.keepdim and rank > 1))
    aligned = {  # Equal ranks make the batch axes line up in broadcasting.
        name: tensor if name == "grad_output" else unfused.with_rank(tensor, max(rank, 2), at=1)
        for name, tensor in tensors.items()
    }
    results = _through_operator(aligned, call)
    named = zip(call.wrt, results if len(call.wrt) > 1 else [results], strict=False)
    return as_returned(
        [tensor.reshape(tensors[name].shape) for name, tensor in named] or [results]
    ), 0


def _sharded(rank: int, options: ReduceOptions) -> dict[int, int | None]:
    kept = [d for d in range(rank) if d not in options.dim]
    partial = () if options.mean else options.dim  # A mean's shards would use their own counts.
    return {d: d if options.keepdim else k for k, d in enumerate(kept)} | dict.fromkeys(partial)


# ---- The same mathematics in PyTorch ----


def _unfused(tensors: Tensors, options: ReduceOptions, accurate: bool) -> Tensor:
    z, weight = unfused.biased(tensors), tensors.get("weight")
    gelu = unfused.gelu_for(tensors["x"], accurate)
    terms = gelu(unfused.without_masked(z, weight), options.approximate)
    terms = terms if weight is None else terms * weight.to(z.dtype)
    # The axes stay until the end, since ONNX's older exporter computes 0-d tensors in float32.
    sums = unfused.add_up(terms, options.dim, accurate)
    divisor = _divisor(z, weight, options, accurate)
    result = unfused.quotient(sums, divisor, options.empty) if options.mean else sums / divisor
    return result if options.keepdim else result.reshape(result_shape(z.shape, options.dim, False))


def _unfused_gradient(tensors: Tensors, options: ReduceOptions, wrt: str) -> Tensor:
    z, weight = unfused.biased(tensors), tensors.get("weight")
    z, grad_output = unfused.without_masked(z, weight), tensors["grad_output"].to(z.dtype)
    for d in () if options.keepdim else options.dim:
        grad_output = grad_output.unsqueeze(d)
    options = options._replace(keepdim=True, empty=0.0)
    divisor = _divisor(z, weight, options, True).to(z.dtype)
    mean_value = None
    if wrt == "weight" and options.mean:
        mean_value = _unfused(tensors, options, True).to(z.dtype)
    terms = unfused.gradient_terms(
        z, weight, grad_output, divisor, mean_value, options.approximate, wrt
    )
    return unfused.summed_to(tensors[wrt], terms)


def _divisor(z: Tensor, weight: Tensor | None, options: ReduceOptions, accurate: bool) -> Tensor:
    if options.mean and weight is not None:
        weights = weight.to(z.dtype).expand_as(z)
        return unfused.add_up(weights, options.dim, accurate)
    count = math.prod([z.shape[d] for d in options.dim])
    return z.new_ones(()) * (count if options.divisor is None else options.divisor)


# ---- The operation, and its operators ----


REDUCE = Operation(
    options=ReduceOptions,
    dtypes={"weight": REAL},
    check=_check,
    program=_program,
    through_operator=_through_operator,
    unfused=_unfused,
    unfused_gradient=_unfused_gradient,
    batched=_batched,
    sharded=_sharded,
)
_SHARED = "Tensor x, SymInt? divisor, int[] dim, bool keepdim, str approximate"
_FORWARD, _OTHERS = f"{_SHARED}, ScalarType dtype", "Tensor? weight, Tensor? bias"
_TEXT = "str empty, str dtype"
_WEIGHTED_BACKWARD = f"Tensor incoming, {_SHARED}, {_OTHERS}, str of"
gelu_reduce = define(REDUCE, "gelu_reduce", _FORWARD)
gelu_reduce_backward = define(REDUCE, "gelu_reduce_backward", f"Tensor incoming, {_SHARED}")
gelu_reduce_weighted = define(REDUCE, "gelu_reduce_weighted", f"{_FORWARD}, {_OTHERS}")
with_text = define(REDUCE, "gelu_reduce.text", f"{_SHARED}, {_TEXT}")
weighted_with_text = define(REDUCE, "gelu_reduce_weighted.text", f"{_SHARED}, {_OTHERS}, {_TEXT}")
weighted_backward = define(REDUCE, "gelu_reduce_weighted_backward", _WEIGHTED_BACKWARD)
weighted_backward_pair = define(REDUCE, "gelu_reduce_weighted_backward_pair", _WEIGHTED_BACKWARD, 2)
