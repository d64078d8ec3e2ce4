"""What a first call refuses, a call with a remembered plan refuses too, by every route."""

import contextlib

import numpy as np
import pytest
import torch
from cases import OPS, forget_tangents
from torch.utils.flop_counter import FlopCounterMode

from _numba_gelu_sum.core import program
from _numba_gelu_sum.frontend import plan_cache
from numba_gelu_sum import gelu_mean, gelu_segment_mean, gelu_sum

ROUTES = {
    "direct": contextlib.nullcontext,
    "default device": lambda: torch.device("cpu"),
    "operator": lambda: FlopCounterMode(display=False),
}
routes = pytest.mark.parametrize("route", ROUTES.values(), ids=ROUTES)
shrinks = pytest.mark.parametrize("bytes_left", [0, 64, -4])


def with_offset(*shape, device):
    return torch.randn(torch.Size(shape).numel() + 4, device=device)[4:].view(shape)


def shrink(tensor, bytes_left):
    storage = tensor.untyped_storage()
    storage.resize_(bytes_left % storage.nbytes())


@routes
@shrinks
@pytest.mark.parametrize("victim", ["x", "x beside out", "out", "negated x"])
def test_a_storage_that_shrinks(device, route, bytes_left, victim):
    x = with_offset(64, 64, device=device)
    x = x._neg_view() if victim == "negated x" else x
    out = with_offset(64, device=device) if "out" in victim else None
    with route():
        gelu_sum(x, out=out), gelu_sum(x, out=out)
        shrink(out if victim == "out" else x, bytes_left)
        with pytest.raises(ValueError, match="must have memory"):
            gelu_sum(x, out=out)


def test_a_storage_that_shrinks_under_a_compiled_graph(device):
    forget_tangents()
    x = with_offset(64, 64, device=device)
    compiled = torch.compile(lambda x: gelu_sum(x), backend="aot_eager")
    compiled(x), compiled(x), shrink(x, 0)
    with pytest.raises(ValueError, match="must have memory"):
        compiled(x)


CHANGES = {
    "shape": lambda x, grad_output: setattr(x, "data", x.new_zeros(2, 300_000)),
    "rank": lambda x, grad_output: setattr(x, "data", x.new_zeros(32)),
    "device": lambda x, grad_output: setattr(x, "data", x.data.cpu()),
    "freed x": lambda x, grad_output: shrink(x, 0),
    "shrunk x": lambda x, grad_output: shrink(x, -4),
    "freed grad_output": lambda x, grad_output: shrink(grad_output, 0),
}


@routes
@pytest.mark.filterwarnings("ignore:Using backward")
@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_forward_and_backward(device, route, change, create_graph):
    if change == "device" and device == "cpu":
        pytest.skip("needs a second device")
    x, grad_output = (
        with_offset(4, 8, device=device).requires_grad_(),
        with_offset(8, device=device),
    )
    with route():
        torch.autograd.grad(gelu_sum(x), x, grad_output)
        result = gelu_sum(x)
        CHANGES[change](x, grad_output)
        with pytest.raises(ValueError, match=r"^(x|grad_output) must have"):
            result.backward(grad_output, create_graph=create_graph)


def test_the_backward_operator_checks_again(a):
    x, grad_output = with_offset(4, 8, device=a.device), with_offset(8, device=a.device)
    OPS.gelu_reduce_backward.default(grad_output, x, 1, [0], False, "none")
    shrink(x, 0)
    with pytest.raises(ValueError, match="must have memory"):
        OPS.gelu_reduce_backward.default(grad_output, x, 1, [0], False, "none")


@routes
def test_out_is_checked_again(device, route):
    room = torch.full((40,), 8.0, device=device)
    x = room[:16].view(2, 8)
    with torch.inference_mode():
        frozen_x, frozen_out = x.clone(), room[:8].clone()
    with route():
        assert gelu_sum(x, out=room[16:24]).tolist() == [16] * 8
        with pytest.raises(ValueError, match="overlaps"):
            gelu_sum(x, out=room[12:20])
        with torch.inference_mode():
            gelu_sum(x, out=room[16:24]), gelu_sum(frozen_x, out=frozen_out)
        with pytest.raises(ValueError, match="writable"):
            gelu_sum(frozen_x, out=frozen_out)
        with torch.no_grad():
            gelu_sum(weight := torch.nn.Parameter(x), out=room[16:24])
        with pytest.raises(RuntimeError, match="gradient"):
            gelu_sum(weight, out=room[16:24])
    assert (x == 8).all()


def test_an_array_that_overlaps_out_only_the_second_time():
    room = torch.full((40,), 8.0).numpy()
    assert gelu_sum(room[:16].reshape(2, 8), out=room[16:24]).tolist() == [16] * 8
    with pytest.raises(ValueError, match="overlaps"):
        gelu_sum(room[:16].reshape(2, 8), out=room[12:20])


def test_a_lazy_zero_tensor_with_an_offset(device):
    gelu_sum(torch.ones(3, 4, device=device)[1:])
    assert not gelu_sum(torch._efficientzerotensor((3, 4), device=device)[1:]).any()


@pytest.fixture
def planned(monkeypatch):
    """Gets an entry for each plan that is made."""
    made, build = [], program.build
    monkeypatch.setattr(program, "build", lambda *given: made.append(1) or build(*given))
    plan_cache.clear()
    return made


PATTERNS = {
    "segment counts": lambda x, n: gelu_segment_mean(x, torch.arange(n + 2), check=False),
    "strides": lambda x, n: gelu_sum(x.as_strided((4, 8), (n, 1), n % 4)),
    "a weight's strides": lambda x, n: gelu_sum(x[:4], weight=x.as_strided((4, 1), (n, 1))),
    "arrays": lambda x, n: gelu_segment_mean(x.numpy(), np.arange(n + 2), check=False),
    "a NaN of its own": lambda x, n: gelu_mean(x[: n + 1], empty=float("nan")),
    "an operator's NaN": lambda x, n: OPS.gelu_segment_reduce(
        x, torch.arange(n + 2), True, "none", False, float("nan"), x.dtype
    ),
}


@routes
@pytest.mark.parametrize("call", PATTERNS.values(), ids=PATTERNS)
def test_layouts_in_rotation_are_not_planned_again(planned, route, call):
    x = torch.randn(256, 8)
    with route():
        for n in [*range(100)] * 3:
            call(x, n)
        planned.clear()
        for n in range(100):
            call(x, n)
    assert not planned
