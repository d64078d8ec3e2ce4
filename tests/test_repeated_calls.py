"""What a first call refuses, a call with a remembered plan refuses too, by every route."""

import contextlib

import pytest
import torch
from cases import assert_right
from torch.utils.flop_counter import FlopCounterMode

from _numba_gelu_sum.frontend import operator_kernels, operators, plan_cache, tensors
from numba_gelu_sum import gelu_sum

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


def test_a_storage_that_shrinks_under_a_compiled_graph(device, monkeypatch):
    monkeypatch.setattr(operator_kernels, "_has_met_tangents", False)
    x = with_offset(64, 64, device=device)
    compiled = torch.compile(lambda x: gelu_sum(x), backend="aot_eager")
    compiled(x), compiled(x), shrink(x, 0)
    with pytest.raises(ValueError, match="must have memory"):
        compiled(x)


CHANGES = {
    "shape": lambda x, incoming: setattr(x, "data", x.new_zeros(2, 300_000)),
    "rank": lambda x, incoming: setattr(x, "data", x.new_zeros(32)),
    "device": lambda x, incoming: setattr(x, "data", x.data.cpu()),
    "freed x": lambda x, incoming: shrink(x, 0),
    "shrunk x": lambda x, incoming: shrink(x, -4),
    "freed incoming": lambda x, incoming: shrink(incoming, 0),
}


@routes
@pytest.mark.filterwarnings("ignore:Using backward")
@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_forward_and_backward(device, route, change, create_graph):
    if change == "device" and device == "cpu":
        pytest.skip("needs a second device")
    x, incoming = with_offset(4, 8, device=device).requires_grad_(), with_offset(8, device=device)
    with route():
        torch.autograd.grad(gelu_sum(x), x, incoming)
        result = gelu_sum(x)
        CHANGES[change](x, incoming)
        with pytest.raises(ValueError, match=r"^(x|incoming) must have"):
            result.backward(incoming, create_graph=create_graph)


def test_the_backward_operator_checks_again(a):
    x, incoming = with_offset(4, 8, device=a.device), with_offset(8, device=a.device)
    operators.gelu_reduce_backward(incoming, x, 1, [0], False, "none")
    shrink(x, 0)
    with pytest.raises(ValueError, match="must have memory"):
        operators.gelu_reduce_backward(incoming, x, 1, [0], False, "none")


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


def test_the_cache_evicts_gradually_and_keeps_what_is_in_use(monkeypatch, request):
    if request.config.getoption("--without-private-names"):
        pytest.skip("counts the plans of direct launches")
    planned, plan_forward = [], tensors.plan_forward
    monkeypatch.setattr(tensors, "plan_forward", lambda *a: planned.append(a) or plan_forward(*a))
    monkeypatch.setattr(plan_cache, "MOST_PLANS", 50)
    plan_cache.clear()
    hot, storage = torch.randn(3, 7, 13), torch.randn(600)
    for width in range(1, 300):
        assert_right(gelu_sum(hot), hot)
        gelu_sum(storage[: 2 * width].view(2, width))
        assert sum(map(len, plan_cache.plans.values())) == min(width + 1, 50)
    assert len(planned) == 300
