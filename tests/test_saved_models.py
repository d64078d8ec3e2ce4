"""What users stored with a released version still opens, and gives the same numbers.

The files in saved/ are never rewritten. Those named pools_* are from commit 839b412, under PyTorch
2.10: a weighted mean with a bias of 1, and a sum and a mean over segments. Those named grn_*
and graph_* are from 91f86c0, under 2.13. The former hold a GeluGRN whose parameters are 1, or a
fused model of transformers 5.27 beside an input and its unfused result. The latter have the edges
0 -> 2, 1 -> 2 and 1 -> 0. integer_keepdim.pt is from 839b412: GeluSum(1, 1) and GeluMean(0, 0), as
modules and as a torch.fx graph. Those named fused_* are from 0.4.0, under 2.13: a fused Sequential
beside an input and its unfused result, and a graph of gelu_grn and then gelu_rescale by the mean.
The others are from 318414c, under 2.11: Linear (x + 1), GeluMean((0,), True, approximate="tanh")
and GeluSum(1).
"""

import pickle

import pytest
import torch
from checkout import ROOT
from grn_sites import fused_calls

from numba_gelu_sum import gelu_scatter_sum, unfuse_grn

SAVED = ROOT / "tests" / "saved"
LOADERS = {
    "model.pt": lambda path: torch.load(path, weights_only=False),
    "fx.pt": lambda path: torch.load(path, weights_only=False),
    "traced.pt": lambda path: load_torchscript(path),
    "exported.pt2": lambda path: torch.export.load(path).module(),
}


def load_torchscript(path):
    """PyTorch 2.16 keeps this loader only under a private name."""
    return (getattr(torch.jit, "load", None) or torch.jit._serialization.load)(path)


@pytest.mark.parametrize("name", LOADERS)
def test_a_saved_model_runs_and_trains(a, name):
    model = LOADERS[name](SAVED / name).to(a.device)
    result = model(a.repeat(2, 1).requires_grad_())
    assert result.tolist() == [34.5]
    result.backward()
    assert dict(model.named_parameters())["0.bias"].grad.tolist() == [1, 1, 1]


def test_a_saved_backward_operator(a):
    module = torch.export.load(SAVED / "exported_backward.pt2").module()
    assert module(a[0], a).tolist() == [[4, 4.5, 5]] * 2


def test_pickled_modules(a):
    summed, mean, kernelbench = pickle.loads((SAVED / "modules.pickle").read_bytes())
    assert repr(summed) == "GeluSum(dim=(1,), keepdim=True, approximate='tanh')"
    assert summed(a).tolist() == [[27], [36]]
    assert (mean(a).tolist(), kernelbench(a).tolist()) == (10.5, [19, 21, 23])


@pytest.mark.parametrize("name", ["fx.pt", "traced.pt", "exported.pt2"])
def test_a_saved_model_with_weights_and_segments_runs_and_trains(a, name):
    model = LOADERS[name](SAVED / f"pools_{name}").to(a.device)
    mean, sums, means = model(a, a.new_tensor([[1], [3]]), a.new_tensor([0, 2, 2]).long())
    assert (mean.tolist(), sums.tolist()) == ([11.25, 12.25, 13.25], [[19, 21, 23], [0, 0, 0]])
    assert means[0].tolist() == [9.5, 10.5, 11.5] and means[1].isnan().all()
    mean.sum().backward()
    assert dict(model.named_parameters())["bias"].grad.tolist() == [1, 1, 1]


def test_saved_backward_operators_with_weights_and_segments(a):
    module = torch.export.load(SAVED / "pools_exported_backward.pt2").module()
    got = module(a.new_ones(3), a, a.new_tensor([[1], [3]]), a.new_tensor([0, 2, 2]).long())
    assert [gradient.tolist() for gradient in got] == [
        [[-1.6875], [0.5625]],
        [1, 1, 1],
        [[0.25] * 3, [0.75] * 3],
        [[4, 4.5, 5]] * 2,
    ]


def test_saved_modules_whose_keepdim_is_an_integer(a):
    for model in LOADERS["model.pt"](SAVED / "integer_keepdim.pt"):
        assert model(a).tolist() == [31.5]


@pytest.mark.parametrize("name", LOADERS)
def test_a_saved_model_that_rescales(device, name):
    scale = 22 if name == "fx.pt" else 1
    x = torch.tensor([9.0, 12], device=device)[None, :, None].expand(1, 2, 3)
    result = LOADERS[name](SAVED / f"grn_{name}").to(device)(x)
    torch.testing.assert_close(result, (2 * x + 1) * scale)


def test_saved_groupings_and_a_program_that_scatters(a):
    sources, targets = (one.to(a.device) for one in torch.load(SAVED / "graph_groupings.pt"))
    program = LOADERS["exported.pt2"](SAVED / "graph_exported.pt2")
    x = a.requires_grad_()
    for result in (gelu_scatter_sum(x, targets, source=sources), program(x, sources, targets)):
        assert result.tolist() == [[11, 12, 13], [0, 0, 0], [19, 21, 23]]
        assert torch.autograd.grad(result.sum(), x)[0].tolist() == [[1] * 3, [2] * 3]


@pytest.mark.parametrize("name", ["fx.pt", "traced.pt"])
def test_a_saved_graph_model_with_plain_indices_runs_and_trains(a, name):
    edges = torch.tensor([[2, 2, 0], [0, 1, 1]], device=a.device)
    result = LOADERS[name](SAVED / f"graph_{name}")(a.requires_grad_(), *edges)
    assert result.tolist() == [[11, 12, 13], [0, 0, 0], [19, 21, 23]]
    assert torch.autograd.grad(result.sum(), a)[0].tolist() == [[1] * 3, [2] * 3]


def test_saved_backward_operators_of_a_graph(a):
    program = LOADERS["exported.pt2"](SAVED / "graph_exported_backward.pt2")
    edges = torch.tensor([[2, 2, 0], [0, 1, 1]], device=a.device)
    alone, of_weight, of_x = program(a.new_ones(3, 3), a, *edges, a.new_ones(3, 1))
    assert alone.tolist() == of_x.tolist() == [[1] * 3, [2] * 3]
    assert of_weight.tolist() == [[27], [36], [36]]


def test_a_saved_model_of_transformers_that_was_fused(device):
    pytest.importorskip("transformers", reason="needs transformers")
    model, image, unfused = LOADERS["model.pt"](SAVED / "grn_transformers.pt")
    result = model.to(device).double()(image.to(device).double()).last_hidden_state
    torch.testing.assert_close(result.float().cpu(), unfused, rtol=1e-4, atol=1e-4)
    result.sum().backward()
    assert model.get_parameter("encoder.stages.0.layers.0.grn.weight").grad.any()


def test_a_saved_model_stays_fused_and_can_be_unfused(device):
    model, x, unfused = (one.to(device) for one in LOADERS["model.pt"](SAVED / "fused_model.pt"))
    with fused_calls() as calls:
        torch.testing.assert_close(model(x), unfused)
        assert unfuse_grn(model) == [""]
        torch.testing.assert_close(model(x), unfused)
    assert calls.call_count == 1


def test_a_saved_graph_of_grn_and_rescaling(device):
    x = torch.tensor([9.0, 12], device=device)[None, :, None].expand(1, 2, 3)
    result = LOADERS["fx.pt"](SAVED / "fused_fx.pt").to(device)(x)
    torch.testing.assert_close(result, 21 * (2 * x + 1))
