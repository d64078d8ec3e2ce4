"""`gelu_rescale`: a statistic of GELU, the user's function of it, and GELU rescaled by the result.

The work is done in *passes* over x. All go through one operator, which takes the name of a term.

forward    SQUARE for a norm (a mean uses `reduce`); then RESCALED
backward   SCALE_GRAD, or SHIFT_GRAD for both gradients; then X_GRAD_VIA_MEAN or X_GRAD_VIA_NORM

RESPONSE is GRN's function of the statistic. GRN runs SQUARE, RESPONSE and RESCALED in one call, for
when no gradient needs the results in between. RESPONSE_GRAD is the backward pass of RESPONSE.

Two independent autograd nodes would compute two gradients of x and add them, in three more passes.
So the first node also returns two *links*, placeholders that the second takes as inputs. As their
"gradients", the second node sends back its grad_output and the scale, and the first computes x's.
"""

import math
from collections.abc import Callable, Container, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy
from torch.overrides import handle_torch_function

from ..core import jobs, program
from ..core.jobs import Job, Term, Terms
from ..core.layout import VECTOR_BYTES, Role, Shape, View, broadcast, result_shape, working_dtype
from ..core.program import Fuses, Roles, Scratch
from ..frontend import torch_internals, unfused
from ..frontend.checks import (
    FLOAT,
    broadcasts,
    check_broadcasts,
    check_dense,
    checked_approximate,
    checked_axes,
    dim_tuple,
    dtype_name,
    may_hold,
    same_shape,
)
from ..frontend.dispatch import eager, through_pytorch
from ..frontend.library import define, stored_as
from ..frontend.operation import Call, Operation, Tensors
from ..frontend.tensors import traces_our_operators
from ..frontend.torch_internals import (
    can_record_node_for,
    can_record_nodes,
    intercepted,
)
from ..frontend.unfused import root
from .reduce import reduce

Axes = tuple[int, ...]

# The passes' names are plain strings, since torch.compile cannot give an operator a StrEnum.
IDENTITY, SQUARE, RESCALED = str(Term.IDENTITY), str(Term.SQUARE), str(Term.RESCALED)
SCALE_GRAD, SHIFT_GRAD = str(Term.SCALE_GRAD), str(Term.SHIFT_GRAD)
X_GRAD_VIA_MEAN, X_GRAD_VIA_NORM = str(Term.X_GRAD_VIA_MEAN), str(Term.X_GRAD_VIA_NORM)
RESPONSE, RESPONSE_GRAD, GRN = str(Term.RESPONSE), "response grad", "grn"
_WITH_EPS = RESPONSE, RESPONSE_GRAD, GRN
_STACKED = SHIFT_GRAD, RESPONSE_GRAD  # These give two gradients, stacked on a new axis 0.
# These passes give a result of x's shape. The others, but for RESPONSE_GRAD, sum over `dim`.
_LIKE_X = [RESCALED, X_GRAD_VIA_MEAN, X_GRAD_VIA_NORM, RESPONSE, GRN]
_ROLES = {
    "grad_rescaled": Role.GRAD_OUTPUT,  # the gradient of the rescaled result
    "scale": Role.SCALE,
    "shift": Role.SHIFT,  # In the passes for x's gradient, this is the statistic's gradient.
    "norm": Role.NORM,
}
_DIVIDED = "grad_rescaled", "scale", "shift"  # Without a norm, the shift is already divided by it.
# The sets of arrays that each pass may be given beside x.
_ACCEPTED_ARRAYS: dict[str, list[tuple[str, ...]]] = {
    IDENTITY: [()],  # It sums the gradient of a scale or a shift that was broadcast.
    SQUARE: [()],
    RESCALED: [("scale",), ("scale", "shift")],
    SCALE_GRAD: [("grad_rescaled",)],
    SHIFT_GRAD: [("grad_rescaled",)],
    X_GRAD_VIA_MEAN: [("grad_rescaled", "scale", "shift")],
    X_GRAD_VIA_NORM: [("grad_rescaled", "scale", "shift", "norm"), _DIVIDED],
    RESPONSE: [("scale",)],  # Here x is the sums of squares, and the scale is GRN's weight.
    RESPONSE_GRAD: [("grad_rescaled", "scale")],
    GRN: [("scale",), ("scale", "shift")],
}


class PassOptions(NamedTuple):
    """The options of one pass, named as in the operator's schema."""

    term: str
    dim: tuple[int, ...]
    approximate: str
    eps: float = 0.0

    def channel_axis(self, rank: int) -> int:
        """GRN's channels are the last axis that the statistic keeps. Any others are batch axes."""
        return max([d for d in range(rank) if d not in self.dim])


# ---- The call and its checks ----


def rescale(
    x: Any, dim: Any, function: Callable[..., Any], statistic: Any, approximate: Any
) -> Tensor:
    if type(x) is not Tensor and isinstance(x, Proxy):
        stats = statistic_alone(x, dim, statistic, approximate)
        return rescaled_alone(x, dim, approximate, function(stats), stats)
    dims = _checked(x, dim, statistic, approximate)
    if not callable(function):
        raise TypeError(f"function must be callable, got {type(function).__name__}")
    if not (x.requires_grad and is_grad_enabled() and can_record_node_for(x)):
        stats = _statistic(x, dims, statistic, approximate)
        return _rescaled(x, dims, approximate, *_scale_and_shift(function(stats), stats))
    first, second = (_Statistic.apply, _Rescaled.apply) if is_dynamo_compiling() else _APPLY
    stats, grad_link, scale_link = first(x, dims, statistic, approximate)
    scale, shift = _scale_and_shift(function(stats), scale_link)
    too_wide = scale.dtype == torch.float64 != scale_link.dtype  # The link would round this scale.
    if too_wide or not can_record_node_for(scale, shift):
        return _rescaled(x, dims, approximate, scale, shift)
    return second(x, scale, shift, grad_link, scale_link, dims, approximate)


@stored_as("_rescale_statistic")
def statistic_alone(x: Any, dim: Any, statistic: Any, approximate: Any) -> Tensor:
    """The part of `rescale` before the user's function, which torch.fx records as one node."""
    if isinstance(x, Proxy):
        return handle_torch_function(statistic_alone, [x], x, dim, statistic, approximate)
    return _statistic(x, _checked(x, dim, statistic, approximate), statistic, approximate)


@stored_as("_rescale_result")
def rescaled_alone(x: Any, dim: Any, approximate: str, returned: Any, statistic: Tensor) -> Tensor:
    """The part of `rescale` after the user's function, which torch.fx records as one node."""
    if isinstance(x, Proxy):
        return handle_torch_function(rescaled_alone, [x], x, dim, approximate, returned, statistic)
    return _rescaled(x, _axes(x, dim), approximate, *_scale_and_shift(returned, statistic))


def _checked(x: Any, dim: Any, statistic: Any, approximate: Any) -> Axes:
    if type(x) is not Tensor and (not isinstance(x, Tensor) or hasattr(x, "device_mesh")):
        raise TypeError(f"x must be a tensor on one device, got {type(x).__name__}")
    check_dense(x, "x")
    dtype_name(x.dtype, "x", FLOAT)
    if not isinstance(statistic, str) or statistic not in ("mean", "norm"):
        raise ValueError(f'statistic must be "mean" or "norm", got {statistic!r}')
    checked_approximate(approximate)
    return _axes(x, dim)


def _axes(x: Tensor, dim: Any) -> Axes:
    """A TorchScript trace takes any rank, so it must keep a negative dim."""
    axes = checked_axes(dim, x.dim())
    return dim_tuple(dim) if traces_our_operators(x) else axes


def _scale_and_shift(returned: Any, statistic: Tensor) -> tuple[Tensor, Tensor | None]:
    is_pair = isinstance(returned, (tuple, list)) and len(returned) == 2
    scale, shift = returned if is_pair else (returned, None)
    _check_returned(scale, "scale", statistic)
    if shift is not None:
        _check_returned(shift, "shift", statistic)
    return scale, shift


def _check_returned(tensor: Any, name: str, statistic: Tensor) -> None:
    is_tensor = isinstance(tensor, Tensor) and not hasattr(tensor, "device_mesh")
    is_float = is_tensor and tensor.is_floating_point()
    if is_float and tensor.device == statistic.device and broadcasts(tensor.shape, statistic.shape):
        return
    got = f"{tuple(tensor.shape)} {tensor.dtype} on {tensor.device}" if is_tensor else type(tensor)
    raise (ValueError if is_float else TypeError)(
        f"function's {name} must be a float tensor on {statistic.device} that broadcasts to the "
        f"statistic's shape {tuple(statistic.shape)}, got {got}"
    )


def _statistic(x: Tensor, dims: Axes, statistic: str, approximate: str) -> Tensor:
    if statistic == "mean":
        dtype = torch.float64 if x.dtype == torch.float64 else torch.float32
        return reduce(x, None, dims, True, approximate, math.nan, dtype, None, None, None)
    squares = run_pass(SQUARE, dims, approximate, x=x)
    # What a tracer records may be differentiated later, so it needs `root`'s safe gradient at 0.
    traced = not can_record_nodes() if is_dynamo_compiling() else intercepted()
    return root(squares) if squares.requires_grad or traced else squares.sqrt()


def _rescaled(
    x: Tensor, dims: Axes, approximate: str, scale: Tensor, shift: Tensor | None
) -> Tensor:
    if shift is None:
        return run_pass(RESCALED, dims, approximate, x=x, scale=scale)
    return run_pass(RESCALED, dims, approximate, x=x, scale=scale, shift=shift)


# ---- The two autograd nodes ----


class _Statistic(torch.autograd.Function):
    """Returns the statistic and the two links. Its backward pass computes all of x's gradient."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, dims: Axes, statistic: str, approximate: str
    ) -> tuple[Tensor, ...]:
        stats = _statistic(x, dims, statistic, approximate)
        ctx.save_for_backward(x, stats if statistic == "norm" else None)
        ctx.dims, ctx.approximate = dims, approximate
        if not is_dynamo_compiling():
            ctx.set_materialize_grads(False)  # A missing gradient would become zeros of x's size.
        return stats, x.new_empty_strided(x.shape, (0,) * x.dim()), torch.empty_like(stats)

    @staticmethod
    def backward(ctx: Any, shift: Any, grad_rescaled: Any, scale: Any) -> tuple[Tensor | None, ...]:
        x, norm = ctx.saved_tensors
        if grad_rescaled is None or scale is None:  # The loss uses only the statistic.
            scale = x.new_zeros(())
            grad_rescaled = scale.expand_as(x)
        if shift is None:  # The statistic has no gradient, since nothing used it.
            shift, norm = x.new_zeros(()), None
        arrays = {"x": x, "grad_rescaled": grad_rescaled, "scale": scale, "shift": shift}
        if norm is None:
            grad_x = run_pass(X_GRAD_VIA_MEAN, ctx.dims, ctx.approximate, **arrays)
        else:
            grad_x = run_pass(X_GRAD_VIA_NORM, ctx.dims, ctx.approximate, **arrays, norm=norm)
        return grad_x, None, None, None


class _Rescaled(torch.autograd.Function):
    """Rescales GELU. Its backward pass leaves x's gradient to `_Statistic`, through the links."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        scale: Tensor,
        shift: Any,
        grad_link: Tensor,
        scale_link: Tensor,
        dims: Axes,
        approximate: str,
    ) -> Tensor:
        ctx.save_for_backward(x, scale)
        ctx.shift_shape = None if shift is None else shift.shape
        ctx.dims, ctx.approximate = dims, approximate
        ctx.shape, ctx.dtype = scale_link.shape, scale_link.dtype
        return _rescaled(x, dims, approximate, scale, shift)

    @staticmethod
    def backward(ctx: Any, grad_rescaled: Tensor) -> tuple[Tensor | None, ...]:
        (x, scale), (_, needs_scale, needs_shift, *_) = ctx.saved_tensors, ctx.needs_input_grad
        grad_scale = grad_shift = None
        if needs_scale or needs_shift:
            sums = scale_and_shift_gradients(
                x, grad_rescaled, ctx.dims, ctx.approximate, needs_shift
            )
            grad_scale = _summed_to(scale.shape, sums[0]) if needs_scale else None
            grad_shift = _summed_to(ctx.shift_shape, sums[1]) if needs_shift else None
        # The scale is copied, since a hook may update a parameter before `_Statistic` has used it.
        scale = scale.expand(ctx.shape).to(ctx.dtype, copy=True)
        return None, grad_scale, grad_shift, grad_rescaled, scale, None, None


_APPLY: Any = torch_internals.apply(_Statistic), torch_internals.apply(_Rescaled)


# ---- One pass, and its checks ----


def run_pass(term: str, dim: Axes, approximate: str, eps: float = 0.0, **arrays: Tensor) -> Any:
    """Run the pass named `term`. Give the arrays in the order of the operator's schema."""
    if is_dynamo_compiling():  # The operator checks the arrays: in a backward pass Dynamo cannot.
        options = PassOptions(term, dim, approximate, eps)
        return through_pytorch(Call(RESCALE, options, _default_dtype(arrays["x"], options)), arrays)
    return eager((RESCALE, None, (*arrays,), term, dim, approximate, eps), (*arrays.values(),))


def scale_and_shift_gradients(
    x: Tensor, grad_rescaled: Tensor, dim: Axes, approximate: str, needs_shift: bool
) -> tuple[Tensor, Any]:
    """Both gradients have the statistic's shape. The shift's is None unless it is needed."""
    if needs_shift:
        return run_pass(SHIFT_GRAD, dim, approximate, x=x, grad_rescaled=grad_rescaled).unbind()
    return run_pass(SCALE_GRAD, dim, approximate, x=x, grad_rescaled=grad_rescaled), None


def _summed_to(shape: Shape, sums: Tensor) -> Tensor:
    """Sum a broadcast input's gradient. Autograd's own sum could vary with the thread count."""
    padded = (1,) * (sums.dim() - len(shape)) + tuple(shape)
    dim = tuple([d for d, size in enumerate(padded) if not may_hold(size == sums.shape[d])])
    return (run_pass(IDENTITY, dim, "none", x=sums) if dim else sums).reshape(shape)


def _check(shapes: Mapping[str, Shape], options: PassOptions) -> tuple[PassOptions, Shape]:
    (term, dim, approximate, eps), x = options, shapes["x"]
    names = tuple([name for name in _ROLES if name in shapes])
    if names not in _ACCEPTED_ARRAYS.get(term, ()):
        raise ValueError(f"term must be one that takes {names} beside x, got {term!r}")
    dims = checked_axes(dim, len(x))
    if term in _WITH_EPS and len(dims) == len(x):
        raise ValueError(f"dim must leave an axis of channels, got {dim}")
    statistic = result_shape(x, dims, True)
    for name in names:
        check_broadcasts(shapes[name], x if name == "grad_rescaled" else statistic, name)
    if "grad_rescaled" in shapes and not same_shape(shapes["grad_rescaled"], x):
        raise ValueError(
            f"outer must have x's shape {tuple(x)}, got {tuple(shapes['grad_rescaled'])}"
        )
    shape = tuple(x) if term in _LIKE_X or term == RESPONSE_GRAD else statistic
    shape = (2, *shape) if term in _STACKED else shape
    return PassOptions(term, dims, checked_approximate(approximate), eps), shape


def _default_dtype(x: Tensor, options: PassOptions) -> torch.dtype:
    return x.dtype if options.term in _LIKE_X or x.dtype == torch.float64 else torch.float32


# ---- The jobs that the kernels run ----


def _program(backend: program.Backend, views: Mapping[str, View], call: Call) -> program.Program:
    return program.build(backend, pass_jobs(views, call.options, backend.fuses), views)


def pass_jobs(views: Mapping[str, View], options: PassOptions, fuses: Fuses) -> list[Job]:
    """A sum keeps x's rank."""
    x, out = views["x"], views["out"]
    if 0 in out.shape:
        return []
    if options.term == GRN:
        return _grn_jobs(views, options, fuses)
    if options.term == RESPONSE_GRAD:
        return _response_grad_jobs(views, options)
    if (term := Term(options.term)) == Term.RESPONSE:
        return _response_jobs(x, views["scale"], out, options, Scratch(x, x.dtype))
    rank, second_offset, dtype = len(x.shape), 0, working_dtype(x, views.values())
    if term == Term.SHIFT_GRAD:
        out, second = _unstacked(out)
        second_offset = second.offset
    roles = {Role.X: x, Role.OUT: broadcast(out, rank)}
    roles |= {role: broadcast(views[name], rank) for name, role in _ROLES.items() if name in views}
    if term in _LIKE_X:
        count = math.prod([x.shape[d] for d in options.dim])
        return [jobs.elementwise(roles, Terms(None, term, options.approximate, dtype), 1 / count)]
    terms = Terms(Term.SCALE_GRAD if second_offset else term, None, options.approximate, dtype)
    first = jobs.reduction(roles, terms, options.dim, 1)
    if not second_offset:
        return [first]
    both = first._replace(terms=terms._replace(also_summed=term), second_offset=second_offset)
    if fuses(both):
        return [both]
    alone = {Role.X: views["grad_rescaled"], Role.OUT: broadcast(second, rank)}
    return [first, jobs.reduction(alone, jobs.bare_sum(dtype), options.dim, 1)]


def _unstacked(pair: View) -> tuple[View, View]:
    first, offset = pair._replace(shape=pair.shape[1:], strides=pair.strides[1:]), pair.strides[0]
    return first, first._replace(misalignment=offset % VECTOR_BYTES, offset=offset)


def _grn_jobs(views: Mapping[str, View], options: PassOptions, fuses: Fuses) -> list[Job]:
    x, scratch = views["x"], Scratch(views["x"], views["x"].dtype)
    squares, scales = (scratch.take(result_shape(x.shape, options.dim, True)) for _ in range(2))
    return [
        *pass_jobs({"x": x, "out": squares}, options._replace(term=SQUARE), fuses),
        *_response_jobs(squares, views["scale"], scales, options, scratch),
        *pass_jobs({**views, "scale": scales}, options._replace(term=RESCALED), fuses),
    ]


def _response_jobs(
    squares: View, weight: View, out: View, options: PassOptions, scratch: Scratch
) -> list[Job]:
    """Compute GRN's scales: first the mean norm over the channels, and then each scale."""
    roles, mean_norm = _response_operands(squares, weight, options, scratch)
    scales = Terms(None, Term.RESPONSE, options.approximate, working_dtype(squares, [weight]))
    return [mean_norm, jobs.elementwise(_into(out, roles), scales, options.eps)]


def _response_grad_jobs(views: Mapping[str, View], options: PassOptions) -> list[Job]:
    """Compute the norms' gradient divided by the norms, and each sample's gradient of the weight.

    A norm also acts through the mean norm, by minus the mean of the weight times its gradient.
    """
    squares, (grad_squares, grad_weight) = views["x"], _unstacked(views["out"])
    scratch, dtype = Scratch(squares, squares.dtype), working_dtype(squares, views.values())
    roles, mean_norm = _response_operands(squares, views["scale"], options, scratch)
    roles[Role.GRAD_OUTPUT] = views["grad_rescaled"]
    through_mean = scratch.take(roles[Role.NORM].shape)
    products = {Role.X: grad_weight, Role.OUT: through_mean, Role.SCALE: roles[Role.SCALE]}
    channels, approximate = [options.channel_axis(len(squares.shape))], options.approximate

    def storing(term: Term, operands: Roles) -> Job:
        return jobs.elementwise(operands, Terms(None, term, approximate, dtype), options.eps)

    return [
        mean_norm,
        storing(Term.RESPONSE_WEIGHT_GRAD, _into(grad_weight, roles)),
        jobs.reduction(products, Terms(Term.SCALED, None, approximate, dtype), channels, None),
        storing(Term.RESPONSE_X_GRAD, _into(grad_squares, roles | {Role.SHIFT: through_mean})),
    ]


def _response_operands(
    squares: View, weight: View, options: PassOptions, scratch: Scratch
) -> tuple[Roles, Job]:
    """What RESPONSE and its gradients read, and the job that first computes the mean norm."""
    rank = len(squares.shape)
    channels = [options.channel_axis(rank)]
    mean = scratch.take(result_shape(squares.shape, channels, True))
    roots = Terms(Term.ROOT, None, options.approximate, squares.dtype)
    roles = {Role.X: squares, Role.SCALE: broadcast(weight, rank), Role.NORM: mean}
    return roles, jobs.reduction({Role.X: squares, Role.OUT: mean}, roots, channels, None)


def _into(out: View, roles: Roles) -> Roles:
    """A job's operands start with x and the result."""
    return {Role.X: roles[Role.X], Role.OUT: out} | roles


# ---- Calls through the operator, its gradients, and the rule for vmap ----


def _through_operator(tensors: Tensors, call: Call) -> Tensor:
    term, dim, approximate, eps = call.options
    given = tensors["x"], *[tensors.get(name) for name in _ROLES], term, list(dim), approximate
    return with_eps(*given, eps) if term in _WITH_EPS else gelu_rescale_step(*given)


def _batched(tensors: Tensors, call: Call, varying: Container[str]) -> tuple[Tensor, int]:
    """vmap's batch becomes one more kept axis. A 0-d sample gets an axis to reduce."""
    options, rank = call.options, tensors["x"].dim()
    aligned = {name: unfused.with_rank(t, max(rank, 2), at=1) for name, t in tensors.items()}
    options = options._replace(dim=tuple([d + 1 for d in options.dim]) or (1,))
    result = _through_operator(aligned, call._replace(options=options))
    return result if rank > 1 else result.squeeze(-1), int(options.term in _STACKED)


def _gradients(tensors: Tensors, options: PassOptions, wanted: list[str]) -> Tensors:
    """Differentiate one pass, as an exported program must. Only SQUARE and RESCALED are fused."""
    (term, dim, approximate, _), x, grad_output = options, tensors["x"], tensors["grad_output"]
    zero, gradients = grad_output.new_zeros(()), {}
    if term == SQUARE:  # With a norm of 1, X_GRAD_VIA_NORM gives shift * gelu(x) * gelu'(x).
        arrays: dict[str, Any] = {"grad_rescaled": zero.expand_as(x), "scale": zero}
        arrays |= {"shift": 2 * grad_output, "norm": zero + 1}
        return {"x": run_pass(X_GRAD_VIA_NORM, dim, approximate, x=x, **arrays)}
    if term != RESCALED:
        inputs = {name: tensor for name, tensor in tensors.items() if name != "grad_output"}
        result, pull_back, *_ = torch.func.vjp(lambda given: _unfused(given, options, True), inputs)
        return pull_back(grad_output.to(result.dtype))[0]
    if "x" in wanted:
        arrays = {"grad_rescaled": grad_output, "scale": tensors["scale"], "shift": zero}
        gradients["x"] = run_pass(X_GRAD_VIA_MEAN, dim, approximate, x=x, **arrays)
    if wanted != ["x"]:
        sums = scale_and_shift_gradients(x, grad_output, dim, approximate, "shift" in wanted)
        named = zip(("scale", "shift"), sums, strict=True)
        gradients |= {
            name: _summed_to(tensors[name].shape, grad) for name, grad in named if name in wanted
        }
    return gradients


# ---- The same mathematics in PyTorch ----


def _unfused(tensors: Tensors, options: PassOptions, accurate: bool) -> Tensor:
    (term, dim, approximate, _), z = options, unfused.biased(tensors)
    g = unfused.gelu_for(tensors["x"], accurate)(z, approximate)
    given = {name: tensor.to(z.dtype) for name, tensor in tensors.items()}
    if term in (IDENTITY, SQUARE):
        return unfused.add_up(g * g if term == SQUARE else z, dim, accurate)
    if term == RESPONSE_GRAD:
        return _unfused_response_grad(z, given["grad_rescaled"], given["scale"], options)
    if term in (RESPONSE, GRN):
        squares = unfused.add_up(g * g, dim, accurate) if term == GRN else z
        scales = unfused.response(
            unfused.root(squares), given["scale"], options.channel_axis(z.dim()), options.eps
        )
        if term == RESPONSE:
            return scales
        given["scale"] = scales
    if term in (RESCALED, GRN):
        return g * given["scale"] + given["shift"] if "shift" in given else g * given["scale"]
    grad_rescaled = given["grad_rescaled"]
    if term not in _LIKE_X:
        sums = [
            unfused.add_up(terms, dim, accurate) for terms in (grad_rescaled * g, grad_rescaled)
        ]
        return torch.stack(sums) if term == SHIFT_GRAD else sums[0]
    if term == X_GRAD_VIA_MEAN:
        through_statistic = given["shift"] / math.prod([z.shape[d] for d in dim])
    else:
        norm = given.get("norm", z.new_ones(()))
        through_statistic = given["shift"] / norm.where(norm != 0, math.inf) * g
    return unfused.derivative(z, approximate) * (grad_rescaled * given["scale"] + through_statistic)


def _unfused_response_grad(
    squares: Tensor, grad_scale: Tensor, weight: Tensor, options: PassOptions
) -> Tensor:
    norm, axis = root(squares), options.channel_axis(squares.dim())
    divisor = norm.mean(axis, True) + options.eps
    grad_weight = grad_scale * norm / divisor
    grad_norm = (grad_scale * weight - (grad_weight * weight).mean(axis, True)) / divisor
    return torch.stack([grad_norm / norm.where(norm != 0, math.inf), grad_weight])


# ---- The operation, and its operators ----


RESCALE = Operation(
    options=PassOptions,
    dtypes={},
    check=_check,
    program=_program,
    through_operator=_through_operator,
    unfused=_unfused,
    batched=_batched,
    gradients=_gradients,
    default_dtype=_default_dtype,
    like_x=lambda options: options.term in _LIKE_X,
)
_TENSORS = "Tensor x, Tensor? outer, Tensor? scale, Tensor? shift, Tensor? norm"
_PASS = f"{_TENSORS}, str term, int[] dim, str approximate"
gelu_rescale_step = define(RESCALE, "gelu_rescale_step", _PASS)
with_eps = define(RESCALE, "gelu_rescale_step.eps", f"{_PASS}, float eps")
