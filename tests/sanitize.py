"""Runs every CUDA kernel family, forward and backward, for compute-sanitizer: `make sanitize`.

With the arguments I and N, it runs only every Nth check from the Ith.
"""

import functools
import itertools
import sys

import torch
from cases import (
    FAMILIES,
    SMALL_OF_EACH,
    TAPERED,
    Case,
    assert_right,
    assert_right_gradient,
    assert_right_with_gradients,
    operand_shapes,
    planned_as_large,
    weights,
)

from numba_gelu_sum import gelu_mean, gelu_sum


def dense(case, dtype, large):
    x = case.tensor(dtype, "cuda").requires_grad_()
    with planned_as_large(large):
        result = gelu_sum(x, case.dim)
    incoming = torch.randn_like(result)
    (gradient,) = torch.autograd.grad(result, x, incoming)
    # On the CPU, so that the sanitizer spends no time on the reference.
    assert_right(result.cpu(), x.cpu(), case.dim)
    assert_right_gradient(gradient.cpu(), x.cpu(), incoming.cpu(), case.dim)


def weighted(case, varying):
    shapes = operand_shapes(case)
    x, bias = case.tensor(torch.bfloat16, "cuda"), torch.randn(shapes["kept"], device="cuda")
    weight = weights(shapes[varying], torch.bool if varying == "all" else x.dtype, "cuda")
    with planned_as_large(varying == "all"):
        assert_right_with_gradients(gelu_mean, x, case.dim, weight, bias)


def checks():
    cases = Case("plain", (4, 14, 40), 0), *FAMILIES, TAPERED
    for arguments in itertools.product(cases, (torch.float32, torch.bfloat16), (False, True)):
        yield functools.partial(dense, *arguments)
    cases = *SMALL_OF_EACH, *(case for case in FAMILIES if case.split)
    for arguments in itertools.product(cases, ("all", "reduced")):
        yield functools.partial(weighted, *arguments)


if __name__ == "__main__":
    first, step = map(int, sys.argv[1:] or (0, 1))
    for check in itertools.islice(checks(), first, None, step):
        print(check.func.__name__, *check.args, flush=True)
        check()
