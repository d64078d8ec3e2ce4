"""Runs every CUDA kernel family, forward and backward, for compute-sanitizer: `make sanitize`.

With the arguments I and N, it runs only every Nth check from the Ith.
"""

import functools
import itertools
import sys

import graph_cases
import pytest
import rescale_cases
import torch
from cases import (
    AWKWARD,
    FAMILIES,
    LONG_ROWS,
    REORDERED,
    SMALL_OF_EACH,
    TRANSPOSED,
    Case,
    assert_right,
    assert_right_gradient,
    assert_right_with_gradients,
    operand_shapes,
    planned_as_large,
    weights,
)
from segment_cases import LENGTHS, assert_right_with_gradient, offsets_of, wild_offsets

from numba_gelu_sum import gelu_mean, gelu_scatter_sum, gelu_segment_sum, gelu_sum


def dense(case, dtype, large, **changes):
    x = case.tensor(dtype, "cuda").requires_grad_()
    with planned_as_large(large, **changes):
        result = gelu_sum(x, case.dim)
        grad_output = torch.randn_like(result)
        (gradient,) = torch.autograd.grad(result, x, grad_output)
    # On the CPU, so that the sanitizer spends no time on the reference.
    assert_right(result.cpu(), x.cpu(), case.dim)
    assert_right_gradient(gradient.cpu(), x.cpu(), grad_output.cpu(), case.dim)


def weighted(case, varying):
    shapes = operand_shapes(case)
    x, bias = case.tensor(torch.bfloat16, "cuda"), torch.randn(shapes["kept"], device="cuda")
    weight = weights(shapes[varying], torch.bool if varying == "all" else x.dtype, "cuda")
    with planned_as_large({"all": True, "reduced": False, "kept": None}[varying]):
        assert_right_with_gradients(gelu_mean, x, case.dim, weight, bias)


def rescaled(case, dtype, large):
    with planned_as_large(large):
        rescale_cases.assert_right(case.tensor(dtype, "cuda"), case.dim, "norm")


def grn(shape, channels_last, large):
    layer = rescale_cases.trained_grn(
        shape[-1 if channels_last else 1], channels_last=channels_last
    )
    x, plain = torch.randn(shape).cuda(), functools.partial(rescale_cases.plain_grn, layer.cuda())
    with planned_as_large(large):
        rescale_cases.assert_same_step(layer, plain, x, [], rtol=1e-4, atol=1e-4)
        with torch.no_grad():
            torch.testing.assert_close(layer(x), plain(x), rtol=1e-4, atol=1e-4)


def segments(width, dtype):
    for lengths in LENGTHS.values():
        x = torch.randn(sum(lengths) + 9, width, dtype=dtype, device="cuda")
        assert_right_with_gradient(x[9:], offsets_of(lengths, "cuda"))
        assert_right_with_gradient(x, offsets_of(lengths, "cuda", start=4), mean=True, check=False)


def wild_segments(width, dtype):
    x = torch.randn(5000, width, dtype=dtype, device="cuda", requires_grad=True)
    for entries, integer in itertools.product((2, 40, 9000), (torch.int32, torch.int64)):
        result = gelu_segment_sum(x, wild_offsets(len(x), entries, "cuda", integer), check=False)
        assert torch.autograd.grad(result, x, torch.ones_like(result))[0].isfinite().all()


def scatters(kind, columns, dtype, mean):
    given = graph_cases.graph(kind, 2500, columns, "cuda", dtype)
    graph_cases.assert_right(given, mean=mean)
    wild = {"index": (2500, 50), "source": (2500, 57)}
    wild = {name: graph_cases.wild_grouping(*sizes, "cuda") for name, sizes in wild.items()}
    graph_cases.outcomes(lambda given: graph_cases.call(given | wild, mean=mean), given)


def weighted_segments(kind, columns, dtype, mean):
    given = graph_cases.graph(kind, 2500, columns, "cuda", dtype, gathered=False)
    given["offsets"], _ = offsets_of(LENGTHS["mixed"], "cuda", start=4), given.pop("index")
    graph_cases.assert_right(given, mean=mean, check=False)
    given["offsets"] = wild_offsets(2500, 40, "cuda")
    graph_cases.outcomes(lambda given: graph_cases.call(given, mean=mean, check=False), given)


def groupings(kind):
    for edges, size in ((0, 3), (1, 1), (1500, 255), (9000, 600)):
        graph_cases.assert_grouped(graph_cases.INDICES[kind](edges, size).cuda(), size)


def wild_indices(integer):
    x, ends = torch.randn(700, 8, device="cuda"), torch.randint(-200, 900, (2, 3000)).to(integer)
    ends[:, 5], ends[:, 9] = torch.iinfo(integer).min, torch.iinfo(integer).max
    with pytest.raises(ValueError, match="range"):
        gelu_scatter_sum(x, ends[0].cuda(), 700, source=ends[1].cuda())


def checks():
    yield from (functools.partial(groupings, kind) for kind in graph_cases.INDICES)
    yield from (functools.partial(wild_indices, one) for one in (torch.int32, torch.int64))
    rows = itertools.cycle([((4, 24), torch.bfloat16, False), ((3, 5), torch.float32, True)])
    for kind in graph_cases.OPERANDS:
        yield functools.partial(scatters, kind, *next(rows))
    yield functools.partial(scatters, "edge weights", (2, 520), torch.float32, True)
    for kind in ("attention", "edge weights"):
        yield functools.partial(weighted_segments, kind, *next(rows))
    for check, width in itertools.product((segments, wild_segments), (1, 3, 100, 520)):
        yield functools.partial(check, width, torch.float32 if width % 2 else torch.bfloat16)
    cases = Case("plain", (4, 14, 40), 0), *FAMILIES, LONG_ROWS
    for arguments in itertools.product(cases, (torch.float32, torch.bfloat16), (None, False, True)):
        yield functools.partial(dense, *arguments)
    for case in (*AWKWARD, *TRANSPOSED, REORDERED):
        yield functools.partial(dense, case, torch.bfloat16, True, many_pieces=0)
    cases = *SMALL_OF_EACH, *(case for case in FAMILIES if case.split)
    for arguments in itertools.product(cases, ("all", "reduced", "kept")):
        yield functools.partial(weighted, *arguments)
    for case in (*AWKWARD[2:4], Case("general", (7001, 3), 0), Case("general", (3, 5001), 1)):
        yield functools.partial(weighted, case, "all" if case in AWKWARD else "kept")
    for shape, last, large in itertools.product([(3, 40, 9, 40), (1, 7, 5)], *[(True, None)] * 2):
        yield functools.partial(grn, shape, bool(last), large)
    for case, large in itertools.product(cases, (None, True)):
        yield functools.partial(rescaled, case, torch.bfloat16, large)


if __name__ == "__main__":
    first, step = map(int, sys.argv[1:] or (0, 1))
    for check in itertools.islice(checks(), first, None, step):
        print(check.func.__name__, *check.args, flush=True)
        check()
