"""The segment kernels' indexing and barriers, checked without a GPU."""

import emulator
import graph_cases
import pytest
import torch
from cases import DTYPES, tuned
from properties import given, settings, st
from segment_cases import (
    LENGTHS,
    assert_right,
    assert_right_gradient,
    offsets_of,
    segment_layouts,
    segment_tensors,
    wild_offsets,
)


@pytest.fixture(autouse=True)
def small_blocks():
    """So that a few thousand elements have many seams, and walks of several batches."""
    threads = {"segment_threads": 32, "seam_threads": 32, "segment_resident_threads": 4}
    with tuned(**threads, small_walk_rows=2, block_seams=4, walk_rows=12):
        yield


def without_seams():
    return tuned(small_walk_rows=1000, walk_rows=4, edge_walk_rows=4)


@pytest.mark.parametrize("lengths", LENGTHS.values(), ids=LENGTHS)
@without_seams()
def test_a_small_input_takes_one_launch_and_adds_every_row_once(lengths):
    x, offsets = torch.empty(sum(lengths) + 12, 20).random_(8, 100), offsets_of(lengths, start=5)
    result, (_,) = emulator.segment_reduce(x, offsets, check=False)
    assert torch.equal(result, torch.stack([rows.sum(0) for rows in x[5:-7].split(lengths)]))
    emulator.segment_reduce(x, wild_offsets(len(x), 30), check=False)  # each access is checked


@pytest.mark.parametrize("kind", ["edge weights", "shared"])
@without_seams()
def test_a_small_graph_with_a_hub(kind):
    given = graph_cases.graph(kind, 150, (2, 12), rows=9)
    with emulator.in_place_of_the_cpu():
        graph_cases.assert_right(given, 9, mean=True)
        given = graph_cases.graph(kind, 150, (2, 12), gathered=False)
        given["offsets"], _ = offsets_of([3, 0, 120, 1, 14], start=5), given.pop("index")
        graph_cases.assert_right(given, mean=True, check=False)


@pytest.mark.parametrize(("width", "dtype"), [(3, torch.float32), (8, torch.bfloat16)], ids=str)
@pytest.mark.parametrize("lengths", LENGTHS.values(), ids=LENGTHS)
def test_every_row_is_added_once(lengths, width, dtype):
    x = torch.empty(sum(lengths) + 12, width, dtype=dtype).random_(8, 100)
    result, _ = emulator.segment_reduce(
        x, offsets_of(lengths, start=5), check=False, dtype=torch.float32
    )
    assert torch.equal(result, torch.stack([r.float().sum(0) for r in x[5:-7].split(lengths)]))


@tuned(many_shares=2)
def test_shares_that_get_shorter():
    x, lengths = torch.empty(1500, 32).random_(8, 100), [70, 3, 1300, 0, 20, 90, 17]
    result, (first, _) = emulator.segment_reduce(x, offsets_of(lengths))
    assert 1 < first.arguments.long_shares < first.arguments.blocks[1].size - 2
    assert torch.equal(result, torch.stack([rows.sum(0) for rows in x.split(lengths)]))


def test_a_row_that_takes_several_blocks():
    x, offsets = torch.randn(60, 132), offsets_of([1, 50, 0, 9])
    result, (first, second) = emulator.segment_reduce(x, offsets, mean=True, empty=7.0)
    assert first.arguments.blocks[0].size > 1 and second.arguments.blocks[0].size > 1
    assert_right(result, x, offsets, mean=True, empty=7)


@settings(max_examples=40)
@given(segment_layouts(most_elements=3000), st.sampled_from(DTYPES), st.booleans())
def test_any_layout_forward_and_backward(drawn, dtype, mean):
    x, offsets = segment_tensors(drawn, dtype, "cpu")
    result, _ = emulator.segment_reduce(x, offsets, mean, check=False)
    assert_right(result, x, offsets, mean=mean, empty=0)
    grad_output = torch.randn_like(result)
    gradient = emulator.segment_gradient(grad_output, x, offsets, mean)
    assert_right_gradient(gradient, x, offsets, grad_output, mean=mean)


@pytest.mark.parametrize("integer", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("entries", [4, 30, 900])
def test_wild_offsets_stay_in_bounds_and_are_refused(entries, integer):
    x, offsets = torch.randn(700, 5), wild_offsets(700, entries, dtype=integer)
    with pytest.raises(ValueError, match="offsets"):
        emulator.segment_reduce(x, offsets)
    assert emulator.segment_gradient(torch.ones(entries - 1, 5), x, offsets).isfinite().all()


@pytest.mark.parametrize("offsets", [[1, 300, 700], [0, 300, 699]], ids=str)
def test_offsets_that_leave_rows_out_are_refused(offsets):
    with pytest.raises(ValueError, match="start at 0 and end"):
        emulator.segment_reduce(torch.randn(700, 5), torch.tensor(offsets))


@pytest.mark.parametrize(("gathered", "mean"), [(True, False), (True, True), (False, False)])
@pytest.mark.parametrize("kind", graph_cases.OPERANDS)
def test_scatters_and_their_gradients(kind, gathered, mean):
    given = graph_cases.graph(kind, 110, (2, 12), gathered=gathered, rows=9)
    with emulator.in_place_of_the_cpu():
        graph_cases.assert_right(given, 9, mean)


@pytest.mark.parametrize("kind", ["edge weights", "attention"])
def test_weighted_segments_leave_out_the_rows_outside_them(kind):
    given = graph_cases.graph(kind, 90, (3, 8), dtype=torch.bfloat16, gathered=False)
    given["x"][:5] = given["x"][-7:] = torch.nan
    given["offsets"], _ = offsets_of([3, 0, 60, 1, 14], start=5), given.pop("index")
    with emulator.in_place_of_the_cpu():
        graph_cases.assert_right(given, mean=True, check=False)


@pytest.mark.parametrize("kind", ["edge features", "edge weights", "attention"])
def test_damaged_groupings_stay_in_bounds(kind):
    given = graph_cases.graph(kind, 150, (2, 4), rows=9)
    ends = {
        "index": graph_cases.wild_grouping(150, 9),
        "source": graph_cases.wild_grouping(150, 16),
    }
    with emulator.in_place_of_the_cpu():  # which checks each access
        found, _ = graph_cases.outcomes(lambda g: graph_cases.call(g | ends, mean=True), given)
    assert found["result"].shape == (9, 2, 4)
