"""CuPy, Numba and other producers of `__cuda_array_interface__`."""

import gc
import time
import weakref

import numpy as np
import pytest
import torch
from cases import assert_right

from numba_gelu_sum import explain, gelu_mean, gelu_sum

pytestmark = pytest.mark.gpu
A = [[8, 9, 10], [11, 12, 13]]


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy", reason="needs CuPy")


class Producer:
    def __init__(self, owner, **changes):
        self.owner = owner
        self.__cuda_array_interface__ = {**owner.__cuda_array_interface__, "version": 3, **changes}


def sleep_on(stream):
    with torch.cuda.stream(torch.cuda.ExternalStream(stream)):
        torch.cuda._sleep(500_000_000)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_cupy(cupy, dtype):
    a = cupy.array(A, dtype)
    result = gelu_sum(a)
    assert (type(result), result.dtype) == (cupy.ndarray, dtype)
    assert result.tolist() == pytest.approx([19, 21, 23], rel=1e-14, abs=0)
    assert gelu_sum(a[:, ::-1]).tolist() == pytest.approx([23, 21, 19], rel=1e-14, abs=0)
    assert gelu_mean(a[::-1], None).tolist() == pytest.approx(10.5, rel=1e-14, abs=0)
    assert gelu_sum(a[:0]).tolist() == [0, 0, 0] and gelu_sum(a[:, :0]).shape == (0,)
    assert "cuda:0" in explain(a)


@pytest.mark.parametrize(("shape", "dim"), [((50_000, 16), 0), ((99, 9), 1), ((7, 1027), 1)])
def test_cupy_with_reversed_axes_and_out(cupy, shape, dim):
    x = torch.randn(shape, device="cuda")
    out = cupy.empty(shape[1 - dim], "float32")[::-1]
    assert gelu_sum(cupy.asarray(x)[::-1, ::-1], dim, out=out) is out
    assert_right(torch.from_numpy(out.get()), x.cpu().flip(0, 1), dim)


@pytest.mark.parametrize("wrapped", [False, True])
def test_the_producers_stream_orders_both_ways(cupy, wrapped):
    a, x = cupy.array(A, "float32"), cupy.zeros((2, 3), "float32")
    gelu_sum(x), gelu_sum(Producer(x)), x.fill(0), cupy.copyto(x, x[::-1].copy())
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        sleep_on(stream.ptr)
        cupy.copyto(x, a)
        result = gelu_sum(Producer(x) if wrapped else x)
        x.fill(0)
        host = result.copy_to_host() if wrapped else result.get()
    assert host.tolist() == [19, 21, 23]


def test_out_on_a_stream_of_its_own(cupy):
    a, out = cupy.array(A, "float32"), cupy.zeros(3, "float32")
    gelu_sum(a, out=out), out.fill(0)
    cupy.cuda.Device().synchronize()
    first, second = (cupy.cuda.Stream(non_blocking=True) for _ in range(2))
    with second:
        sleep_on(second.ptr)
        out.fill(-1)
        gelu_sum(Producer(a, stream=first.ptr), out=out)
        assert out.tolist() == [19, 21, 23]


def test_numba_device_arrays():
    from numba import cuda

    for stream in (0, cuda.stream(), cuda.per_thread_default_stream()):
        result = gelu_sum(cuda.to_device(np.array(A, "f4"), stream))
        assert cuda.is_cuda_array(result) and result.copy_to_host().tolist() == [19, 21, 23]
    tall = cuda.to_device(np.full((100_000, 8), 8, "f4"))
    assert gelu_mean(tall, None).copy_to_host().item() == 8
    assert gelu_sum(tall[:, :0]).shape == (0,)


def test_read_only_arrays_and_host_memory():
    a, out = torch.tensor(A, device="cuda").float(), torch.zeros(3, device="cuda")
    x = Producer(a, data=(a.data_ptr(), True))
    assert gelu_sum(x).copy_to_host().tolist() == [19, 21, 23]
    with pytest.raises(ValueError, match="read-only"):
        gelu_sum(x, out=Producer(out, data=(out.data_ptr(), True)))
    host = np.zeros((2, 3), "f4")
    with pytest.raises(ValueError, match="GPU's memory"):
        gelu_sum(Producer(a, data=(host.ctypes.data, False)))
    with pytest.raises(ValueError, match="device"):
        gelu_sum(x, out=host[0])


def test_a_producer_lives_until_the_kernel_has_run_and_no_longer():
    side = torch.cuda.Stream()
    x = Producer(torch.tensor(A, device="cuda").float(), stream=side.cuda_stream)
    torch.cuda.synchronize()
    gelu_sum(x).copy_to_host()
    out, alive = Producer(torch.empty(3, device="cuda")), weakref.ref(x)
    for _ in range(4):
        sleep_on(side.cuda_stream)
    gelu_sum(x, out=out)
    del x
    assert alive() is not None
    side.synchronize()
    deadline = time.monotonic() + 20
    while alive() is not None and time.monotonic() < deadline:
        gc.collect()
    assert alive() is None and out.owner.tolist() == [19, 21, 23]
