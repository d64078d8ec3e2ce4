"""A size that was never seen gets the planners' own plan, without running them."""

import gc
import random
import tracemalloc

import numpy as np
import pytest
import torch
from cases import assert_right, assert_right_with_gradients, tuning
from rescale_cases import trained_grn

from _numba_gelu_sum.core import program, symbolic
from _numba_gelu_sum.cpu import backend as cpu_backend
from _numba_gelu_sum.cpu import compiler
from _numba_gelu_sum.cuda.launches import parameters_of
from _numba_gelu_sum.frontend import backends, plan_cache
from _numba_gelu_sum.ops import segments
from numba_gelu_sum import gelu_mean, gelu_rescale, gelu_scatter_mean, gelu_segment_sum, gelu_sum


def dry_gpu():
    """It plans and packs as a GPU does, and compiles and launches nothing."""
    backend = pytest.importorskip("_numba_gelu_sum.cuda.runtime.backend", reason="needs numba-cuda")

    class Dry(backend.Gpu):
        def __init__(self):
            self.tuning, self._kernels = tuning(), {}

        def _compile(self, planned):
            roles = {access.role: k for k, access in enumerate(planned.variant.accesses)}
            self._kernels[planned.variant] = (
                repr(planned.variant),
                parameters_of(planned),
                roles,
            )
            return self._kernels[planned.variant]

    return Dry()


@pytest.fixture(params=["gpu", "cpu"])
def dry_run(request, monkeypatch):
    """Gives the lists of the plans that planners made, and that traces made in their place."""

    def compared(self, *layouts):
        before = len(planned)
        plan = for_new_sizes(self, *layouts)
        if len(planned) == before:
            assert repr(plan).translate(brackets) == repr(self._planner(*layouts)).translate(
                brackets
            )
            traced.append(planned.pop())
        return plan

    backend, brackets = (
        dry_gpu() if request.param == "gpu" else cpu_backend.Cpu(None),
        dict.fromkeys(b"[](), "),
    )
    monkeypatch.setattr(segments, "_read_offsets", lambda *given: None)
    monkeypatch.setattr(segments, "check_offsets", lambda *given: None)
    backend.run, backend.start_check = lambda *given: None, lambda *given: bool
    planned, traced, build, for_new_sizes = (
        [],
        [],
        program.build,
        plan_cache.DynamicPlanner._for_new_sizes,
    )
    monkeypatch.setattr(compiler, "load", lambda variant: 1 + hash(variant) % (1 << 40))
    monkeypatch.setattr(backends, "backend", lambda device: backend)
    monkeypatch.setattr(program, "build", lambda *given: planned.append(1) or build(*given))
    monkeypatch.setattr(plan_cache.DynamicPlanner, "_for_new_sizes", compared)
    plan_cache.clear()
    yield planned, traced
    plan_cache.clear()


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, requires_grad=dtype.is_floating_point)


def train(result, *inputs):
    torch.autograd.grad(result, inputs, torch.empty_like(result))


def dense(a, b):
    train(gelu_sum(x := empty(a, b, 96), 1), x)


def padded(a, b):
    x, bias = empty(a, b, 640, dtype=torch.bfloat16), empty(640)
    train(gelu_mean(x, 1, weight=empty(a, b, 1, dtype=torch.bool), bias=bias), x, bias)


def weighted(a, b):
    x, weight = empty(a, 8, b), empty(a, 1, b)
    train(gelu_mean(x, 2, weight=weight), x, weight)


def sliced(a, b):
    train(gelu_mean(x := empty(a, b, 192)[..., 64:128], 1), x)


def channels_last(a, b):
    x = empty(2, a, b, 64).permute(0, 3, 1, 2)
    train(gelu_rescale(x, (2, 3), lambda mean: mean), x)


def grn(a, b):
    train(GRN(x := empty(1, 32, a, b)), x, GRN.weight, GRN.bias)
    with torch.no_grad():
        GRN(x)


def into_out(a, b):
    gelu_sum(torch.empty(a, b, 24), 1, out=torch.empty(a, 24))


def arrays(a, b):
    gelu_mean(np.empty((a, b, 24), "f4")[::-1], 1, weight=np.empty((a, b, 1), bool))


def packed(a, b):
    train(gelu_segment_sum(x := empty(a * b, 48), torch.zeros(a + 1, dtype=torch.int64)), x)


def graph(a, b):
    x, ends = empty(a, 16), torch.zeros(a * b // 4, dtype=torch.int64)
    train(gelu_scatter_mean(x, ends, a, source=ends), x)


GRN = trained_grn(32, channels_last=False)
LOOPS = [dense, padded, weighted, sliced, channels_last, grn, into_out, arrays, packed, graph]


@pytest.mark.parametrize("step", LOOPS)
def test_traces_take_over_a_loop_and_give_the_same_plans(dry_run, step):
    (planned, traced), rng = dry_run, random.Random(0)
    for count in range(150):
        if count == 90:
            planned.clear(), traced.clear()
        step(rng.randint(2, 48), rng.randint(5, 300))
    assert len(planned) < len(traced) / 5


@pytest.mark.parametrize("step", LOOPS[:-1])
def test_sizes_that_change_a_plans_structure(dry_run, step):
    rng, sizes = random.Random(1), [0, 1, 1, 2, 3, 4, 5, 8, 31, 64, 65, 300]
    for _ in range(80):
        step(rng.choice(sizes[:-1]), rng.choice(sizes))
    assert dry_run[1]


def test_a_trace_keeps_every_check(device):
    room = torch.full((4000,), 8.0, device=device)

    def call(rows, weights, out_start=3000, out_rows=None, out_stride=1):
        out = room.as_strided((out_rows or rows,), (out_stride,), out_start)
        return gelu_sum(room[: rows * 9].view(rows, 9), 1, weight=room[:weights, None], out=out)

    for rows in range(20, 30):
        assert call(rows, rows).tolist() == [576] * rows
    for message, spoilt in {
        "must broadcast": (31, 30),
        "overlaps": (32, 32, 287),
        "out must have": (33, 33, 3000, 34),
        "overlap itself": (35, 35, 3000, None, 0),
    }.items():
        with pytest.raises(ValueError, match=message):
            call(*spoilt)
    x, weight, out = room[:360].clone().view(40, 9), room[:40, None], room[3000:3040]
    x.untyped_storage().resize_(359 * 4)
    with pytest.raises(ValueError, match="must have memory"):
        gelu_sum(x, 1, weight=weight, out=out)


def test_a_layout_that_cannot_be_traced_is_planned_each_time_and_traced_once():
    def planner(shape, strides, misalignment):
        calls.append(shape)
        return [*range(shape[0])] if shape[0] > 10 else ["few", shape[0]]

    calls, dynamic_planner = [], plan_cache.DynamicPlanner(planner)
    for size in [*range(20, 40), *range(2, 10)]:
        assert [*dynamic_planner.plan((size,), (1,), 0)] == planner((size,), (1,), 0)
        calls.pop()
    assert (dynamic_planner.traces, len(calls)) == (2, 20 + 2 + 2)


def test_a_class_stops_tracing_if_no_trace_is_used_again():
    def planner(shape, strides, misalignment):
        return [symbolic.specialised(shape[0] // 2)]

    dynamic_planner = plan_cache.DynamicPlanner(planner)
    assert all(dynamic_planner.plan((n,), (1,), 0)[0] == n // 2 for n in range(2, 400))
    assert dynamic_planner.traces == plan_cache.MAX_TRACES


def test_new_sizes_are_right_after_many_others(device):
    rng = random.Random(2)
    for _ in range(25):
        batch, length = rng.randint(1, 9), rng.randint(1, 200)
        x = torch.randn(batch, length, 64, device=device)
        assert_right(gelu_sum(x, 1), x, 1)
        assert_right_with_gradients(gelu_mean, x, 1, x[..., :1] > 0, empty=0)


def test_new_sizes_leave_nothing_behind_for_the_garbage_collector(device):
    def run(sizes):
        for size in sizes:
            gelu_sum(storage.as_strided((2 + size % 7, 8), (8 + size, 1)))
        return tracemalloc.get_traced_memory()[0], gc.get_stats()[0]["collections"]

    storage = torch.full((900_000,), 8.0, device=device)
    tracemalloc.start()
    try:
        run(range(1000))
        gc.collect()
        before, after = run(range(1000, 2000)), run(range(2000, 22_000))
    finally:
        tracemalloc.stop()
    assert after[0] - before[0] < 100_000 and after[1] - before[1] <= 1


def test_an_option_that_is_always_new_does_not_fill_the_memory(monkeypatch):
    monkeypatch.setattr(plan_cache, "MAX_KEYS", 16)
    plan_cache.clear()
    results = [gelu_mean(torch.empty(0), empty=n).item() for n in range(50)]
    assert results == [*range(50)] and len(plan_cache.classes) <= 16
