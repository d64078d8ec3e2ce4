"""Scatters under PyTorch's compilers, transforms and graphs, and in PyTorch Geometric."""

import io
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from cases import OPS, thorough
from graph_cases import OPERANDS, call, errors, graph, index_of, outcomes
from segment_cases import offsets_of
from torch.utils.checkpoint import checkpoint

from numba_gelu_sum import decompositions, gelu_scatter_mean, gelu_scatter_sum, gelu_sum, group

ROWS = 5


@pytest.fixture(autouse=True)
def fresh_compiler():
    yield
    torch.compiler.reset()


def small(device, kind="edge weights", edges=14, rows=ROWS, **options):
    return graph(kind, edges, (2, 3), device, torch.float64, rows=rows, **options)


def with_groupings(given):
    nodes = len(given["x"])
    return given | {
        "index": group(given["index"], nodes - 7),
        "source": group(given["source"], nodes),
    }


class Layer(torch.nn.Module):
    def __init__(self, groups=False):
        super().__init__()
        self.groups = groups

    def forward(self, x, index, source, weight, bias):
        size = x.shape[0] - 7
        if self.groups:
            index, source = group(index, size), group(source, x.shape[0])
        return gelu_scatter_mean(x, index, size, source=source, weight=weight, bias=bias)


def assert_right_by(function, given, prepare=dict):
    found, incoming = outcomes(lambda given: function(*prepare(given).values()), given)
    worst = errors(found, given, incoming, mean=True)
    assert len(worst) == 4 and max(worst.values()) <= 1, worst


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


@ways
@pytest.mark.parametrize("backend", ["aot_eager", thorough("inductor")])
def test_one_compiled_graph_serves_all_sizes(device, backend, groups, prepare):
    compiled = torch.compile(Layer(groups), backend=backend, fullgraph=True, dynamic=True)
    for turn, (edges, rows) in enumerate([(14, 9), (300, 20), (4, 50)]):
        with torch.compiler.set_stance("fail_on_recompile" if turn else "default"):
            assert_right_by(compiled, given := small(device, edges=edges, rows=rows), prepare)
    if prepare is dict:
        given["index"][3] = 50
        with pytest.raises(ValueError, match=r"index\[3\] = 50"):
            compiled(*given.values())


@ways
def test_an_exported_program_is_saved_trains_and_takes_other_sizes(device, groups, prepare):
    example, stored = (*prepare(small(device)).values(),), io.BytesIO()
    shapes = torch.export.ShapesCollection()
    for tensor in torch.utils._pytree.tree_leaves(example):
        shapes[tensor] = {0: torch.export.Dim.DYNAMIC}
    program = torch.export.export(Layer(groups), example, dynamic_shapes=shapes)
    torch.export.save(program, stored)
    loaded = torch.export.load(io.BytesIO(stored.getvalue()))
    assert_right_by(loaded.module(), other := small(device, edges=90, rows=30), prepare)

    lowered = program.run_decompositions(decompositions())
    assert "numba_gelu_sum" not in str(lowered.graph)
    torch.testing.assert_close(lowered.module()(*prepare(other).values()), Layer()(**other))


@pytest.mark.thorough
@ways
def test_aot_inductor_takes_our_operators(device, groups, prepare, tmp_path):
    example = (*prepare(small(device)).values(),)
    path = torch._inductor.aoti_compile_and_package(
        torch.export.export(Layer(groups), example), package_path=str(tmp_path / "program.pt2")
    )
    assert torch.equal(torch._inductor.aoti_load_package(path)(*example), Layer()(*example))


@pytest.mark.parametrize("groups", [False, True])
@pytest.mark.parametrize("dynamo", [True, False])
def test_onnx_runtime_gives_the_same_at_other_sizes(dynamo, groups, tmp_path):
    pytest.importorskip("onnxscript", reason="needs PyTorch's ONNX exporter")
    runtime = pytest.importorskip("onnxruntime", reason="needs ONNX Runtime")
    example, other = (graph("edge weights", e, (2, 3), rows=r) for e, r in ((14, 5), (90, 30)))
    names, path = [*example], tmp_path / "m.onnx"
    sizes = {"dynamic_axes": {name: [0] for name in names}}
    if dynamo:
        sizes = {"dynamic_shapes": [{0: torch.export.Dim.DYNAMIC}] * len(names)}
    model, inputs = Layer(groups).eval(), (*example.values(),)
    torch.onnx.export(model, inputs, path, input_names=names, dynamo=dynamo, **sizes)
    (got,) = runtime.InferenceSession(path).run(None, {n: t.numpy() for n, t in other.items()})
    torch.testing.assert_close(torch.from_numpy(got), model(**other))


@ways
def test_fx_records_whole_calls(device, groups, prepare):
    traced = torch.fx.symbolic_trace(Layer(groups))
    assert [node.target for node in traced.graph.nodes].count(gelu_scatter_mean) == 1
    assert_right_by(traced, small(device), prepare)


@pytest.mark.filterwarnings("ignore")
def test_a_torchscript_trace_takes_other_edges(device):
    traced = torch.jit.trace(Layer(), (*small(device).values(),))
    assert_right_by(traced, small(device, edges=90))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(device, reentrant):
    given = small(device)
    wanted, incoming = outcomes(lambda given: Layer()(**given), given)
    trained = {name: given[name].requires_grad_() for name in wanted if name != "result"}
    checkpoint(Layer(), *with_groupings(given).values(), use_reentrant=reentrant).backward(incoming)
    assert all(torch.equal(one.grad, wanted[name]) for name, one in trained.items())


def test_a_grouping_from_inference_mode_trains(device):
    given = small(device)
    with torch.inference_mode():
        ends = {name: with_groupings(given)[name] for name in ("index", "source")}
    assert_right_by(Layer(), given, lambda given: given | ends)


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
    incoming = torch.randn(50, 2, 3, device=device)
    result, pull_back = torch.func.vjp(lambda own: call(given | own, 50, mean), trained)
    graphed = torch.autograd.grad(call(given, 50, mean), [*trained.values()], incoming, True, True)
    for gradients in (pull_back(incoming)[0], dict(zip(trained, graphed, strict=True))):
        worst = errors({"result": result, **gradients}, given, incoming, mean=mean)
        assert max(worst.values()) <= 1, worst


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("varying", [["x"], ["weight", "bias"], ["index", "source"]], ids=str)
def test_vmap(device, varying):
    given, other = small(device, "attention"), small(device, "attention")
    samples = given, given | {name: other[name] for name in varying}
    batch = given | {name: torch.stack([one[name] for one in samples]) for name in varying}
    in_dims = tuple(0 if name in varying else None for name in given)
    found, incoming = outcomes(lambda b: torch.vmap(Layer(), in_dims)(*b.values()), batch)
    each = [
        outcomes(lambda g: Layer()(**g), s, incoming=incoming[k])[0] for k, s in enumerate(samples)
    ]
    for name, got in found.items():
        wanted = torch.stack([one[name] for one in each])
        torch.testing.assert_close(got, wanted if name in (*varying, "result") else wanted.sum(0))


@pytest.mark.gpu
def test_a_graph_replays_with_groupings_and_refuses_plain_indices():
    given = graph("edge weights", 9000, (2, 8), "cuda")
    grouped, incoming = with_groupings(given), torch.randn(50, 2, 8, device="cuda")
    outcomes(lambda given: Layer()(**given), grouped)
    with torch.cuda.graph(captured := torch.cuda.CUDAGraph()):
        found, _ = outcomes(lambda given: Layer()(**given), grouped, incoming=incoming)
        with pytest.raises(RuntimeError, match=r"group\(\) beforehand"):
            Layer()(**given)
    given["x"].normal_()
    captured.replay()
    assert max(errors(found, given, incoming, mean=True).values()) <= 1


@pytest.mark.gpu
@ways
def test_reduce_overhead(groups, prepare):
    compiled = torch.compile(Layer(groups), mode="reduce-overhead", fullgraph=True)
    for _ in range(4):
        given = small("cuda")
        assert torch.equal(compiled(*prepare(given).values()), Layer()(**given))


@pytest.mark.parametrize("reduction", ["sum", "mean"])
def test_pytorch_geometrics_scatter_gives_the_same(device, reduction):
    scatter = pytest.importorskip("torch_geometric.utils", reason="needs PyTorch Geometric").scatter
    given = small(device, "edge features", 900, 200)
    ours = gelu_scatter_sum if reduction == "sum" else gelu_scatter_mean
    found, incoming = outcomes(lambda given: ours(**given, size=200), given)

    def plain(g):
        return scatter(F.gelu(g["x"][g["source"]] + g["bias"]), g["index"], 0, 200, reduction)

    torch.testing.assert_close(found, outcomes(plain, given, incoming=incoming)[0])


@pytest.fixture
def recipe():
    pytest.importorskip("torch_geometric", reason="needs PyTorch Geometric")
    page, names = (Path(__file__).parent.parent / "docs" / "api.md").read_text("utf-8"), {}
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
    given = with_groupings(small(device))
    copied = tools.apply_to_collection(given, torch.Tensor, lambda tensor: tensor.clone())
    assert torch.equal(Layer()(**copied), Layer()(**given))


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
