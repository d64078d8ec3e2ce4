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
        arguments.check_tensors(*given)
    gradient = torch.empty_like(x)
    plan, addresses = call or _plan_backward(question, given, gradient, mean, form)
    addresses.insert(OUT, gradient.data_ptr())
    plan.run(addresses)
    return gradient


def _plan_backward(
    question: Hashable, given: tuple[Tensor, ...], gradient: Tensor, mean: bool, form: str
) -> Call:
    request, device = arguments.request(mean, form, False, 0), gradient.get_device()
    named = dict(zip(("x", "offsets", "incoming"), given, strict=True))
    addresses, views, memory = tensors.describe(named)
    views = {"x": views["x"], "out": interfaces.describe_by_strides(gradient, "out")[1]} | views
    plan = TensorPlan(request, segments.backward(backends.backend(device), views, request), device)
    return tensors.remembered(question, plan, given, memory), addresses
