"""The interface of a back end, and how the jobs of one call become a `Program` with its scratch.

job --Backend.plan--> launches --Backend.load--> commands --Backend.run--> results
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

from . import jobs
from .jobs import PARTIALS, SCRATCH, SCRATCH_EIGHTHS, Job, Reduction, Segmented, scratch_end
from .layout import (
    ITEMSIZE,
    VECTOR_BYTES,
    Operand,
    Role,
    Shape,
    View,
    accumulator,
    ceil_div,
    dense_strides,
)
from .symbolic import maximum

Fuses = Callable[[Reduction], bool]  # the type of `Backend.fuses`
Roles = dict[Role, View]
# All that a back end needs for one launch but the addresses. It is plain data, in tuples, because
# a trace must be able to build it for other sizes.
Command = tuple[Any, ...]
# For each operand of a launch: the index of its array among a call's addresses, and its offset.
Sources = Sequence[tuple[int, int]]
# *Checkers* share a check of offsets or indices. Each overwrites a status that starts as PENDING.
MAX_CHECKERS = 256
PENDING, VALID, INVALID = range(3)


class Launch(Protocol):
    """One run of one kernel, planned."""

    @property
    def operands(self) -> tuple[Operand, ...]: ...

    @property
    def parts(self) -> int:
        """The number of parts that it splits each sum into."""

    @property
    def partial_bytes(self) -> int:
        """The scratch that it shares with the other launches of its job."""

    def describe(self) -> dict[str, str]: ...


class Backend(Protocol):
    def plan(self, job: Job) -> Sequence[Launch]:
        """The launches of a job: usually one, at most three. This compiles and runs nothing."""

    def fuses(self, job: Reduction | Segmented) -> bool:
        """Whether it can do a job that has two sums, or sums and stores, without making it two."""

    def load(self, launch: Any, sources: Sources) -> Command:
        """Turn a launch into a command, compiling its kernel if need be."""

    def run(self, commands: Sequence[Command], stream: int, addresses: Sequence[int]) -> None:
        """Run the commands in order. A CPU ignores the stream."""

    def start_check(
        self, commands: Sequence[Command], checkers: int, stream: int, addresses: Sequence[int]
    ) -> Callable[[], bool]:
        """Do as `run` does, with the address of the checkers' statuses put before the others.

        The result, called once, waits for the checkers alone, and says whether any found a fault.
        """

    def read(self, address: int, length: int) -> bytes:
        """A copy of the device's memory."""


class Program(NamedTuple):
    """Call `run(commands, stream, addresses)` with each array's address, and then any scratch's."""

    run: Callable[[Any, int, Sequence[int]], None]
    commands: Any
    scratch_bytes: int


def build(backend: Backend, jobs: Sequence[Job], arrays: Iterable[str]) -> Program:
    """Plan and load the jobs. `arrays` names the addresses that a call will supply, in order."""
    positions = {name: k for k, name in enumerate([*arrays, SCRATCH])}
    partials = scratch_bytes = partials_start(jobs)
    commands = []
    for job in jobs:
        for launch in backend.plan(job):
            sources = [
                (-1, partials + offset) if array == PARTIALS else (positions[array], offset)
                for _, array, _, _, offset in launch.operands
            ]
            commands.append(backend.load(launch, sources))
            if launch.partial_bytes:
                scratch_bytes = maximum(scratch_bytes, partials + launch.partial_bytes)
    return Program(backend.run, tuple(commands), scratch_bytes)


def partials_start(jobs: Sequence[Job]) -> int:
    """Where partial sums start in a call's one allocation of scratch: after the temporaries."""
    if len(jobs) <= 1:
        return 0
    return ceil_div(maximum(*map(scratch_end, jobs)), VECTOR_BYTES) * VECTOR_BYTES


class Scratch:
    """Hands out the temporaries that pass between jobs, and keeps them within the memory budget.

    Its views have x's rank, with size 1 and stride 0 along the axes where they are constant.
    """

    def __init__(self, x: View, dtype: str) -> None:
        self.dtype, self.used = accumulator(dtype), 0
        self.budget = jobs.memory_budget(math.prod(x.shape) * ITEMSIZE[x.dtype], SCRATCH_EIGHTHS)

    def bytes_for(self, *shapes: Shape) -> int:
        return sum(map(math.prod, shapes)) * ITEMSIZE[self.dtype]

    def take(self, shape: Shape) -> View:
        dense = dense_strides(shape, ITEMSIZE[self.dtype])
        strides = tuple([stride if shape[d] > 1 else 0 for d, stride in enumerate(dense)])
        start = self.used
        self.used += ceil_div(self.bytes_for(shape), VECTOR_BYTES) * VECTOR_BYTES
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
        """The jobs of `work`, on slices so thin that the temporaries it `needs` fit.

        Jobs run one after another, so each slice reuses the bytes of the one before.
        """
        x, out, shapes = roles[Role.X], roles[Role.OUT], needs(roles)
        if self.bytes_for(*shapes) <= self.budget:
            return work(roles)
        pieces = ceil_div(self.bytes_for(*shapes), self.budget)
        # Prefer an axis of `out`, whose slices need no adding up, and then the outermost one.
        axes = [d for d, size in enumerate(max(shapes, key=math.prod)) if size > 1]
        axis = max(axes, key=lambda d: (out.shape[d] > 1, abs(x.strides[d])))
        length = max(1, x.shape[axis] // pieces)
        starts = range(0, x.shape[axis], length)
        partial = None
        if out.shape[axis] == 1:
            partial = self.take((*out.shape[:axis], len(starts), *out.shape[axis + 1 :]))

        planned, used = [], self.used
        for piece, start in enumerate(starts):
            sliced_roles = {
                role: _sliced(view, axis, start, length) for role, view in roles.items()
            }
            if partial:
                sliced_roles[Role.OUT] = _sliced(partial, axis, piece, 1)
            self.used = used
            planned += self.in_pieces(sliced_roles, needs, work)
        return [*planned, self.add_up(partial, out)] if partial else planned


def constant_axes(view: View) -> list[int]:
    return [d for d, size in enumerate(view.shape) if size == 1]


def _sliced(view: View, axis: int, start: int, length: int) -> View:
    shape, strides = list(view.shape), list(view.strides)
    if shape[axis] == 1:
        return view
    shape[axis], distance = min(length, shape[axis] - start), start * strides[axis]
    strides[axis] *= shape[axis] > 1
    misalignment, offset = (view.misalignment + distance) % VECTOR_BYTES, view.offset + distance
    return View(view.array, view.dtype, tuple(shape), tuple(strides), misalignment, offset)
