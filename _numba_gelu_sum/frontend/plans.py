"""The one cache of plans, for every kind of array and both passes. Compiled kernels outlive it.

It takes no lock: each step is atomic, and a race can only make a plan be forgotten early.
"""

import functools
from collections import deque
from collections.abc import Hashable, Mapping
from typing import Any

from ..core.operands import View
from . import backends
from .operation import Call
from .overlap import Overlap

MOST_PLANS = 8192  # at under 3 KB each
_MOST_LATEST = 8  # for a hint. A call tries them in turn.


@functools.lru_cache(256, typed=True)
def shared(value: Any) -> Any:
    """One copy of equal values, for the thousands of plans that differ only in their sizes."""
    return value


class Plan:
    """What every call with some layout does. `launch` takes the address of each of the views."""

    __slots__ = ("call", "device", "hint", "launch", "names", "overlap", "scratch_bytes", "used")

    def __init__(
        self, call: Call, given: Mapping[str, View], results: Mapping[str, View], device: int
    ) -> None:
        self.call, self.names, self.device = shared(call), shared((*given,)), device
        self.overlap = Overlap([*given.values()]) if "out" in given else None
        program = call.operation.program(backends.backend(device), {**given, **results}, call)
        self.launch, self.scratch_bytes = program
        self.hint: Hashable = None  # its key in `latest`
        self.used = False  # a call that finds the plan sets this


by_layout: dict[Hashable, tuple[Any, ...]] = {}
latest: dict[Hashable, tuple[Any, ...]] = {}  # a few of them, under keys that are quicker to make
_oldest_first: deque[tuple[Hashable, Plan]] = deque()


def add(key: Hashable, plan: Plan) -> None:
    """Once full, each new plan replaces the oldest that has not been used since its last turn."""
    while len(_oldest_first) >= MOST_PLANS:
        old_key, old = _oldest_first.popleft()
        if old.used:
            old.used = False
            _oldest_first.append((old_key, old))
            continue
        latest.pop(old.hint, None)
        if others := tuple([one for one in by_layout.pop(old_key, ()) if one is not old]):
            by_layout[old_key] = others
    by_layout[key] = (plan, *by_layout.get(key, ()))
    _oldest_first.append((key, plan))


def note_latest(hint: Hashable, plan: Plan) -> None:
    plan.hint = hint
    latest[hint] = plan, *latest.get(hint, ())[: _MOST_LATEST - 1]


def clear() -> None:
    for container in (by_layout, latest, _oldest_first):
        container.clear()
