"""The passes that `gelu_rescale` and `GeluGRN` take, their derivatives, and their operator."""

import functools

import pytest
import torch
from cases import OPS, thorough
from operations import Block
from rescale_cases import assert_same_step, plain_grn, plain_rescale, trained_grn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from _numba_gelu_sum.frontend import unfused
from numba_gelu_sum import gelu_rescale

pytestmark = pytest.mark.usefixtures("fresh_compiler")


@pytest.fixture
def block(device):
    return Block().to(device)


@pytest.fixture
def x(device):
    return torch.randn(3, 5, 8, device=device)


class Terms(TorchDispatchMode):
    """Records the passes over x."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "numba_gelu_sum":
            self.seen.append(
                args[5] if operator.overloadpacket is OPS.gelu_rescale_step else "mean"
            )
        return operator(*args, **kwargs or {})


FUSED = ["square", "response", "rescaled", "mean", "rescaled"]
FUSED += ["gain slope", "mean slope", "shift slope", "response grad", "norm slope"]


def test_a_training_step_takes_four_passes(block, x):
    with Terms() as terms:
        block(x.requires_grad_()).sum().backward()
    assert terms.seen == FUSED


@pytest.mark.parametrize("frozen", ["", "x", "weight", "bias"])
def test_the_layer_gives_the_same_whether_or_not_it_is_watched(block, x, frozen):
    inputs = {"x": x, "weight": block.grn.weight, "bias": block.grn.bias}
    trained = [
        one for name, one in inputs.items() if one.requires_grad_(name != frozen).requires_grad
    ]

    def derivatives():
        first = torch.autograd.grad(block.grn(x).sin().sum(), trained, create_graph=True)
        second = torch.autograd.grad(sum(one.square().sum() for one in first), trained)
        return first, second, torch.autograd.grad(block.grn(x).sin().sum(), trained)

    with Terms():
        watched = derivatives()
    torch.testing.assert_close(derivatives(), watched, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("shape", "last"), [((3, 5, 8), True), ((2, 37, 9, 11), False)], ids=str)
def test_the_layer_is_one_call_with_the_same_bits_if_no_gradient_is_needed(
    device, shape, last, dtype
):
    layer = trained_grn(shape[-1 if last else 1], channels_last=last).to(device)
    x = torch.randn(shape, device=device, dtype=dtype)
    with torch.no_grad():
        direct = layer(x)
        with Terms() as terms:
            watched = layer(x)
    assert terms.seen == ["grn"] and torch.equal(direct, watched) and torch.equal(direct, layer(x))
    torch.testing.assert_close(direct, plain_grn(layer, x.float()).to(dtype))


def test_a_compiled_step_takes_four_passes_too(block, x):
    seen = []

    def record(graph, example):
        steps = graph.graph.find_nodes(op="call_function", target=OPS.gelu_rescale_step.default)
        seen.extend(step.args[5] for step in steps)
        return make_boxed_func(graph)

    from functorch.compile import make_boxed_func
    from torch._dynamo.backends.common import aot_autograd

    compiled = torch.compile(block, backend=aot_autograd(fw_compiler=record), fullgraph=True)
    compiled(x.requires_grad_()).sum().backward()
    passes = [term for term in FUSED if term not in ("mean", "response", "response grad")]
    assert sorted(seen) == sorted([*passes, "identity"])  # which adds up the bias's gradient


@pytest.mark.parametrize("backend", ["aot_eager", thorough("inductor")])
def test_a_function_that_breaks_the_graph(x, backend):
    def function(s):
        torch._dynamo.graph_break()
        return s.sin(), s

    def model(x):
        return gelu_rescale(x * 2, 1, function, statistic="norm")

    compiled = torch.compile(model, backend=backend)
    assert_same_step(compiled, lambda x: plain_rescale(x * 2, 1, function, "norm"), x, [])


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(block, x, reentrant):
    found = []
    for model in (functools.partial(checkpoint, block, use_reentrant=reentrant), block):
        block.zero_grad()
        model(own := x.clone().requires_grad_()).square().sum().backward()
        found.append([one.grad for one in (own, *block.parameters())])
    torch.testing.assert_close(*found, rtol=0, atol=0)


def test_autocast_keeps_the_dtype_of_x(block, x):
    with torch.autocast(x.device.type, torch.bfloat16):
        assert block(x).dtype == torch.float32
        y = block(half := x.bfloat16().requires_grad_())
    y.sum().backward()
    assert (y.dtype, half.grad.dtype, block.grn.weight.grad.dtype) == (half.dtype,) * 2 + (x.dtype,)
    torch.testing.assert_close(y.float(), block.plain(x), rtol=0.05, atol=0.05)


def test_inference_mode_and_meta_tensors(block, x):
    with torch.inference_mode():
        y, frozen = block(x), x.clone()
    torch.testing.assert_close(y, block.plain(x))
    torch.testing.assert_close(block(frozen), y)
    assert block.to("meta")(x.to("meta").requires_grad_()).shape == x.shape


def test_higher_and_forward_derivatives(block, x):
    block, x = block.double(), x[:2, :3].double().requires_grad_()

    def model(x, weight):
        return torch.func.functional_call(block, {"grn.weight": weight}, x)

    inputs = x, block.grn.weight.detach().requires_grad_()
    options = {"fast_mode": True, "check_batched_grad": True}
    assert torch.autograd.gradcheck(model, inputs, check_forward_ad=True, **options)
    assert torch.autograd.gradgradcheck(model, inputs, check_fwd_over_rev=True, **options)
    for transform in (torch.func.jacrev, torch.func.jacfwd, torch.func.hessian):
        torch.testing.assert_close(transform(block)(x), transform(block.plain)(x))


def test_a_dead_channel_makes_no_nan_in_any_derivative(block, x):
    x[0, :, 3] = 0
    (first,) = torch.autograd.grad(block(x.requires_grad_()).sum(), x, create_graph=True)
    assert torch.autograd.grad(first.square().sum(), x)[0].isfinite().all()
    torch.testing.assert_close(torch.func.grad(lambda x: block(x).sum())(x), first)
    assert torch.func.jvp(block, (x,), (x + 1,))[1].isfinite().all()


def test_compiled_transforms_and_a_sample_with_no_axis(block, x):
    batch = torch.stack([x, 2 * x], 2)
    ours, plain = (torch.func.grad(lambda x, f=f: f(x).sum()) for f in (block, block.plain))
    compiled = torch.compile(torch.vmap(ours, 2), backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(batch), torch.vmap(plain, 2)(batch), rtol=1e-4, atol=1e-4)
    each = torch.vmap(lambda one: gelu_rescale(one, 0, torch.sin, statistic="norm"))(x[0, 0])
    torch.testing.assert_close(each, plain_rescale(x[0, 0, :, None], 1, torch.sin, "norm")[:, 0])


@pytest.mark.parametrize(
    ("term", "given"),
    [
        ("square", "...."),
        ("rescaled", ".ss."),
        ("shift slope", "x..."),
        ("norm slope", "xsss"),
        ("norm slope", "xss."),
    ],
)
def test_the_operator_follows_pytorchs_rules(x, term, given):
    x = x.mT.contiguous().mT.requires_grad_()
    arrays = {".": None, "x": x, "s": x.detach().sum(1, True)}
    arguments = x, *map(arrays.get, given), term, [1], "none"
    checks = "test_schema", "test_autograd_registration", "test_faketensor"
    torch.library.opcheck(OPS.gelu_rescale_step.default, arguments, test_utils=checks)
    with pytest.raises(ValueError, match="term must be one that takes"):
        OPS.gelu_rescale_step(*arguments[:5], "gelu", [1], "none")


@pytest.mark.parametrize("shape", [(3, 1, 8), (2, 7, 1), (1, 1, 1)], ids=str)
def test_the_gradients_of_the_response_are_autograds(device, shape):
    squares, grad_scale = (torch.rand(shape, device=device, dtype=torch.float64) for _ in range(2))
    squares[0, 0, 0], weight, last = 0, torch.randn_like(squares[0]), shape[1] == 1
    dim, channel_axis = ([1], 2) if last else ([2], 1)

    def scale(squares, weights):
        return unfused.response(unfused.root(squares), weights, channel_axis, 0.1)

    def fused(grad_scale):
        given = squares, grad_scale, weight, None, None
        return OPS.gelu_rescale_step.eps(*given, "response grad", dim, "none", 0.1)

    of_squares, of_weights = torch.func.vjp(scale, squares, weight.expand(shape))[1](grad_scale)
    wanted = torch.stack([2 * of_squares, of_weights])
    torch.testing.assert_close(fused(grad_scale), wanted)
    torch.testing.assert_close(torch.vmap(fused)(grad_scale.expand(3, *shape))[2], wanted)
    torch.testing.assert_close(torch.func.jvp(fused, (grad_scale,), (grad_scale,)), (wanted,) * 2)


@pytest.mark.gpu
def test_a_training_step_is_captured_in_a_cuda_graph():
    block, x = Block().cuda(), torch.randn(3, 5, 8, device="cuda", requires_grad=True)
    with torch.cuda.stream(side := torch.cuda.Stream()):
        torch.autograd.grad(block(x).sum(), x)
    side.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=side):
        (gradient,) = torch.autograd.grad(block(x).sum(), x)
    x.detach().normal_()
    graph.replay()
    wanted = torch.func.grad(lambda x: block.plain(x).sum())(x.detach())
    torch.testing.assert_close(gradient, wanted, rtol=1e-4, atol=1e-4)
