"""The GPU's planner is pure, so its rules are checked at any size without a GPU."""

import math

import pytest
import torch
from cases import (
    FAMILIES,
    cuda_fuses,
    cuda_plan,
    gpu_launches,
    gpu_plan,
    options_for,
    planned_as_large,
)
from properties import given, settings, st

from _numba_gelu_sum.core.layout import ITEMSIZE, dense_view, result_shape
from _numba_gelu_sum.cpu import backend as cpu_backend
from _numba_gelu_sum.cuda import launches
from _numba_gelu_sum.ops import reduce as reduce_op


def test_the_small_job_gets_the_plain_kernel():
    (launch,) = gpu_plan((4, 14, 40), 0)[1]
    assert launch.variant.family == "plain"
    assert math.prod(launch.grid + launch.block) >= 14 * 40


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("case", FAMILIES, ids=str)
@planned_as_large(False)
def test_the_shared_cases_reach_their_families(case, dtype):
    launches = gpu_launches(case.tensor(dtype, "cpu"), case.dim, "tanh")
    assert (launches[0].variant.family, len(launches) == 2) == (case.family, case.split)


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
    for planned in (launches, cpu_backend.plan_job(job)):  # the CPU makes the same promise
        assert planned[0].partial_bytes <= max(8 << 20, x_bytes // 100)
    for launch in launches:
        assert 0 < launch.grid[0] < 1 << 31 and 0 < launch.grid[1] < 1 << 16
        assert 0 < math.prod(launch.block) <= 512
        assert launch.shared_bytes <= 48 << 10


@settings(max_examples=500)
@given(
    st.lists(st.integers(0, 13).flatmap(lambda e: st.integers(1, 1 << e)), min_size=3, max_size=3),
    st.integers(0, 2),
    st.sampled_from(["bfloat16", "float32"]),
    st.sampled_from(["bool", "float64"]),
    st.booleans(),
)
def test_a_weighted_mean_has_room_for_both_its_sums(sizes, dim, dtype, weight_dtype, whole):
    shape = *sizes[:2], sizes[2] * (8 if whole else 1)
    views = {
        "x": dense_view("x", dtype, shape),
        "weight": dense_view("weight", weight_dtype, shape),
        "out": dense_view("out", dtype, result_shape(shape, [dim], False)),
    }
    (job,) = reduce_op.forward_jobs(views, options_for(3, dim, mean=True), cuda_fuses)
    assert all(launch.shared_bytes <= 48 << 10 for launch in cuda_plan(job))


@given(
    st.sampled_from([32, 64]).flatmap(
        lambda b: st.tuples(*[st.integers(1, 2 ** (b - 1) - 1)] * 2, st.just(b))
    )
)
def test_division_by_multiplication_is_exact(drawn):
    n, size, bits = drawn
    _, magic, shift = launches.division_by(size, bits)
    for value in (n, n // size * size, max(n // size * size - 1, 0)):
        assert 2 * value * (int(magic) % (1 << bits)) >> bits >> int(shift) == value // size
