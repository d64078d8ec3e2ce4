"""What a call would do, in words."""

import math
from typing import Any

import torch

from .core import jobs
from .frontend import arguments, backends, interfaces, other_arrays, routes, torch_internals


def explain(x: Any, dim: Any) -> str:
    if isinstance(x, torch.Tensor):
        request, dtype = routes.check_tensor_call(x, dim, False, False, "none", None)
        if not routes.has_kernels(x):
            return f"kernel: none; PyTorch's own expression runs on {x.device}"
        if not torch_internals.has_bytes(x) and x.numel():
            return "kernel: none yet; this tensor has no memory of its own to read"
        view, device, result_dtype = (
            interfaces.tensor_view(x),
            x.get_device(),
            arguments.NAMES[dtype],
        )
    else:
        _, view, device, _, _ = other_arrays.describe(x)
        request = arguments.request(len(view.shape), dim, False, False, "none")
        result_dtype = view.dtype

    out = jobs.dense_view(jobs.result_shape(view.shape, request.dims, False), result_dtype)
    job = jobs.reduction(view, out, request)
    launches = backends.plan(job, device)
    read = jobs.count(job.kept) * jobs.count(job.reduced) * jobs.ITEMSIZE[view.dtype]
    written = math.prod(out.shape) * jobs.ITEMSIZE[out.dtype]
    place = "cpu" if device == backends.CPU else f"cuda:{device}"
    lines = {
        "job": f"{view.shape} {view.dtype} on {place}, dim {request.dims} -> {out.shape}",
        **(launches[0].describe() if launches else {"kernel": "none; the result is empty"}),
        "bytes moved": f"{read:,} read, {written:,} written",
        "scratch": f"{backends.scratch_bytes(job, launches):,} bytes",
    }
    if len(launches) == 2:
        lines["scratch"] += f" for {launches[0].parts} parts, which a second pass adds up"
    return "\n".join(f"{name + ':':<13}{value}" for name, value in lines.items())
