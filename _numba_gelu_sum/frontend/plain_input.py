"""What `gelu_sum_plain` refuses, since the plain kernel itself checks nothing."""

from typing import Any

import torch
from torch.autograd import forward_ad

from . import arguments, backends, tensors, torch_internals


def check_plain_input(x: Any) -> None:
    if not isinstance(x, torch.Tensor):
        raise TypeError(f"x must be a CUDA tensor, got {type(x).__name__}")
    arguments.check_dense(x, "x")
    if x.dtype not in (torch.float32, torch.float64):
        raise TypeError(f"x's dtype must be float32 or float64, got {x.dtype}; use gelu_sum")
    if x.dim() != 3:
        raise ValueError(f"x must be 3-D, got shape {tuple(x.shape)}; use gelu_sum")
    recording = x.requires_grad and torch.is_grad_enabled()
    if recording or forward_ad.unpack_dual(x).tangent is not None:
        raise RuntimeError("x's gradient is being recorded, and this kernel has none; use gelu_sum")
    if not (x.is_cuda and tensors.has_kernels(x)):
        raise ValueError(f"x must be on a CUDA GPU, got {x.device}; use gelu_sum")
    if not tensors.is_plain(x) or torch_internals.surely_traced():
        raise TypeError("x must be an ordinary tensor, outside any tracer or mode; use gelu_sum")
    tensors.check_memory({"x": x})
    backends.cuda_driver()  # says what to install
