"""The node that autograd records, for a forward pass by any route."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from ..core.passes import Request
from . import tensors, torch_internals
from .arguments import present
from .operators import Maybe, backward
from .torch_internals import entry_point, in_a_mode


class GeluReduce(torch.autograd.Function):
    """`job` is (request, the function that gives the result, its argument)."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Maybe,
        bias: Maybe,
        job: tuple[Request, Callable[..., Any], Any],
    ) -> Any:
        ctx.save_for_backward(x, weight, bias)
        ctx.request, compute, argument = job
        return compute(argument)

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Maybe, Maybe, Maybe, None]:
        route = backward if is_dynamo_compiling() or is_grad_enabled() else _eager_backward
        (x, weight, bias), (for_x, for_weight, for_bias, _) = (
            ctx.saved_tensors,
            ctx.needs_input_grad,
        )
        given = incoming, x, weight, bias, ctx.request
        if not (for_weight or for_bias):
            return route(*given, "x", False)[0], None, None, None
        gradients: dict[str, Tensor] = {}
        # x's gradient goes with the bias's if it can, since they have the same terms.
        for of, needed in (("bias", for_bias), ("weight", for_weight)):
            if needed:
                pair = for_x and "x" not in gradients
                gradients.update(zip((of, "x"), route(*given, of, pair)))  # noqa: B905
        return gradients.get("x"), gradients.get("weight"), gradients.get("bias"), None


record = torch_internals.apply(GeluReduce)


@entry_point
def _eager_backward(
    incoming: Tensor, x: Tensor, weight: Maybe, bias: Maybe, request: Request, of: str, pair: bool
) -> Sequence[Tensor]:
    if type(x) in tensors.PLAIN and not in_a_mode():
        given = present(x, None, weight, bias)
        given["incoming"] = incoming
        question = "backward", request, of, pair, weight is None, bias is None
        call = tensors.recall(question, (*given.values(),))
        if call or tensors.can_launch_directly(given.values()):
            return tensors.run_backward(question, call, given, request, of, pair)
    return backward(incoming, x, weight, bias, request, of, pair)
