"""Each benchmark measures its contenders, and refuses a wrong result."""

import itertools
from unittest.mock import Mock

import pytest
import torch

import numba_gelu_sum
from _numba_gelu_sum.core import disk_cache
from benchmarks import blocks, cases, graphs, loops, rescale, routes, segments, waits, weighted


@pytest.mark.parametrize("backward", [False, True])
def test_the_benchmark_measures_and_refuses_a_wrong_result(device, backward, monkeypatch):
    benchmark = pytest.importorskip("benchmarks.__main__", reason="needs tqdm")
    case = cases.Case("forward", (5, 6, 7), (0, 2), layout="transposed", backward=backward)
    row = benchmark.run_case(case, device, 1e9, with_compile=False)
    bare_sum = {"sum"} if device == "cpu" and not backward else set()
    assert set(row["results"]) == {"ours", "eager"} | bare_sum
    assert row["results"]["ours"]["wall"] > 0
    wrong = lambda x, dim, **options: 1.001 * numba_gelu_sum.gelu_sum(x, dim)  # noqa: E731
    monkeypatch.setattr(benchmark, "gelu_sum", wrong)
    with pytest.raises(ArithmeticError):
        benchmark.run_case(case, device, 1e9, with_compile=False)


def test_the_benchmarks_of_routes_and_weights(device, monkeypatch):
    monkeypatch.setattr(routes, "_ROUNDS", 1)
    rows = list(routes.measure(device, 0, with_compile=False))
    assert len(rows) >= 10 and all(row["ours"] > 0 for row in rows[:-1])  # the last is a difference
    case = weighted.Weighted((5, 6, 8), (1,), "weights", (5, 6, 1))
    for one in (case, weighted.Weighted((40,), (0,), "mask", (40,))):  # the second's result is 0-d
        assert weighted.run_case(one, "float32", True, device, 1e9, False)["results"]["ours"][
            "wall"
        ]
    monkeypatch.setattr(
        weighted, "gelu_sum", lambda x, dim, weight: numba_gelu_sum.gelu_sum(x, dim)
    )
    with pytest.raises(ArithmeticError):
        weighted.run_case(case, "float32", False, device, 1e9, False)


@pytest.mark.parametrize("backward", [False, True])
def test_the_benchmark_of_segments(device, backward, monkeypatch):
    arguments = segments.Segments("20 to 40", 8, 4000), "float32", backward, device, 1e9, False
    assert set(segments.run_case(*arguments)["results"]) == {"ours", "eager"}
    monkeypatch.setattr(segments, "gelu_segment_sum", numba_gelu_sum.gelu_segment_mean)
    with pytest.raises(ArithmeticError):
        segments.run_case(*arguments)


def test_the_benchmark_of_loops(device, monkeypatch):
    loop = next(loops._loops(device))._replace(bursts=4, burst=3)
    monkeypatch.setattr(loops, "_loops", lambda device: [loop])
    rows = [*loops.measure(device, 0)]
    assert [set(row["results"]) for row in rows] == [{"new", "repeated", "eager"}] * 2
    monkeypatch.setattr(loops, "gelu_sum", numba_gelu_sum.gelu_mean)
    with pytest.raises(ArithmeticError):
        [*loops.measure(device, 0)]


def test_the_benchmarks_of_mini_batches_and_of_the_check(device, monkeypatch):
    each = [
        loop._replace(bursts=1, burst=1, has_atomics=True) for loop in loops._mini_batches(device)
    ]
    monkeypatch.setattr(loops, "_loops", lambda device: each[:3])
    assert [len(row["results"]) for row in loops.measure(device, 0)] == [4] * 6
    assert not torch.are_deterministic_algorithms_enabled()
    assert next(segments.measure_check(device, 1 << 14))["results"]["checked"]["wall"] > 0
    monkeypatch.setattr(loops.mini_batches, "gelu_scatter_sum", numba_gelu_sum.gelu_scatter_mean)
    with pytest.raises(ArithmeticError):
        [*loops.measure(device, 0)]


def test_the_benchmark_of_graphs(device, monkeypatch):
    arguments = graphs.Graph("power law", 16, 600, "edge and head"), "float32", True, device, False
    assert set(graphs.run_case(*arguments)["results"]) == {"ours", "plain indices", "eager"}
    monkeypatch.setattr(graphs, "gelu_scatter_sum", numba_gelu_sum.gelu_scatter_mean)
    with pytest.raises(ArithmeticError):
        graphs.run_case(*arguments)


@pytest.mark.parametrize("shape", [(2, 8, 50), (2, 8, 4, 4, 4)], ids=["1-D", "3-D"])
def test_the_benchmark_of_blocks(device, shape, monkeypatch):
    assert [row["part"] for row in blocks.run("a", shape, 16, device)] == ["GELU and GRN", "block"]
    monkeypatch.setattr(blocks, "fuse_grn", lambda block: block.site.pop(1))
    with pytest.raises(ArithmeticError):
        [*blocks.run("a", shape, 16, device)]


@pytest.mark.parametrize("kind", ["GRN", "gate"])
def test_the_benchmark_of_rescaling(device, kind, monkeypatch):
    arguments = rescale.Rescaled(kind, (2, 32, 3, 5), kind == "GRN"), "float32", True, device, 1e9
    assert set(rescale.run_case(*arguments, False)["results"]) == {"ours", "eager"}
    monkeypatch.setattr(rescale.F, "gelu", rescale.F.silu)
    with pytest.raises(ArithmeticError):
        rescale.run_case(*arguments, False)


@pytest.mark.parametrize("name", waits.SCENARIOS)
def test_the_benchmark_of_waits_refuses_a_wrong_result(name):
    scenario = waits.SCENARIOS[name]._replace(steps=1)
    assert set(waits.run(scenario, "ours", "cpu", 31)) == {"seconds", "pauses at", "kernels"}
    with pytest.raises(ArithmeticError):
        waits.run(scenario._replace(ours=lambda *given: -scenario.ours(*given)), "ours", "cpu", 31)


def test_the_benchmark_of_waits_finds_a_compile(monkeypatch):
    def compiles_at_the_second_step(*arguments):
        if next(calls) == 2:
            with disk_cache._timed("a kernel"):
                clock.return_value += 5
        return scenario.plain(*arguments)

    scenario, calls, clock = (
        waits.SCENARIOS["25 tiny calls"],
        itertools.count(),
        Mock(return_value=0),
    )
    monkeypatch.setattr(waits, "time", Mock(perf_counter=clock))
    found = waits.run(scenario._replace(ours=compiles_at_the_second_step), "ours", "cpu", 0)
    assert found == {"seconds": 5, "pauses at": [1], "kernels": 1}
