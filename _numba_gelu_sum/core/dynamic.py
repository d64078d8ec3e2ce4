"""Plans for sizes that change from call to call.

A plan is a pure function of its arrays' layouts. The planners take about 100 microseconds for one,
so `DynamicPlanner` traces them with `symbolic` sizes, and then runs the traces in their place.
"""

import functools
import math
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

from .symbolic import Trace, as_size, specialised, value_of

Plan = TypeVar("Plan")
REMEMBERED = 32  # plans, for the sizes that were used last
MOST_TRACES = 32
_MISSES_TO_TRACE = 2  # a trace costs as much as a dozen plans, which one rare size does not repay
_EXAMPLES = 16  # from which to guess the sizes that stay the same, or equal to each other
_LARGEST_ITEM = 8  # bytes


class _Attempt:
    """A trace to try, and for each of its guards the attempt to make if that one fails."""

    __slots__ = ("misses", "on_failure", "traced")

    def __init__(self) -> None:
        self.traced: Callable[..., Any] | None = None
        self.on_failure: defaultdict[int, _Attempt] = defaultdict(_Attempt)
        self.misses: float = 0


class DynamicPlanner(Generic[Plan]):
    """plan(shape, strides, phase, shape, strides, phase, ...), for arrays of fixed ranks.

    Each trace checks all of its own guards, so which one answers can change only the time taken.
    That is also why threads need no lock here.
    """

    def __init__(self, planner: Callable[..., Plan]) -> None:
        self.plan = functools.lru_cache(REMEMBERED)(self._for_new_sizes)
        self.traces = 0
        self._planner, self._first = planner, _Attempt()
        self._examples: deque[tuple[Any, ...]] = deque(maxlen=_EXAMPLES)

    def _for_new_sizes(self, *layouts: Any) -> Plan:
        attempt = self._first
        while attempt.traced:
            found = attempt.traced(*layouts)
            if type(found) is not int:
                return found
            attempt = attempt.on_failure[found]

        plan = self._planner(*layouts)  # it raises any error, and compiles any kernel
        self._examples.append(layouts)
        attempt.misses += 1
        if attempt.misses >= _MISSES_TO_TRACE and self.traces < MOST_TRACES:
            self.traces += 1
            attempt.traced = self._trace(layouts, attempt)
        return plan

    def _trace(self, layouts: tuple[Any, ...], attempt: _Attempt) -> Callable[..., Any]:
        trace = Trace()
        result: Plan | int
        try:
            result = self._planner(*_as_symbols(trace, layouts, [*self._examples]))
        except Exception:  # `Untraceable`, which NumPy or ctypes may have turned into another
            result = len(trace.guards)  # as if one more guard failed, which leads to no trace
            attempt.on_failure[len(trace.guards)].misses = -math.inf
        return trace.compile(result)


def _as_symbols(trace: Trace, layouts: Sequence[Any], examples: Sequence[Any]) -> list[Any]:
    """The layouts in as few symbols as seem likely to do. A guard checks each guess."""
    given = [*map(trace.parameter, layouts)]
    symbolic: list[Any] = []
    by_history: dict[tuple[int, ...], Any] = {}

    def guessed(number: Any, position: int, axis: int) -> Any:
        history = *[one[position][axis] for one in examples], value_of(number)
        if len(set(history)) == 1:
            return specialised(number)
        earlier = by_history.setdefault(history, number)
        return earlier if earlier == number else number

    for k in range(0, len(given), 3):
        sizes, strides, phase = given[k : k + 3]
        shape = [guessed(size, k, d) for d, size in enumerate(sizes)]
        shape = [size if getattr(size, "product", None) else as_size(size) for size in shape]
        dense = None  # the stride that would follow the axes so far with no gap
        for d in sorted(range(len(strides)), key=lambda d: abs(value_of(strides[d]))):
            if value_of(strides[d]) == value_of(dense) and strides[d] == dense:
                strides[d] = dense
            elif value_of(shape[d]) > 1:  # a stride that is never taken needs no guard
                is_small = abs(value_of(strides[d])) <= _LARGEST_ITEM
                strides[d] = specialised(strides[d]) if is_small else guessed(strides[d], k + 1, d)
            if value_of(shape[d]) > 1:
                dense = strides[d] * shape[d]
        symbolic += (*shape,), (*strides,), specialised(phase)
    return symbolic
