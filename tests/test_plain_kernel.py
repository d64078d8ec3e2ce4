"""`gelu_sum_kernel`, launched directly, by its thin wrapper and by `gelu_sum`."""

import numpy as np
import pytest
import torch
from cases import assert_right
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

from _numba_gelu_sum.frontend import plan_cache
from numba_gelu_sum import gelu_sum, gelu_sum_plain

pytest.importorskip("numba_cuda", reason="needs numba-cuda")

SCRIPT = """
    import numpy as np, torch
    from numba import cuda
    from numba_gelu_sum import gelu_sum_kernel
    from cases import assert_right

    def launch(x):
        out = cuda.to_device(np.full(x.shape[1:], np.nan, x.numpy().dtype))
        gelu_sum_kernel[x[0].numel() // 32 + 1, 32](cuda.to_device(x.numpy()), out)
        return torch.from_numpy(out.copy_to_host())

    torch.manual_seed(0)
    for dtype in (torch.float32, torch.float64):
        for shape in ((4, 14, 40), (32, 3, 7)):
            x = 3 * torch.randn(shape, dtype=dtype)
            assert_right(launch(x), x)
        x = torch.tensor([[[np.inf, -np.inf, np.nan, torch.finfo(dtype).max]]], dtype=dtype)
        assert_right(launch(x), x)
    tail = launch(torch.tensor([[[-5.5, -6, -10]]]))
    np.testing.assert_allclose(tail, [[-1.044426e-7, -5.919526e-9, -7.619853e-23]], rtol=2e-4)
    print(hasattr(np, "row_stack") == (np.lib.NumpyVersion(np.__version__) < "2.5.0"))
"""


def test_in_the_simulator(python):
    assert python(SCRIPT, NUMBA_ENABLE_CUDASIM="1") == "True"


@pytest.mark.gpu
def test_on_the_gpu(python):
    assert python(SCRIPT) == "True"


@pytest.mark.gpu
def test_the_wrapper_runs_it_for_the_small_job(python):
    script = """
        import torch
        from numba_gelu_sum import gelu_sum

        x = torch.randn(4, 14, 40, device="cuda")
        gelu_sum(x)
        with torch.profiler.profile() as profile:
            gelu_sum(x)
            torch.cuda.synchronize()
        print([event.name for event in profile.events() if event.device_type.name == "CUDA"])
    """
    assert "gelu_sum_kernel" in python(script)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_the_thin_wrapper(dtype):
    x = 3 * torch.randn(32, 150, 131, dtype=dtype, device="cuda")
    views = x, x[:4, :14, :40], x.mT, x[:, ::2, 1:], x[:1].expand(5, -1, -1), x[:0], x[:, :0]
    for view in views:
        assert_right(gelu_sum_plain(view), view)
    with torch.no_grad():
        assert_right(gelu_sum_plain(torch.nn.Parameter(x)), x)
    assert_right(torch.compile(lambda x: gelu_sum_plain(2 * x), backend="eager")(x), 2 * x)


@pytest.mark.gpu
def test_the_thin_wrapper_uses_the_current_stream_and_does_not_wait():
    x = torch.zeros(2, 3, 4, device="cuda")
    with torch.cuda.stream(side := torch.cuda.Stream()):
        gelu_sum_plain(x.fill_(0))
        torch.cuda.synchronize()
        torch.cuda._sleep(1_500_000_000)
        result = gelu_sum_plain(x.fill_(8))
        assert not side.query()
        assert (result == 16).all()


@pytest.mark.gpu
@pytest.mark.parametrize(("function", "reads"), [(gelu_sum, 1), (gelu_sum_plain, 3)])
def test_tensors_arrive_through_the_cuda_array_interface(monkeypatch, function, reads):
    x, interface, read = torch.randn(4, 14, 40).cuda(), torch.Tensor.__cuda_array_interface__, []
    spy = property(lambda tensor: read.append(tensor.data_ptr()) or interface.fget(tensor))
    monkeypatch.setattr(torch.Tensor, "__cuda_array_interface__", spy)
    plan_cache.clear()
    for _ in range(3):
        assert_right(function(x), x)
    assert read.count(x.data_ptr()) == reads  # gelu_sum remembers the layout


def test_the_thin_wrapper_refuses_all_else(device):
    x = torch.ones(2, 3, 4, device=device)
    for error, bad in [
        (TypeError, np.ones((2, 3, 4))),
        (TypeError, x.half()),
        (TypeError, x.to_sparse()),
        (ValueError, x[0]),
        (ValueError, x.cpu()),
        (RuntimeError, x.clone().requires_grad_()),
    ]:
        with pytest.raises(error, match=r"^x"):
            gelu_sum_plain(bad)
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="gradient"):
        gelu_sum_plain(forward_ad.make_dual(x, x))
    if device == "cuda":
        for call in (make_fx(lambda x: gelu_sum_plain(x)), lambda x: gelu_sum_plain(x._neg_view())):
            with pytest.raises(TypeError, match="ordinary"):
                call(x)
        x.untyped_storage().resize_(16)
        with pytest.raises(ValueError, match="freed"):
            gelu_sum_plain(x)
