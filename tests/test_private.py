"""The private names of PyTorch and Numba still mean what `private.py` takes them to mean."""

import platform

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

from _numba_gelu_sum.cpu import compiler, plan
from _numba_gelu_sum.frontend import torch_internals


@pytest.mark.parametrize(
    "watcher",
    [forward_ad.dual_level, lambda: torch.device("cpu"), lambda: FlopCounterMode(display=False)],
)
def test_modes_are_noticed(watcher):
    with watcher():
        assert torch_internals.pytorch_is_watching()
    assert not torch_internals.pytorch_is_watching()


def test_transforms_are_noticed():
    seen = []

    def look(x):
        seen.append(
            (
                torch_internals.pytorch_is_watching(),
                torch_internals.is_transformed(x),
                torch_internals.has_bytes(x),
            )
        )
        return x.sum()

    for transform in (torch.func.grad, torch.func.vmap, torch.func.functionalize):
        transform(look)(torch.ones(2))
    assert seen == [(True, True, False)] * 3
    assert torch_internals.has_bytes(torch.ones(2)) and torch_internals.has_bytes(torch.ones(0))


def test_a_recogniser_tells_tensors_and_dispatcher_states_apart(device):
    x = torch.ones(2, 2, device=device)
    recognises = torch_internals.recogniser(x)
    assert recognises(x + 1)
    unlike = [x.T, x[:1], x.half(), x.to("meta"), x.to_sparse(), torch._neg_view(x)]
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
    tensor = torch_internals.quick_allocator(device)((2, 3), (3, 1), torch.float16)
    assert (tensor.shape, tensor.dtype, tensor.device.type) == ((2, 3), torch.float16, device)
    assert tensor.is_contiguous() and tensor.data_ptr() % 16 == 0


@pytest.mark.gpu
def test_the_raw_stream_and_device():
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert torch_internals.raw_stream(torch_internals.current_device()) == stream.cuda_stream


@pytest.mark.parametrize("kernel", ["reduce", "backward"])
def test_cpu_kernels_need_nothing_of_numba_and_are_vectorised(kernel):
    module = compiler.standalone_module(plan.Variant(kernel, "bfloat16", "bfloat16", "none"))
    assert all(f.name.startswith("llvm.") for f in module.functions if f.is_declaration)
    assert " x float>" in str(module)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="compiles for an Intel processor")
def test_intel_processors_get_their_widest_vectors(python):
    script = """
        from _numba_gelu_sum.cpu import compiler, plan

        module = compiler.standalone_module(plan.Variant("backward", "float32", "float32", "none"))
        print("fmul contract <16 x float>" in str(module))
    """
    assert python(script, NUMBA_CPU_NAME="skylake-avx512", NUMBA_CPU_FEATURES="+avx512f") == "True"
