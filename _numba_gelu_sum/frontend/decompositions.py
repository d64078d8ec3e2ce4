"""Our operators as PyTorch's own, for a program that must run without this library."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from . import arguments, operators, unfused
from .segments import arguments as segment_arguments
from .segments import operators as segment_operators
from .segments import unfused as unfused_segments


def table() -> dict[Any, Callable[..., Any]]:
    lowered: dict[Any, Callable[..., Any]] = dict.fromkeys(operators.FORWARD, _forward)
    for operator in operators.BACKWARD:
        lowered[operator] = functools.partial(_backward, operators.is_pair(operator))
    lowered[segment_operators.gelu_segment_reduce] = _segments
    lowered[segment_operators.gelu_segment_reduce_backward] = _segments_backward
    return lowered


def _forward(*args: Any) -> Tensor:
    given, options, dtype = operators.forward_arguments(*args)
    request = arguments.check_operator_call(given, options)
    return unfused.plain_expression(*operators.inputs(given), request, dtype).contiguous()


def _backward(pair: bool, *args: Any) -> Any:
    given, options, of = operators.backward_arguments(*args)
    request = arguments.check_backward_call(given, options, of)
    gradient = functools.partial(
        unfused.backward, given["incoming"], *operators.inputs(given), request
    )
    return operators.as_returned([gradient(name) for name in operators.names(of, pair)])


def _segments(x: Tensor, offsets: Tensor, *options: Any) -> Tensor:
    *asked, dtype = options
    return unfused_segments.plain_expression(x, offsets, segment_arguments.request(*asked), dtype)


def _segments_backward(
    incoming: Tensor, x: Tensor, offsets: Tensor, mean: bool, form: str
) -> Tensor:
    request = segment_arguments.request(mean, form, False, 0)
    return unfused_segments.backward(incoming, x, offsets, request)
