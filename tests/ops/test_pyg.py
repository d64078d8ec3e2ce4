"""Graphs beside PyTorch Geometric: its scatter, its batches, and the layer in the docs."""

import re

import pytest
import torch
import torch.nn.functional as F
from checkout import ROOT
from graph_cases import graph, outcomes
from operations import Scatter, with_groupings

from numba_gelu_sum import gelu_scatter_mean, gelu_scatter_sum, group


@pytest.mark.parametrize("reduction", ["sum", "mean"])
def test_pytorch_geometrics_scatter_gives_the_same(device, reduction):
    scatter = pytest.importorskip("torch_geometric.utils", reason="needs PyTorch Geometric").scatter
    given = graph("edge features", 900, (2, 3), device, torch.float64, rows=200)
    ours = gelu_scatter_sum if reduction == "sum" else gelu_scatter_mean
    found, grad_output = outcomes(lambda given: ours(**given, size=200), given)

    def plain(g):
        return scatter(F.gelu(g["x"][g["source"]] + g["bias"]), g["index"], 0, 200, reduction)

    torch.testing.assert_close(found, outcomes(plain, given, grad_output=grad_output)[0])


@pytest.fixture
def recipe():
    pytest.importorskip("torch_geometric", reason="needs PyTorch Geometric")
    page, names = (ROOT / "docs" / "api.md").read_text("utf-8"), {}
    (code,) = [one for one in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "GINE" in one]
    exec(f"import torch\nfrom torch import nn\n{code}", names)
    return names


@pytest.mark.parametrize(
    "options", [{}, {"aggr": "mean"}, {"aggr": "max"}, {"flow": "target_to_source"}], ids=str
)
@pytest.mark.parametrize("edge_dim", [4, None])
def test_the_docs_layer_is_pytorch_geometrics_message_passing(device, recipe, options, edge_dim):
    from torch_geometric.explain.algorithm.utils import set_masks
    from torch_geometric.nn import GINEConv

    class Plain(GINEConv):
        def message(self, x_j, edge_attr):
            return F.gelu(x_j + (self.lin(edge_attr) if self.lin else edge_attr))

    def assert_same(*given, edges):
        results = {fused: fused(given[0], edges, given[1]), plain: plain(given[0], ends, given[1])}
        gradients = (
            torch.autograd.grad(y.square().sum(), [x, *layer.parameters()])
            for layer, y in results.items()
        )
        torch.testing.assert_close(*results.values())
        torch.testing.assert_close(*gradients)

    plain, fused = (
        kind(torch.nn.Linear(16, 16), 0.1, True, edge_dim, **options).double().to(device)
        for kind in (Plain, recipe["GeluGINEConv"])
    )
    fused.load_state_dict(plain.state_dict())
    x, features = (
        torch.randn(n, device=device).double() for n in ((60, 16), (500, edge_dim or 16))
    )
    ends, x = torch.randint(55, (2, 500), device=device), x.requires_grad_()
    assert_same(x, features, edges=ends)
    assert_same((x, x[:57]) if not options.get("flow") else x, features, edges=ends)
    assert_same(x.expand(60, -1, -1), features, edges=ends)
    if options.get("aggr") != "max":
        assert_same(x, features, edges=[group(one, 60) for one in ends])
    mask = torch.randn(500, device=device).double()
    for layer in (plain, fused):
        set_masks(layer, mask, ends)
    assert_same(x, features, edges=ends)


def test_the_docs_layer_runs_hooks_and_refuses_what_it_cannot_do(recipe):
    layer, x = recipe["GeluGINEConv"](torch.nn.Identity()), torch.tensor([[8.0], [12]])
    ends, features = torch.tensor([[1, 1], [0, 0]]), torch.zeros(2, 1)
    assert layer(x, ends, features).tolist() == [[32], [12]]
    with pytest.raises(TypeError, match="dense"):
        layer(x, torch.ones(2, 2).long().to_sparse(), features)
    layer.register_message_forward_hook(lambda layer, inputs, messages: 2 * messages)
    assert layer(x, ends, features).tolist() == [[56], [12]]
    with pytest.raises(ValueError, match="edge_index"):
        layer(x, [group(one, 2) for one in ends], features)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_the_docs_loader_groups_in_workers_and_reads_out_an_empty_graph(device, recipe):
    from torch_geometric.nn import global_mean_pool

    def of(nodes, edges):
        ends = torch.randint(max(nodes, 1), (2, edges))
        return recipe["Data"](torch.randn(nodes, 16), ends, torch.randn(edges, 16))

    graphs, conv = [of(5, 9), of(0, 0), of(3, 0), of(7, 30), of(0, 0)], recipe["conv"].to(device)
    (batch,) = torch.utils.data.DataLoader(
        graphs, 5, collate_fn=recipe["collate"], num_workers=1, multiprocessing_context="fork"
    )
    batch = batch.to(device)
    x = conv(batch.x, (batch.sources, batch.targets), batch.edge_attr)
    plain = recipe["GINEConv"].forward(conv, batch.x, batch.edge_index, batch.edge_attr)
    wanted = global_mean_pool(F.gelu(plain), batch.batch, 5)
    torch.testing.assert_close(recipe["gelu_segment_mean"](x, batch.ptr, empty=0), wanted)


def test_a_grouping_survives_lightnings_precision_plugins(device):
    """They copy each dataclass among a model's inputs, field by field."""
    tools = pytest.importorskip("lightning_utilities", reason="needs lightning-utilities")
    given = with_groupings(graph("edge weights", 14, (2, 3), device, rows=5))
    copied = tools.apply_to_collection(given, torch.Tensor, lambda tensor: tensor.clone())
    assert torch.equal(Scatter()(**copied), Scatter()(**given))


def test_a_grouping_in_a_batch_follows_it_to_the_cpu(device):
    data = pytest.importorskip("torch_geometric.data", reason="needs PyTorch Geometric")
    batch = data.Data(targets=group(torch.tensor([2, 0, 2], device=device), 3))
    before = batch.targets
    assert batch.cpu().targets is not before and batch.targets.device.type == "cpu"
    assert gelu_scatter_sum(torch.full([3], 8.0), batch.targets).tolist() == [8, 0, 16]


@pytest.mark.gpu
def test_a_grouping_in_a_batch_is_pinned_and_follows_it_to_the_gpu():
    data = pytest.importorskip("torch_geometric.data", reason="needs PyTorch Geometric")
    sample = data.Data(x=torch.full([3], 8.0), targets=group(torch.tensor([2, 0, 2]), 3))
    (batch,) = torch.utils.data.DataLoader([sample], None, pin_memory=True)
    assert all(part.is_pinned() for part in vars(batch.targets).values())
    batch = batch.cuda(non_blocking=True)
    assert gelu_scatter_sum(batch.x, batch.targets).tolist() == [8, 0, 16]
