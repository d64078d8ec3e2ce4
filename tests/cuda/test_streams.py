"""Streams, graphs and contexts, for tensors."""

import pytest
import torch
from cases import assert_right

from numba_gelu_sum import gelu_sum

pytestmark = pytest.mark.gpu
LONG = 300_000_000  # clock cycles


def test_the_current_stream_is_used_and_the_host_does_not_wait():
    a = torch.tensor([[8.0, 9, 10], [11, 12, 13]], device="cuda")
    x, tall, side = torch.zeros_like(a), torch.zeros(100_000, 8, device="cuda"), torch.cuda.Stream()
    with torch.cuda.stream(side):
        gelu_sum(x), gelu_sum(tall.fill_(0))
        torch.cuda.synchronize()
        torch.cuda._sleep(5 * LONG)
        results = gelu_sum(x.copy_(a)), gelu_sum(tall.fill_(8))
        assert not side.query()
    side.synchronize()
    assert [result.tolist() for result in results] == [[19, 21, 23], [800_000] * 8]


def test_a_graph_replays_after_thousands_of_other_shapes():
    small, tall = torch.zeros(2, 3, device="cuda"), torch.zeros(100_000, 8, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = gelu_sum(small), gelu_sum(tall)
    for width in range(1, 3000):
        gelu_sum(tall.view(-1)[: 2 * width].view(2, width))
    small.fill_(8), tall.fill_(8)
    graph.replay()
    assert results[0].tolist() == [16] * 3
    assert_right(results[1], tall)


@pytest.mark.parametrize(
    "first_launch",
    [
        "result = ThreadPoolExecutor().submit(gelu_sum, x).result()",
        "result = ThreadPoolExecutor().submit(gelu_sum, x).result() * 0 + gelu_sum(x)",
        "gelu_sum(x); result = ThreadPoolExecutor().submit(gelu_sum, x).result()",
        "result = torch.autograd.grad(gelu_sum(x.requires_grad_()), x, 2 * x[0])[0][0]",
        "g = torch.cuda.CUDAGraph()\nwith torch.cuda.graph(g): result = gelu_sum(x)\ng.replay()",
    ],
)
def test_first_launches(python, first_launch):
    script = f"""
import torch
from concurrent.futures import ThreadPoolExecutor
from numba_gelu_sum import gelu_sum

x = torch.full((2, 3), 8.0, device="cuda")
{first_launch}
print(result.tolist(), torch.cuda.current_device())
"""
    assert python(script) == "[16.0, 16.0, 16.0] 0"


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA GPUs")
def test_a_tensor_on_another_gpu():
    x = torch.randn(100_000, 8, device="cuda:1", requires_grad=True)
    for rows in (4, 100_000):
        result = gelu_sum(x[:rows])
        result.sum().backward()
        assert (result.device, torch.cuda.current_device()) == (x.device, 0)
        assert_right(result, x[:rows])
