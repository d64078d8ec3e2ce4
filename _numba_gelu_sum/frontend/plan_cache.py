"""The one cache of plans, for every kind of array and both passes. Compiled kernels outlive it.

It takes no lock: each step is atomic, and a race can only make a plan be forgotten early.
"""

from collections import deque
from collections.abc import Hashable
from typing import Any

MOST_PLANS = 8192  # at under 3 KB each
_MOST_FOR_A_KEY = 32  # a call tries them in turn


class Plan:
    __slots__ = ("used",)
    used: bool  # a call that finds the plan sets this


plans: dict[Hashable, tuple[Any, ...]] = {}  # under each key, the newest first
_oldest_first: deque[tuple[Hashable, Plan]] = deque()


def add(key: Hashable, plan: Plan) -> None:
    """Once full, each new plan replaces the oldest that has not been used since its last turn."""
    while len(_oldest_first) >= MOST_PLANS:
        old_key, old = _oldest_first.popleft()
        if old.used:
            old.used = False
            _oldest_first.append((old_key, old))
        elif others := tuple([one for one in plans.pop(old_key, ()) if one is not old]):
            plans[old_key] = others
    plan.used = False
    plans[key] = (plan, *plans.get(key, ()))[:_MOST_FOR_A_KEY]
    _oldest_first.append((key, plan))


def clear() -> None:
    plans.clear()
    _oldest_first.clear()
