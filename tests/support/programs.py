"""Each way to turn a module into a program. All return a function that gives a list of tensors."""

import importlib.util
import io
import tempfile
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves

from numba_gelu_sum import decompositions

HAS_ONNX = all(map(importlib.util.find_spec, ("onnxruntime", "onnxscript")))


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *given):
        return self.function(*given)


def traced(model, example, open_axes):
    stored = io.BytesIO()
    torch.jit.save(torch.jit.trace(model, example, check_trace=False), stored)
    return torch.jit.load(io.BytesIO(stored.getvalue()))


def by_make_fx(model, example, open_axes, mode="symbolic"):
    return make_fx(model, tracing_mode=mode, _allow_non_fake_inputs=True)(*example)


def exported(model, example, open_axes):
    return export(model, example, open_axes).module()


def lowered(model, example, open_axes):
    program = export(model, example, open_axes).run_decompositions(decompositions())
    assert "numba_gelu_sum" not in str(program.graph)
    return program.module()


def onnx_by_tracing(model, example, open_axes):
    names = [f"input{k}" for k in range(len(example))]
    axes = dict(zip(names, open_axes, strict=True)) if open_axes else None
    return _onnx(model, example, names, dynamo=False, dynamic_axes=axes)


def onnx(model, example, open_axes):
    names = [f"input{k}" for k in range(len(example))]
    shapes = _shapes(example, open_axes).dynamic_shapes(model, example)
    return _onnx(model, example, names, dynamo=True, dynamic_shapes=shapes)


def lowered_to_onnx(model, example, open_axes):
    program = export(model, example, open_axes).run_decompositions(decompositions())
    return _onnx(program, example, [f"input{k}" for k in range(len(example))], dynamo=True)


def export(model, example, open_axes, strict=False):
    shapes = _shapes(example, open_axes)
    return torch.export.export(model, example, dynamic_shapes=shapes, strict=strict)


def _shapes(example, open_axes):
    """All tensors of one argument, as those of a grouping, have the same open axes."""
    shapes = torch.export.ShapesCollection()
    for argument, axes in zip(example, open_axes or [[]] * len(example), strict=True):
        for tensor in tree_leaves(argument):
            shapes[tensor] = dict.fromkeys(axes, torch.export.Dim.DYNAMIC)
    return shapes


def _onnx(model, example, names, **options):
    if not HAS_ONNX:
        pytest.skip("needs PyTorch's ONNX exporter and ONNX Runtime")
    import onnx
    import onnxruntime

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        torch.onnx.export(model, example, path, input_names=names, verbose=False, **options)
        onnx.checker.check_model(path, full_check=True)  # which compares the declared shapes
        session = onnxruntime.InferenceSession(path)

    def run(*given):
        arrays = dict(zip(names, (one.detach().cpu().numpy() for one in given), strict=True))
        results = session.run(None, {one.name: arrays[one.name] for one in session.get_inputs()})
        return [torch.from_numpy(one).to(given[0].device) for one in results]

    return run


def make(maker, function, example, open_axes=None):
    """`open_axes` lists, for each input, the axes whose sizes may change."""
    program = maker(Calls(function).eval(), tuple(example), open_axes)
    return lambda *given: tree_leaves(program(*given))
