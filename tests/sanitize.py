"""Runs every CUDA kernel family, forward and backward, for compute-sanitizer: `make sanitize`."""

import itertools

import torch
from cases import FAMILIES, TAPERED, Case, assert_right, assert_right_gradient, planned_as_large

from numba_gelu_sum import gelu_sum

if __name__ == "__main__":
    for dtype, large in itertools.product((torch.float32, torch.bfloat16), (False, True)):
        for case in (Case("plain", (4, 14, 40), 0), *FAMILIES, TAPERED):
            print(dtype, case, flush=True)
            x = case.tensor(dtype, "cuda").requires_grad_()
            with planned_as_large(large):
                result = gelu_sum(x, case.dim)
            incoming = torch.randn_like(result)
            (gradient,) = torch.autograd.grad(result, x, incoming)
            # On the CPU, so that the sanitizer spends no time on the reference.
            assert_right(result.cpu(), x.cpu(), case.dim)
            assert_right_gradient(gradient.cpu(), x.cpu(), incoming.cpu(), case.dim)
