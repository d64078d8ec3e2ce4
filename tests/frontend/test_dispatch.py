"""Whatever intercepts a call sees it: Dynamo, modes, subclasses and autocast."""

import copy
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from cases import OPS, assert_right, forget_tangents, thorough
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode

from _numba_gelu_sum.frontend import dispatch
from numba_gelu_sum import GeluMean, GeluSum, ModelNew, explain, gelu_mean, gelu_sum

pytestmark = pytest.mark.usefixtures("fresh_compiler")


@pytest.mark.parametrize(
    "options", [(1, [0], False, "none"), (None, [0, 2], True, "tanh")], ids=str
)
def test_opcheck(device, options):
    x = torch.randn(5, 4, 3, device=device).permute(2, 0, 1).requires_grad_()
    grad_output = torch.randn_like(
        OPS.gelu_reduce.default(x, *options, torch.float32), requires_grad=True
    )
    reports = [
        torch.library.opcheck(OPS.gelu_reduce.default, (x, *options, torch.float32)),
        torch.library.opcheck(
            OPS.gelu_reduce_backward.default, (grad_output.detach(), x.detach(), *options)
        ),
        torch.library.opcheck(OPS.gelu_reduce_backward.default, (grad_output, x, *options)),
    ]
    assert {outcome for report in reports for outcome in report.values()} == {"SUCCESS"}


def test_a_repeated_call_of_an_operator_is_still_seen_and_recorded(a):
    forget_tangents()

    def call(x):
        return OPS.gelu_reduce.default(x, 1, [0], False, "none", x.dtype)

    assert call(a).tolist() == call(a).tolist() == [19, 21, 23]
    assert make_fx(call)(a)(a + 1).tolist() == [21, 23, 25]
    with torch.autograd.profiler.profile() as profile:
        call(a)
    assert "numba_gelu_sum::gelu_reduce" in [event.name for event in profile.function_events]
    with forward_ad.dual_level():
        assert forward_ad.unpack_dual(call(forward_ad.make_dual(a, a))).tangent is not None
    forget_tangents()
    with torch.no_grad():
        assert not call(a.requires_grad_()).requires_grad
    assert call(a).requires_grad
    with pytest.raises(RuntimeError, match="Expected a value"):
        OPS.gelu_reduce.default(a, 1, None, False, "none", a.dtype)


def test_the_operators_check_their_arguments(a):
    with pytest.raises(ValueError, match="grad_output must have shape"):
        OPS.gelu_reduce_backward.default(a[0, :2], a, 1, [0], False, "none")
    with pytest.raises(IndexError):
        OPS.gelu_reduce.default(a, 1, [2], False, "none", a.dtype)


@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.parametrize("integer", [int, np.int64, thorough(np.int32)])
def test_a_dim_that_changes_between_compiled_calls(integer, dynamic):
    x = torch.randn(2, 3, 4)
    compiled = torch.compile(lambda x, dim: gelu_sum(x, dim), backend="eager", dynamic=dynamic)
    for dim in (0, 1, -1, 2, 0):
        assert_right(compiled(x, integer(dim)), x, dim)
    for first, second in ((0, 1), (2, 1), (-1, 0)):
        assert_right(compiled(x, (integer(first), second)), x, (first, second))


def test_dynamo_keeps_out_of_the_library_after_it_gives_up_on_a_call(python, device, tmp_path):
    """With an empty cache, so that it could stumble into Numba too."""
    script = f"""
        import pytest, torch
        from numba_gelu_sum import gelu_sum

        x = torch.full((2, 3), 8.0, device="{device}", requires_grad=True)
        compiled = torch.compile(lambda x, d: gelu_sum(x, d), backend="eager")
        with pytest.raises(IndexError):
            compiled(x, 7)
        torch.compile(lambda x: compiled(x, 0).sum().backward(), backend="eager")(x)
        print(compiled(x, 0).tolist(), x.grad[0].tolist())
    """
    printed = python(script, NUMBA_GELU_SUM_CACHE_DIR=str(tmp_path))
    assert printed == "[16.0, 16.0, 16.0] [1.0, 1.0, 1.0]"


def test_dynamo_compiles_no_frame_below_an_entry_point(device):
    compiled_files = set()

    def backend(graph, inputs):
        compiled_files.add(torch._guards.TracingContext.get().traced_code[0].co_filename)
        return graph

    @torch.compiler.disable(recursive=False)  # as when Dynamo has given up on a function
    def step(x, y):
        explain(x)
        OPS.gelu_reduce.default(x, 1, [0], False, "none", x.dtype).sum().backward()
        return gelu_sum(y.cpu().numpy()), gelu_sum(y, out=torch.empty_like(y[0]))

    x = torch.full((2, 1237), 8.0, device=device, requires_grad=True)
    results = torch.compile(lambda x: step(x, x.detach()), backend=backend)(x)
    assert all((result == 16).all() for result in results) and (x.grad == 1).all()
    inside = {Path(name).name for name in compiled_files if "_numba_gelu_sum" in name}
    assert compiled_files and inside <= {"autograd.py"}  # autograd's node, as the operator


def test_compile_with_out(a):
    out = torch.zeros_like(a[0])
    torch.compile(lambda x: gelu_sum(x, out=out), fullgraph=True, backend="aot_eager")(a)
    assert out.tolist() == [19, 21, 23]


def test_a_numpy_call_inside_compile():
    compiled = torch.compile(lambda x: gelu_sum(x) + 1, backend="eager")
    assert compiled(np.full((2, 3), 8, "f4")).tolist() == [17, 17, 17]


@pytest.mark.parametrize("compiled", [False, True])
def test_jvp_is_never_silently_zero(device, compiled):
    def tangent(x):
        return torch.func.jvp(gelu_sum, (x,), (torch.ones_like(x),))[1]

    run = torch.compile(tangent, fullgraph=True) if compiled else tangent
    assert run(torch.zeros(2, 3, device=device)).tolist() == [1, 1, 1]


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_a_dual_tensor_made_inside_compile(device, backend):
    forget_tangents()
    OPS.gelu_reduce.default(torch.zeros(2, 3, device=device), 1, [0], False, "none", torch.float32)

    def tangent(x):
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(x, torch.ones_like(x))
            return forward_ad.unpack_dual(gelu_sum(dual)).tangent

    x = torch.zeros(2, 3, device=device)
    assert torch.compile(tangent, backend=backend)(x).tolist() == [1, 1, 1]


def test_a_traced_backward_pass_is_no_constant_after_an_eager_one(a):
    def gradient(x, grad_output):
        return torch.autograd.grad(gelu_sum(x), x, grad_output)[0]

    gradient(a.requires_grad_(), ones := torch.ones_like(a[0]))
    assert make_fx(gradient)(a, ones)(a, 2 * ones).tolist() == [[2] * 3] * 2
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert type(gelu_sum(a)) is not torch.Tensor


def test_modes_see_forward_and_backward(a):
    seen = []

    class Log(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **(kwargs or {}))

    gelu_sum(a.requires_grad_())
    with Log():
        gelu_sum(a).sum().backward()
    assert {OPS.gelu_reduce.default, OPS.gelu_reduce_backward.default} <= set(seen)
    with torch.device("meta"):
        assert gelu_sum(a).tolist() == [19, 21, 23]


def test_function_modes_see_the_operator_and_are_left_as_found(a):
    seen = []

    class Log(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **(kwargs or {}))

    with torch.device("meta"):
        assert gelu_sum(a).device == a.device
        with pytest.raises(IndexError):
            gelu_sum(a, 7)
        assert torch.empty(1).is_meta
        with Log():
            assert gelu_sum(a).tolist() == [19, 21, 23]
    assert OPS.gelu_reduce.default in seen


def test_subclasses(a):
    class Tagged(torch.Tensor):
        pass

    result = gelu_sum(a.as_subclass(Tagged))
    assert type(result) is Tagged and result.tolist() == [19, 21, 23]
    pair = gelu_sum(TwoTensor(a, a + 1))
    assert (pair.a.tolist(), pair.b.tolist()) == ([19, 21, 23], [21, 23, 25])
    assert gelu_sum(torch._efficientzerotensor((2, 3), device=a.device)).tolist() == [0, 0, 0]


def test_meta_and_fake_tensors(a):
    gelu_sum(a, 1, True, dtype=torch.float16)
    with FakeTensorMode() as mode:
        fake = gelu_sum(mode.from_tensor(a), 1, True, dtype=torch.float16)
    meta = gelu_sum(a.to("meta"), 1, True, dtype=torch.float16)
    for result, device in ((fake, a.device), (meta, torch.device("meta"))):
        assert (result.shape, result.dtype, result.device) == ((2, 1), torch.float16, device)
    assert gelu_sum(torch.empty(9, 3, device="meta")[4:]).is_meta


def test_other_devices_get_the_plain_expression(monkeypatch):
    for module in (dispatch, dispatch.tensors):
        monkeypatch.setattr(module, "has_kernels", lambda x: False)
    x = torch.randn(3, 4)
    graph = make_fx(lambda x: gelu_mean(x, 1, True, approximate="tanh"))(x)
    assert "aten.gelu" in graph.code and "numba_gelu_sum" not in graph.code
    torch.testing.assert_close(graph(x), F.gelu(x, approximate="tanh").mean(1, True))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64], ids=str)
def test_autocast_gives_the_dtype_of_the_plain_expression(device, dtype):
    x = torch.full((8192, 2), 8.0, dtype=dtype, device=device, requires_grad=True)
    compiled = torch.compile(gelu_sum, fullgraph=True, backend="aot_eager")
    assert gelu_sum(x).dtype == dtype
    with torch.autocast(device):
        for ours, plain in ((gelu_sum, torch.sum), (compiled, torch.sum), (gelu_mean, torch.mean)):
            torch.testing.assert_close(ours(x), plain(F.gelu(x), 0), rtol=1e-14, atol=0)
        result = gelu_sum(x)
    assert (torch.autograd.grad(result.sum(), x)[0] - 1).abs().max().item() < 1e-12
    assert gelu_sum(x).dtype == dtype


def test_modules(a):
    module = GeluSum(dim=[1], keepdim=True, approximate="tanh")
    for clone in (module, copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert repr(clone) == "GeluSum(dim=(1,), keepdim=True, approximate='tanh')"
        assert clone(a).tolist() == [[27], [36]]
    assert not module.state_dict()
    assert ModelNew()(a).tolist() == [19, 21, 23]
    assert GeluMean(None)(a).tolist() == 10.5
