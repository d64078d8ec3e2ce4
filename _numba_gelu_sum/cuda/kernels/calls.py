"""Lets an intrinsic call a compiled function from code that it generates."""

from collections.abc import Callable
from typing import Any

from numba import types


def indexed_call(typing: Any, body: Any, arguments: Any) -> Callable[..., None]:
    """emit(context, builder, i, values) generates body(i, *values), for a tuple of `arguments`."""
    function = typing.resolve_value_type(body)
    signature = typing.resolve_function_type(function, (types.int64, *arguments), {})

    def emit(context: Any, builder: Any, i: Any, values: Any) -> None:
        unpacked = [builder.extract_value(values, k) for k in range(len(arguments))]
        context.get_function(function, signature)(builder, [i, *unpacked])

    return emit
