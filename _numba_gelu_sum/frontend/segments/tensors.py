"""The segment kernels on tensors, launched directly."""

from collections.abc import Hashable

import torch
from torch import Tensor

from ...core import operands, segments
from ...core.jobs import OUT
from ...core.segments import SegmentRequest
from .. import backends, interfaces, tensors
from ..arguments import NAMES
from ..tensors import Call, TensorPlan
from . import arguments


def plan_forward(
    question: Hashable, x: Tensor, offsets: Tensor, request: SegmentRequest, dtype: torch.dtype
) -> Call:
    shape, device = arguments.check_tensors(x, offsets), x.get_device()
    addresses, views, memory = tensors.describe({"x": x, "offsets": offsets})
    views = {"x": views["x"], "out": operands.dense_view("out", NAMES[dtype], shape)} | views
    plan = TensorPlan(request, segments.forward(backends.backend(device), views, request), device)
    plan.result = shape, operands.dense_strides(shape, 1), dtype
    return tensors.remembered(question, plan, (x, offsets), memory), addresses


def backward(incoming: Tensor, x: Tensor, offsets: Tensor, mean: bool, form: str) -> Tensor:
    question, given = ("segments backward", mean, form), (x, offsets, incoming)
    call = tensors.recall(question, given)
    if call is None:
        request, device = arguments.request(mean, form, False, 0), x.get_device()
        arguments.check_tensors(*given)
    gradient = torch.empty_like(x)
    if call is None:
        addresses, views, memory = tensors.describe(
            {"x": x, "offsets": offsets, "incoming": incoming}
        )
        views = {"x": views["x"], "out": interfaces.describe_by_strides(gradient, "out")[1]} | views
        compiled = segments.backward(backends.backend(device), views, request)
        call = (
            tensors.remembered(question, TensorPlan(request, compiled, device), given, memory),
            addresses,
        )
    plan, addresses = call
    addresses.insert(OUT, gradient.data_ptr())
    plan.run(addresses)
    return gradient
