"""The node that autograd records, for any operation by any route."""

from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from . import tensors, torch_internals
from .operation import Call, Tensors
from .torch_internals import in_a_mode, opaque_to_dynamo


class GeluReduce(torch.autograd.Function):
    """Its first argument is (checked call, input names, compute, the argument of compute)."""

    @staticmethod
    def forward(ctx: Any, forward: tuple[Any, ...], *inputs: Tensor) -> Any:
        ctx.save_for_backward(*inputs)
        ctx.call, ctx.names, compute, argument = forward
        return compute(argument)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        operation, options, names = ctx.call.operation, ctx.call.options, ctx.names
        given: Any = dict(zip(names, ctx.saved_tensors))  # noqa: B905 (`strict` is slow to pass)
        given["grad_output"] = grad_output
        if operation.gradients:
            wanted = [name for k, name in enumerate(names) if ctx.needs_input_grad[1 + k]]
            return None, *map(operation.gradients(given, options, wanted).get, names)
        # A compiler or a higher derivative must see the backward pass, so it needs an operator.
        needs_operator = is_dynamo_compiling() or is_grad_enabled()
        route = operation.through_operator if needs_operator else _eager_backward
        _, needs_x, *needs_others = ctx.needs_input_grad
        if needs_x and operation.for_gradient_of_x:
            given = operation.for_gradient_of_x(given)
        gradients: list[Tensor | None] = [None] * len(names)
        # Pair x's gradient with the last other one. That is the bias's, if any, which shares terms.
        for k in range(len(needs_others), 0, -1):
            if needs_others[k - 1] and needs_x:
                pair = Call(operation, options, None, (names[k], "x"))
                (gradients[k], gradients[0]), needs_x = route(given, pair), False
            elif needs_others[k - 1]:
                gradients[k] = route(given, Call(operation, options, None, (names[k],)))
        if needs_x:
            gradients[0] = route(given, Call(operation, options, None, ("x",)))
        return None, *gradients


record = torch_internals.apply(GeluReduce)


@opaque_to_dynamo
def _eager_backward(given: Tensors, call: Call) -> Any:
    if type(given["x"]) in tensors.PLAIN and not in_a_mode():
        cache_key = call, *given
        ready = tensors.find_plan(cache_key, (*given.values(),))
        if ready or tensors.can_launch_directly(given.values()):
            return tensors.run(ready or tensors.plan_first_call(cache_key, call, given))
    return call.operation.through_operator(given, call)
