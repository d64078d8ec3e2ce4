# Type checkers read no installed lone module, so its types are here. A test keeps the two in step.

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import (
    Any,
    Generic,
    Literal,
    Protocol,
    SupportsIndex,
    TypeAlias,
    TypedDict,
    TypeVar,
    Unpack,
    overload,
)

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray
from torch import Tensor

__version__: str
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

class _CudaArray(Protocol):
    @property
    def __cuda_array_interface__(self) -> Mapping[str, Any]: ...

_Dim: TypeAlias = SupportsIndex | Sequence[SupportsIndex] | None
_Form: TypeAlias = Literal["none", "tanh"]
_Array: TypeAlias = NDArray[Any]
_Floats: TypeAlias = NDArray[np.floating[Any]]
_AnyArray: TypeAlias = Tensor | _Array | _CudaArray
_A = TypeVar("_A")  # the kind of array that x is

class _Common(TypedDict, Generic[_A], total=False):
    approximate: _Form
    dtype: torch.dtype | DTypeLike | None
    weight: _A | None
    bias: _A | None

class _SumOptions(_Common[_A], total=False):
    out: _A | None

class _MeanOptions(_SumOptions[_A], total=False):
    empty: float

class _SegmentOptions(_Common[_A], total=False):
    check: bool

class _SegmentMeanOptions(_SegmentOptions[_A], total=False):
    empty: float

class _ScatterOptions(_Common[Tensor], total=False):
    source: Tensor | Grouping | None

class _ScatterMeanOptions(_ScatterOptions, total=False):
    empty: float

@dataclass(eq=False, repr=False)
class Grouping:
    _index: Tensor
    _order: Tensor
    _offsets: Tensor
    @property
    def size(self) -> int: ...
    @property
    def device(self) -> torch.device: ...
    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> Grouping: ...
    def cpu(self) -> Grouping: ...
    def cuda(
        self, device: torch.device | str | int | None = None, non_blocking: bool = False
    ) -> Grouping: ...
    def pin_memory(self) -> Grouping: ...

gelu_sum_kernel: Any

@overload
def gelu_sum(
    x: Tensor, dim: _Dim = 0, keepdim: bool = False, **options: Unpack[_SumOptions[Tensor]]
) -> Tensor: ...
@overload
def gelu_sum(
    x: _Array, dim: _Dim = 0, keepdim: bool = False, **options: Unpack[_SumOptions[_Array]]
) -> _Floats: ...
@overload
def gelu_sum(
    x: _CudaArray, dim: _Dim = 0, keepdim: bool = False, **options: Unpack[_SumOptions[_CudaArray]]
) -> Any: ...
@overload
def gelu_mean(
    x: Tensor, dim: _Dim = 0, keepdim: bool = False, **options: Unpack[_MeanOptions[Tensor]]
) -> Tensor: ...
@overload
def gelu_mean(
    x: _Array, dim: _Dim = 0, keepdim: bool = False, **options: Unpack[_MeanOptions[_Array]]
) -> _Floats: ...
@overload
def gelu_mean(
    x: _CudaArray, dim: _Dim = 0, keepdim: bool = False, **options: Unpack[_MeanOptions[_CudaArray]]
) -> Any: ...
@overload
def gelu_segment_sum(
    x: Tensor, offsets: Tensor, **options: Unpack[_SegmentOptions[Tensor]]
) -> Tensor: ...
@overload
def gelu_segment_sum(
    x: _Array, offsets: _Array, **options: Unpack[_SegmentOptions[_Array]]
) -> _Floats: ...
@overload
def gelu_segment_sum(
    x: _CudaArray, offsets: _CudaArray, **options: Unpack[_SegmentOptions[_CudaArray]]
) -> Any: ...
@overload
def gelu_segment_mean(
    x: Tensor, offsets: Tensor, **options: Unpack[_SegmentMeanOptions[Tensor]]
) -> Tensor: ...
@overload
def gelu_segment_mean(
    x: _Array, offsets: _Array, **options: Unpack[_SegmentMeanOptions[_Array]]
) -> _Floats: ...
@overload
def gelu_segment_mean(
    x: _CudaArray, offsets: _CudaArray, **options: Unpack[_SegmentMeanOptions[_CudaArray]]
) -> Any: ...
def group(index: Tensor, size: int | Tensor) -> Grouping: ...
def gelu_scatter_sum(
    x: Tensor,
    index: Tensor | Grouping,
    size: int | Tensor | None = None,
    **options: Unpack[_ScatterOptions],
) -> Tensor: ...
def gelu_scatter_mean(
    x: Tensor,
    index: Tensor | Grouping,
    size: int | Tensor | None = None,
    **options: Unpack[_ScatterMeanOptions],
) -> Tensor: ...
def gelu_rescale(
    x: Tensor,
    dim: _Dim,
    function: Callable[[Tensor], Tensor | tuple[Tensor, Tensor | None]],
    *,
    statistic: Literal["mean", "norm"] = "mean",
    approximate: _Form = "none",
) -> Tensor: ...
def gelu_grn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-6,
    channels_last: bool = True,
    approximate: _Form = "none",
) -> Tensor: ...
def fuse_grn(model: torch.nn.Module) -> list[str]: ...
def unfuse_grn(model: torch.nn.Module) -> list[str]: ...
def gelu_sum_plain(x: Tensor) -> Tensor: ...
def load_kernel() -> Any: ...
def explain(
    x: _AnyArray, dim: _Dim = 0, *, weight: _AnyArray | None = None, bias: _AnyArray | None = None
) -> str: ...
def decompositions() -> dict[Any, Callable[..., Any]]: ...

class _GeluReduction(torch.nn.Module):
    dim: int | tuple[int, ...] | None
    keepdim: bool
    approximate: _Form
    def __init__(
        self, dim: _Dim = 0, keepdim: bool = False, *, approximate: _Form = "none"
    ) -> None: ...
    @overload
    def __call__(
        self, x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None
    ) -> Tensor: ...
    @overload
    def __call__(
        self, x: _Array, weight: _Array | None = None, bias: _Array | None = None
    ) -> _Floats: ...
    @overload
    def __call__(
        self, x: _CudaArray, weight: _CudaArray | None = None, bias: _CudaArray | None = None
    ) -> Any: ...

class GeluSum(_GeluReduction): ...

class GeluMean(_GeluReduction):
    empty: float
    def __init__(
        self,
        dim: _Dim = 0,
        keepdim: bool = False,
        *,
        approximate: _Form = "none",
        empty: float = ...,
    ) -> None: ...

class ModelNew(GeluSum):
    def __init__(self) -> None: ...

class GeluGRN(torch.nn.Module):
    weight: torch.nn.Parameter
    bias: torch.nn.Parameter | None
    eps: float
    channels_last: bool
    approximate: _Form
    rank: int | None
    def __init__(
        self,
        channels: int,
        *,
        eps: float = 1e-6,
        channels_last: bool = True,
        approximate: _Form = "none",
        bias: bool = True,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None: ...
    def reset_parameters(self) -> None: ...
    def __call__(self, x: Tensor) -> Tensor: ...
