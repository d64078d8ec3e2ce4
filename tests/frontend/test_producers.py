"""Producers of GPU arrays that differ from the usual. Stand-ins play those that are not at hand."""

import contextlib
import sys
from types import SimpleNamespace

import pytest
import torch

from _numba_gelu_sum.frontend import other_arrays
from _numba_gelu_sum.ops.reduce import REDUCE
from numba_gelu_sum import gelu_sum


def test_a_cupy_array_on_another_gpu_is_ordered_on_that_gpus_stream(monkeypatch):
    current, streams = [0], {0: 1000, 1: 1001}

    class Array:
        """As CuPy's, it names the stream of the current device, whichever owns its memory."""

        data = SimpleNamespace(device_id=1)

        @property
        @contextlib.contextmanager
        def device(self):
            current.append(self.data.device_id)
            yield
            current.pop()

        @property
        def __cuda_array_interface__(self):
            layout = {"shape": (2, 3), "typestr": "<f4", "data": (4096, False)}
            return {"version": 3, "stream": streams[current[-1]], **layout}

    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(ndarray=Array))
    (described,) = other_arrays.describe_all(REDUCE, ["x"], [Array()])
    assert (described.device, described.stream, current) == (1, 1001, [0])


@pytest.mark.gpu
def test_an_array_of_numba_cudas_successor():
    """numba-cuda-mlir's arrays look like numba-cuda's, but their streams are of another class."""
    side, x = torch.cuda.Stream(), torch.zeros(2, 3, device="cuda")
    array = SimpleNamespace(
        __cuda_ndarray__=True,
        __cuda_array_interface__=x.__cuda_array_interface__ | {"stream": side.cuda_stream},
        strides=(12, 4),
        stream=SimpleNamespace(handle=side.cuda_stream),
    )
    gelu_sum(array).copy_to_host(), x.fill_(0), torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(500_000_000)
        x.fill_(8)
    assert gelu_sum(array).copy_to_host().tolist() == [16] * 3


@pytest.mark.gpu
def test_a_jax_array_is_ready_before_we_read_and_until_we_have(python):
    pytest.importorskip("jax", reason="needs JAX")
    script = """
        import jax, jax.numpy as jnp, torch
        from numba_gelu_sum import gelu_sum

        @jax.jit
        def slowly(value):
            ones = jnp.ones((4096, 4096))
            return value * jax.lax.fori_loop(0, 200, lambda _, a: a @ ones / 4096, ones)[:2, :8]

        overwrite, found = jax.jit(lambda x: x * 0, donate_argnums=0), []
        for value in (8.0, 9.0, 10.0, 11.0):
            if value > 9:
                torch.cuda._sleep(2_000_000_000)  # holds our kernel back
            result = gelu_sum(x := slowly(value))
            overwrite(x)
            found.append(float(result.copy_to_host()[0]))
        print(found)
    """
    assert python(script, XLA_PYTHON_CLIENT_PREALLOCATE="false") == str([16.0, 18.0, 20.0, 22.0])
