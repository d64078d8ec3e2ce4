"""Lets a call that repeats an earlier one skip its checks, which cost more than a small launch.

One native test recognises the tensors and the state of PyTorch's dispatcher. Whatever else a call
depends on is in its key.
"""

from collections.abc import Callable, Hashable
from typing import Any

from torch import Tensor

from . import torch_internals

_MOST_KEYS, _MOST_FOR_A_KEY = 1024, 8
Shortcut = tuple[Callable[..., bool], Any]  # a test of tensors, and what to do if it passes
known: dict[Hashable, list[Shortcut]] = {}


def add(key: Hashable, tensors: tuple[Tensor, ...], action: Any) -> None:
    if len(known) >= _MOST_KEYS:
        known.clear()
    known[key] = extended(known.get(key, []), tensors, action)


def extended(old: list[Shortcut], tensors: tuple[Tensor, ...], action: Any) -> list[Shortcut]:
    return [(torch_internals.recogniser(*tensors), action), *old][:_MOST_FOR_A_KEY]
