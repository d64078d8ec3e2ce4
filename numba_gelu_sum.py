"""`F.gelu(x).sum(dim)` in one fused pass, with Numba.

>>> import torch
>>> from numba_gelu_sum import gelu_sum
>>> gelu_sum(torch.randn(4, 14, 40)).shape
torch.Size([14, 40])
"""

import math
import operator
import sys
from collections.abc import Callable, Sequence
from math import nan
from typing import Any, SupportsIndex

import torch
from torch import Tensor
from torch.fx import Proxy
from torch.overrides import handle_torch_function

from _numba_gelu_sum import explain as _explain
from _numba_gelu_sum.frontend import checks, library
from _numba_gelu_sum.frontend.backends import plain_kernel
from _numba_gelu_sum.frontend.grn import gelu_grn as _stored_gelu_grn  # only for stored models
from _numba_gelu_sum.frontend.tensors import check_plain_input
from _numba_gelu_sum.frontend.torch_internals import is_loading_a_graph, never_traced
from _numba_gelu_sum.ops import fuse, graphs, grn, rescale
from _numba_gelu_sum.ops.graphs import Grouping, scatter
from _numba_gelu_sum.ops.reduce import reduce
from _numba_gelu_sum.ops.segments import reduce_segments

__version__ = "0.4.0"
__all__ = [
    "GeluGRN",
    "GeluMean",
    "GeluSum",
    "Grouping",
    "ModelNew",
    "decompositions",
    "explain",
    "fuse_grn",
    "gelu_grn",
    "gelu_mean",
    "gelu_rescale",
    "gelu_scatter_mean",
    "gelu_scatter_sum",
    "gelu_segment_mean",
    "gelu_segment_sum",
    "gelu_sum",
    "gelu_sum_kernel",
    "gelu_sum_plain",
    "group",
    "unfuse_grn",
]

_Dim = SupportsIndex | Sequence[SupportsIndex] | None
_NOT_PROXIES = {Tensor, torch.nn.Parameter, type(None), int, Grouping}
cuda: Any  # The first call of `load_kernel` defines `cuda` and `gelu_sum_kernel`.
gelu_sum_kernel: Any


@plain_kernel  # runs it once, and lets `gelu_sum` launch the same kernel for small inputs
def load_kernel() -> Any:
    """Defined on first use: importing numba.cuda is slow, and a CPU user may not have it."""
    global cuda, gelu_sum_kernel
    from numba import cuda

    @cuda.jit
    def gelu_sum_kernel(x: Any, out: Any) -> None:
        """out[b, d] = sum over r of gelu(x[r, b, d]), with one thread for each (b, d).

        Launch it as `gelu_sum_kernel[blocks, threads](x, out)` with at least B * D threads, on
        float32 or float64 device arrays. It keeps the library's accuracy for R up to 32.
        """
        R, B, D = x.shape
        thread = cuda.grid(1)
        if thread >= B * D:
            return
        b, d = thread // D, thread % D  # neighbouring threads read neighbouring elements

        real = x.dtype.type  # a bare literal would turn float32 arithmetic into float64
        total = real(0)
        for r in range(R):
            value = x[r, b, d]
            z = value * real(math.sqrt(0.5))
            if value < real(-3):  # 1 + erf would lose its digits here
                if value != real(-math.inf):  # gelu(-inf) is 0, but -inf * 0 is NaN
                    total += value * (real(0.5) * math.erfc(-z))
            else:
                total += value * (real(0.5) * (real(1) + math.erf(z)))
        out[b, d] = total

    return gelu_sum_kernel


@never_traced
def gelu_sum_plain(x: Tensor) -> Tensor:
    """`F.gelu(x).sum(0)` by the kernel above, for a 3-D float32 or float64 CUDA tensor."""
    check_plain_input(x)
    kernel, out = load_kernel(), x.new_empty(x.shape[1:])
    blocks = max(128, math.ceil(out.numel() / 128))  # Numba warns of a smaller grid
    with cuda.gpus[x.device.index]:
        stream = cuda.external_stream(torch.cuda.current_stream(x.device).cuda_stream)
        # as_cuda_array reads __cuda_array_interface__, so the kernel uses the tensors' own memory.
        arrays = [cuda.as_cuda_array(tensor, sync=False) for tensor in (x.detach(), out)]
        kernel[blocks, 128, stream](*arrays)
    return out


def gelu_sum(
    x: Any,
    dim: _Dim = 0,
    keepdim: bool = False,
    *,
    approximate: str = "none",
    dtype: Any = None,
    out: Any = None,
    weight: Any = None,
    bias: Any = None,
) -> Any:
    """`F.gelu(x).sum(dim)` in one pass over x, with nothing of x's size in between.

    Args:
        x: A float16, bfloat16, float32 or float64 tensor, NumPy array or object with
            `__cuda_array_interface__`, of any shape and strides. It is never written to.
            Or a `torch.jagged` tensor, if `dim` is its ragged axis.
        dim: The axis or axes to add up. `None` and `()` mean all.
        keepdim: Whether those axes stay, with size 1.
        approximate: "none" for the erf form of GELU, or "tanh".
        dtype: The result's dtype. By default x's, or what autocast gives a sum.
        out: An array of x's kind to write the result to. Not while a gradient is recorded.
        weight: A mask or weights, of x's kind, that broadcast to its shape. Each multiplies its
            term, and a zero leaves the term out whatever x holds there.
        bias: Floats, likewise, that are added to x before GELU.

    Returns:
        `out`, or a contiguous array on x's device: a tensor, NumPy or CuPy array if x is one, and
        otherwise a Numba device array.

    >>> gelu_sum(torch.tensor([[8.0, 9.0, 10.0], [11.0, 12.0, 13.0]]))
    tensor([19., 21., 23.])
    >>> gelu_sum(torch.tensor([8.0, 9.0, torch.nan]), weight=torch.tensor([True, True, False]))
    tensor(17.)
    """
    if (type(x) is not Tensor or weight is not None or bias is not None) and _fx(x, weight, bias):
        options = {"approximate": approximate, "dtype": dtype, "out": out}
        return _record_in_fx(gelu_sum, x, dim, keepdim, weight=weight, bias=bias, **options)
    return reduce(x, 1, dim, keepdim, approximate, nan, dtype, out, weight, bias)


def gelu_mean(
    x: Any,
    dim: _Dim = 0,
    keepdim: bool = False,
    *,
    approximate: str = "none",
    dtype: Any = None,
    out: Any = None,
    weight: Any = None,
    bias: Any = None,
    empty: float = nan,
) -> Any:
    """`F.gelu(x).mean(dim)` in one pass over x. The arguments are those of `gelu_sum`.

    With a `weight` it divides by the sum of the weights, so padding does not count. The mean of
    no weight at all is `empty`, and passes no gradient.

    >>> gelu_mean(torch.tensor([[8.0, 9.0, 10.0], [11.0, 12.0, 13.0]]), dim=1)
    tensor([ 9., 12.])
    """
    if (type(x) is not Tensor or weight is not None or bias is not None) and _fx(x, weight, bias):
        options = {"approximate": approximate, "dtype": dtype, "out": out, "empty": empty}
        return _record_in_fx(gelu_mean, x, dim, keepdim, weight=weight, bias=bias, **options)
    empty = empty if empty is nan else checks.checked_empty(empty)
    return reduce(x, None, dim, keepdim, approximate, empty, dtype, out, weight, bias)


def gelu_segment_sum(
    x: Any,
    offsets: Any,
    *,
    approximate: str = "none",
    dtype: Any = None,
    check: bool = True,
    weight: Any = None,
    bias: Any = None,
) -> Any:
    """Row s of the result is `F.gelu(x[offsets[s]:offsets[s + 1]]).sum(0)`.

    Args:
        x: As for `gelu_sum`, with at least one axis.
        offsets: 1-D int32 or int64, of x's kind and device, rising from 0 to len(x).
        approximate, dtype, weight, bias: As for `gelu_sum`.
        check: Whether bad offsets raise an error, for which a call on a GPU must wait. Without
            it, rows before the first offset or from the last are left out, and offsets that fall
            or lie outside x give unspecified values.

    >>> gelu_segment_sum(torch.tensor([8.0, 9.0, 10.0]), torch.tensor([0, 2, 2, 3]))
    tensor([17.,  0., 10.])
    """
    if proxies := _fx(x, offsets, weight, bias):
        options = dict(approximate=approximate, dtype=dtype, check=check, weight=weight, bias=bias)
        return handle_torch_function(gelu_segment_sum, proxies, x, offsets, **options)
    arrays = {"x": x, "offsets": offsets}
    return reduce_segments(arrays, weight, bias, False, approximate, check, 0.0, dtype)


def gelu_segment_mean(
    x: Any,
    offsets: Any,
    *,
    approximate: str = "none",
    dtype: Any = None,
    check: bool = True,
    weight: Any = None,
    bias: Any = None,
    empty: float = nan,
) -> Any:
    """The mean of each segment, or `empty` where it has no rows or weight. See `gelu_segment_sum`.

    >>> gelu_segment_mean(torch.tensor([8.0, 9.0, 10.0]), torch.tensor([0, 2, 2, 3]), empty=0)
    tensor([ 8.5000,  0.0000, 10.0000])
    """
    if proxies := _fx(x, offsets, weight, bias):
        options = dict(approximate=approximate, dtype=dtype, check=check, weight=weight, bias=bias)
        return handle_torch_function(gelu_segment_mean, proxies, x, offsets, **options, empty=empty)
    arrays, empty = {"x": x, "offsets": offsets}, checks.checked_empty(empty)
    return reduce_segments(arrays, weight, bias, True, approximate, check, empty, dtype)


def group(index: Tensor, size: int | Tensor) -> Grouping:
    """Check and sort one end of a graph's edges, once for all layers and steps.

    Args:
        index: 1-D int32 or int64, in any order, with values in `range(size)`. It is copied.
        size: The number of rows that it chooses from: the result's, or x's for a `source`.

    >>> group(torch.tensor([2, 0, 2]), 4)
    Grouping(edges=3, size=4, device='cpu')
    """
    if proxies := _fx(index, size):
        return handle_torch_function(group, proxies, index, size)
    return graphs.group(index, size)


def gelu_scatter_sum(
    x: Tensor,
    index: Tensor | Grouping,
    size: int | Tensor | None = None,
    *,
    source: Tensor | Grouping | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    approximate: str = "none",
    dtype: Any = None,
) -> Tensor:
    """For each edge e, `out[index[e]] += weight[e] * F.gelu(x[source[e]] + bias[e])`.

    Args:
        x: A float tensor with a row for each node, or without `source` for each edge.
        index, source: The ends of the edges, in any order. A plain tensor is checked and sorted in
            each call, which waits for a GPU. With what `group` makes of one, a call never waits.
        size: The rows of the result. A `Grouping` knows them.
        weight, bias: As for `gelu_sum`. They broadcast to `(edges, *x.shape[1:])`.
        approximate, dtype: As for `gelu_sum`.

    >>> src, dst = torch.tensor([[0, 1, 1], [2, 2, 0]])
    >>> gelu_scatter_sum(torch.tensor([8.0, 9.0, 10.0]), dst, 3, source=src)
    tensor([ 9.,  0., 17.])
    """
    if proxies := _fx(x, index, size, source, weight, bias):
        options = {"source": source, "weight": weight, "bias": bias, "dtype": dtype}
        options |= {"approximate": approximate}
        return handle_torch_function(gelu_scatter_sum, proxies, x, index, size, **options)
    return scatter(x, index, size, source, weight, bias, (False, approximate, 0.0, dtype))


def gelu_scatter_mean(
    x: Tensor,
    index: Tensor | Grouping,
    size: int | Tensor | None = None,
    *,
    source: Tensor | Grouping | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    approximate: str = "none",
    dtype: Any = None,
    empty: float = 0.0,
) -> Tensor:
    """`gelu_scatter_sum` over each row's count or sum of weights, or `empty` where it has none.

    >>> gelu_scatter_mean(torch.tensor([8.0, 9.0, 10.0]), torch.tensor([2, 2, 0]), 3)
    tensor([10.0000,  0.0000,  8.5000])
    """
    if proxies := _fx(x, index, size, source, weight, bias):
        options = {"source": source, "weight": weight, "bias": bias, "dtype": dtype}
        options |= {"approximate": approximate, "empty": empty}
        return handle_torch_function(gelu_scatter_mean, proxies, x, index, size, **options)
    empty = checks.checked_empty(empty)
    return scatter(x, index, size, source, weight, bias, (True, approximate, empty, dtype))


def gelu_rescale(
    x: Tensor,
    dim: _Dim,
    function: Callable[[Tensor], Any],
    *,
    statistic: str = "mean",
    approximate: str = "none",
) -> Tensor:
    """`g * scale + shift` for `g = F.gelu(x)`, which is never stored.

    Args:
        x: A float tensor of any shape and strides.
        dim: The axes over which the statistic of g is taken. They stay, with size 1.
        function: Differentiable PyTorch code, which is called once with the statistic in float32,
            or float64 for a float64 x. It returns `scale` or `(scale, shift)`: float tensors that
            broadcast to the statistic's shape.
        statistic: "mean", or "norm" for the L2 norm.
        approximate: As for `gelu_sum`.

    Returns:
        A tensor with x's shape, dtype and memory order.

    >>> gelu_rescale(torch.tensor([[8.0, 24.0]]), 1, torch.reciprocal)
    tensor([[0.5000, 1.5000]])
    """
    return rescale.rescale(x, dim, function, statistic, approximate)


def gelu_grn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-6,
    channels_last: bool = True,
    approximate: str = "none",
) -> Tensor:
    """GELU and then ConvNeXt V2's global response normalisation (GRN), which never stores GELU.

    With n the norm of `g = F.gelu(x)` over all axes but the batch and the channels, it gives
    `g + weight * g * n / (n.mean(channels) + eps) + bias`.

    Args:
        x: A float tensor. Its channels are the last axis, or else axis 1.
        weight, bias: One element for each channel, in any shape whose other axes are 1.
        approximate: As for `gelu_sum`.

    >>> gelu_grn(torch.tensor([[[8.0, 24.0]]]), torch.ones(2), eps=0)
    tensor([[[12., 60.]]])
    """
    if proxies := _fx(x, weight, bias):
        options: dict[str, Any] = {"channels_last": channels_last, "approximate": approximate}
        return handle_torch_function(gelu_grn, proxies, x, weight, bias, eps=eps, **options)
    grn.check_arguments(weight, bias, eps)
    channels_last = checks.flag(channels_last, "channels_last")
    return grn.gelu_grn(x, weight, bias, eps, channels_last, approximate)


def _fx(*arrays: Any) -> list[Proxy]:
    """The torch.fx proxies among the arrays. A call that has any is recorded as one node."""
    for array in arrays:  # Every call with a weight comes here, so a quick test goes first.
        if type(array) not in _NOT_PROXIES:
            return [array for array in arrays if isinstance(array, Proxy)]
    return []


def _record_in_fx(function: Any, x: Any, dim: _Dim, keepdim: bool, **options: Any) -> Any:
    proxies = _fx(x, options["weight"], options["bias"])
    # This is only so that stored graphs open: before 0.4.0, keepdim could be 0 or 1.
    if isinstance(keepdim, int) and is_loading_a_graph(proxies[0]):
        keepdim = bool(keepdim)
    return handle_torch_function(function, proxies, x, dim, keepdim, **options)


class _GeluReduction(torch.nn.Module):
    def __init__(self, dim: _Dim = 0, keepdim: bool = False, *, approximate: str = "none") -> None:
        super().__init__()
        axes = checks.dim_tuple(dim)
        self.dim = None if dim is None else axes if isinstance(dim, Sequence) else axes[0]
        self.keepdim = checks.checked_keepdim(keepdim)
        self.approximate = checks.checked_approximate(approximate)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """This is only so that stored modules open: before 0.4.0, keepdim could be 0 or 1."""
        super().__setstate__(state | {"keepdim": bool(state["keepdim"])})

    def extra_repr(self) -> str:
        return f"dim={self.dim}, keepdim={self.keepdim}, approximate={self.approximate!r}"


class GeluSum(_GeluReduction):
    """`gelu_sum` as a module, with no parameters.

    >>> GeluSum(dim=1)
    GeluSum(dim=1, keepdim=False, approximate='none')
    """

    def forward(self, x: Any, weight: Any = None, bias: Any = None) -> Any:
        return gelu_sum(
            x, self.dim, self.keepdim, approximate=self.approximate, weight=weight, bias=bias
        )


class GeluMean(_GeluReduction):
    """`gelu_mean` as a module, with no parameters.

    >>> GeluMean(dim=(2, 3))(torch.randn(8, 64, 7, 7)).shape
    torch.Size([8, 64])
    """

    empty = nan  # This default is only so that modules stored without `empty` open.

    def __init__(
        self,
        dim: _Dim = 0,
        keepdim: bool = False,
        *,
        approximate: str = "none",
        empty: float = nan,
    ) -> None:
        super().__init__(dim, keepdim, approximate=approximate)
        self.empty = checks.checked_empty(empty)

    def extra_repr(self) -> str:
        return super().extra_repr() + ("" if math.isnan(self.empty) else f", empty={self.empty}")

    def forward(self, x: Any, weight: Any = None, bias: Any = None) -> Any:
        options: dict[str, Any] = {"approximate": self.approximate, "empty": self.empty}
        return gelu_mean(x, self.dim, self.keepdim, weight=weight, bias=bias, **options)


class ModelNew(GeluSum):
    """`GeluSum()` under the name that KernelBench's harness loads."""

    def __init__(self) -> None:
        super().__init__()


class GeluGRN(torch.nn.Module):
    """`gelu_grn` as a module. Its parameters have shape `(channels,)`, and start at zero.

    >>> GeluGRN(64)(torch.randn(8, 7, 7, 64)).shape
    torch.Size([8, 7, 7, 64])
    """

    bias: torch.nn.Parameter | None
    # This is only so that models that 0.3.0 fused and stored open. In those, x must have this rank.
    rank: int | None = None

    def __init__(
        self,
        channels: int,
        *,
        eps: float = 1e-6,
        channels_last: bool = True,
        approximate: str = "none",
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.eps, self.channels_last = float(eps), checks.flag(channels_last, "channels_last")
        self.approximate = checks.checked_approximate(approximate)
        zeros = torch.zeros(operator.index(channels), device=device, dtype=dtype)
        self.weight = torch.nn.Parameter(zeros)
        has_bias = checks.flag(bias, "bias")
        self.register_parameter("bias", torch.nn.Parameter(zeros.clone()) if has_bias else None)

    def reset_parameters(self) -> None:
        for parameter in self.parameters():
            torch.nn.init.zeros_(parameter)

    def extra_repr(self) -> str:
        options = f"channels_last={self.channels_last}, approximate={self.approximate!r}"
        options += ", bias=False" if self.bias is None else ""
        return f"{self.weight.numel()}, eps={self.eps}, {options}"

    def forward(self, x: Tensor) -> Tensor:
        weight, bias, eps, last = self.weight, self.bias, self.eps, self.channels_last
        if self.rank:  # Only a stored model has one.
            return _stored_gelu_grn(x, weight, bias, eps, last, self.approximate, self.rank)
        return gelu_grn(x, weight, bias, eps=eps, channels_last=last, approximate=self.approximate)


def fuse_grn(model: torch.nn.Module) -> list[str]:
    """Have each GELU module whose result goes only to a GRN module run with it, as `gelu_grn`.

    Both are known by what they compute. The model changes in place, and keeps its modules,
    parameters and `state_dict`. One warning names each likely site that is left alone, and why.

    Returns:
        The names of the modules whose GELU and GRN were fused.
    """
    return fuse.fuse(model, GeluGRN)


def unfuse_grn(model: torch.nn.Module) -> list[str]:
    """Undo `fuse_grn`, in place. Returns the names of the modules that changed."""
    return fuse.unfuse(model)


def explain(x: Any, dim: _Dim = 0, *, weight: Any = None, bias: Any = None) -> str:
    """What `gelu_sum(x, dim)` would do: kernel, grid, load width, bytes moved and scratch.

    It compiles and runs nothing. The wording is for people, and may change.

    >>> print(explain(torch.empty(4, 14, 40)))
    job:         (4, 14, 40) float32 on cpu, dim (0,) -> (14, 40)
    kernel:      cpu tiles
    grid:        one thread
    load width:  the CPU's vectors
    bytes moved: 8,960 read, 2,240 written
    scratch:     0 bytes
    """
    return _explain.explain(x, dim, weight, bias)


def decompositions() -> dict[Any, Callable[..., Any]]:
    """For `ExportedProgram.run_decompositions`: each operator of ours as ATen operations.

    The program then runs without this library, at PyTorch's speed and accuracy.
    """
    return dict(library.LOWERED)


# These three names exist only so that stored models open: pickles and FX graphs import them.
_fused_module = fuse.modules.fused_module
_rescale_statistic = rescale.statistic_alone
_rescale_result = rescale.rescaled_alone


def __getattr__(name: str) -> Any:
    if name == "gelu_sum_kernel":
        return load_kernel()
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


if __name__ == "__main__":
    from _numba_gelu_sum import demo

    sys.exit(demo.main(gelu_sum, explain, sys.argv[1:]))
