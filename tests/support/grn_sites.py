"""Compares a fused model with its plain twin."""

import copy
from unittest import mock

import torch

from _numba_gelu_sum.ops.fuse import modules
from numba_gelu_sum import fuse_grn


def pair(plain, names=("",)):
    fused = copy.deepcopy(plain)
    assert fuse_grn(fused) == [*names]
    return fused, plain


def fused_calls():
    return mock.patch.object(modules, "gelu_grn", wraps=modules.gelu_grn)


def step(model, x):
    y = model(x := x.detach().requires_grad_())
    y = getattr(y, "last_hidden_state", y)
    trained = [x, *(one for one in model.parameters() if one.requires_grad)]
    return y, *torch.autograd.grad(y.sin().sum(), trained, materialize_grads=True)


def assert_same_step(fused, plain, x, **tolerances):
    torch.testing.assert_close(step(fused, x), step(plain, x), **tolerances)
