"""Checking and sorting indices: by the GPU's kernel, its emulation, and PyTorch."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import graph_cases
import numpy as np
import pytest
import torch
from cases import OPS, tuned
from graph_cases import INDICES, assert_grouped
from torch.fx.experimental.proxy_tensor import make_fx

from _numba_gelu_sum.frontend import backends
from numba_gelu_sum import gelu_scatter_sum, gelu_segment_sum, group


@pytest.fixture(params=["cpu", "emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def place(request):
    """A device. The emulator's blocks are small, so that a few hundred edges need several."""
    with contextlib.ExitStack() as patches:
        if request.param == "emulated":
            patches.enter_context(tuned(grouping_warps=2, grouping_bins=16))
            patches.enter_context(
                request.getfixturevalue("emulator").grouping_in_place_of_pytorch()
            )
        yield "cuda" if request.param == "cuda" else "cpu"


@pytest.mark.parametrize(("edges", "size"), [(0, 15), (1, 1), (70, 14), (530, 31)])
@pytest.mark.parametrize("kind", INDICES)
def test_a_grouping_is_a_stable_sort(place, kind, edges, size):
    assert_grouped(INDICES[kind](edges, size).to(place), size)


def test_an_index_of_any_layout(place):
    both = torch.randint(20, (90, 2), device=place)
    for index in (both[:, 1], both.int()[1:, 1], both[0, :1].expand(40), both[:0, 0]):
        assert_grouped(index, 20)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", INDICES)
def test_graphs_on_both_sides_of_the_kernels_limit(kind):
    rng = np.random.default_rng(0)
    sizes = [(e, s) for e in (1023, 1025, 8193) for s in (254, 255, 256, 510)]
    for edges, size in [*sizes, *(10 ** rng.uniform(0, 6.4, (40, 2))).astype(int).tolist()]:
        assert_grouped(INDICES[kind](edges, size).cuda(), size)


@pytest.mark.parametrize("sorts", [True, False], ids=["small", "large"])
@pytest.mark.parametrize(("name", "value"), [("index", 1 << 32), ("source", -1), ("source", 16)])
def test_a_bad_value_is_named_and_the_next_call_works(place, name, value, sorts):
    given = graph_cases.graph("edge features", 150, (1, 4), place, rows=9)
    bad = given | {name: given[name].clone()}
    bad[name][141] = value
    with tuned() if sorts else tuned(grouping_reads=0):
        with pytest.raises(ValueError, match=rf"{name}\[141\] = {value}$"):
            gelu_scatter_sum(**bad, size=9)
        graph_cases.assert_right(given, 9, grouped=False)


def test_one_end_grouped_and_the_other_plain(place):
    given = graph_cases.graph("nothing", 70, (1, 4), place, rows=9)
    wanted = gelu_scatter_sum(**given, size=9)
    for name, size in {"index": 9, "source": 16}.items():
        mixed = given | {name: group(given[name], size)}
        assert torch.equal(gelu_scatter_sum(**mixed, size=9), wanted)


def test_the_operators_check_what_they_are_given(place):
    index = torch.tensor([2, 0, 2], device=place)
    assert [one.tolist() for one in OPS.check_indices(None, 0, index, 3)] == [[], [2, 0, 2]]
    assert [one.tolist() for one in OPS.check_indices(index, 3, index[1:2], 1)] == [[2, 0, 2], [0]]
    assert [one.tolist() for one in OPS.sort_edges(index, 3)] == [[1, 0, 2], [0, 1, 1, 3]]
    with pytest.raises(TypeError, match="int32 or int64"):
        OPS.check_indices(index.short(), 3, None, 0)


def test_a_repeated_call_keeps_every_check(place):
    x, index = torch.full((3,), 8.0, device=place), torch.tensor([2, 0, 2], device=place)
    freed = index.clone()
    freed.untyped_storage().resize_(16)
    for spoilt, message in (
        ({"index": freed}, "index must have memory"),
        ({"source": freed}, "source must have memory"),
        ({"source": index[1:]}, "source must have the index's length"),
        ({"x": x.to("meta")}, "index must be on meta"),
        ({"size": 2}, r"index\[0\] = 2"),
        ({"x": x[:2]}, r"source\[0\] = 2"),
    ):
        given = {"x": x, "index": index, "size": 3, "source": index.clone()}
        assert gelu_scatter_sum(**given).tolist() == [8, 0, 16]
        with pytest.raises(ValueError, match=message):
            gelu_scatter_sum(**given | spoilt)
    traced = make_fx(lambda index: group(index, 3)._order)(group(index, 3)._index.long())
    assert traced(index.roll(-1)).tolist() == [0, 1, 2]


def test_one_launch_checks_both_ends_and_sorts(emulator):
    given = graph_cases.graph("nothing", 40, (1, 4), rows=9)
    with tuned(grouping_warps=1, grouping_bins=16), emulator.grouping_in_place_of_pytorch() as runs:
        gelu_scatter_sum(**given, size=9)
    assert [launch.variant.family for launch in runs] == ["grouping"]


@pytest.mark.gpu
def test_groupings_never_wait_and_plain_indices_wait_once():
    given, gpu = graph_cases.graph("edge weights", 9000, (2, 8), "cuda"), backends.gpu(0)
    grouped = given | {"index": group(given["index"], 50), "source": group(given["source"], 57)}
    for each, waits in ((grouped, 0), (given, 1)):
        graph_cases.outcomes(lambda given: gelu_scatter_sum(**given, size=50), each)
        torch.cuda.set_sync_debug_mode("error")  # which sees PyTorch's waits, and not ours
        try:
            with mock.patch.object(gpu, "_found_fault", wraps=gpu._found_fault) as wait:
                graph_cases.outcomes(lambda given: gelu_scatter_sum(**given, size=50), each)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert wait.call_count == waits


@pytest.mark.gpu
@pytest.mark.parametrize("ends", ["offsets", "index"])
def test_the_host_waits_for_the_check_and_not_for_the_sum(ends):
    """An expanded x makes the sum long without taking memory."""
    x = torch.full((1, 1 << 16), 8.0, device="cuda").expand(1 << 20, -1)
    offsets, index = torch.tensor([0, len(x)], device="cuda"), x.new_zeros(len(x), dtype=torch.long)
    for _ in range(2):  # the first compiles
        torch.cuda.synchronize()
        sums = gelu_segment_sum(x, offsets) if ends == "offsets" else gelu_scatter_sum(x, index, 1)
        is_busy = not torch.cuda.current_stream().query()
    assert is_busy and (sums == 8 * len(x)).all()


@pytest.mark.gpu
def test_a_check_sees_what_its_own_stream_has_yet_to_write():
    def call(value):
        with torch.cuda.stream(torch.cuda.Stream()):
            index = torch.zeros(5000, dtype=torch.long, device="cuda")
            torch.cuda._sleep(50_000_000)
            index[4321] = value
            try:
                return group(index, 8)._order[-1].item()
            except ValueError as error:
                return str(error).rpartition(" got ")[2]

    with ThreadPoolExecutor(4) as pool:
        assert [*pool.map(call, [7, 8] * 6)] == [4321, "index[4321] = 8"] * 6


@pytest.mark.parametrize("at", [1, 777, 299_999])
def test_a_fall_anywhere_among_many_offsets_is_found(device, at):
    x, offsets = torch.ones(300_000, device=device), torch.arange(300_001, device=device)
    offsets[at] += 2
    with pytest.raises(ValueError, match=r"offsets\[\d+\] = "):
        gelu_segment_sum(x, offsets)
