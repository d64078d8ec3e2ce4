"""Programs that use the library, made to run without it."""

import pytest
import torch
from segment_cases import offsets_of
from torch import nn

from _numba_gelu_sum.frontend import operators
from _numba_gelu_sum.frontend.segments import operators as segment_operators
from numba_gelu_sum import (
    GeluMean,
    GeluSum,
    decompositions,
    gelu_mean,
    gelu_segment_mean,
    gelu_segment_sum,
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
            gelu_segment_sum(tokens, offsets),
            gelu_segment_mean(tokens, offsets.int(), empty=-1),
        )


def inputs(batch, length, lengths):
    tokens, mask = torch.randn(batch, length, 8), torch.rand(batch, length) > 0.3
    mask[:, 0] = True
    return torch.randn(batch, 3, length, 5), tokens, mask, offsets_of(lengths, start=1)


OPEN = [[0, 2], [0, 1], [0, 1], [0]]  # the axes of each input whose sizes change
DYNAMIC = [dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for axes in OPEN]


@pytest.mark.parametrize("dynamo", [True, False])
def test_onnx_runtime_gives_the_same_at_other_sizes(dynamo, tmp_path):
    runtime = pytest.importorskip("onnxruntime", reason="needs ONNX Runtime")
    pytest.importorskip("onnxscript", reason="needs PyTorch's ONNX exporter")
    model, names, path = Pools().eval(), ["image", "tokens", "mask", "offsets"], tmp_path / "m.onnx"
    example = inputs(6, 4, [2, 0, 3])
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
    program = lowered(model, inputs(6, 4, [2, 0, 3]), dynamic_shapes=DYNAMIC)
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
            options = 3, [0], False, "none"
            return (
                operators.gelu_reduce(x, *options, x.dtype),
                operators.gelu_reduce_backward(g, x, *options),
                operators.gelu_reduce_weighted_backward(g, x, *options, w, g, "weight"),
                *operators.gelu_reduce_weighted_backward_pair(g, x, *options, w, g, "bias"),
                segment_operators.gelu_segment_reduce_backward(x[:2], x, offsets, True, "none"),
            )

    example = torch.randn(4), torch.randn(5, 4), torch.rand(5, 1), offsets_of([1, 3])
    got = lowered(Operators(), example).module()(*example)
    torch.testing.assert_close(got, Operators()(*example))
    names = {operator.name().partition("::")[2] for operator in decompositions()}
    assert names == set(torch.ops.numba_gelu_sum) - {"name"}


@pytest.mark.thorough
def test_aot_inductor(tmp_path):
    model, example = Pools(), inputs(6, 4, [2, 0, 3])
    path = torch._inductor.aoti_compile_and_package(
        lowered(model, example), package_path=str(tmp_path / "program.pt2")
    )
    torch.testing.assert_close(
        [*torch._inductor.aoti_load_package(path)(*example)], [*model(*example)]
    )
