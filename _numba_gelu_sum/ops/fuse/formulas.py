"""Proves that a module is a GELU, a GRN, or idle.

Two formulas that are made only of smooth operations are the same if they agree at random points,
the *probes*. A clamp or a slice could hide between those, so only listed operations are allowed.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx import Node

from ...frontend.unfused import response
from .tracing import INPUT, LeftAlone, copy_of, paths

_ARITHMETIC = {"add", "sub", "neg", "mul", "div", "truediv", "pow", "square", "sqrt", "rsqrt"}
_IN_GELU = _ARITHMETIC | {"gelu", "erf", "erfc", "tanh", "sigmoid"}
NORMS = {"norm", "vector_norm"}
_CASTS = {"float", "to", "type_as"}
_VIEWS = {"view", "reshape", "flatten", "unsqueeze", "permute", "transpose", "movedim", "getitem"}
_IN_GRN = _ARITHMETIC | NORMS | _CASTS | _VIEWS | {"mean", "sum", "addcmul", "reciprocal"}
_IN_GRN |= {"shape", "size", "dtype", "contiguous", "expand_as", "view_as"}
_DROPOUTS = {"dropout", "dropout1d", "dropout2d", "dropout3d"}
_RANKS = 3, 4, 5
# A probe has batch and spatial sizes, and a scale for its values. Small values show where eps is.
_PROBES = [((2, 3, 4, 2), scale) for scale in (1, 1e-4, 1e-10)]
_PROBES += [((3, 2, 3, 5), scale) for scale in (1e4, 1e-7, 1e-13)]


class NoGrn(LeftAlone):
    """A module follows a GELU as a GRN would, but is not proved to be one."""


def is_idle(module: nn.Module) -> bool:
    """Whether the module returns its input unchanged, in training too."""
    try:
        graphs = _in_both_modes(module, _DROPOUTS)
    except LeftAlone:
        return False
    for *_, output in graphs:
        result = output.args[0]
        while isinstance(result, Node) and result.kwargs.get("p") == 0:
            result = result.args[0]
        if getattr(result, "target", None) != "input":
            return False
    return True


def gelu_approximation(module: nn.Module) -> str | None:
    """The `approximate` of the GELU that the module computes, or None if it is no GELU."""
    try:
        _only_path(module, _IN_GELU)
    except LeftAlone:
        return None
    x = torch.linspace(-3, 3, 240, dtype=torch.float64).sinh().view(2, 3, 40)
    for approximate in ("none", "tanh"):
        if _agrees(_run(module, {}, x.clone()), F.gelu(x, approximate=approximate), 1e-10):
            return approximate
    return None


def operations_of(module: nn.Module) -> set[str]:
    """The names of the operations that the module applies to one input, if it can be traced."""
    try:
        traced = [path for rank in _RANKS for path in paths(module, [INPUT], {}, rank)]
    except LeftAlone:
        return set()
    return {_name(node) for path in traced for node in path.graph.nodes}


def as_grn(module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[int, Any]:
    """Map each rank where the module is a GRN to (weight name, bias name, eps, channels_last)."""
    names = [name for name, _ in module.named_parameters()]
    orders = [*itertools.permutations([*names, None][:2])] if len(names) <= 2 else []
    by_rank, faults = {}, []
    for rank in _RANKS:
        try:
            nodes = _only_path(module, _IN_GRN, args, kwargs, rank)
        except LeftAlone as error:
            faults.append(str(error))
            continue
        numbers = {n for node in nodes if _name(node) == "add" for n in _numbers(node)}
        tolerance = 1e-5 if _CASTS & {*map(_name, nodes)} else 1e-10
        for channels_last, order, eps in itertools.product((True, False), orders, [*numbers, 0]):
            candidate = *order, float(eps), channels_last
            if order[0] and _is_grn(module, args, kwargs, rank, candidate, tolerance):
                by_rank[rank] = candidate
                break
    if not by_rank:
        is_traced = len(faults) < len(_RANKS)
        raise NoGrn("it computes something other than a GRN" if is_traced else faults[1])
    return by_rank


def _is_grn(
    module: nn.Module, args: Any, kwargs: Any, rank: int, candidate: Any, tolerance: float
) -> bool:
    weight, bias, eps, channels_last = candidate
    generator, parameters = torch.Generator().manual_seed(0), dict(module.named_parameters())
    channels, axis = parameters[weight].numel(), -1 if channels_last else 1

    def random(*shape: int) -> Tensor:
        return torch.rand(shape, generator=generator, dtype=torch.float64) * 3 - 1

    for sizes, scale in _PROBES:
        x, w = scale * random(*sizes[: rank - 1], channels), random(channels)
        b = scale * random(channels) if bias else torch.zeros_like(w)
        norm = torch.linalg.vector_norm(x, 2, [*range(1, rank - 1)], True)
        expected = (x * response(norm, w, -1, eps) + b).movedim(-1, axis)
        values = {id(parameters[name]): value for name, value in ((weight, w), (bias, b)) if name}
        x = x.movedim(-1, axis).contiguous()
        if not _agrees(_run(module, values, x, *args, **kwargs), expected, tolerance):
            return False
    # A cast could leave the result wider than the input.
    halves = {key: value.bfloat16() for key, value in values.items()}
    result = _run(module, halves, x.bfloat16(), *args, **kwargs)
    return result is not None and result.dtype == torch.bfloat16


def _only_path(
    module: nn.Module, allowed: set[str], args: Any = (), kwargs: Any = None, rank: Any = None
) -> list[Node]:
    """The module's nodes, which must be the same in training and in evaluation."""
    graphs = _in_both_modes(module, allowed, args, kwargs, rank)
    if len({str(nodes[0].graph) for nodes in graphs}) > 1:
        raise LeftAlone("what it computes depends on its mode")
    return graphs[0]


def _in_both_modes(
    module: nn.Module, allowed: set[str], args: Any = (), kwargs: Any = None, rank: Any = None
) -> list[list[Node]]:
    """The module's nodes in training and in evaluation. All their operations must be allowed."""
    if type(module).__call__ is not nn.Module.__call__:
        raise LeftAlone("its class has a __call__ of its own")
    traced = paths(module, [INPUT, *args], kwargs or {}, rank)
    if len(traced) != 2:
        raise LeftAlone("it branches on its input")
    if any(path.kept or path.sets_attributes for path in traced):
        raise LeftAlone("it stores something as it runs")
    graphs = [[*path.graph.nodes] for path in traced]
    for node in itertools.chain(*graphs):
        computes = node.op not in ("placeholder", "output")
        is_assertion = _name(node) == "eq" and not node.users
        if computes and not is_assertion and not (_name(node) in allowed and _hides_nothing(node)):
            raise LeftAlone(f"it uses {_name(node)}")
        if not node.meta.get("records_gradient", True):
            raise LeftAlone("it stops a gradient")
    return graphs


def _hides_nothing(node: Node) -> bool:
    """A tensor may be indexed only to add axes, and a division must not round."""
    if _name(node) != "getitem" or _name(node.all_input_nodes[0]) in ("shape", "size"):
        return not node.kwargs.get("rounding_mode")
    index = node.args[1] if isinstance(node.args[1], tuple) else (node.args[1],)
    return all(item in (None, ..., slice(None)) for item in index)


def _name(node: Node) -> str:
    """A node's operation. A function from outside PyTorch keeps its module's name as a prefix."""
    if node.target is getattr:
        return str(node.args[1])
    name = getattr(node.target, "__name__", str(node.target))
    is_foreign = not str(getattr(node.target, "__module__", "torch")).startswith(("torch", "_op"))
    return f"{node.target.__module__}.{name}" if is_foreign else name.removeprefix("linalg_")


def _numbers(node: Node) -> Iterator[float]:
    given: Iterable[Any] = *node.args, *node.kwargs.values()
    return (value for value in given if isinstance(value, (int, float)))


def _run(module: nn.Module, values: Mapping[int, Tensor], *args: Any, **kwargs: Any) -> Any:
    """Run a copy with `values` as its parameters. Give None if it fails or needs other tensors."""

    def value_of(tensor: Tensor) -> Tensor | None:
        return values[id(tensor)].view(tensor.shape).clone() if id(tensor) in values else None

    try:
        result = type(module).forward(copy_of(module, value_of), *args, **kwargs)
    except Exception:
        return None
    return result if isinstance(result, Tensor) else None


def _agrees(result: Tensor | None, expected: Tensor, tolerance: float) -> bool:
    if result is None or result.shape != expected.shape:
        return False
    return bool((result - expected).abs().max() <= tolerance * expected.abs().max())
