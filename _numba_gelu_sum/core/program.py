"""What a back end offers, and how the launches of a pass become its program."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

from .jobs import PARTIALS, SCRATCH, Job, Reduction, Segmented, scratch_end
from .operands import PACKET, Operand, ceil_div
from .symbolic import maximum

# All that a back end needs for one launch but the addresses. It is plain data, in tuples, because
# a trace must be able to build it for other sizes.
Command = tuple[Any, ...]
# For each operand of a launch: which of those addresses it lies at, and how far from it.
Sources = Sequence[tuple[int, int]]
# A check is shared among *checkers*. Each writes a verdict, which the host has set to PENDING.
MOST_CHECKERS = 256
PENDING, VALID, INVALID = range(3)


class Launch(Protocol):
    """One run of one kernel, planned."""

    @property
    def operands(self) -> tuple[Operand, ...]: ...

    @property
    def parts(self) -> int:
        """Into how many it splits each sum."""

    @property
    def partial_bytes(self) -> int:
        """The scratch that it shares with the other launches of its job."""

    def describe(self) -> dict[str, str]: ...


class Backend(Protocol):
    def plan(self, job: Job) -> Sequence[Launch]:
        """Mostly one launch, and up to three. Pure: it compiles and runs nothing."""

    def fuses(self, job: Reduction | Segmented) -> bool:
        """Whether it takes this job, which has two sums or also stores, rather than two."""

    def load(self, launch: Any, sources: Sources) -> Command:
        """This may have to compile."""

    def run(self, commands: Sequence[Command], stream: int, addresses: Sequence[int]) -> None:
        """In turn. A CPU ignores the stream."""

    def start_check(
        self, commands: Sequence[Command], checkers: int, stream: int, addresses: Sequence[int]
    ) -> Callable[[], bool]:
        """`run`, with the verdicts' address before the others.

        The result, called once, waits for the checkers alone, and says whether any found a fault.
        """

    def read(self, address: int, length: int) -> bytes:
        """A copy of the device's memory."""


class Program(NamedTuple):
    """run(commands, stream, addresses) takes each array's, and then any scratch's."""

    run: Callable[[Any, int, Sequence[int]], None]
    commands: Any
    scratch_bytes: int


def build(backend: Backend, jobs: Sequence[Job], arrays: Iterable[str]) -> Program:
    """`arrays` names the addresses that a call will supply, in their order."""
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
    """In a call's one allocation of scratch, partial sums lie after the temporaries."""
    return ceil_div(maximum(*map(scratch_end, jobs)), PACKET) * PACKET if len(jobs) > 1 else 0
