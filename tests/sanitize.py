"""Runs every CUDA kernel family, forward and backward, for compute-sanitizer: `make sanitize`."""

import torch
from cases import FAMILIES, TAPERED, Case, assert_right, assert_right_gradient

from numba_gelu_sum import gelu_sum

if __name__ == "__main__":
    for dtype in (torch.float32, torch.bfloat16):
        for case in (Case("plain", (4, 14, 40), 0), *FAMILIES, TAPERED):
            print(dtype, case, flush=True)
            x = case.tensor(dtype, "cuda").requires_grad_()
            result = gelu_sum(x, case.dim)
            incoming = torch.randn_like(result)
            (gradient,) = torch.autograd.grad(result, x, incoming)
            # On the CPU, so that the sanitizer spends no time on the reference.
            assert_right(result.cpu(), x.cpu(), case.dim)
            assert_right_gradient(gradient.cpu(), x.cpu(), incoming.cpu(), case.dim)
