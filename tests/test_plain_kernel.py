"""`gelu_sum_kernel`, launched directly as the first thing that a process does."""

import pytest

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
