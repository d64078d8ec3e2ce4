# Type checkers read no installed lone module, so its types are here. A test keeps the two in step.

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, Protocol, SupportsIndex, TypeAlias, overload

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray
from torch import Tensor

__version__: str
__all__ = [
    "GeluMean",
    "GeluSum",
    "ModelNew",
    "decompositions",
    "explain",
    "gelu_mean",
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
_DType: TypeAlias = torch.dtype | DTypeLike | None
_Array: TypeAlias = NDArray[Any]
_AnyArray: TypeAlias = Tensor | _Array | _CudaArray

gelu_sum_kernel: Any

@overload
def gelu_sum(
    x: Tensor,
    dim: _Dim = 0,
    keepdim: bool = False,
    *,
    approximate: _Form = "none",
    dtype: _DType = None,
    out: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor: ...
@overload
def gelu_sum(
    x: _Array,
    dim: _Dim = 0,
    keepdim: bool = False,
    *,
    approximate: _Form = "none",
    dtype: _DType = None,
    out: _Array | None = None,
    weight: _Array | None = None,
    bias: _Array | None = None,
) -> NDArray[np.floating[Any]]: ...
@overload
def gelu_sum(
    x: _CudaArray,
    dim: _Dim = 0,
    keepdim: bool = False,
    *,
    approximate: _Form = "none",
    dtype: _DType = None,
    out: _CudaArray | None = None,
    weight: _CudaArray | None = None,
    bias: _CudaArray | None = None,
) -> Any: ...
@overload
def gelu_mean(
    x: Tensor,
    dim: _Dim = 0,
    keepdim: bool = False,
    *,
    approximate: _Form = "none",
    dtype: _DType = None,
    out: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    empty: float = ...,
) -> Tensor: ...
@overload
def gelu_mean(
    x: _Array,
    dim: _Dim = 0,
    keepdim: bool = False,
    *,
    approximate: _Form = "none",
    dtype: _DType = None,
    out: _Array | None = None,
    weight: _Array | None = None,
    bias: _Array | None = None,
    empty: float = ...,
) -> NDArray[np.floating[Any]]: ...
@overload
def gelu_mean(
    x: _CudaArray,
    dim: _Dim = 0,
    keepdim: bool = False,
    *,
    approximate: _Form = "none",
    dtype: _DType = None,
    out: _CudaArray | None = None,
    weight: _CudaArray | None = None,
    bias: _CudaArray | None = None,
    empty: float = ...,
) -> Any: ...
@overload
def gelu_segment_sum(
    x: Tensor,
    offsets: Tensor,
    *,
    approximate: _Form = "none",
    dtype: _DType = None,
    check: bool = True,
) -> Tensor: ...
@overload
def gelu_segment_sum(
    x: _Array,
    offsets: _Array,
    *,
    approximate: _Form = "none",
    dtype: _DType = None,
    check: bool = True,
) -> NDArray[np.floating[Any]]: ...
@overload
def gelu_segment_sum(
    x: _CudaArray,
    offsets: _CudaArray,
    *,
    approximate: _Form = "none",
    dtype: _DType = None,
    check: bool = True,
) -> Any: ...
@overload
def gelu_segment_mean(
    x: Tensor,
    offsets: Tensor,
    *,
    approximate: _Form = "none",
    dtype: _DType = None,
    check: bool = True,
    empty: float = ...,
) -> Tensor: ...
@overload
def gelu_segment_mean(
    x: _Array,
    offsets: _Array,
    *,
    approximate: _Form = "none",
    dtype: _DType = None,
    check: bool = True,
    empty: float = ...,
) -> NDArray[np.floating[Any]]: ...
@overload
def gelu_segment_mean(
    x: _CudaArray,
    offsets: _CudaArray,
    *,
    approximate: _Form = "none",
    dtype: _DType = None,
    check: bool = True,
    empty: float = ...,
) -> Any: ...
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
    ) -> NDArray[np.floating[Any]]: ...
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
