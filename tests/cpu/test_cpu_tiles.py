"""The CPU's tiles, folds and threads, at sizes where each of them matters."""

import math
import random
import sys

import pytest
import torch
from cases import assert_right, gpu_plan

from _numba_gelu_sum.cpu import backend as cpu_backend
from _numba_gelu_sum.frontend import backends, plan_cache
from _numba_gelu_sum.frontend.backends import parallel_for
from numba_gelu_sum import gelu_mean, gelu_sum

MODEL_SHAPES = [
    ((1, 1216, 7, 7), (2, 3)),
    ((1, 128, 3072), (1,)),
    ((1, 30, 48, 128), (2,)),
    ((10_000, 12), (1,)),
    ((10_000, 12), (0,)),
    ((12, 100, 101), (0,)),
    ((64, 32, 7, 7), (0, 2, 3)),
    ((100_003,), (0,)),
]


def scattered(draw, values):
    """The same values, perhaps with permuted axes and gaps."""
    order = list(range(values.dim()))
    if draw.random() < 0.3:
        draw.shuffle(order)
    steps = [draw.choice([1] * 12 + [2]) for _ in order]
    sizes = [values.shape[d] * steps[d] + draw.choice([0] * 10 + [3]) for d in order]
    room = values.new_zeros(sizes).permute([order.index(d) for d in sorted(order)])
    slices = (slice(0, size * step, step) for size, step in zip(values.shape, steps, strict=True))
    return room[tuple(slices)].copy_(values)


@pytest.mark.parametrize("seed", range(4))
def test_every_term_counts_once_in_random_layouts(seed, set_threads):
    draw = random.Random(seed)
    for _ in range(100):
        elements, rank = 2 ** draw.uniform(1, 17), draw.randint(1, 6)
        shares = [draw.uniform(0.02, 1) ** 2 for _ in range(rank)]
        shape = [round(elements ** (share / sum(shares))) for share in shares]
        dim = sorted(draw.sample(range(rank), draw.randint(1, rank)))
        # From 8 up GELU is exactly x, and these sums are exact.
        x = scattered(draw, torch.randint(8, 12, shape).float()).requires_grad_()
        mask = torch.rand([draw.choice([size, 1]) for size in shape]) < draw.choice([0.1, 0.9])
        weight = draw.choice([None, scattered(draw, mask)])
        counted = torch.ones(shape) if weight is None else weight.expand(shape)
        set_threads(draw.randint(1, 5))

        result, exact = gelu_sum(x, dim, weight=weight), (x * counted).sum(dim)
        grad_output = scattered(draw, torch.randint(1, 9, exact.shape).float())
        assert torch.equal(result, exact)
        assert torch.equal(*(torch.autograd.grad(y, x, grad_output)[0] for y in (result, exact)))
        out = gelu_mean(x.detach(), dim, weight=weight, out=grad_output)
        torch.testing.assert_close(out, exact / counted.sum(dim), equal_nan=True)


@pytest.mark.parametrize("inner", [1, 3, 8, 20])
def test_rows_of_every_short_length_keep_to_themselves(inner):
    for rows in [*range(1, 70), 127, 513, 2047, 2049]:
        x = torch.randint(8, 12, (37, rows, inner)).float()
        x[1::2] = torch.nan
        torch.testing.assert_close(gelu_sum(x, 1), x.sum(1), rtol=0, atol=0, equal_nan=True)


def test_folds_of_equal_terms_do_not_drift():
    for rows in (64, 512, 2048, 8192, 8704):
        for inner in (1, 2):
            x = torch.linspace(1, 16, 61).view(-1, 1, 1).repeat(1, rows, inner)
            assert_right(gelu_sum(x, 1), x, 1)


@pytest.mark.parametrize(("shape", "dim"), MODEL_SHAPES, ids=str)
def test_a_few_hundred_kilobytes_feed_many_threads_with_equal_bits(shape, dim, set_threads):
    first = cpu_backend.plan_job(gpu_plan(shape, dim, "float32")[0])[0]
    assert first.shared and first.tasks >= 16

    x, outcomes = torch.randn(shape, requires_grad=True), []
    mask = torch.rand(shape[-1]).cumsum(0) < shape[-1] / 4
    for threads in (1, 2, 3, 7, 16):
        set_threads(threads)
        results = gelu_sum(x, dim), gelu_sum(x, dim, weight=mask)
        outcomes.append([*results, *torch.autograd.grad(results, x, results)])
    assert_right(outcomes[0][0], x, dim)
    assert all(all(map(torch.equal, outcome, outcomes[0])) for outcome in outcomes)


def test_only_a_large_input_goes_to_pytorchs_threads_and_works_without(monkeypatch):
    def counting(*arguments):
        calls.append(arguments)
        return parallel_for(*arguments)

    calls = []
    for team in (counting, None):
        monkeypatch.setattr(backends, "backend", lambda device, team=team: cpu_backend.Cpu(team))
        for shape in ((4, 14, 40), (4, 140, 400)):
            plan_cache.clear()
            assert gelu_sum(torch.full(shape, 8.0)).sum() == 8 * math.prod(shape)
    plan_cache.clear()
    assert len(calls) == 1


@pytest.mark.skipif(sys.platform != "linux", reason="uses mprotect")
def test_no_vector_reaches_past_an_operand(python):
    script = """
        import ctypes, itertools, mmap, torch
        from numba_gelu_sum import gelu_sum

        def fenced(values, at_end):
            size = -(-values.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
            room = torch.frombuffer(mmap.mmap(-1, size + 2 * mmap.PAGESIZE), dtype=torch.uint8)
            for fence in (room[0], room[-mmap.PAGESIZE]):
                page = ctypes.c_void_p(fence.data_ptr())
                assert ctypes.CDLL(None).mprotect(page, mmap.PAGESIZE, 0) == 0
            start = mmap.PAGESIZE + at_end * (size - values.nbytes)
            inside = room[start : start + values.nbytes]
            return inside.view(values.dtype).view(values.shape).copy_(values)

        right, sizes = True, [1, 3, 7, 9, 33, 63, 65, 131]
        for rows, columns, dim, at_end in itertools.product(sizes, sizes, (0, 1), (0, 1)):
            x = fenced(torch.full((rows, columns), 8.0), at_end).requires_grad_()
            mask = fenced(torch.ones(columns, dtype=torch.bool), at_end)
            out = fenced(torch.ones(x.shape[1 - dim]), at_end)
            right &= bool((torch.autograd.grad(gelu_sum(x, dim), x, out)[0] == 1).all())
            gelu_sum(x.detach(), dim, weight=mask, out=out)
            right &= bool((out == 8 * x.shape[dim]).all())
        print(right)
    """
    assert python(script) == "True"


def test_a_bias_gradient_has_the_same_bits_however_threads_cut_its_columns(set_threads):
    x, bias = torch.randn(64, 768), torch.randn(768, requires_grad=True)
    result, gradients = gelu_sum(x, 1, bias=bias), []
    for threads in (1, 4, 7):
        set_threads(threads)
        gradients += torch.autograd.grad(result, bias, result, retain_graph=True)
        gradients += torch.autograd.grad(gelu_sum(x, bias=bias), bias, x[0])
    assert all(map(torch.equal, gradients[2:], gradients))
