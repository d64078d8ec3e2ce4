"""What a call would do, in words."""

import math
from typing import Any

import torch

from .core import operands, passes, program
from .core.operands import ITEMSIZE, View
from .frontend import arguments, backends, other_arrays, tensors, torch_internals


@torch_internals.never_traced
def explain(x: Any, dim: Any, weight: Any, bias: Any) -> str:
    given = arguments.present(x, None, weight, bias)
    if isinstance(x, torch.Tensor):
        request, dtype = arguments.check_tensor_call(given, dim, False, False, "none", None)
        if not tensors.has_kernels(x):
            return f"kernel: none; PyTorch's own expression runs on {x.device}"
        if any(tensor.numel() and not tensors.has_bytes(tensor) for tensor in given.values()):
            return "kernel: none yet; this tensor has no memory of its own to read"
        views = {name: tensors.check_memory(tensor, name)[1] for name, tensor in given.items()}
        return _in_words(views, request, arguments.NAMES[dtype], x.get_device())
    arrays = other_arrays.describe_all(given)
    views = {one.view.array: one.view for one in arrays}
    request = other_arrays.checked_request(views, dim, False, False, "none")
    return _in_words(views, request, views["x"].dtype, arrays[0].device)


def _in_words(inputs: dict[str, View], request: passes.Request, dtype: str, device: int) -> str:
    x, *others = inputs.values()
    out = operands.dense_view("out", dtype, operands.result_shape(x.shape, request.dims, False))
    place = "cpu" if device == backends.CPU else f"cuda:{device}"
    lines = {"job": f"{x.shape} {x.dtype} on {place}, dim {request.dims} -> {out.shape}"}
    planned = passes.forward(inputs | {"out": out}, request)
    lines["kernel"], read, scratch = "none; the result is empty", 0, "0 bytes"
    if planned:
        launch = backends.backend(device).plan(planned[-1])[0]  # any before it add up weights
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
