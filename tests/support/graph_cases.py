"""Graphs, and the check that the tests of scatters and weighted segments share."""

import numpy as np
import torch

from benchmarks import reference
from numba_gelu_sum import (
    gelu_scatter_mean,
    gelu_scatter_sum,
    gelu_segment_mean,
    gelu_segment_sum,
    group,
)

# Shapes of a weight and a bias for messages of (edges, heads, width). They meet every kind of job.
OPERANDS = {
    "nothing": lambda e, h, w: (None, None),
    "edge features": lambda e, h, w: (None, (e, h, w)),
    "edge weights": lambda e, h, w: ((e, 1, 1), (e, h, w)),
    "attention": lambda e, h, w: ((e, h, 1), (h, w)),
    "gates": lambda e, h, w: ((e, h, w), (e, 1, w)),
    "shared": lambda e, h, w: ((h, 1), ()),
}
INDICES = {
    "random": lambda edges, size: torch.randint(size, (edges,)),
    "skewed": lambda edges, size: ends(edges, size),
    "a star": lambda edges, size: torch.full((edges,), size - 1),
    "falling": lambda edges, size: torch.arange(edges).flip(0) * size // max(edges, 1),
}


def ends(edges, rows, device="cpu", skew=3):
    """A few rows have most of the edges, and many have none."""
    return (rows * torch.rand(edges, device=device) ** skew).long().clamp(max=rows - 1)


def graph(kind, edges, columns, device="cpu", dtype=torch.float32, gathered=True, rows=50):
    """The arguments of a scatter into `rows` rows. A quarter of the weights are zero."""
    nodes = rows + 7 if gathered else edges
    given = {"x": torch.randn(nodes, *columns, device=device).to(dtype)}
    given["index"] = ends(edges, rows, device).flip(0)
    if gathered:
        given["source"] = nodes - 1 - ends(edges, nodes, device)
    weight, bias = OPERANDS[kind](edges, *columns)
    if weight is not None:
        given["weight"] = (2 * torch.rand(weight, device=device) - 0.5).relu().to(dtype)
    if bias is not None:
        given["bias"] = torch.randn(bias, device=device).to(dtype)
    return given


def index_of(offsets, rows):
    """Each row's segment, or -1."""
    index = torch.bucketize(torch.arange(rows, device=offsets.device), offsets.long(), right=True)
    return torch.where(index < len(offsets), index - 1, -1)


def call(given, size=None, mean=False, grouped=False, **options):
    if "offsets" in given:
        return (gelu_segment_mean if mean else gelu_segment_sum)(**given, **options)
    given = dict(given)
    if grouped:
        given["index"] = group(given["index"], size)
        if "source" in given:
            given["source"] = group(given["source"], len(given["x"]))
    return (gelu_scatter_mean if mean else gelu_scatter_sum)(**given, size=size, **options)


def errors(found, given, grad_output=None, **options):
    """Each as a fraction of its bound."""
    given = {name: one.detach() for name, one in given.items()}
    if grad_output is not None:
        given["grad_output"] = grad_output
    if "offsets" in given:
        given["index"] = index_of(given["offsets"], len(given["x"]))
        options.setdefault("empty", torch.nan)
    return reference.edge_errors(found, given, **options)


def outcomes(function, given, trained=("x", "weight", "bias"), grad_output=None):
    """function(given)'s result and gradients, and the grad_output."""
    given = {name: one.detach() if torch.is_tensor(one) else one for name, one in given.items()}
    names = [name for name in trained if name in given and given[name].is_floating_point()]
    leaves = [given[name].requires_grad_() for name in names]
    result = function(given)
    grad_output = torch.randn_like(result) if grad_output is None else grad_output
    gradients = torch.autograd.grad(result, leaves, grad_output)
    for leaf, gradient in zip(leaves, gradients, strict=True):
        assert (gradient.shape, gradient.dtype) == (leaf.shape, leaf.dtype)
    return {"result": result.detach(), **dict(zip(names, gradients, strict=True))}, grad_output


def assert_right(given, size=50, mean=False, grouped=True, trained=("x", "weight", "bias"), **more):
    found, grad_output = outcomes(
        lambda given: call(given, size, mean, grouped, **more), given, trained
    )
    rows = len(given["offsets"]) - 1 if "offsets" in given else size
    assert found["result"].shape == (rows, *given["x"].shape[1:])
    assert found["result"].is_contiguous()
    # On the CPU, so that a sanitizer spends no time on the reference.
    on_cpu = ({name: one.cpu() for name, one in each.items()} for each in (found, given))
    options = {name: more[name] for name in ("approximate", "empty") if name in more}
    worst = errors(*on_cpu, grad_output.cpu(), mean=mean, **options)
    assert max(worst.values()) <= 1, worst
    return found


def assert_grouped(index, size):
    values = index.cpu().numpy()
    offsets = np.r_[0, np.bincount(values, minlength=size).cumsum()]
    wanted = values, np.argsort(values, kind="stable"), offsets
    for part, right in zip(vars(group(index, size)).values(), wanted, strict=True):
        assert (part.dtype, part.device) == (torch.int32, index.device)
        np.testing.assert_array_equal(part.cpu().numpy(), right)


def wild_grouping(edges, size, device="cpu"):
    """What a damaged pickle could hold: any integers at all."""
    grouping = group(torch.zeros(edges, dtype=torch.int32, device=device), size)
    limits = torch.iinfo(torch.int32)
    for part, reach in zip(vars(grouping).values(), (size, edges, edges), strict=True):
        part.random_(-reach // 4, reach * 5 // 4 + 1)
        part[torch.randint(len(part), (2,))] = part.new_tensor([limits.min, limits.max])
    return grouping
