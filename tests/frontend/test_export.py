"""Programs that use the library, made to run without it."""

import math

import pytest
import torch
from cases import OPS, thorough
from programs import Calls
from segment_cases import offsets_of
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

from numba_gelu_sum import (
    GeluMean,
    GeluSum,
    decompositions,
    gelu_mean,
    gelu_segment_mean,
    gelu_segment_sum,
    gelu_sum,
)


class Pools(nn.Module):
    """Every kind of call."""

    def __init__(self):
        super().__init__()
        self.image = nn.Sequential(nn.Conv2d(3, 16, 1), GeluMean((2, 3)))
        self.sum, self.bias = GeluSum(1, True, approximate="tanh"), nn.Parameter(torch.randn(8))

    def forward(self, image, tokens, mask, offsets):
        return (
            self.image(image),
            self.sum(tokens),
            self.sum(tokens, weight=self.bias),
            gelu_mean(tokens, 1, weight=mask[..., None], bias=self.bias),
            gelu_mean(tokens, (0, 1), bias=self.bias),
            gelu_segment_sum(tokens, offsets, check=False),
            gelu_segment_mean(tokens[1:-1], offsets.int() - 1, empty=-1),
            gelu_mean(tokens, 1, weight=mask[:, :1, None] ^ (tokens[:, :1] > 0), empty=-2),
        )


def inputs(batch, length, lengths):
    tokens, mask = torch.randn(batch, length, 8), torch.rand(batch, length) > 0.3
    mask[:, 0] = True
    return torch.randn(batch, 3, length, 5), tokens, mask, offsets_of(lengths, start=1)


OPEN = [[0, 2], [0, 1], [0, 1], [0]]  # the axes of each input whose sizes change
DYNAMIC = [dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for axes in OPEN]


@pytest.fixture
def runtime():
    pytest.importorskip("onnxscript", reason="needs PyTorch's ONNX exporter")
    return pytest.importorskip("onnxruntime", reason="needs ONNX Runtime")


@pytest.mark.parametrize("dynamo", [thorough(True), False])
def test_onnx_runtime_gives_the_same_at_other_sizes(runtime, dynamo, tmp_path):
    model, names, path = Pools().eval(), ["image", "tokens", "mask", "offsets"], tmp_path / "m.onnx"
    example = inputs(7, 4, [2, 0, 3])
    model(*example)  # a remembered plan must not hide the call
    sizes = (
        {"dynamic_shapes": DYNAMIC}
        if dynamo
        else {"dynamic_axes": dict(zip(names, OPEN, strict=True))}
    )
    torch.onnx.export(model, example, path, input_names=names, dynamo=dynamo, **sizes)
    other = inputs(9, 7, [0, 1, 4, 0, 2])
    feed = {name: tensor.numpy() for name, tensor in zip(names, other, strict=True)}
    got = runtime.InferenceSession(path).run(None, feed)
    torch.testing.assert_close([*map(torch.from_numpy, got)], [*model(*other)])


def lowered(model, example, **options):
    program = torch.export.export(model, example, **options)
    assert "numba_gelu_sum" in str(program.graph)
    program = program.run_decompositions(decompositions())
    assert "numba_gelu_sum" not in str(program.graph)
    return program


def test_a_lowered_program_runs_in_a_process_without_the_library(python, tmp_path):
    model, other = Pools(), inputs(9, 7, [0, 1, 4, 0, 2])
    program = lowered(model, inputs(7, 4, [2, 0, 3]), dynamic_shapes=DYNAMIC)
    torch.export.save(program, tmp_path / "program.pt2")
    torch.save((other, model(*other)), tmp_path / "data.pt")
    script = f"""
        import sys, torch
        given, wanted = torch.load("{tmp_path}/data.pt")
        got = torch.export.load("{tmp_path}/program.pt2").module()(*given)
        torch.testing.assert_close(got, wanted)
        print("numba_gelu_sum" in sys.modules)
    """
    assert python(script) == "False"


def test_every_operator_is_lowered():
    class Operators(nn.Module):
        def forward(self, g, x, w, offsets):
            options, index = (3, [0], False, "none"), (w[:, 0] > 0.5).long()
            edges = x, offsets, True, "none", *[None] * 5, w, g
            return (
                OPS.gelu_reduce.default(x, *options, x.dtype),
                OPS.gelu_reduce_backward.default(g, x, *options),
                OPS.gelu_reduce_weighted_backward.default(g, x, *options, w, g, "weight"),
                *OPS.gelu_reduce_weighted_backward_pair.default(g, x, *options, w, g, "bias"),
                OPS.gelu_segment_reduce_backward.default(x[:2], x, offsets, True, "none"),
                *OPS.sort_edges.default(OPS.check_indices.default(index, 2, None, 0)[0], 2),
                OPS.gelu_edge_reduce_backward.default(x[:2], *edges, "weight"),
                *OPS.gelu_edge_reduce_backward_pair.default(x[:2], *edges, "bias"),
            )

    example = torch.randn(4), torch.randn(5, 4), torch.rand(5, 1), offsets_of([1, 3])
    got = lowered(Operators(), example).module()(*example)
    torch.testing.assert_close(got, Operators()(*example))
    packets = [getattr(OPS, name) for name in set(OPS) - {"name"}]
    assert set(decompositions()) == {getattr(p, name) for p in packets for name in p.overloads()}


@pytest.mark.thorough
def test_aot_inductor(tmp_path):
    model, example = Pools(), inputs(7, 4, [2, 0, 3])
    path = torch._inductor.aoti_compile_and_package(
        lowered(model, example), package_path=str(tmp_path / "program.pt2")
    )
    torch.testing.assert_close(
        [*torch._inductor.aoti_load_package(path)(*example)], [*model(*example)]
    )


@pytest.fixture
def through_onnx(runtime, tmp_path):
    def run(model, example, **options):
        torch.onnx.export(model, example, tmp_path / "model.onnx", **options)
        session = runtime.InferenceSession(tmp_path / "model.onnx")
        feed = {one.name: t.numpy() for one, t in zip(session.get_inputs(), example, strict=True)}
        return [*map(torch.from_numpy, session.run(None, feed))]

    return run


@pytest.mark.parametrize(
    ("dynamo", "opset"), [*((False, opset) for opset in (11, 13, 15, 16, 20)), thorough(True, 15)]
)
def test_every_opset_gives_the_right_sums_or_a_refusal(through_onnx, dynamo, opset):
    rows, offsets = torch.arange(8.0, 14), offsets_of([3, 0, 3])
    options = {"dynamo": dynamo, "opset_version": opset}
    masked = Calls(lambda x: gelu_mean(x, weight=x > 10)).eval()
    assert through_onnx(masked, (rows,), **options)[0].tolist() == 12
    if opset < 16 and not dynamo:
        with pytest.raises(RuntimeError, match=f"opset version {opset}"):
            through_onnx(Calls(gelu_segment_sum), (rows, offsets), **options)
    else:
        (sums,) = through_onnx(Calls(gelu_segment_sum).eval(), (rows, offsets), **options)
        assert sums.tolist() == [27, 0, 36]


@pytest.mark.parametrize("route", ["lowered", "ONNX", "ONNX by tracing"])
def test_the_limits_survive_lowering(request, route):
    def calls(x, offsets):
        return (
            gelu_sum(x, 1),
            gelu_sum(x, 1, approximate="tanh", weight=torch.ones(3)),
            gelu_mean(x, 1, bias=torch.zeros(3)),
            gelu_segment_sum(x.flatten(), offsets),
            gelu_mean(x[:, :0], 1),
        )

    largest = torch.finfo(torch.float32).max
    x = torch.tensor([[8, 9, last] for last in (-math.inf, math.inf, math.nan, largest, -largest)])
    model, example = Calls(calls).eval(), (x, offsets_of([3] * 5))
    if route == "lowered":
        got = lowered(model, example).module()(*example)
    else:
        got = request.getfixturevalue("through_onnx")(model, example, dynamo=route == "ONNX")
    sums = torch.tensor([17, math.inf, math.nan, largest, 17])
    wanted = [sums, sums, sums / 3, sums, torch.full([5], math.nan)]
    torch.testing.assert_close([*got], wanted, equal_nan=True)


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="needs TorchScript")
def test_a_traced_model_reaches_onnx_as_the_docs_say(through_onnx):
    model, example = nn.Sequential(nn.Linear(3, 4), GeluMean(1)).eval(), (torch.randn(2, 5, 3),)
    graph = make_fx(torch.jit.trace(model, example), decompositions())(*example)
    other = torch.randn(2, 5, 3)
    torch.testing.assert_close(through_onnx(graph.eval(), (other,)), [model(other)])


@pytest.mark.parametrize("route", ["exported", "lowered", "compiled"])
def test_sizes_that_depend_on_data(route):
    def calls(x, keep, weight, bias):
        rows, ends = x[keep], keep.nonzero()[:, 0]
        return (
            gelu_sum(rows, 1, bias=bias),
            gelu_mean(rows, 0, weight=weight[keep], bias=bias),
            gelu_mean(rows, (0, 1), True, weight=weight[0]),
            gelu_mean(rows, 0, bias=bias[0]),
            gelu_segment_sum(x, ends, check=False),
            gelu_segment_mean(rows, torch.arange(2), empty=0, check=False),
        )

    x, weight, bias = (torch.rand(s, requires_grad=True) for s in ((5, 3, 2), (5, 3, 1), (1, 1, 2)))
    example = x, torch.tensor([1, 0, 1, 1, 0]).bool(), weight, bias
    if route == "compiled":
        torch.compiler.reset()
        made = torch.compile(calls, backend="aot_eager", fullgraph=True)
    else:
        made = (torch.export.export if route == "exported" else lowered)(Calls(calls), example)
        made = made.module()
    for keep in ([1, 1, 1, 1, 0], [0, 0, 1, 0, 0]):
        outcomes = [f(x, torch.tensor(keep).bool(), weight, bias) for f in (made, calls)]
        torch.testing.assert_close(*outcomes)
        losses = [sum(one.square().sum() for one in outcome) for outcome in outcomes]
        torch.testing.assert_close(*[torch.autograd.grad(one, (x, weight, bias)) for one in losses])


def with_every_kind_of_empty(x, offsets):
    return (
        gelu_segment_mean(x, offsets),
        gelu_segment_mean(x, offsets, empty=-math.inf),
        gelu_mean(x[None], weight=x > 9, empty=math.inf),
        gelu_sum(x[None]) + 1,
    )


def test_an_exported_program_holds_no_number_that_json_lacks():
    example = torch.arange(8.0, 12), offsets_of([4, 0])
    program = torch.export.export(Calls(with_every_kind_of_empty), example)
    ours = [node for node in program.graph.nodes if "numba_gelu_sum" in str(node.target)]
    assert len(ours) == 4
    assert all(math.isfinite(a) for node in ours for a in node.args if isinstance(a, float))


@pytest.mark.thorough
def test_aot_inductor_with_our_operators(tmp_path):
    example = torch.arange(8.0, 12), offsets_of([4, 0])
    program = torch.export.export(Calls(with_every_kind_of_empty), example)
    path = torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "p.pt2"))
    got = torch._inductor.aoti_load_package(path)(*example)
    wanted = [[9.5, math.nan], [9.5, -math.inf], [math.inf, math.inf, 10, 11], [9.0, 10, 11, 12]]
    torch.testing.assert_close([*got], [*map(torch.tensor, wanted)], equal_nan=True)
