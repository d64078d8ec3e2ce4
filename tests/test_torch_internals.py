"""PyTorch's private names mean what we take them to mean, and we can do without each of them."""

import os
import subprocess
import sys
from pathlib import Path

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


def test_a_recogniser_tells_tensors_and_dispatcher_states_apart(device):
    x = torch.ones(2, 2, device=device)
    recognises = torch_internals.recogniser(x)
    assert recognises(x + 1) and recognises(x.T[:1])
    unlike = [x[0], x.half(), x.to("meta"), x.to_sparse(), torch._neg_view(x)]
    assert not any(
        map(recognises, [*unlike, x.clone().requires_grad_(), torch.nn.Parameter(x, False)])
    )
    for state in (torch.autocast(device), torch.inference_mode(), FlopCounterMode(display=False)):
        with state:
            assert not recognises(x)
    seen = []
    torch.func.grad(lambda y: seen.append(recognises(x)) or y.sum())(x)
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


def test_the_tests_pass_with_no_private_name(device):
    files = ["autograd", "errors", "pytorch", "repeated_calls", "saved_models", "streams"]
    command = [sys.executable, "-m", "pytest", "-q", "--show-capture=no", "--without-private-names"]
    command += ["-m", "gpu" if device == "cuda" else "not gpu"]
    command += ["-k", "not test_compile and not test_first_launches"]  # slow, and no different
    done = subprocess.run(
        [*command, *(f"test_{name}.py" for name in files)],
        cwd=Path(__file__).parent,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-4000:]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_any_one_private_name_may_go(python):
    script = f"""
        import os, torch, torch._dynamo
        from conftest import import_without
        from torch.autograd import forward_ad
        from torch.fx.experimental.proxy_tensor import make_fx

        def check(f):
            x = torch.full((2, 1), 8.0, requires_grad=True)
            for _ in range(2):
                assert torch.autograd.grad(f(x), x)[0].tolist() == [[1], [1]]
            x = x.detach()
            with torch.device("meta"):
                assert f(x).tolist() == [16]
            with forward_ad.dual_level():
                assert forward_ad.unpack_dual(f(forward_ad.make_dual(x, x))).tangent == 16
            assert make_fx(lambda x: f(x))(x)(x + 1).tolist() == [18]
            assert torch.func.vmap(f)(x).tolist() == [8, 8]

        for name in {torch_internals.NAMES}:
            if os.fork() == 0:
                check(import_without(lambda asked: asked == name).gelu_sum)
                os._exit(0)
            assert os.wait()[1] == 0, name
        print(name)
    """
    assert python(script, CUDA_VISIBLE_DEVICES="") == torch_internals.NAMES[-1]
