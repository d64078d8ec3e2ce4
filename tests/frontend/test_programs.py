"""A traced, lowered or ONNX program computes what the call does, and refuses what it refuses."""

import programs
import pytest
import torch
from cases import thorough
from programs import exported, lowered, lowered_to_onnx, make, onnx, onnx_by_tracing, traced

from numba_gelu_sum import (
    gelu_mean,
    gelu_rescale,
    gelu_scatter_mean,
    gelu_scatter_sum,
    gelu_segment_mean,
    gelu_segment_sum,
    gelu_sum,
    group,
)

X = torch.tensor([[8.0, 10], [12, 14], [16, 18]])


def by_inductor(model, example, open_axes):
    torch.compiler.reset()
    program = lowered(model, example, open_axes)
    return torch.compile(lambda *given: program(*given), fullgraph=True)


def compiled(model, example, open_axes):
    torch.compiler.reset()
    return torch.compile(model, backend="aot_eager", fullgraph=True)


PORTABLE = [lowered, onnx_by_tracing, onnx, thorough(lowered_to_onnx), thorough(by_inductor)]


@pytest.mark.parametrize("maker", PORTABLE)
def test_a_later_layer_sees_the_right_shape_at_fixed_sizes(maker):
    def calls(x, index, offsets):
        results = gelu_scatter_sum(x, index, 2), gelu_segment_sum(x, offsets)
        return [y / y.size(-1) @ torch.eye(2) for y in results]

    given = X, torch.tensor([0, 0, 1]), torch.tensor([0, 2, 3])
    assert [y.tolist() for y in make(maker, calls, given)(*given)] == [[[10, 12], [8, 9]]] * 2


@pytest.mark.parametrize("maker", [traced, exported, compiled, *PORTABLE[:4]])
def test_the_number_of_nodes_follows_the_input(device, maker):
    def calls(x, index, source):
        return (
            gelu_scatter_sum(x, index, x.shape[0], source=source),
            gelu_scatter_mean(x, group(index, x.size(0)), source=group(source, x.size(0))),
            gelu_scatter_sum(x, index, index.max() + 1, source=source),
        )

    def graph(nodes, index, source):
        x = torch.arange(8.0, 8 + nodes, device=device)[:, None].repeat(1, 2)
        return x, *torch.tensor([index, source], device=device)

    program = make(maker, calls, graph(4, [0, 1, 3], [3, 2, 2]), [[0]] * 3)
    for other in (graph(2, [0, 0], [1, 0]), graph(7, [5, 0, 5, 1, 1], [6, 6, 0, 1, 2])):
        torch.testing.assert_close(program(*other), [*calls(*other)])


def test_a_trace_checks_indices_against_the_sizes_of_each_call(device):
    def call(x, index):
        return gelu_scatter_sum(x, index, x.shape[0], source=index.flip(0))

    x, index = X.to(device), torch.tensor([2, 0], device=device)
    with pytest.raises(RuntimeError, match=r"range\(2\), got index\[0\] = 2"):
        make(traced, call, (x, index))(x[:2], index)


def test_a_trace_follows_the_rank_and_the_dtype_as_pytorchs_does(device):
    def calls(x, offsets):
        return (
            gelu_sum(x, -1),
            gelu_mean(x, None),
            gelu_sum(x, (0, -1), True, weight=x > 0),
            gelu_segment_mean(x, offsets, empty=0),
            gelu_rescale(x, -1, torch.sin, statistic="norm"),
        )

    offsets = torch.tensor([0, 1, 3], device=device)
    program = make(traced, calls, (X.to(device), offsets))
    other = torch.randn(3, 4, 5, device=device, dtype=torch.float64)
    torch.testing.assert_close(program(other, offsets), [*calls(other, offsets)])


@pytest.mark.parametrize("maker", PORTABLE)
def test_a_portable_program_refuses_bad_indices_and_offsets(maker):
    def calls(x, index, source, offsets, unchecked):
        return (
            gelu_scatter_sum(x, index, 2, source=source),
            gelu_segment_mean(x, offsets),
            gelu_segment_sum(x, unchecked, check=False),
        )

    good = X, *torch.tensor([[0, 0, 1], [2, 1, 0], [0, 1, 3], [1, 2, 2]])
    program = make(maker, calls, good)
    torch.testing.assert_close(program(*good), [*calls(*good)])
    for position, values in [
        *((1, [0, 0, last]) for last in (2, -1, 1 << 32)),
        *((2, [2, 1, last]) for last in (3, -1, 1 << 32)),
        *((3, offsets) for offsets in ([0, 3, 1], [0, 4, 3], [0, -1, 3], [1, 1, 3], [0, 1, 2])),
    ]:
        with pytest.raises(Exception, match=r"out of (range|bounds|data bounds)"):
            program(*good[:position], torch.tensor(values), *good[position + 1 :])


@pytest.mark.parametrize("size", [2**63, 2**31 - 1, torch.tensor(2**40)], ids=repr)
def test_a_size_that_is_too_large_is_named(device, size):
    index = torch.tensor([0, 0, 1], device=device)
    for call in (lambda: group(index, size), lambda: gelu_scatter_sum(X.to(device), index, size)):
        with pytest.raises(ValueError, match="size must be at most 2,147,483,646"):
            call()


@pytest.mark.parametrize("size", [torch.tensor(2.0), torch.tensor(True), torch.tensor([2, 2])])
def test_a_tensor_that_is_no_size_is_named(size):
    with pytest.raises(TypeError, match="size must be an integer"):
        group(torch.tensor([0]), size)


def test_make_fx_lowers_a_traced_graph_model():
    def call(x, index):
        return gelu_scatter_sum(x, index, x.shape[0])

    given = X, torch.tensor([0, 0, 1])
    model = programs.make_fx(traced(programs.Calls(call), given, None), programs.decompositions())
    graph = model(*given)
    assert "numba_gelu_sum" not in graph.code and torch.equal(graph(*given), call(*given))
