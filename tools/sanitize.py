"""Run every CUDA kernel family, forward and backward, for compute-sanitizer: `make sanitize`."""

import torch

from _numba_gelu_sum import reference
from numba_gelu_sum import explain, gelu_sum

# shape, dim, offset of the first element. Each tensor ends where its allocation does.
LAYOUTS = [
    ((4, 14, 40), 0, 0),
    ((3, 37, 24), 1, 0),
    ((9001, 8), 0, 0),
    ((301, 16), 1, 0),
    ((80_000,), 0, 0),
    ((5, 1027), 1, 0),
    ((80_003,), 0, 3),
    ((150, 36), 1, 0),
    ((41, 49), 1, 1),
    ((37, 333), 0, 0),
    ((20_001, 3), 0, 0),
]


def main() -> None:
    for dtype in (torch.float32, torch.bfloat16):
        for shape, dim, offset in LAYOUTS:
            flat = torch.randn(offset + torch.Size(shape).numel(), dtype=dtype)
            x = flat.cuda()[offset:].view(shape).requires_grad_()
            result = gelu_sum(x, dim)
            incoming = torch.randn(result.shape, dtype=dtype)
            (gradient,) = torch.autograd.grad(result, x, incoming.cuda())
            error = max(
                reference.sum_error(result.cpu(), x.cpu(), dim),
                reference.gradient_error(gradient.cpu(), x.cpu(), incoming.unsqueeze(dim)),
            )
            print(dtype, shape, explain(x, dim).splitlines()[1], f"error {error:.2f}")
            if error > 1:
                raise SystemExit("wrong result")


if __name__ == "__main__":
    main()
