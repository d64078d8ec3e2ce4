"""Keeps plans by call class, and gets those for new sizes quickly, from traces.

A *call class* is all of a call but its arrays' sizes, strides and addresses: the options, dtypes,
ranks and device. It is checked once. Its `DynamicPlanner` then gives the plan for each layout.

A plan is a pure function of its arrays' layouts. The planners take about 100 microseconds for one,
so `DynamicPlanner` traces them with `symbolic` sizes, and then runs the traces in their place.
"""

import functools
import math
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from ..core.layout import View
from ..core.symbolic import Trace, as_size, specialised, value_of
from . import backends
from .checks import Overlap, overlap_check
from .operation import Call

Result = TypeVar("Result")
MAX_KEYS, _MAX_CLASSES_PER_KEY = 512, 32
_RECENT_PLANS = 32  # the layouts of one call class whose plans are remembered
MAX_TRACES = 32  # the traces of one call class
_MISSES_TO_TRACE = 2  # A trace costs as much as a dozen plans, which one rare size does not repay.
_MAX_EXAMPLES = 16  # the layouts from which to guess which sizes are constant, or equal
_MAX_ITEMSIZE = 8


class Plan(NamedTuple):
    """What every call with some layout does. It holds no address, since streams share it."""

    run: Callable[[Any, int, Sequence[int]], None]  # The first three fields are a `Program`.
    commands: Any
    scratch_bytes: int
    results: Any  # what the caller needs to allocate the results
    extents: Any  # (index, itemsize, bytes spanned) for each tensor whose storage must be checked
    overlap: Overlap | None  # the check of `out`, if the call has one


def make_plan(
    call: Call,
    given: Mapping[str, View],
    results: Mapping[str, View],
    device: int,
    to_allocate: Any,
    extents: Any = (),
) -> Plan:
    """Plan a checked call. Run it with the addresses of `given`, and then those of `results`."""
    overlap = overlap_check([*given.values()]) if "out" in given else None
    program = call.operation.program(backends.backend(device), {**given, **results}, call)
    return Plan(*program, to_allocate, extents, overlap)


# The call classes under each cache key. There is no lock: each access is atomic, and a race can
# only make a class be forgotten early.
classes: dict[Hashable, tuple[Any, ...]] = {}


def add_class(key: Hashable, call_class: Any) -> None:
    """Put a call class first among those under its key."""
    # Few programs fill the cache, but an option such as `empty` could differ in every call.
    if len(classes) >= MAX_KEYS and key not in classes:
        for oldest in [*classes][: MAX_KEYS // 8]:
            classes.pop(oldest, None)
    others = [other for other in classes.get(key, ()) if other is not call_class]
    classes[key] = call_class, *others[: _MAX_CLASSES_PER_KEY - 1]


clear = classes.clear


class _Attempt:
    """A trace to try, and for each of its guards the attempt to make if that one fails."""

    __slots__ = ("misses", "on_failure", "traced")

    def __init__(self) -> None:
        self.traced: Callable[..., Any] | None = None
        self.on_failure: defaultdict[int, _Attempt] = defaultdict(_Attempt)
        self.misses: float = 0


class DynamicPlanner(Generic[Result]):
    """A quicker `planner`. Its `plan` takes the shape, strides and misalignment of each array.

    The arrays' ranks must not change. Each trace checks all of its own guards, so which one answers
    can change only the time taken. That is also why threads need no lock here.
    """

    def __init__(self, planner: Callable[..., Result]) -> None:
        self.plan = functools.lru_cache(_RECENT_PLANS)(self._for_new_sizes)
        self.traces = 0
        self._planner, self._first = planner, _Attempt()
        self._examples: deque[tuple[Any, ...]] = deque(maxlen=_MAX_EXAMPLES)

    def _for_new_sizes(self, *layouts: Any) -> Result:
        attempt = self._first
        while attempt.traced:
            result = attempt.traced(*layouts)
            if type(result) is not int:
                return result
            attempt = attempt.on_failure[result]  # It is the number of the guard that failed.

        plan = self._planner(*layouts)  # This raises any error, and compiles any kernel.
        self._examples.append(layouts)
        attempt.misses += 1
        if attempt.misses >= _MISSES_TO_TRACE and self.traces < MAX_TRACES:
            self.traces += 1
            attempt.traced = self._trace(layouts, attempt)
        return plan

    def _trace(self, layouts: tuple[Any, ...], attempt: _Attempt) -> Callable[..., Any]:
        trace = Trace()
        result: Result | int
        try:
            result = self._planner(*_as_symbols(trace, layouts, [*self._examples]))
        except Exception:  # NumPy or ctypes may have turned `Untraceable` into another error.
            result = len(trace.guards)  # Act as if one more guard failed, and never trace past it.
            attempt.on_failure[len(trace.guards)].misses = -math.inf
        return trace.compile(result)


def _as_symbols(trace: Trace, layouts: Sequence[Any], examples: Sequence[Any]) -> list[Any]:
    """The layouts in as few symbols as seem likely to do. A guard checks each guess."""
    given = [*map(trace.parameter, layouts)]
    symbolic: list[Any] = []
    by_history: dict[tuple[int, ...], Any] = {}

    def guessed(number: Any, position: int, axis: int) -> Any:
        """A constant if it has never changed, or else any symbol that it has always equalled."""
        history = *[example[position][axis] for example in examples], value_of(number)
        if len(set(history)) == 1:
            return specialised(number)
        earlier = by_history.setdefault(history, number)
        return earlier if earlier == number else number

    for k in range(0, len(given), 3):
        sizes, strides, misalignment = given[k : k + 3]
        shape = [guessed(size, k, d) for d, size in enumerate(sizes)]
        shape = [size if getattr(size, "product", None) else as_size(size) for size in shape]
        dense = None  # the stride that would follow the axes so far with no gap
        for d in sorted(range(len(strides)), key=lambda d: abs(value_of(strides[d]))):
            if value_of(strides[d]) == value_of(dense) and strides[d] == dense:
                strides[d] = dense
            elif value_of(shape[d]) > 1:  # A stride that is never taken needs no guard.
                is_small = abs(value_of(strides[d])) <= _MAX_ITEMSIZE
                strides[d] = specialised(strides[d]) if is_small else guessed(strides[d], k + 1, d)
            if value_of(shape[d]) > 1:
                dense = strides[d] * shape[d]
        symbolic += (*shape,), (*strides,), specialised(misalignment)
    return symbolic
