"""What is measured."""

import itertools
import math
import random
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor


class Case(NamedTuple):
    group: str
    shape: tuple[int, ...]
    dim: tuple[int, ...]
    dtype: str = "float32"
    layout: str = "contiguous"
    form: str = "none"
    backward: bool = False
    compiled_peers: bool = True

    def tensor(self, device: str) -> torch.Tensor:
        def new(*shape: int) -> torch.Tensor:
            return torch.randn(shape, dtype=getattr(torch, self.dtype), device=device)

        *outer, last = self.shape
        if self.layout == "channels-last":
            x = new(self.shape[0], *self.shape[2:], self.shape[1]).movedim(-1, 1)
        elif self.layout == "transposed":
            x = new(*outer[:-1], last, outer[-1]).mT
        elif self.layout == "sliced":
            x = new(*outer, last + 8)[..., :last]
        elif self.layout == "misaligned":
            x = new(math.prod(self.shape) + 1)[1:].view(self.shape)
        else:
            x = new(*self.shape)
        return x.requires_grad_(self.backward)

    @property
    def x_bytes(self) -> int:
        return math.prod(self.shape) * getattr(torch, self.dtype).itemsize

    @property
    def result_bytes(self) -> int:
        return self.x_bytes // math.prod(self.shape[d] for d in self.dim)

    @property
    def least_bytes(self) -> int:
        """What any implementation must read and write."""
        if self.backward:
            return 3 * self.x_bytes + 2 * self.result_bytes
        return self.x_bytes + self.result_bytes


def step(
    function: Callable[[Tensor], Tensor], x: Tensor, grad_output: Tensor, backward: bool
) -> Tensor:
    return torch.autograd.grad(function(x), x, grad_output)[0] if backward else function(x)


def agrees(got: Tensor, wanted: Tensor) -> bool:
    """Loosely, since a peer need only be computing the same thing."""
    return bool((got - wanted).norm(dtype=torch.float32) <= 0.05 * wanted.norm(dtype=torch.float32))


_SMALL = (4, 14, 40)
_FIRST_AXIS = [(4, 8192, 8192), (64, 1024, 4096), (1048576, 4, 32)]
_AXES = [
    ((32, 1024, 48, 128), (2,), "contiguous"),
    ((65536, 4096), (1,), "contiguous"),
    ((1 << 28,), (0,), "contiguous"),
    ((128, 64, 254, 254), (2, 3), "contiguous"),
    ((1024, 3072, 6, 6), (2, 3), "channels-last"),
    ((16777216, 16), (1,), "contiguous"),
    ((128, 4096, 4095), (1,), "contiguous"),
    ((1024, 3072, 6, 6), (2, 3), "contiguous"),
]
_AWKWARD = [
    ((5, 6007, 8009), (0,), "contiguous"),
    ((301, 1013, 997), (0,), "contiguous"),
    ((40000000, 5), (0,), "contiguous"),
    ((645, 22560, 5), (0,), "transposed"),
    ((38, 91175, 44), (0,), "transposed"),
    ((48, 3072, 2048), (0,), "transposed"),
    ((4, 8192, 8192), (0,), "transposed"),
    ((4, 8191, 8192), (0,), "transposed"),
    ((400, 8, 1505, 42), (1,), "transposed"),
    ((11982, 2, 56, 52), (1,), "transposed"),
    ((3, 17, 3000000), (0,), "transposed"),
    ((1536, 1168, 80), (0,), "channels-last"),
    ((8192, 1024, 16), (0, 2), "contiguous"),
    ((4096, 4096, 5), (2,), "sliced"),
]
_TRAINING = [
    ((4, 8192, 8192), (0,)),
    ((64, 1024, 4096), (0,)),
    ((65536, 4096), (1,)),
    ((1024, 3072, 6, 6), (2, 3)),
]
CPU_MEDIUM = [  # sizes that models use
    ((1, 1216, 7, 7), (2, 3)),
    ((32, 1216, 7, 7), (2, 3)),
    ((1, 128, 3072), (1,)),
    ((1, 300, 48, 128), (2,)),
    ((500000, 12), (1,)),
    ((12, 1000, 1001), (0,)),
]
_CPU_LARGE = [((64, 512, 1024), (0,)), ((4096, 4096), (1,)), ((1048576, 8), (0,))]
_BOTH = ("float32", "bfloat16")


def gpu_cases(seed: int) -> list[Case]:
    forward = [(shape, (0,), "contiguous") for shape in _FIRST_AXIS] + _AXES
    return [
        Case("small", _SMALL, (0,)),
        Case("small", _SMALL, (0,), backward=True),
        *(Case("forward", s, d, t, layout) for t in _BOTH for s, d, layout in forward),
        *(
            Case("forward", s, d, "float16", layout, compiled_peers=False)
            for s, d, layout in forward
        ),
        *(Case("training", s, d, t, backward=True) for t in _BOTH for s, d in _TRAINING),
        *(
            Case("training", s, d, "float16", backward=True, compiled_peers=False)
            for s, d in _TRAINING
        ),
        *(
            Case("forms", s, d, t, form=form, compiled_peers=False)
            for s, d in _TRAINING[1:3]
            for t in (*_BOTH, "float64")
            for form in ("none", "tanh")
        ),
        *(
            Case("awkward", s, d, t, layout, backward=backward)
            for backward in (False, True)
            for s, d, layout in _AWKWARD
            for t in _BOTH
        ),
        *random_cases(seed, 72),
    ]


def cpu_cases(seed: int) -> list[Case]:
    medium = [("float32", False), ("bfloat16", False), ("float32", True)]
    return [
        Case("small", _SMALL, (0,)),
        Case("small", _SMALL, (0,), backward=True),
        *(Case("medium", s, d, t, backward=b) for t, b in medium for s, d in CPU_MEDIUM),
        *(Case("forward", s, d, t) for t in _BOTH for s, d in _CPU_LARGE),
        *(Case("training", s, d, backward=True) for s, d in _CPU_LARGE),
        *(Case("forms", *CPU_MEDIUM[3], t, compiled_peers=False) for t in ("float16", "float64")),
        Case("scaling", (640, 512, 1024), (0,), compiled_peers=False),
        *random_dense_cases(seed, 60),
    ]


def random_dense_cases(seed: int, number: int) -> list[Case]:
    """From a thousand elements to eight million; a third each in bfloat16 and with backward."""
    generator, cases = random.Random(seed), []
    for i in range(number):
        shape, dim = random_job(generator, 2 ** generator.uniform(10, 23))
        dtype, backward = "bfloat16" if i % 3 == 1 else "float32", i % 3 == 2
        cases.append(Case("random", shape, dim, dtype, backward=backward, compiled_peers=False))
    return cases


def random_cases(seed: int, number: int) -> list[Case]:
    """Random shapes, axes and layouts: half from 1 KB up, half from 256 MB up.

    A third have a backward pass. Only the large ones are also compiled.
    """
    generator, cases = random.Random(seed), []
    for i in range(number):
        dtype = ("float32", "bfloat16", "float32", "float16")[i // 2 % 4]
        least = 2 ** generator.uniform(28 if i % 2 else 10, 30 if i % 2 else 28)
        elements = least / getattr(torch, dtype).itemsize
        shape, dim = random_job(generator, elements)
        layouts = [
            "contiguous",
            "contiguous",
            "misaligned",
            "sliced",
            "transposed",
            "channels-last",
        ]
        layout = generator.choice(layouts[: min(len(shape) + 3, 6)])
        options = {"backward": i % 3 == 2, "compiled_peers": i % 2 == 1}
        cases.append(Case("random", shape, dim, dtype, layout, "none", **options))
    return cases


def _next_prime(least: int) -> int:
    candidates = itertools.count(least)
    return next(n for n in candidates if all(n % k for k in range(2, math.isqrt(n) + 1)))


def random_job(
    generator: random.Random, elements: float
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """A shape of about that many elements, and the axes to reduce."""
    rank = generator.choice([1, 2, 2, 3, 3, 3, 4, 4])
    weights = [generator.uniform(0.15, 1) for _ in range(rank)]
    shape = [max(2, round(elements ** (weight / sum(weights)))) for weight in weights]
    kind = generator.choice(["round", "round", "any", "prime"])  # as most real sizes are
    if kind == "round":
        shape = [size if size < 8 else size // 8 * 8 for size in shape]
    longest = shape.index(max(shape))
    shape[longest] = 1
    shape[longest] = math.ceil(elements / math.prod(shape) / 8) * 8 + generator.choice([0, 0, 1])
    if kind == "prime":
        shape = [_next_prime(size) for size in shape]
    dim = tuple(sorted(generator.sample(range(rank), generator.randint(1, max(1, rank - 1)))))
    return tuple(shape), dim
