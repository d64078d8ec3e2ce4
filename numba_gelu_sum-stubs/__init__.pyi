# Type checkers read no installed lone module, so its types are here. A test keeps the two in step.

from collections.abc import Callable, Mapping, Sequence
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
    "ModelNew",
    "decompositions",
    "explain",
    "fuse_grn",
    "gelu_mean",
    "gelu_rescale",
    "gelu_segment_mean",
    "gelu_segment_sum",
    "gelu_sum",
    "gelu_sum_kernel",
    "gelu_sum_plain",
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

class _Common(TypedDict, total=False):
    approximate: _Form
    dtype: torch.dtype | DTypeLike | None

class _SumOptions(_Common, Generic[_A], total=False):
    out: _A | None
    weight: _A | None
    bias: _A | None

class _MeanOptions(_SumOptions[_A], total=False):
    empty: float

class _SegmentOptions(_Common, total=False):
    check: bool

class _SegmentMeanOptions(_SegmentOptions, total=False):
    empty: float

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
def gelu_segment_sum(x: Tensor, offsets: Tensor, **options: Unpack[_SegmentOptions]) -> Tensor: ...
@overload
def gelu_segment_sum(x: _Array, offsets: _Array, **options: Unpack[_SegmentOptions]) -> _Floats: ...
@overload
def gelu_segment_sum(
    x: _CudaArray, offsets: _CudaArray, **options: Unpack[_SegmentOptions]
) -> Any: ...
@overload
def gelu_segment_mean(
    x: Tensor, offsets: Tensor, **options: Unpack[_SegmentMeanOptions]
) -> Tensor: ...
@overload
def gelu_segment_mean(
    x: _Array, offsets: _Array, **options: Unpack[_SegmentMeanOptions]
) -> _Floats: ...
@overload
def gelu_segment_mean(
    x: _CudaArray, offsets: _CudaArray, **options: Unpack[_SegmentMeanOptions]
) -> Any: ...
def gelu_rescale(
    x: Tensor,
    dim: _Dim,
    function: Callable[[Tensor], Tensor | tuple[Tensor, Tensor | None]],
    *,
    statistic: Literal["mean", "norm"] = "mean",
    approximate: _Form = "none",
) -> Tensor: ...
def fuse_grn(model: torch.nn.Module) -> list[str]: ...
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
    bias: torch.nn.Parameter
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
    ) -> None: ...
    def __call__(self, x: Tensor) -> Tensor: ...
