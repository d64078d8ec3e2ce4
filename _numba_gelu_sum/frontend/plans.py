"""Plans for every kind of array and both passes, kept by the class of their call.

A *class* is all of a call but its arrays' sizes, strides and addresses: the options, dtypes, ranks
and device. It is checked once. Its `DynamicPlanner` then gives the plan for each layout.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from ..core.operands import View
from . import backends, overlap
from .operation import Call

MOST_KEYS, _MOST_FOR_A_KEY = 512, 32


class Plan(NamedTuple):
    """What every call with some layout does. It holds no address, since streams share it."""

    run: Callable[[Any, int, Sequence[int]], None]  # these three are a `Program`
    commands: Any
    scratch_bytes: int
    results: Any  # what the caller needs to allocate them
    extents: Any  # and to check that its arrays have memory
    overlap: overlap.Overlap | None  # for a call that has an `out`


def make(
    call: Call,
    given: Mapping[str, View],
    results: Mapping[str, View],
    device: int,
    to_allocate: Any,
    extents: Any = (),
) -> Plan:
    """Its program takes the address of each of the views."""
    apart = overlap.of([*given.values()]) if "out" in given else None
    program = call.operation.program(backends.backend(device), {**given, **results}, call)
    return Plan(*program, to_allocate, extents, apart)


# There is no lock: each step is atomic, and a race can only make a class be forgotten early.
classes: dict[Hashable, tuple[Any, ...]] = {}


def add(key: Hashable, first: Any) -> None:
    """Few programs fill this, but an option such as `empty` could take a new value in each call."""
    if len(classes) >= MOST_KEYS and key not in classes:
        for oldest in [*classes][: MOST_KEYS // 8]:
            classes.pop(oldest, None)
    others = [one for one in classes.get(key, ()) if one is not first]
    classes[key] = first, *others[: _MOST_FOR_A_KEY - 1]


clear = classes.clear
