"""The GPU's planner is pure, so its rules are checked at any size without a GPU."""

import math

import pytest
import torch
from cases import FAMILIES, TAPERED, gpu_launches, gpu_plan
from hypothesis import given, settings
from hypothesis import strategies as st

from _numba_gelu_sum.core.jobs import OUT
from _numba_gelu_sum.core.operands import ITEMSIZE
from _numba_gelu_sum.cpu import plan as cpu_plan
from _numba_gelu_sum.cuda.runtime import parameters


def test_the_small_job_gets_the_plain_kernel():
    (launch,) = gpu_plan((4, 14, 40), 0)[1]
    assert launch.variant.family == "plain"
    assert math.prod(launch.grid + launch.block) >= 14 * 40


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("case", FAMILIES, ids=str)
def test_the_shared_cases_reach_their_families(case, dtype):
    launches = gpu_launches(case.tensor(dtype, "cpu"), case.dim, "tanh")
    assert (launches[0].variant.family, len(launches) == 2) == (case.family, case.split)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_tapered_case_ends_in_short_parts(dtype):
    first, _ = gpu_plan(TAPERED.shape, TAPERED.dim, dtype)[1]
    long_parts = first.arguments.long_parts
    assert 0 < long_parts < first.parts


@pytest.mark.parametrize("shape", [(448, 1247), (272, 115), (990, 19), (1496, 48)], ids=str)
def test_a_small_input_is_spread_thin_in_one_launch(shape):
    (launch,) = gpu_plan(shape, 0)[1]
    loads = math.prod(shape) / launch.variant.width
    assert loads / math.prod(launch.grid + launch.block) <= 2 * launch.variant.depth


@pytest.mark.parametrize("case", FAMILIES[-3:], ids=str)
def test_a_transposed_result_is_walked_in_patches(case):
    (launch,) = gpu_launches(case.tensor(torch.float32, "cpu"), case.dim)
    along_x, along_result, _ = launch.arguments.kept
    assert 1 < along_x.size <= 8 and along_result.strides[OUT] == 4


@pytest.mark.parametrize("piece", [3, 8, 16])
def test_a_block_joins_short_pieces_only_in_a_large_input(piece):
    large, medium = (gpu_plan((rows, 1024, piece), (0, 2))[1][0] for rows in (65536, 1024))
    assert large.block[0] * piece * 4 > 128
    assert medium.block[0] == 1


@pytest.mark.parametrize(
    ("columns", "dtype", "split"),
    [(112_800, "float32", True), (90_000, "float32", False), (150_000, "bfloat16", True)],
)
def test_a_sum_is_split_if_its_blocks_would_just_overflow_the_gpu(columns, dtype, split):
    assert (gpu_plan((645, columns), 0, dtype)[1][0].parts > 1) == split


def test_a_new_size_needs_no_new_kernel():
    shapes = [(r, b, d) for r in (9, 64, 1001) for b in (300, 1024) for d in (256, 4104)]
    assert len({gpu_plan(shape, 0)[1][0].variant for shape in shapes}) == 1


def test_indices_widen_past_int32():
    assert gpu_plan((4, 8192, 8192), 0)[1][0].variant.index_bits == 32
    assert gpu_plan((1 << 32,), 0)[1][0].variant.index_bits == 64
    assert gpu_plan((2, 1 << 31), 0)[1][0].variant.index_bits == 64


@settings(max_examples=1500)
@given(
    st.lists(st.integers(0, 33).flatmap(lambda e: st.integers(1, 1 << e)), min_size=1, max_size=4),
    st.sets(st.integers(0, 3), min_size=1),
    st.sampled_from(["float16", "bfloat16", "float32", "float64"]),
    st.sampled_from([1, 20, 132]),
)
def test_plans_keep_the_hardware_limits_and_the_memory_promise(sizes, dims, dtype, multiprocessors):
    while math.prod(sizes) > 1 << 37:
        sizes = sizes[1:]
    dim = sorted({d % len(sizes) for d in dims})
    job, launches = gpu_plan(tuple(sizes), dim, dtype, multiprocessors=multiprocessors)
    x_bytes = math.prod(sizes) * ITEMSIZE[dtype]
    for planned in (launches, cpu_plan.plan(job)):  # the CPU makes the same promise
        assert planned[0].partial_bytes <= max(8 << 20, x_bytes // 100)
    for launch in launches:
        assert 0 < launch.grid[0] < 1 << 31 and 0 < launch.grid[1] < 1 << 16
        assert 0 < math.prod(launch.block) <= 512
        assert launch.shared_bytes <= 48 << 10


@given(
    st.sampled_from([32, 64]).flatmap(
        lambda b: st.tuples(*[st.integers(1, 2 ** (b - 1) - 1)] * 2, st.just(b))
    )
)
def test_division_by_multiplication_is_exact(drawn):
    n, size, bits = drawn
    _, magic, shift = parameters.division_by(size, bits)
    for value in (n, n // size * size, max(n // size * size - 1, 0)):
        assert 2 * value * (int(magic) % (1 << bits)) >> bits >> int(shift) == value // size
