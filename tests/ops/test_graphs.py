"""Scatters, and segments with a weight and a bias: values, gradients and refusals."""

import copy
import io
import itertools
import math
import pickle

import numpy as np
import pytest
import torch
from cases import DTYPES, thorough
from graph_cases import OPERANDS, assert_right, call, ends, graph, outcomes, wild_grouping
from segment_cases import LENGTHS, offsets_of

from numba_gelu_sum import (
    Grouping,
    gelu_scatter_mean,
    gelu_scatter_sum,
    gelu_segment_mean,
    gelu_segment_sum,
    group,
)


@pytest.fixture
def tiny(device):
    """From 8 up GELU is exactly x."""
    source, index = torch.tensor([[0, 1, 1, 2, 1], [3, 3, 0, 3, 3]], device=device)
    return {"x": torch.tensor([8.0, 16, 32], device=device), "index": index, "source": source}


def test_each_edge_brings_its_message_to_its_row(tiny):
    weight, bias = (tiny["x"].new_tensor(v) for v in ([1, 2, 3, 0.5, 0.5], [0, 1, 2, 4, 8]))
    found, _ = outcomes(
        lambda given: gelu_scatter_sum(**given, size=4),
        tiny | {"weight": weight, "bias": bias},
        grad_output=weight.new_tensor([1, math.nan, math.nan, 10]),
    )
    assert {name: one.tolist() for name, one in found.items()} == {
        "result": [54, 0, 0, 72],
        "x": [10, 28, 5],
        "weight": [80, 170, 18, 360, 240],
        "bias": [10, 20, 3, 5, 5],
    }
    assert gelu_scatter_mean(**tiny, size=4).tolist() == [16, 0, 0, 18]
    assert gelu_scatter_mean(**tiny, size=4, weight=weight, empty=-1).tolist() == [16, -1, -1, 16]


@pytest.mark.parametrize("mean", [False, True], ids=["sum", "mean"])
@pytest.mark.parametrize("gathered", [True, False], ids=["source", "no source"])
@pytest.mark.parametrize("kind", OPERANDS)
def test_results_and_gradients(device, kind, gathered, mean):
    for edges, columns in ((3000, (4, 24)), (40, (3, 8))):
        assert_right(graph(kind, edges, columns, device, gathered=gathered), mean=mean)


@pytest.mark.parametrize("columns", [(1, 1), (3, 1), (2, 5), (2, 1100), (1, 4500)], ids=str)
def test_narrow_and_wide_rows(device, columns):
    assert_right(graph("edge weights", 900, columns, device), mean=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, thorough(torch.half), torch.float64], ids=str)
def test_other_dtypes_and_the_tanh_form(device, dtype):
    assert_right(graph("edge weights", 3000, (2, 16), device, dtype), approximate="tanh")


@pytest.mark.parametrize(
    "trained", [["x"], thorough(["weight"]), ["bias"], thorough(["x", "weight"])], ids=str
)
def test_only_some_gradients_with_plain_indices(device, trained):
    given = graph("edge weights", 3000, (4, 24), device)
    assert_right(given, grouped=False, trained=trained)


@pytest.mark.parametrize(
    "kind", ["edge weights", "attention", thorough("gates"), thorough("shared")]
)
@pytest.mark.parametrize("mean", [False, True], ids=["sum", "mean"])
def test_segments_with_a_weight_and_a_bias(device, kind, mean):
    for lengths in LENGTHS.values():
        given = graph(kind, sum(lengths) + 12, (4, 24), device, gathered=False)
        given["x"][:5] = given["x"][-7:] = math.nan
        del given["index"]
        assert_right(
            given | {"offsets": offsets_of(lengths, device, start=5)}, mean=mean, check=False
        )


@pytest.mark.parametrize("library", ["numpy", pytest.param("cupy", marks=pytest.mark.gpu)])
def test_weighted_segments_of_other_arrays(library):
    array = pytest.importorskip(library).array
    x, offsets = array([[8.0, 10], [12, 14], [math.nan, 0]])[:, ::-1], array([0, 2, 3])
    others = {"weight": array([[3], [1], [0]]), "bias": array([0.0, 16])}
    assert gelu_segment_sum(x, offsets, **others).tolist() == [[44, 100], [0, 0]]
    assert gelu_segment_mean(x, offsets, **others, empty=7).tolist() == [[11, 25], [7, 7]]


def test_operands_and_indices_of_any_layout(device):
    given = graph("edge weights", 700, (3, 8), device)
    both = torch.stack([given["source"], given["index"]], 1).int()
    given |= {"source": both[:, 0], "index": both[:, 1], "weight": given["weight"] > 0}
    given["x"] = given["x"].permute(2, 1, 0).contiguous().permute(2, 1, 0)
    given["bias"] = torch.randn(700, 3, 17, device=device, dtype=torch.float64)[..., 1::2]
    assert_right(given, mean=True, grouped=False)


def test_a_zero_weight_hides_a_nan_and_limits_stay_in_their_rows(tiny):
    x, weight = tiny["x"].new_tensor([math.nan, -math.inf, math.inf]), tiny["source"].float()
    found, _ = outcomes(
        lambda given: gelu_scatter_sum(**given, size=4),
        tiny | {"x": x, "weight": weight},
        grad_output=x.new_ones(4),
    )
    assert found["result"].tolist() == [0, 0, 0, math.inf]
    assert found["x"].tolist() == [0, 0, 2]
    assert found["weight"].tolist() == [0, 0, 0, math.inf, 0]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_no_edges_and_no_weight_give_the_same_empty(tiny, dtype):
    weight = (tiny["index"] == 3).float()
    means = gelu_scatter_mean(**tiny, size=4, weight=weight, empty=0.1, dtype=dtype)
    assert means[:3].tolist() == [torch.tensor(0.1, dtype=dtype).item()] * 3


@pytest.mark.parametrize(
    ("nodes", "edges", "size", "width"), [(5, 0, 3, 8), (0, 0, 3, 8), (0, 0, 0, 8), (5, 9, 3, 0)]
)
@pytest.mark.parametrize("grouped", [False, True])
def test_nothing_to_add(device, nodes, edges, size, width, grouped):
    given = {"index": ends(edges, size, device), "source": ends(edges, nodes, device)}
    shapes = {"x": (nodes, width), "weight": (edges, 1), "bias": (width,)}
    given |= {name: torch.rand(shape, device=device) for name, shape in shapes.items()}
    found = assert_right(given, size, True, grouped, empty=2.0)
    assert (found.pop("result") == 2).all() and not any(one.any() for one in found.values())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_a_hub_does_not_drift(device, dtype):
    edges, x = 2_000_000, torch.full((1, 8), 9.1, dtype=dtype, device=device)
    hub, weight = torch.zeros(edges, dtype=torch.int32, device=device), x.new_full((edges, 1), 1.1)
    found, grad_output = outcomes(
        lambda given: gelu_scatter_sum(**given, size=1),
        {"x": x, "index": hub, "source": hub, "weight": weight, "bias": x[0] * 0},
        ["x", "bias"],
        x / 7,
    )
    total, tolerance = edges * weight[0].double(), 2e-6 if dtype == torch.float32 else 1e-14
    for name, one in found.items():
        wanted = (x if name == "result" else grad_output).double() * total
        torch.testing.assert_close(one.double().view(1, 8), wanted, rtol=tolerance, atol=0)


def test_the_same_bits_by_any_route_and_thread_count(device, set_threads):
    given, first, grad_output = graph("attention", 20_000, (4, 24), device), None, None
    for threads, grouped in itertools.product((1, 3), (False, True)):
        set_threads(threads)
        found, grad_output = outcomes(
            lambda given, grouped=grouped: call(given, 50, True, grouped),
            given,
            grad_output=grad_output,
        )
        first = first or found
        assert all(torch.equal(found[name], first[name]) for name in first)


@pytest.mark.parametrize("value", [-1, 4, 1 << 32, -(1 << 63)])
@pytest.mark.parametrize("name", ["index", "source"])
def test_the_first_bad_value_is_named_on_a_repeated_call_too(tiny, name, value):
    bad = tiny[name].clone()
    bad[2], bad[4] = value, 99
    for _ in range(2):
        with pytest.raises(ValueError, match=rf"{name}\[2\] = {value}$"):
            gelu_scatter_sum(**tiny | {name: bad}, size=4)
        with pytest.raises(ValueError, match=rf"range\(4\), got index\[2\] = {value}$"):
            group(bad, 4)
        assert gelu_scatter_sum(**tiny, size=4).tolist() == [16, 0, 0, 72]


REFUSED = {
    "a NumPy x": (TypeError, lambda g: {"x": g["x"].cpu().numpy()}),
    "an integer x": (TypeError, lambda g: {"x": g["x"].long()}),
    "a 0-d x": (ValueError, lambda g: {"x": g["x"][0]}),
    "no rows to gather": (ValueError, lambda g: {"x": g["x"][:0]}),
    "too few rows without a source": (ValueError, lambda g: {"source": None}),
    "a NumPy index": (TypeError, lambda g: {"index": g["index"].cpu().numpy()}),
    "a list": (TypeError, lambda g: {"source": g["source"].tolist()}),
    "a float index": (TypeError, lambda g: {"index": g["index"].float()}),
    "a mask as source": (TypeError, lambda g: {"source": g["source"] > 0}),
    "both ends as index": (ValueError, lambda g: {"index": g["index"].expand(2, -1)}),
    "two lengths": (ValueError, lambda g: {"source": g["source"][:0]}),
    "two grouped lengths": (ValueError, lambda g: {"source": group(g["source"][1:], 3)}),
    "an index elsewhere": (ValueError, lambda g: {"index": g["index"].to("meta")}),
    "a grouping elsewhere": (ValueError, lambda g: {"index": group(g["index"], 4).to("meta")}),
    "no size": (TypeError, lambda g: {"size": None}),
    "a float size": (TypeError, lambda g: {"size": 4.0}),
    "a negative size": (ValueError, lambda g: {"size": -1}),
    "a size beyond 32 bits": (ValueError, lambda g: {"size": 1 << 31}),
    "another size": (ValueError, lambda g: {"index": group(g["index"], 5)}),
    "a source for another x": (ValueError, lambda g: {"source": group(g["source"], 4)}),
    "a weight for each node": (ValueError, lambda g: {"weight": g["x"]}),
    "a weight that enlarges": (ValueError, lambda g: {"weight": g["index"][:, None]}),
    "an integer bias": (TypeError, lambda g: {"bias": g["index"]}),
    "a NumPy bias": (TypeError, lambda g: {"bias": np.ones(5)}),
    "form": (ValueError, lambda g: {"approximate": "tahn"}),
    "empty": (TypeError, lambda g: {"empty": None}),
}


@pytest.mark.parametrize(("error", "spoil"), REFUSED.values(), ids=REFUSED)
def test_bad_arguments_are_refused(tiny, error, spoil):
    assert gelu_scatter_mean(**tiny, size=np.int64(4)).tolist() == [16, 0, 0, 18]
    with pytest.raises(error):
        gelu_scatter_mean(**tiny | {"size": 4} | spoil(tiny))


def test_a_freed_index_is_refused(tiny):
    tiny["index"].untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="memory"):
        group(tiny["index"], 4)


def test_a_grouping_keeps_its_own_copy_and_travels(tiny):
    index = tiny.pop("index").int()
    grouping, stored = group(index, 4), io.BytesIO()
    index.fill_(1)
    with pytest.raises(AttributeError):
        grouping.size = 5
    torch.save(grouping, stored)
    loaded = torch.load(io.BytesIO(stored.getvalue()), weights_only=True)
    pickled = pickle.dumps(grouping.to("cpu"))
    assert b"_numba_gelu_sum" not in pickled
    for one in (grouping, loaded, copy.deepcopy(grouping), pickle.loads(pickled).to(index.device)):
        assert isinstance(one, Grouping) and (one.size, one.device) == (4, index.device)
        assert gelu_scatter_sum(**tiny, index=one).tolist() == [16, 0, 0, 72]


@pytest.mark.parametrize("mean", [False, True])
def test_a_damaged_grouping_leads_to_no_read_outside_the_operands(device, mean):
    padded = torch.full((3, 3000, 4, 24), math.nan, device=device)
    x, bias = padded[1, :57].normal_(), padded[1, 500:2500].normal_()
    ends = {"index": wild_grouping(2000, 50, device), "source": wild_grouping(2000, 57, device)}
    given = {"x": x, "bias": bias} | ({} if mean else {"weight": bias[:, :1, :1].abs()})
    found, _ = outcomes(lambda given: call(given | ends, mean=mean), given)
    assert found["result"].shape == (50, 4, 24)
    assert mean or found["weight"].isfinite().all()  # the others may be left unwritten


@pytest.mark.gpu
@pytest.mark.parametrize("mean", [False, True])
def test_nothing_as_large_as_the_messages_is_made(mean):
    given = graph("attention", 400_000, (4, 32), "cuda", rows=2000)
    ends = {"index": group(given.pop("index"), 2000), "source": group(given.pop("source"), 2007)}
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    found, grad_output = outcomes(lambda given: call(given | ends, mean=mean), given)
    asked_for = sum(one.nbytes for one in (*found.values(), grad_output))
    assert torch.cuda.max_memory_allocated() - before <= asked_for + (8 << 20)


@pytest.mark.gpu
def test_a_graph_so_large_that_its_last_shares_are_short():
    given = graph("edge weights", 400_000, (1, 128), "cuda", rows=30_000)
    given["x"].random_(8, 12), given["bias"].random_(4), given["weight"].random_(3)
    found, grad_output = outcomes(
        lambda given: call(given, 30_000), given, grad_output=given["x"][:30_000] - 8
    )
    (x, index, source, weight, bias), zeros = given.values(), torch.zeros_like(grad_output)
    assert torch.equal(found["result"], zeros.index_add(0, index, weight * (x[source] + bias)))
    assert torch.equal(found["bias"], weight * grad_output[index])
    assert torch.equal(found["x"], torch.zeros_like(x).index_add(0, source, found["bias"]))
    assert torch.equal(found["weight"], (grad_output[index] * (x[source] + bias)).sum(2, True))
