"""PyTorch's private names mean what we take them to mean, and we can do without each of them."""

import os

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

from _numba_gelu_sum.frontend import tensors, torch_internals


@pytest.mark.parametrize(
    "mode",
    [forward_ad.dual_level, lambda: torch.device("cpu"), lambda: FlopCounterMode(display=False)],
)
def test_modes_are_noticed(mode):
    with mode():
        assert torch_internals.intercepted()
    assert not torch_internals.intercepted()


def test_transforms_are_noticed():
    seen = []

    def look(x):
        seen.append(
            (
                torch_internals.intercepted(),
                torch_internals.is_transformed(x),
                tensors.has_bytes(x),
            )
        )
        return x.sum()

    for transform in (torch.func.grad, torch.func.vmap, torch.func.functionalize):
        transform(look)(torch.ones(2))
    assert seen == [(True, True, False)] * 3
    assert tensors.has_bytes(torch.ones(2)) and tensors.has_bytes(torch.ones(0))


def test_a_tensor_guard_tells_tensors_and_dispatcher_states_apart(device):
    x = torch.ones(2, 2, device=device)
    matches = torch_internals.tensor_guard(x)
    assert matches(x + 1) and matches(x.T[:1])
    unlike = [x[0], x.half(), x.to("meta"), x.to_sparse(), torch._neg_view(x)]
    assert not any(
        map(matches, [*unlike, x.clone().requires_grad_(), torch.nn.Parameter(x, False)])
    )
    for state in (torch.autocast(device), torch.inference_mode(), FlopCounterMode(display=False)):
        with state:
            assert not matches(x)
    seen = []
    torch.func.grad(lambda y: seen.append(matches(x)) or y.sum())(x)
    assert seen == [False]


def test_the_quick_allocator(device):
    allocate = getattr(torch_internals, "allocate_on_" + {"cuda": "gpu"}.get(device, device))
    tensor = allocate((2, 3), (3, 1), torch.float16)
    assert (tensor.shape, tensor.dtype, tensor.device.type) == ((2, 3), torch.float16, device)
    assert tensor.is_contiguous() and tensor.data_ptr() % 16 == 0


@pytest.mark.gpu
def test_the_raw_stream_and_device():
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert (
            torch_internals.current_stream(torch_internals.current_device()) == stream.cuda_stream
        )


CHECK = """
        import os, torch, torch._dynamo
        from checkout import import_without
        from torch.autograd import forward_ad
        from torch.fx.experimental.proxy_tensor import make_fx

        def check(f, device):
            x = torch.full((2, 1), 8.0, device=device, requires_grad=True)
            for _ in range(2):
                assert torch.autograd.grad(f(x), x)[0].tolist() == [[1], [1]]
            x = x.detach()
            with torch.device("meta"):
                assert f(x).tolist() == [16]
            with forward_ad.dual_level():
                assert forward_ad.unpack_dual(f(forward_ad.make_dual(x, x))).tangent == 16
            assert make_fx(lambda x: f(x))(x)(x + 1).tolist() == [18]
            assert torch.func.vmap(f)(x).tolist() == [8, 8]
"""


def test_all_private_names_may_go(python, device):
    """pytest's option `--without-private-names` runs the tests of other files in this way."""
    script = f"""
        import pytest
        library = import_without(lambda name: True)
        check(f := library.gelu_sum, "{device}")
        x = torch.full((2, 1), 8.0, device="{device}")
        assert f(x.half()).dtype == torch.float16 and f(x._neg_view()).abs() < 1e-6
        assert torch.compile(lambda x: f(x), backend="aot_eager", fullgraph=True)(x) == 16
        with pytest.raises(IndexError):
            f(x, 2)
        x.untyped_storage().resize_(0)
        with pytest.raises(ValueError, match="must have memory"):
            f(x)
        print("passed")
    """
    assert python(CHECK + script) == "passed"


@pytest.mark.thorough
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_any_one_private_name_may_go(python):
    script = f"""
        for name in {torch_internals.NAMES}:
            if os.fork() == 0:
                check(import_without(lambda asked: asked == name).gelu_sum, "cpu")
                os._exit(0)
            assert os.wait()[1] == 0, name
        print(name)
    """
    assert python(CHECK + script, CUDA_VISIBLE_DEVICES="") == torch_internals.NAMES[-1]
