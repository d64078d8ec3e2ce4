"""The node that autograd records, for any operation by any route."""

from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from . import tensors, torch_internals
from .operation import Call, Tensors
from .torch_internals import entry_point, in_a_mode


class GeluReduce(torch.autograd.Function):
    """`forward` is (the checked call, the inputs' names, what gives the result, its argument)."""

    @staticmethod
    def forward(ctx: Any, forward: tuple[Any, ...], *inputs: Tensor) -> Any:
        ctx.save_for_backward(*inputs)
        ctx.call, ctx.names, compute, argument = forward
        return compute(argument)

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
        operation, request, names = ctx.call.operation, ctx.call.request, ctx.names
        given: Any = dict(zip(names, ctx.saved_tensors))  # noqa: B905 (`strict` is slow to pass)
        given["incoming"] = incoming
        if operation.gradients:
            wanted = [name for k, name in enumerate(names) if ctx.needs_input_grad[1 + k]]
            return None, *map(operation.gradients(given, request, wanted).get, names)
        visible = is_dynamo_compiling() or is_grad_enabled()
        route = operation.through_operator if visible else _eager_backward
        _, for_x, *for_others = ctx.needs_input_grad
        if for_x and operation.for_gradient_of_x:
            given = operation.for_gradient_of_x(given)
        gradients: list[Tensor | None] = [None] * len(names)
        # x's gradient goes with the last other one, which is the bias's, since they share terms.
        for k in range(len(for_others), 0, -1):
            if for_others[k - 1] and for_x:
                pair = Call(operation, request, None, (names[k], "x"))
                (gradients[k], gradients[0]), for_x = route(given, pair), False
            elif for_others[k - 1]:
                gradients[k] = route(given, Call(operation, request, None, (names[k],)))
        if for_x:
            gradients[0] = route(given, Call(operation, request, None, ("x",)))
        return None, *gradients


record = torch_internals.apply(GeluReduce)


@entry_point
def _eager_backward(given: Tensors, call: Call) -> Any:
    if type(given["x"]) in tensors.PLAIN and not in_a_mode():
        question = call, *given
        ready = tensors.recall(question, (*given.values(),))
        if ready or tensors.can_launch_directly(given.values()):
            return tensors.run(ready or tensors.plan_anew(question, call, given))
    return call.operation.through_operator(given, call)
