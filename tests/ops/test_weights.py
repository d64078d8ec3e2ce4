"""`weight` and `bias`: values, masks, means, gradients, memory and errors, on both devices."""

import math

import numpy as np
import pytest
import torch
from cases import (
    DTYPES,
    FAMILIES,
    PlanningBackend,
    assert_right,
    assert_right_gradient,
    assert_right_with_gradients,
    cuda_fuses,
    cuda_plan,
    operand_shapes,
    planned_as_large,
    thorough,
    views_of,
    weighted_layouts,
    weighted_tensors,
    weights,
)
from properties import given, settings, st

from _numba_gelu_sum.core import program
from _numba_gelu_sum.core.layout import dense_view, result_shape
from _numba_gelu_sum.cpu import backend as cpu_backend
from _numba_gelu_sum.ops import reduce as reduce_op
from numba_gelu_sum import GeluMean, GeluSum, explain, gelu_mean, gelu_sum

pytestmark = pytest.mark.tuned_too
INF, NAN = math.inf, math.nan
functions = pytest.mark.parametrize("function", [gelu_sum, gelu_mean])
INTEGERS = [getattr(torch, f"{kind}{bits}") for kind in ("int", "uint") for bits in (8, 16, 32, 64)]


def test_small_exact_cases(a):
    mask = a.new_tensor([[1], [0]]).bool()
    assert gelu_sum(a, weight=mask).tolist() == gelu_mean(a, weight=mask).tolist() == [8, 9, 10]
    assert gelu_sum(a, 1, weight=a.new_tensor([1, -2, 0.5])).tolist() == [-5, -6.5]
    assert gelu_mean(a, weight=a.new_tensor([[1], [3]])).tolist() == [10.25, 11.25, 12.25]
    assert gelu_mean(a, 1, weight=a.new_tensor([[2], [4]])).tolist() == [9, 12]
    assert gelu_sum(a, bias=a.new_tensor(1)).tolist() == [21, 23, 25]
    assert gelu_mean(a, None, bias=a[0]).tolist() == 19.5
    assert gelu_sum(a[:1].expand(2, 3), weight=a.new_tensor([[1], [2]])).tolist() == [24, 27, 30]
    assert GeluSum(1)(a, mask).tolist() == [27, 0]
    assert GeluMean(0, True)(a, mask, bias=a[0]).tolist() == [[16, 18, 20]]


@pytest.mark.parametrize("varying", ["all", "reduced", "kept"])
@pytest.mark.parametrize("case", FAMILIES, ids=str)
def test_each_family_weighs_every_term_once(device, case, varying):
    shapes = operand_shapes(case)
    x = case.tensor(torch.bfloat16, device).random_(8, 16)
    weight = weights(shapes[varying], torch.uint8, device)
    bias = torch.empty(shapes["kept" if varying == "reduced" else "reduced"], device=device)
    wanted = (weight * (x + bias.random_(5))).sum(case.dim)
    x[(weight == 0).expand_as(x)] = NAN
    with planned_as_large(varying != "kept" or None):
        result = gelu_sum(x, case.dim, dtype=torch.float32, weight=weight, bias=bias)
    assert torch.equal(result, wanted)


@settings(max_examples=150)
@given(weighted_layouts(longest=700, most_elements=300_000), st.integers(0, 31), st.booleans())
def test_numpy_arrays_with_any_broadcast_and_reversed_axes(drawn, flips, mean):
    x, dim, weight, bias = weighted_tensors(drawn, torch.float32, torch.float32, "cpu")

    def flipped(tensor, flips):
        axes = tuple(d for d in range(tensor.dim()) if flips >> d & 1)
        return np.flip(tensor.numpy(), axes) if axes else tensor.numpy(), tensor.flip(axes)

    given = {"x": (x, flips), "weight": (weight, flips // 2), "bias": (bias, flips // 3)}
    pairs = {name: flipped(*pair) for name, pair in given.items() if pair[0] is not None}
    arrays, tensors = ({name: pair[i] for name, pair in pairs.items()} for i in (0, 1))
    result = (gelu_mean if mean else gelu_sum)(dim=dim, **arrays)
    assert_right(torch.from_numpy(result), dim=dim, mean=mean, **tensors)


@pytest.mark.parametrize(
    "dtype",
    [torch.bool, torch.int8, torch.uint64, *map(thorough, INTEGERS[1:-1] + DTYPES)],
    ids=str,
)
def test_every_dtype_of_weight(device, dtype):
    x = torch.full((3, 16), 8.0, dtype=torch.bfloat16, device=device)
    extreme = 1 if dtype == torch.bool else -2 if dtype.is_signed else 1 << 8 * dtype.itemsize - 1
    weight = torch.tensor([[0, 1] * 8, [0] * 16, [extreme, 0] * 8], dtype=dtype).to(device)
    result = gelu_sum(x, weight=weight)
    assert (result.dtype, result.tolist()) == (x.dtype, [8 * extreme, 8] * 8)


def test_half_inputs_are_not_rounded_after_the_bias_or_the_weight(device):
    x = torch.full((1, 8), 256.0, dtype=torch.bfloat16, device=device)
    operands = {"bias": x.new_tensor(0.5), "weight": x.new_tensor(3)}
    assert gelu_sum(x, dtype=torch.float32, **operands).tolist() == [769.5] * 8


@functions
@pytest.mark.parametrize("route", ["fused", "create_graph", "torch.func"])
@pytest.mark.parametrize("dtype", [torch.bool, torch.float32], ids=str)
@pytest.mark.parametrize("materialised", [False, True])
def test_nothing_passes_a_zero_weight(device, function, dtype, route, materialised):
    x = torch.tensor([[8, NAN, 3], [INF, 10, -INF], [1, NAN, 2]], device=device)
    mask = torch.tensor([[1, 0, 0], [0, 1, 0], [0, 0, 0]], device=device)
    x, weight = x[..., None].repeat(1, 1, 8), mask[..., None].to(dtype)
    weight = weight.repeat(1, 1, 8) if materialised else weight
    bias, grad_output = x.new_zeros(8), x.new_tensor([[1], [2], [NAN]]).expand(3, 8)

    def call(x, bias):
        return function(x, 1, weight=weight, bias=bias)

    if route == "torch.func":
        result, pull_back = torch.func.vjp(call, x, bias)
        gradients = pull_back(grad_output)
    else:
        result = call(x.requires_grad_(), bias.requires_grad_())
        gradients = torch.autograd.grad(
            result, (x, bias), grad_output, create_graph=route != "fused"
        )
    wanted = x.new_tensor([[8], [10], [NAN if function is gelu_mean else 0]]).expand(3, 8)
    torch.testing.assert_close(result, wanted, rtol=0, atol=0, equal_nan=True)
    assert gradients[0][..., 0].tolist() == [[1, 0, 0], [0, 2, 0], [0, 0, 0]]
    assert gradients[1].tolist() == [3] * 8


def test_a_zero_weight_has_its_usual_gradient(a):
    weight = a.new_tensor([[0], [2]]).requires_grad_()
    assert torch.autograd.grad(gelu_sum(a, weight=weight).sum(), weight)[0].tolist() == [[27], [36]]
    mean = gelu_mean(a, weight=weight).sum()
    assert torch.autograd.grad(mean, weight)[0].tolist() == [[-4.5], [0]]


@functions
def test_empty(device, function):
    for shape, others in (((0, 3), (0, 1)), ((0, 3), (3,)), ((3, 0), (3, 1)), ((3, 0), (0,))):
        x, weight, bias = (torch.ones(s, device=device) for s in (shape, others, others))
        assert_right_with_gradients(function, x, 0, weight, bias)


@pytest.mark.parametrize("dtype", [torch.float32, thorough(torch.float64)], ids=str)
def test_long_weighted_sums_do_not_drift(device, dtype):
    x = torch.full((1_000_003, 2), 8.1, dtype=dtype, device=device)
    weight = torch.full_like(x[:, :1], 0.1, dtype=torch.float32)
    term = 1_000_003 * weight[0].item() * x[0, 0].item()
    bound = {torch.float32: 2e-6, torch.float64: 1e-14}[dtype]
    assert gelu_sum(x, weight=weight).tolist() == pytest.approx([term] * 2, rel=bound, abs=0)
    assert gelu_mean(x, weight=weight).tolist() == pytest.approx(x[0].tolist(), rel=bound, abs=0)


@pytest.mark.parametrize("form", ["none", thorough("tanh")])
@pytest.mark.parametrize("side", [7, 45])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_a_convolutions_bias(device, side, layout, form):
    x = torch.randn(300_000 // (24 * side**2), 24, side, side, device=device)
    x, bias = x.to(memory_format=layout), torch.randn(24, 1, 1, device=device)
    assert_right_with_gradients(gelu_mean, x, (2, 3), bias=bias, approximate=form)


@pytest.mark.parametrize(
    ("weight_shape", "bias_shape"),
    [((3, 11, 40), (40,)), ((3, 11, 1), (3, 1, 40)), ((3, 1, 1), ())],
)
@planned_as_large(False)
def test_a_weighted_mean_in_pieces(device, monkeypatch, weight_shape, bias_shape):
    made = program.Scratch.__init__
    monkeypatch.setattr(
        program.Scratch, "__init__", lambda s, *given: made(s, *given) or setattr(s, "budget", 40)
    )
    x, bias = (torch.randn(shape, device=device) for shape in ((3, 11, 40), bias_shape))
    weight = weights(weight_shape, torch.float32, device)
    assert_right_with_gradients(gelu_mean, x, 0, weight, bias)


@settings(max_examples=300)
@given(
    st.lists(st.tuples(st.integers(0, 14), *[st.booleans()] * 3), min_size=1, max_size=4),
    st.sampled_from([None, "x", "weight", "bias"]),
)
def test_every_pass_keeps_the_memory_promise(axes, of):
    while sum(axis[0] for axis in axes) > 28:
        axes = axes[1:]
    shapes = {
        name: tuple(1 << axis[0] if column is None or axis[column] else 1 for axis in axes)
        for name, column in (("x", None), ("weight", 1), ("bias", 2))
    }
    request = reduce_op.ReduceOptions(
        None, tuple(d for d, a in enumerate(axes) if a[3]) or (0,), False, "none"
    )
    shapes["grad_output"] = result_shape(shapes["x"], request.dim, False)
    shapes["out"] = shapes[of or "grad_output"]
    views = {name: dense_view(name, "bfloat16", shape) for name, shape in shapes.items()}
    for plan, fuses in ((cpu_backend.plan_job, lambda job: False), (cuda_plan, cuda_fuses)):
        jobs = (
            reduce_op.backward_jobs(views, request, of, fuses)
            if of
            else reduce_op.forward_jobs(views, request, fuses)
        )
        needed = program.build(PlanningBackend(plan), jobs, views).scratch_bytes
        assert needed <= max(8 << 20, math.prod(shapes["x"]) * 2 // 100)


@pytest.mark.gpu
@pytest.mark.parametrize("weight_shape", [(4, 2048, 2048), (4, 2048, 1)], ids=str)
def test_nothing_of_the_size_of_x_is_allocated_but_gradients(weight_shape):
    x, bias = torch.randn(4, 2048, 2048, device="cuda"), torch.randn(2048, device="cuda")
    inputs = x, weights(weight_shape, torch.float32, "cuda") + 1, bias
    x, weight, bias = (tensor.requires_grad_() for tensor in inputs)
    grad_output = torch.randn_like(x[0])
    torch.cuda.reset_peak_memory_stats()
    allowed = torch.cuda.memory_allocated() + grad_output.nbytes + (8 << 20)
    result = gelu_mean(x, weight=weight, bias=bias)
    assert torch.cuda.max_memory_allocated() <= allowed
    gradients = torch.autograd.grad(result, inputs, grad_output)
    assert torch.cuda.max_memory_allocated() <= allowed + sum(g.nbytes for g in gradients)
    options = {"mean": True, "weight": weight, "bias": bias}
    assert_right(result, x, **options)
    for of, gradient in zip(("x", "weight", "bias"), gradients, strict=True):
        assert_right_gradient(gradient, x, grad_output, of=of, **options)


@pytest.mark.parametrize("divisor", [1, None], ids=["sum", "mean"])
def test_a_masked_training_loop_needs_no_more_kernels_than_a_dense_one(divisor):
    request, variants = reduce_op.ReduceOptions(divisor, (1,), False, "none"), set()
    for b in (*range(1, 10), 15, 16, 31, 47, 64):
        for t in (*range(1, 20), *range(20, 513, 12), 511, 512):
            x, result = (torch.empty(s, dtype=torch.bfloat16) for s in ((b, t, 768), (b, 768)))
            views = views_of(x=x, weight=torch.empty(b, t, 1, dtype=torch.bool))
            jobs = reduce_op.forward_jobs(views | views_of(out=result), request, cuda_fuses)
            jobs += reduce_op.backward_jobs(
                views | views_of(out=x, grad_output=result), request, "x", cuda_fuses
            )
            variants |= {launch.variant for job in jobs for launch in cuda_plan(job)}
    assert len(variants) <= 7


def test_out(a):
    out, mask = torch.zeros_like(a[0]), a.new_tensor([[0], [1]]).bool()
    for _ in range(2):
        assert gelu_mean(a, out=out, weight=mask, bias=a[0]) is out
        assert out.tolist() == [19, 21, 23]
    for name in ("weight", "bias"):
        for x, target in ((a, out), (a.cpu().numpy(), np.ones(3, "f4"))):
            gelu_sum(x, out=target, **{name: x[0]})
            with pytest.raises(ValueError, match=f"apart from {name}"):
                gelu_sum(x, out=target, **{name: target})
        with pytest.raises(RuntimeError, match=r"^out"):
            gelu_sum(a, out=out, **{name: a[0].clone().requires_grad_()})


BAD_OPERANDS = {
    "number": (TypeError, lambda a: 2.0),
    "list": (TypeError, lambda a: a.tolist()),
    "another kind": (TypeError, lambda a: a.cpu().numpy()),
    "complex": (TypeError, lambda a: a.cfloat()),
    "float8": (TypeError, lambda a: a.to(torch.float8_e4m3fn)),
    "sparse": (TypeError, lambda a: a.to_sparse()),
    "another device": (ValueError, lambda a: a.cpu() if a.is_cuda else a.to("meta")),
    "another size": (ValueError, lambda a: a[:, :2]),
    "a higher rank": (ValueError, lambda a: a[None]),
}


@pytest.mark.parametrize("argument", ["weight", "bias"])
@pytest.mark.parametrize("name", BAD_OPERANDS)
def test_bad_operands(a, argument, name):
    error, make = BAD_OPERANDS[name]
    for call in (gelu_sum, explain):
        gelu_sum(a, **{argument: a})
        with pytest.raises(error, match=f"^{argument}.* got "):
            call(a, **{argument: make(a)})


def test_more_bad_operands(a):
    for x in (a, a.cpu().numpy()):
        with pytest.raises(TypeError, match=r"^bias"):
            gelu_sum(x, bias=x > 9)
        with pytest.raises(ValueError, match=r"^weight must broadcast"):
            gelu_sum(x[:1], weight=x)
        with pytest.raises(ValueError, match=r"weight\[\.\.\., None\]"):
            gelu_sum(x[..., None][..., [0] * 5], 1, weight=x > 9)
    for weight in (a, 2.0, np.ones(3, "c8"), np.ma.ones(3)):
        with pytest.raises(TypeError, match=r"^weight"):
            gelu_sum(a.cpu().numpy(), weight=weight)


@pytest.mark.parametrize("argument", ["weight", "bias"])
def test_an_operand_is_checked_again_forward_and_backward(a, argument):
    operand = torch.ones(7, device=a.device)[4:]
    for _ in range(2):
        result = gelu_sum(a.requires_grad_(), **{argument: operand})
        result.sum().backward(retain_graph=True)
    operand.untyped_storage().resize_(0)
    for call in (lambda: gelu_sum(a, **{argument: operand}), result.sum().backward):
        with pytest.raises(ValueError, match=f"^{argument} must have memory"):
            call()
    result = gelu_sum(a, **{argument: (operand := torch.ones(3, device=a.device))})
    operand.data = operand.new_ones(2)
    with pytest.raises(ValueError, match=f"^{argument} must broadcast"):
        result.sum().backward()


def test_explain(a):
    text = explain(a, 1, weight=a > 9, bias=a[0])
    assert "(2, 3) bool" in text and "42 read, 8 written" in text
    assert "bias:" in explain(a.cpu().numpy(), bias=np.ones(3))
