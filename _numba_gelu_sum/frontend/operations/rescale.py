"""The passes of `gelu_rescale`, as one operator. `frontend.rescaling` puts them together."""

import math
from collections.abc import Container, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ...core import program, rescale
from ...core.jobs import Term
from ...core.operands import View, result_shape
from ...core.rescale import ARRAYS, GRN, ROLES, STORED, Step
from .. import unfused
from ..arguments import check_broadcasts, checked_axes, checked_form, may_hold, same_shape
from ..operation import Call, Operation, Shape, Tensors
from ..operators import define
from ..routes import eager, through_pytorch

# As plain strings, which an operator can take.
IDENTITY, SQUARE, RESCALED = str(Term.IDENTITY), str(Term.SQUARE), str(Term.RESCALED)
GAIN_SLOPE, SHIFT_SLOPE = str(Term.GAIN_SLOPE), str(Term.SHIFT_SLOPE)
MEAN_SLOPE, NORM_SLOPE, RESPONSE = str(Term.MEAN_SLOPE), str(Term.NORM_SLOPE), str(Term.RESPONSE)
_STORED, _ARRAYS = [*map(str, STORED)], {str(term): names for term, names in ARRAYS.items()}


def step(
    term: str, dim: tuple[int, ...], approximate: str, eps: float = 0.0, **arrays: Tensor
) -> Any:
    """The arrays come in the order of the operator's."""
    if is_dynamo_compiling():  # the operator checks them: in a backward pass, Dynamo cannot
        request = Step(term, dim, approximate, eps)
        return through_pytorch(Call(RESCALE, request, _default_dtype(arrays["x"], request)), arrays)
    return eager((RESCALE, None, (*arrays,), term, dim, approximate, eps), (*arrays.values(),))


def scale_and_shift_gradients(
    x: Tensor, outer: Tensor, dim: tuple[int, ...], approximate: str, for_shift: bool
) -> tuple[Tensor, Any]:
    """In the statistic's shape."""
    if for_shift:
        return step(SHIFT_SLOPE, dim, approximate, x=x, outer=outer).unbind()
    return step(GAIN_SLOPE, dim, approximate, x=x, outer=outer), None


def summed_to(shape: Shape, sums: Tensor) -> Tensor:
    """For an input that was broadcast. Autograd's own sum could change with the thread count."""
    padded = (1,) * (sums.dim() - len(shape)) + tuple(shape)
    dim = tuple([d for d, size in enumerate(padded) if not may_hold(size == sums.shape[d])])
    return (step(IDENTITY, dim, "none", x=sums) if dim else sums).reshape(shape)


def _check(shapes: Mapping[str, Shape], request: Step) -> tuple[Step, Shape]:
    (term, dim, approximate, eps), x = request, shapes["x"]
    names = tuple([name for name in ROLES if name in shapes])
    if names not in _ARRAYS.get(term, ()):
        raise ValueError(f"term must be one that takes {names} beside x, got {term!r}")
    dims = checked_axes(dim, len(x))
    if term in (RESPONSE, GRN) and len(dims) == len(x):
        raise ValueError(f"dim must leave an axis of channels, got {dim}")
    statistic = result_shape(x, dims, True)
    for name in names:
        check_broadcasts(shapes[name], x if name == "outer" else statistic, name)
    if "outer" in shapes and not same_shape(shapes["outer"], x):
        raise ValueError(f"outer must have x's shape {tuple(x)}, got {tuple(shapes['outer'])}")
    shape = tuple(x) if term in _STORED else (2, *statistic) if term == SHIFT_SLOPE else statistic
    return Step(term, dims, checked_form(approximate), eps), shape


def _program(backend: program.Backend, views: Mapping[str, View], call: Call) -> program.Program:
    return program.build(backend, rescale.jobs_of(views, call.request, backend.fuses), views)


def _through_operator(tensors: Tensors, call: Call) -> Tensor:
    term, dim, form, eps = call.request
    given = tensors["x"], *[tensors.get(name) for name in ROLES], term, list(dim), form
    return with_eps(*given, eps) if term in (RESPONSE, GRN) else gelu_rescale_step(*given)


def _unfused(tensors: Tensors, request: Step, accurate: bool) -> Tensor:
    (term, dim, form, _), z = request, unfused.biased(tensors)
    g = unfused.gelu_for(tensors["x"], accurate)(z, form)
    given = {name: one.to(z.dtype) for name, one in tensors.items()}
    if term in (IDENTITY, SQUARE):
        return unfused.add_up(g * g if term == SQUARE else z, dim, accurate)
    if term in (RESPONSE, GRN):
        squares = unfused.add_up(g * g, dim, accurate) if term == GRN else z
        gains = unfused.response(
            unfused.root(squares), given["scale"], request.channel_axis(z.dim()), request.eps
        )
        if term == RESPONSE:
            return gains
        given["scale"] = gains
    if term in (RESCALED, GRN):
        return g * given["scale"] + given["shift"] if "shift" in given else g * given["scale"]
    outer = given["outer"]
    if term not in _STORED:
        sums = [unfused.add_up(terms, dim, accurate) for terms in (outer * g, outer)]
        return torch.stack(sums) if term == SHIFT_SLOPE else sums[0]
    if term == MEAN_SLOPE:
        through_statistic = given["shift"] / math.prod([z.shape[d] for d in dim])
    else:
        through_statistic = given["shift"] / given["norm"].where(given["norm"] != 0, math.inf) * g
    return unfused.slope(z, form) * (outer * given["scale"] + through_statistic)


def _gradients(tensors: Tensors, request: Step, wanted: list[str]) -> Tensors:
    """Of a step on its own, as in an exported program. Those of a backward step are unfused."""
    (term, dim, form, _), x, incoming = request, tensors["x"], tensors["incoming"]
    zero, found = incoming.new_zeros(()), {}
    if term == SQUARE:  # as if it were half the square of a norm of 1
        arrays: dict[str, Any] = {"outer": zero.expand_as(x), "scale": zero}
        arrays |= {"shift": 2 * incoming, "norm": zero + 1}
        return {"x": step(NORM_SLOPE, dim, form, x=x, **arrays)}
    if term != RESCALED:
        inputs = {name: one for name, one in tensors.items() if name != "incoming"}
        result, pull_back, *_ = torch.func.vjp(lambda given: _unfused(given, request, True), inputs)
        return pull_back(incoming.to(result.dtype))[0]
    if "x" in wanted:
        arrays = {"outer": incoming, "scale": tensors["scale"], "shift": zero}
        found["x"] = step(MEAN_SLOPE, dim, form, x=x, **arrays)
    if wanted != ["x"]:
        sums = scale_and_shift_gradients(x, incoming, dim, form, "shift" in wanted)
        named = zip(("scale", "shift"), sums, strict=True)
        found |= {
            name: summed_to(tensors[name].shape, one) for name, one in named if name in wanted
        }
    return found


def _batched(tensors: Tensors, call: Call, varying: Container[str]) -> tuple[Tensor, int]:
    """The batch is one more kept axis. A 0-d sample gets an axis to reduce."""
    request, rank = call.request, tensors["x"].dim()
    aligned = {name: unfused.with_rank(one, max(rank, 2), at=1) for name, one in tensors.items()}
    request = request._replace(dim=tuple([d + 1 for d in request.dim]) or (1,))
    result = _through_operator(aligned, call._replace(request=request))
    return result if rank > 1 else result.squeeze(-1), int(request.term == SHIFT_SLOPE)


def _default_dtype(x: Tensor, request: Step) -> torch.dtype:
    return x.dtype if request.term in _STORED or x.dtype == torch.float64 else torch.float32


RESCALE = Operation(
    request=Step,
    dtypes={},
    check=_check,
    program=_program,
    through_operator=_through_operator,
    unfused=_unfused,
    batched=_batched,
    gradients=_gradients,
    default_dtype=_default_dtype,
    like_x=lambda request: request.term in _STORED,
)
_TENSORS = "Tensor x, Tensor? outer, Tensor? scale, Tensor? shift, Tensor? norm"
_STEP = f"{_TENSORS}, str term, int[] dim, str approximate"
gelu_rescale_step = define(RESCALE, "gelu_rescale_step", _STEP)
with_eps = define(RESCALE, "gelu_rescale_step.eps", f"{_STEP}, float eps")
