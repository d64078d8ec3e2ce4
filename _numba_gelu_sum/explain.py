"""`explain`: describes the plan of a `gelu_sum` call in words, without running it."""

import math
from typing import Any

import torch

from .core import program
from .core.layout import ITEMSIZE, View, dense_view
from .frontend import backends, other_arrays, tensors, torch_internals
from .frontend.checks import NAMES, view_of
from .frontend.operation import Call, check_shapes, check_tensors
from .ops.reduce import REDUCE, ReduceOptions, forward_jobs


@torch_internals.never_traced
def explain(x: Any, dim: Any, weight: Any, bias: Any) -> str:
    others = {"weight": weight, "bias": bias}
    given = {"x": x} | {name: array for name, array in others.items() if array is not None}
    call = Call(REDUCE, ReduceOptions(1, dim, False, "none"), None)
    if not isinstance(x, torch.Tensor):
        arrays = other_arrays.describe_all(REDUCE, [*given], [*given.values()])
        named = zip(given, arrays, strict=True)
        views = {name: view_of(name, array.dtype, *array.layout) for name, array in named}
        return _in_words(views, *check_shapes(call, views, views["x"].dtype), arrays[0].device)
    checked = check_tensors(call, given)
    if not tensors.has_kernels(x):
        return f"kernel: none; PyTorch's own expression runs on {x.device}"
    if not all(map(tensors.has_bytes, given.values())):
        return "kernel: none yet; this tensor has no memory of its own to read"
    views = {name: view for name, (_, view) in tensors.check_memory(given).items()}
    return _in_words(views, *checked, x.get_device())


def _in_words(inputs: dict[str, View], call: Call, shape: tuple[int, ...], device: int) -> str:
    (x, *others), options = inputs.values(), call.options
    out = dense_view("out", NAMES[call.dtype], shape)
    where = "cpu" if device == backends.CPU else f"cuda:{device}"
    lines = {"job": f"{x.shape} {x.dtype} on {where}, dim {options.dim} -> {out.shape}"}
    backend = backends.backend(device)
    planned = forward_jobs(inputs | {"out": out}, options, backend.fuses)
    lines["kernel"], read, scratch = "none; the result is empty", 0, "0 bytes"
    if planned:
        launch = backend.plan(planned[-1])[0]  # Any earlier jobs only add up weights.
        lines |= launch.describe()
        read = sum(map(_distinct_bytes, inputs.values()))
        scratch = f"{program.partials_start(planned) + launch.partial_bytes:,} bytes"
        if launch.parts > 1:
            scratch += f" for {launch.parts} parts, which a second pass adds up"
    for view in others:
        lines[view.array] = f"{view.shape} {view.dtype}"
    lines["bytes moved"] = f"{read:,} read, {_distinct_bytes(out):,} written"
    if "weight" in inputs:
        lines["bytes moved"] += "; less where weights are zero"
    lines["scratch"] = scratch
    return "\n".join(f"{name + ':':<13}{value}" for name, value in lines.items())


def _distinct_bytes(view: View) -> int:
    sizes = (size if view.strides[d] else min(size, 1) for d, size in enumerate(view.shape))
    return math.prod(sizes) * ITEMSIZE[view.dtype]
