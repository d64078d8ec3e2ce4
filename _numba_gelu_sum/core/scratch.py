"""Temporary arrays between the jobs of a pass, and how they are kept within the memory budget.

Every view here has x's rank, with size 1 and stride 0 along the axes where it is constant.
"""

import math
from collections.abc import Callable

from . import jobs
from .jobs import SCRATCH, SCRATCH_SHARE, Job, Reduction
from .operands import ITEMSIZE, PACKET, Role, View, accumulator, ceil_div, dense_strides

Roles = dict[Role, View]
Shape = tuple[int, ...]


class Scratch:
    """Hands out temporaries. Jobs run one after another, so later pieces reuse the same bytes."""

    def __init__(self, x: View, dtype: str) -> None:
        self.dtype, self.used = accumulator(dtype), 0
        self.room = jobs.memory_budget(math.prod(x.shape) * ITEMSIZE[x.dtype], SCRATCH_SHARE)

    def bytes_for(self, *shapes: Shape) -> int:
        return sum(map(math.prod, shapes)) * ITEMSIZE[self.dtype]

    def take(self, shape: Shape) -> View:
        dense = dense_strides(shape, ITEMSIZE[self.dtype])
        strides = tuple([stride if shape[d] > 1 else 0 for d, stride in enumerate(dense)])
        start = self.used
        self.used += ceil_div(self.bytes_for(shape), PACKET) * PACKET
        return View(SCRATCH, self.dtype, shape, strides, 0, start)

    def add_up(self, partial: View, out: View, divisor: int = 1) -> Reduction:
        """Sum `partial` along the axes where `out` is constant."""
        roles = {Role.X: partial, Role.OUT: out}
        return jobs.reduction(roles, jobs.bare_sum(self.dtype), constant_axes(out), divisor)

    def in_pieces(
        self,
        roles: Roles,
        needs: Callable[[Roles], list[Shape]],
        work: Callable[[Roles], list[Job]],
    ) -> list[Job]:
        """The jobs of `work`, on slices so thin that the temporaries it `needs` fit."""
        x, out, shapes = roles[Role.X], roles[Role.OUT], needs(roles)
        if self.bytes_for(*shapes) <= self.room:
            return work(roles)
        pieces = ceil_div(self.bytes_for(*shapes), self.room)
        # Best is an axis of `out`, whose slices need no adding up, and then the outermost.
        axes = [d for d, size in enumerate(max(shapes, key=math.prod)) if size > 1]
        axis = max(axes, key=lambda d: (out.shape[d] > 1, abs(x.strides[d])))
        length = max(1, x.shape[axis] // pieces)
        starts = range(0, x.shape[axis], length)
        partial = None
        if out.shape[axis] == 1:
            partial = self.take((*out.shape[:axis], len(starts), *out.shape[axis + 1 :]))

        planned, used = [], self.used
        for piece, start in enumerate(starts):
            part = {role: _sliced(view, axis, start, length) for role, view in roles.items()}
            if partial:
                part[Role.OUT] = _sliced(partial, axis, piece, 1)
            self.used = used
            planned += self.in_pieces(part, needs, work)
        return [*planned, self.add_up(partial, out)] if partial else planned


def constant_axes(view: View) -> list[int]:
    return [d for d, size in enumerate(view.shape) if size == 1]


def _sliced(view: View, axis: int, start: int, length: int) -> View:
    shape, strides = list(view.shape), list(view.strides)
    if shape[axis] == 1:
        return view
    shape[axis], distance = min(length, shape[axis] - start), start * strides[axis]
    strides[axis] *= shape[axis] > 1
    phase, offset = (view.phase + distance) % PACKET, view.offset + distance
    return View(view.array, view.dtype, tuple(shape), tuple(strides), phase, offset)
