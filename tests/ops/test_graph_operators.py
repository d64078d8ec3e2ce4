"""The operators of graphs: their derivatives, checkpoints and CUDA graphs."""

import pytest
import torch
import torch.nn.functional as F
from cases import OPS, thorough
from graph_cases import OPERANDS, call, errors, graph, index_of, outcomes
from operations import Scatter, with_groupings
from segment_cases import offsets_of
from torch.utils.checkpoint import checkpoint

from numba_gelu_sum import gelu_sum

pytestmark = pytest.mark.usefixtures("fresh_compiler")
ROWS = 5


def small(device, kind="edge weights", edges=14, rows=ROWS, **options):
    return graph(kind, edges, (2, 3), device, torch.float64, rows=rows, **options)


WAYS = {"plain": (False, dict), "grouped inside": (True, dict), "grouped": (False, with_groupings)}
ways = pytest.mark.parametrize(("groups", "prepare"), WAYS.values(), ids=WAYS)


def test_the_operators_follow_pytorchs_rules(device):
    given = small(device)
    x, index, source, weight, bias = with_groupings(given).values()
    x = x.transpose(0, 2).contiguous().transpose(0, 2)  # its gradient is contiguous all the same
    shared = x, index._offsets, True, "none", index._index, index._order, *vars(source).values()
    shared += weight, bias
    for operator, arguments in {
        OPS.check_indices: (given["index"], ROWS, None, 0),
        OPS.sort_edges: (index._index, ROWS),
        OPS.gelu_edge_reduce_backward: (x[:ROWS], *shared, "weight"),
        OPS.gelu_edge_reduce_backward_pair: (x[:ROWS], *shared, "bias"),
        OPS.gelu_edge_reduce: (x.clone().requires_grad_(), *shared[1:], False, "0", "float64"),
    }.items():
        torch.library.opcheck(operator.default, arguments)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(device, reentrant):
    given = small(device)
    wanted, grad_output = outcomes(lambda given: Scatter()(**given), given)
    trained = {name: given[name].requires_grad_() for name in wanted if name != "result"}
    checkpoint(Scatter(), *with_groupings(given).values(), use_reentrant=reentrant).backward(
        grad_output
    )
    assert all(torch.equal(one.grad, wanted[name]) for name, one in trained.items())


def test_a_grouping_from_inference_mode_trains(device):
    given = small(device)
    with torch.inference_mode():
        ends = {name: with_groupings(given)[name] for name in ("index", "source")}
    model = Scatter()
    model.assert_right(lambda x, _, __, weight, bias: model(x, *ends.values(), weight, bias), given)


def test_meta_tensors_a_default_device_and_autocast(device):
    given = graph("edge weights", 14, (2, 3), device, torch.bfloat16, rows=ROWS)
    assert call({name: one.to("meta") for name, one in given.items()}, ROWS).shape == (ROWS, 2, 3)
    wanted = call(given, ROWS)
    with torch.device("meta"):
        assert torch.equal(call(given, ROWS), wanted)
    with torch.autocast(device, torch.bfloat16):
        assert call(given, ROWS).dtype == gelu_sum(given["x"]).dtype
        assert call(given, ROWS, mean=True).dtype == torch.bfloat16


def plain_mean(x, index, source, weight, bias):
    messages, inside = F.gelu((x if source is None else x[source]) + bias), index >= 0
    weight, zeros = weight.expand_as(messages)[inside], x.new_zeros(ROWS, *x.shape[1:])
    totals = zeros.index_add(0, index[inside], weight)
    return zeros.index_add(0, index[inside], weight * messages[inside]) / totals.clamp(min=1e-9)


@pytest.mark.parametrize("ends", ["source", "index", "offsets"])
@pytest.mark.parametrize("kind", ["attention", thorough("gates"), thorough("shared")])
def test_higher_and_forward_derivatives(device, kind, ends):
    given = small(device, kind, gathered=ends == "source")
    inputs = [given.pop(name) for name in ("x", "weight", "bias")]
    inputs = (*[one.requires_grad_() for one in (inputs[0], inputs[1] + 0.5, inputs[2])],)
    index, source = given["index"], given.get("source")
    if ends == "offsets":
        given = {"offsets": offsets_of([3, 0, 5, 1, 2], device, start=1), "check": False}
        index = index_of(given["offsets"], 14)

    def mean(x, weight, bias):
        return call(given | {"x": x, "weight": weight, "bias": bias}, ROWS, True, empty=0)

    checks = {"check_forward_ad": True, "check_batched_grad": True, "fast_mode": True}
    assert torch.autograd.gradcheck(mean, inputs, **checks)
    assert torch.autograd.gradgradcheck(mean, inputs, check_fwd_over_rev=True, fast_mode=True)
    for transform in (torch.func.jacrev, torch.func.jacfwd):
        plain = transform(lambda x, w, b: plain_mean(x, index, source, w, b), (0, 1, 2))
        torch.testing.assert_close(transform(mean, (0, 1, 2))(*inputs), plain(*inputs))


@pytest.mark.parametrize("mean", [False, True])
@pytest.mark.parametrize("kind", OPERANDS)
def test_the_unfused_gradients_keep_their_bounds(device, kind, mean):
    given = graph(kind, 3000, (2, 3), device)
    trained = {name: one.requires_grad_() for name, one in given.items() if one.is_floating_point()}
    grad_output = torch.randn(50, 2, 3, device=device)
    result, pull_back = torch.func.vjp(lambda own: call(given | own, 50, mean), trained)
    graphed = torch.autograd.grad(
        call(given, 50, mean), [*trained.values()], grad_output, True, True
    )
    for gradients in (pull_back(grad_output)[0], dict(zip(trained, graphed, strict=True))):
        worst = errors({"result": result, **gradients}, given, grad_output, mean=mean)
        assert max(worst.values()) <= 1, worst


@pytest.mark.gpu
def test_a_graph_replays_with_groupings_and_refuses_plain_indices():
    given = graph("edge weights", 9000, (2, 8), "cuda")
    grouped, grad_output = with_groupings(given), torch.randn(50, 2, 8, device="cuda")
    outcomes(lambda given: Scatter()(**given), grouped)
    with torch.cuda.graph(captured := torch.cuda.CUDAGraph()):
        found, _ = outcomes(lambda given: Scatter()(**given), grouped, grad_output=grad_output)
        with pytest.raises(RuntimeError, match=r"group\(\) beforehand"):
            Scatter()(**given)
    given["x"].normal_()
    captured.replay()
    assert max(errors(found, given, grad_output, mean=True).values()) <= 1


@pytest.mark.gpu
@ways
def test_reduce_overhead(groups, prepare):
    compiled = torch.compile(Scatter(groups), mode="reduce-overhead", fullgraph=True)
    for _ in range(4):
        given = small("cuda")
        assert torch.equal(compiled(*prepare(given).values()), Scatter()(**given))
