"""What a call would do, in words."""

import math
from typing import Any

import torch

from .core import jobs, operands, passes
from .core.operands import ITEMSIZE
from .frontend import arguments, backends, other_arrays, routes, tensors, torch_internals


@torch_internals.never_traced
def explain(x: Any, dim: Any) -> str:
    if isinstance(x, torch.Tensor):
        request, dtype = arguments.check_tensor_call({"x": x}, dim, False, False, "none", None)
        if not routes.has_kernels(x):
            return f"kernel: none; PyTorch's own expression runs on {x.device}"
        if not tensors.has_bytes(x) and x.numel():
            return "kernel: none yet; this tensor has no memory of its own to read"
        view, device = tensors.check_memory(x, "x")[1], x.get_device()
        result_dtype = arguments.NAMES[dtype]
    else:
        _, _, view, device, _ = other_arrays.describe(x, "x")
        request = arguments.request(len(view.shape), dim, False, False, "none")
        result_dtype = view.dtype

    shape = operands.result_shape(view.shape, request.dims, False)
    views = {"x": view, "out": operands.dense_view("out", result_dtype, shape)}
    place = "cpu" if device == backends.CPU else f"cuda:{device}"
    lines = {"job": f"{view.shape} {view.dtype} on {place}, dim {request.dims} -> {shape}"}
    read, scratch = 0, "0 bytes"
    for job in passes.forward(views, request):
        launch = backends.backend(device).plan(job)[0]
        lines |= launch.describe()
        read = jobs.count(job.kept + job.reduced) * ITEMSIZE[view.dtype]
        if launch.parts > 1:
            scratch = f"{launch.partial_bytes:,} bytes for {launch.parts} parts"
            scratch += ", which a second pass adds up"
    lines.setdefault("kernel", "none; the result is empty")
    lines["bytes moved"] = f"{read:,} read, {math.prod(shape) * ITEMSIZE[result_dtype]:,} written"
    lines["scratch"] = scratch
    return "\n".join(f"{name + ':':<13}{value}" for name, value in lines.items())
