"""Exists only for models that release 0.3.0 fused and stored. GRN itself is in `ops.grn`.

Their FX graphs import `gelu_grn` by this path, so the file and the function must keep their names.
"""

from typing import Any

from torch import Tensor
from torch.fx import Proxy
from torch.overrides import handle_torch_function

from ..ops import grn


def gelu_grn(x: Any, *arguments: Any) -> Tensor:
    """As `ops.grn.gelu_grn`, with one more argument: the only rank that x may have, or None."""
    if isinstance(x, Proxy):
        return handle_torch_function(gelu_grn, [x], x, *arguments)
    *others, rank = arguments
    if rank and isinstance(x, Tensor) and x.dim() != rank:
        raise ValueError(f"x must have {rank} axes, got {tuple(x.shape)}")
    return grn.gelu_grn(x, *others)
