"""What each of two gloo ranks checks. `test_distributed.py` starts them."""

import datetime
import functools
import itertools

import grn_models
import grn_sites
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.fx.experimental.proxy_tensor import make_fx

from numba_gelu_sum import (
    GeluGRN,
    GeluMean,
    fuse_grn,
    gelu_mean,
    gelu_rescale,
    gelu_scatter_sum,
    gelu_sum,
)


def graph_first(mesh):
    """Before any other call has met a DTensor. One rank skips autograd, in inference mode."""

    def step(x, bias):
        result = gelu_sum(x, 1, bias=bias)
        return result, *torch.autograd.grad(result, (x, bias), result)

    x, bias = (torch.randn(s, dtype=torch.float64, requires_grad=True) for s in ((4, 3, 2), 2))
    graph = make_fx(step)(x, bias)
    with torch.inference_mode() if dist.get_rank() else torch.no_grad():
        spread = (
            distribute_tensor(x.detach(), mesh, [Shard(0)]),
            distribute_tensor(bias.detach(), mesh),
        )
        got = graph(*spread)
        got = [one.full_tensor() for one in got]
    torch.testing.assert_close(got, [*step(x, bias)])


def compiled(mesh):
    x = torch.randn(5, 3, dtype=torch.float64)
    mean = torch.compile(gelu_mean, fullgraph=True, backend="aot_eager")
    result = mean(distribute_tensor(x, mesh, [Shard(0)]))
    torch.testing.assert_close(result.full_tensor(), F.gelu(x).mean(0))


def integers(mesh):
    a = distribute_tensor(torch.tensor([[8.0, 9, 10], [11, 12, 13]]), mesh, [Shard(0)])
    assert gelu_sum(a).full_tensor().tolist() == [19, 21, 23]
    one_rank_empty = distribute_tensor(torch.tensor([[8.0, 9]]), mesh, [Shard(0)])
    assert gelu_mean(one_rank_empty).full_tensor().tolist() == [8, 9]
    with torch.inference_mode():
        assert gelu_sum(a + 1).full_tensor().tolist() == [21, 23, 25]


def shards(mesh):
    """Uneven shards, forward and backward, with no communication."""
    whole = torch.randn(5, 3, 7, dtype=torch.float64, requires_grad=True)
    for placed, dim, keepdim, wanted in [
        (Shard(0), 0, False, Partial()),
        (Shard(1), (1, 2), False, Partial()),
        (Shard(0), 2, False, Shard(0)),
        (Shard(2), 0, False, Shard(1)),
        (Shard(2), 0, True, Shard(2)),
        (Shard(2), None, False, Partial()),
        (Replicate(), 0, False, Replicate()),
    ]:
        for ours, plain in ((gelu_sum, torch.sum), (gelu_mean, torch.mean)):
            expected = plain(F.gelu(whole), dim, keepdim)
            grad_output = torch.randn_like(expected)
            spread = distribute_tensor(
                grad_output, mesh, [Replicate() if wanted.is_partial() else wanted]
            )
            x = distribute_tensor(whole.detach(), mesh, [placed]).requires_grad_()
            with CommDebugMode() as communication:
                result = ours(x, dim, keepdim)
                (gradient,) = torch.autograd.grad(result, x, spread)
            assert communication.get_total_counts() == 0, (placed, dim)
            assert (result.placements, gradient.placements) == ((wanted,), (placed,))
            torch.testing.assert_close(result.full_tensor(), expected)
            (whole_gradient,) = torch.autograd.grad(expected, whole, grad_output)
            torch.testing.assert_close(gradient.full_tensor(), whole_gradient)


def weights_and_bias(mesh):
    shapes = (5, 3, 7), (5, 3, 1), (7,)
    x, weight, bias = (torch.rand(s, dtype=torch.float64, requires_grad=True) for s in shapes)
    both = itertools.product(range(3), (gelu_sum, gelu_mean), [["weight", "bias"]])
    for axis, ours, names in [*both, (1, gelu_mean, ["bias"]), (1, gelu_sum, ["weight"])]:
        whole = {"x": x} | {name: {"weight": weight, "bias": bias}[name] for name in names}
        placements = {"x": Shard(axis), "weight": Shard(axis) if axis < 2 else Replicate()}
        spread = {
            name: distribute_tensor(t.detach(), mesh, [placements.get(name, Replicate())])
            for name, t in whole.items()
        }
        with CommDebugMode() as communication:
            result = ours(dim=1, **{name: t.requires_grad_() for name, t in spread.items()})
        if ours is gelu_sum:
            assert communication.get_total_counts() == 0, (axis, names)
        result, expected = result.full_tensor(), ours(dim=1, **whole)
        torch.testing.assert_close(result, expected)
        if names == ["weight"]:  # its gradients would only take more kernels
            continue
        gradients = torch.autograd.grad(result.square().sum(), list(spread.values()))
        wanted = torch.autograd.grad(expected.square().sum(), list(whole.values()))
        torch.testing.assert_close([g.full_tensor() for g in gradients], list(wanted))


def flattened(mesh):
    """The ranks' rows then interleave. Older PyTorch cannot flatten them."""
    whole = torch.randn(3, 4, 5, dtype=torch.float64, requires_grad=True)
    try:
        x = distribute_tensor(whole.detach(), mesh, [Shard(1)]).flatten(0, 1).requires_grad_()
    except RuntimeError:
        assert torch.__version__ < "2.13"
        return
    for dim, (ours, plain) in itertools.product((0, 1), [(gelu_sum, "sum"), (gelu_mean, "mean")]):
        with CommDebugMode() as communication:
            result = ours(x, dim)
            (gradient,) = torch.autograd.grad(result, x, torch.ones_like(result))
        assert communication.get_total_counts() == 0 and gradient.placements == x.placements
        rows = whole.flatten(0, 1)
        expected = getattr(F.gelu(rows), plain)(dim)
        torch.testing.assert_close(result.full_tensor(), expected)
        torch.testing.assert_close(
            gradient.full_tensor(), *torch.autograd.grad(expected.sum(), rows)
        )


def empty_rows(mesh):
    x, weight = (
        torch.tensor([[8.0, 10], [9, 11]]).double(),
        torch.tensor([[1.0, 3], [0, 0]]).double(),
    )
    x, weight = (distribute_tensor(t, mesh, [Shard(1)]).requires_grad_() for t in (x, weight))
    result = gelu_mean(x, 1, weight=weight, empty=-1).full_tensor()
    result.sum().backward()
    torch.testing.assert_close(result, result.new_tensor([9.5, -1]))
    wanted = result.new_tensor([[-0.375, 0.125], [0, 0]])
    torch.testing.assert_close(weight.grad.full_tensor(), wanted)
    nothing = distribute_tensor(torch.empty(0, 2, dtype=torch.float64), mesh, [Shard(1)])
    assert gelu_mean(nothing, empty=5).full_tensor().tolist() == [5, 5]


def partial_input(mesh):
    parts = torch.randn(2, 4, 6, dtype=torch.float64)
    x = DTensor.from_local(parts[dist.get_rank()], mesh, [Partial()]).requires_grad_()
    whole = parts.sum(0).requires_grad_()
    result, expected = gelu_mean(x).full_tensor(), F.gelu(whole).mean(0)
    torch.testing.assert_close(result, expected)
    (result.square().sum() + expected.square().sum()).backward()
    torch.testing.assert_close(x.grad.full_tensor(), whole.grad)


def rescaling(mesh):
    whole = torch.randn(4, 3, 2)
    x = distribute_tensor(whole, mesh, [Shard(0)])
    rescaled = lambda: gelu_rescale(x, 1, torch.sin), lambda: GeluGRN(2)(x)
    for call in (*rescaled, lambda: gelu_scatter_sum(x, torch.arange(len(x)), len(x))):
        with pytest.raises(TypeError, match="x must be a tensor on one device, got DTensor"):
            call()


def data_parallel(mesh):
    model = nn.Sequential(nn.Linear(3, 4), GeluMean(1)).double()
    batch = torch.randn(2, 6, 5, 3, dtype=torch.float64)
    loss = F.gelu(model[0](batch)).mean(2).square().mean()
    expected = torch.autograd.grad(loss, list(model.parameters()))
    parallel = nn.parallel.DistributedDataParallel(model)
    parallel(batch[dist.get_rank()]).square().mean().backward()
    torch.testing.assert_close([p.grad for p in model.parameters()], expected)


def fused_model(mesh):
    batch = torch.randn(2, *grn_models.IMAGE, dtype=torch.float64)
    for wrap in (nn.parallel.DistributedDataParallel, functools.partial(fully_shard, mesh=mesh)):
        fused, plain = grn_sites.pair(grn_models.Block().double())
        (sum(plain(one).sin().sum() for one in batch) / 2).backward()
        with grn_sites.fused_calls() as calls:
            (parallel := wrap(fused))(batch[dist.get_rank()]).sin().sum().backward()
        found = [getattr(p.grad, "full_tensor", p.grad.clone)() for p in parallel.parameters()]
        torch.testing.assert_close(found, [p.grad for p in plain.parameters()])
        assert calls.call_count == 1
    with pytest.warns(UserWarning, match="norm: its parameters are sharded"):
        assert fuse_grn(fully_shard(grn_models.Block(), mesh=mesh)) == []


def compile_kernels():
    """Once, before the ranks start, since each would otherwise compile them all."""
    x, weight, bias = (torch.ones(2, dtype=torch.float64, requires_grad=True) for _ in range(3))
    for function in (gelu_sum, gelu_mean):
        function(x, weight=weight, bias=bias).backward()
    gelu_mean(x, bias=bias).backward(), gelu_sum(x, weight=weight), gelu_sum(x).backward()


def run(rank, rendezvous):
    timeout = datetime.timedelta(seconds=200)
    dist.init_process_group("gloo", f"file://{rendezvous}", timeout, 2, rank)
    mesh = init_device_mesh("cpu", (2,))
    checks = graph_first, compiled, integers, shards, weights_and_bias, flattened, empty_rows
    for check in (*checks, partial_input, rescaling, fused_model, data_parallel):
        torch.manual_seed(0)
        check(mesh)
        if rank == 0:
            print(check.__name__, flush=True)
    dist.barrier()
    dist.destroy_process_group()
