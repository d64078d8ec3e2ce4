"""CuPy, Numba and other producers of `__cuda_array_interface__`."""

import gc
import time
import weakref

import numpy as np
import pytest
import torch
from cases import assert_right

from numba_gelu_sum import explain, gelu_mean, gelu_sum, load_kernel

pytestmark = pytest.mark.gpu
A = [[8, 9, 10], [11, 12, 13]]


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy", reason="needs CuPy")


@pytest.fixture
def cuda():
    load_kernel()  # numba-cuda cannot compile under NumPy 2.5 unless the library loads it
    from numba import cuda

    return cuda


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


def test_numba_device_arrays(cuda):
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


@pytest.mark.parametrize("kind", ["managed_array", "mapped_array"])
@pytest.mark.parametrize("own_stream", [False, True])
def test_numba_arrays_that_the_host_can_read_wait_for_their_stream(cuda, kind, own_stream):
    stream = cuda.stream() if own_stream else 0
    x, out = (getattr(cuda, kind)(shape, "f4", stream=stream) for shape in ((64, 512), 512))

    @cuda.jit
    def fill(array, value):
        for i in range(cuda.threadIdx.x, array.size, cuda.blockDim.x):
            array.flat[i] = value

    def fill_late(array, value):
        fill[128, 32, stream](array, 0)
        cuda.synchronize()
        torch.cuda._sleep(500_000_000) if stream == 0 else sleep_on(int(stream))
        fill[128, 32, stream](array, value)

    for view in (x, x[:, ::2]):
        gelu_sum(view), fill_late(x, 8)
        result = gelu_sum(view)
        assert type(result) is np.ndarray and (result == 512).all()
    fill_late(out, -1)
    gelu_sum(np.array(x), out=out)
    cuda.synchronize()
    assert (np.array(out) == 512).all()


def test_a_broadcast_numba_array(cuda):
    row = cuda.to_device(np.full(8, 8, "f4"))
    x = cuda.devicearray.DeviceNDArray((4096, 8), (0, 4), row.dtype, gpu_data=row.gpu_data)
    assert gelu_sum(x).copy_to_host().tolist() == [32768] * 8
    with pytest.raises(ValueError, match="overlap itself"):
        gelu_sum(cuda.device_array((2, 4096, 8), "f4"), out=x)


def test_only_numba_may_name_stream_0(cuda):
    x = cuda.to_device(np.array(A, "f4"), cuda.default_stream())
    assert gelu_sum(x).copy_to_host().tolist() == [19, 21, 23]
    with pytest.raises(ValueError, match="stream"):
        gelu_sum(Producer(x, stream=0))


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_captured_graph_owns_its_scratch(cupy, wrapped):
    x, out = cupy.full((400_000, 8), 8, "float32"), cupy.zeros(8, "float32")
    assert "second pass" in explain(x)
    gelu_sum(x, out=out), out.fill(0), cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        arrays = [Producer(array) if wrapped else array for array in (x, out)]
        stream.begin_capture()
        gelu_sum(arrays[0], out=arrays[1])
        graph = stream.end_capture()
        bystanders = [cupy.full(1 << n, 7, "float32") for n in range(5, 18) for _ in range(3)]
        graph.launch(), graph.launch()
        assert out.tolist() == [3_200_000] * 8
        assert all((array == 7).all() for array in bystanders)


def test_a_mask_and_a_bias_of_each_kind(cupy, cuda):
    given = np.array(A, "f4"), np.array([[False], [True]]), np.ones(3, "f2")
    for move, read in ((cupy.asarray, cupy.asnumpy), (cuda.to_device, lambda a: a.copy_to_host())):
        x, weight, bias = map(move, given)
        assert read(gelu_mean(x, weight=weight, bias=bias)).tolist() == [12, 13, 14]
        with pytest.raises(TypeError, match=r"^weight"):
            gelu_sum(x, weight=given[1])
    x, weight = cupy.asarray(given[0]), cupy.array([[1], [3]], "int64")[::-1]
    assert gelu_mean(x[:, ::-1], weight=weight).tolist() == [10.75, 9.75, 8.75]


def test_a_weight_on_a_stream_of_its_own(cupy):
    a, weight = cupy.array(A, "float32"), cupy.zeros(3, "float32")
    gelu_sum(a, weight=weight), weight.fill(0)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        sleep_on(stream.ptr)
        weight.fill(2)
        late = Producer(weight)
    assert gelu_sum(a, weight=late).tolist() == [38, 42, 46]
