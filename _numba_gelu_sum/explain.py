"""What a call would do, in words."""

import math
from typing import Any

import torch

from . import arguments, arrays, foreign, layout, private, program, routes


def explain(x: Any, dim: Any) -> str:
    if isinstance(x, torch.Tensor):
        request, dtype = routes.check_tensor_call(x, dim, False, False, "none", None)
        if not routes.has_kernels(x):
            return f"kernel: none; PyTorch's own expression runs on {x.device}"
        if not private.has_bytes(x) and x.numel():
            return "kernel: none yet; this tensor has no memory of its own to read"
        view, device, result_dtype = arrays.tensor_view(x), x.get_device(), arguments.NAMES[dtype]
    else:
        _, view, device, _, _ = foreign.describe(x)
        request = arguments.request(len(view.shape), dim, False, False, "none")
        result_dtype = view.dtype

    out = layout.dense_view(layout.result_shape(view.shape, request.dims, False), result_dtype)
    job = layout.reduction(view, out, request)
    launches = program.plan(job, device)
    read = layout.count(job.kept) * layout.count(job.reduced) * layout.ITEMSIZE[view.dtype]
    written = math.prod(out.shape) * layout.ITEMSIZE[out.dtype]
    place = "cpu" if device == program.CPU else f"cuda:{device}"
    lines = {
        "job": f"{view.shape} {view.dtype} on {place}, dim {request.dims} -> {out.shape}",
        **(launches[0].describe() if launches else {"kernel": "none; the result is empty"}),
        "bytes moved": f"{read:,} read, {written:,} written",
        "scratch": f"{program.scratch_bytes(job, launches):,} bytes",
    }
    if len(launches) == 2:
        lines["scratch"] += f" for {launches[0].parts} parts, which a second pass adds up"
    return "\n".join(f"{name + ':':<13}{value}" for name, value in lines.items())
