"""vmap's rules for the operators: a batch is one more kept axis. Importing this registers them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..core.passes import Request
from . import arguments, operators


def _batch_first(tensor: Tensor, batch_dim: int | None, size: int) -> Tensor:
    return tensor.expand(size, *tensor.shape) if batch_dim is None else tensor.movedim(batch_dim, 0)


def _sample(tensor: Tensor, batch_dim: int | None, size: int) -> Tensor:
    """The batch first, then the axes of one sample; a 0-d sample gets one to reduce."""
    tensor = _batch_first(tensor, batch_dim, size)
    return tensor.unsqueeze(1) if tensor.dim() == 1 else tensor


def _batch_request(
    rank: int, divisor: Any, dim: Sequence[int], keepdim: bool, form: str
) -> Request:
    dims = arguments.request(rank, dim, keepdim, False, form).dims
    return Request(tuple(d + 1 for d in dims) or (1,), keepdim and rank > 0, divisor, form)


def _forward_vmap(info: Any, batch_dims: Any, x: Tensor, *options: Any) -> tuple[Tensor, int]:
    request = _batch_request(x.dim() - 1, *options[:-1])
    return operators.forward(_sample(x, batch_dims[0], info.batch_size), request, options[-1]), 0


def _backward_vmap(
    info: Any, batch_dims: Any, incoming: Tensor, x: Tensor, *options: Any
) -> tuple[Tensor, int]:
    incoming = _batch_first(incoming, batch_dims[0], info.batch_size)
    x = _batch_first(x, batch_dims[1], info.batch_size)
    request = _batch_request(x.dim() - 1, *options)
    result = operators.backward(incoming, _sample(x, 0, info.batch_size), request)
    return result.reshape(x.shape), 0


torch.library.register_vmap(operators.gelu_reduce, _forward_vmap, lib=operators.library)
torch.library.register_vmap(operators.gelu_reduce_backward, _backward_vmap, lib=operators.library)
