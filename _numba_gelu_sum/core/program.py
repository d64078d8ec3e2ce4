"""What a back end offers, and how its launches become one function to call."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

from .jobs import PARTIALS, SCRATCH, Job, Reduction, Segmented, scratch_end
from .operands import PACKET, Operand, ceil_div

# Takes a stream, which a CPU ignores, and addresses.
Launcher = Callable[[int, Sequence[int]], None]
# For each operand of a launch: which of those addresses it lies at, and how far from it.
Sources = Sequence[tuple[int, int]]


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
        """Whether it takes this job, which both sums and stores, rather than two."""

    def load(self, launch: Any, sources: Sources) -> Launcher:
        """This may have to compile."""

    def sets_alarm(self, run: Callable[[int], None], stream: int) -> bool:
        """Whether the kernels that run(address) launches write to the int32 there. This waits."""

    def read(self, address: int, length: int) -> bytes:
        """A copy of the device's memory."""


class Program(NamedTuple):
    run: Launcher  # takes the address of each array and then, if it needs any, of the scratch
    scratch_bytes: int


def build(backend: Backend, jobs: Sequence[Job], arrays: Iterable[str]) -> Program:
    """`arrays` names the addresses that a call will supply, in their order."""
    positions = {name: k for k, name in enumerate([*arrays, SCRATCH])}
    partials = scratch_bytes = partials_start(jobs)
    launchers = []
    for job in jobs:
        for launch in backend.plan(job):
            sources = [
                (-1, partials + offset) if array == PARTIALS else (positions[array], offset)
                for _, array, _, _, offset in launch.operands
            ]
            launchers.append(backend.load(launch, sources))
            if launch.partial_bytes:
                scratch_bytes = max(scratch_bytes, partials + launch.partial_bytes)

    def in_turn(stream: int, addresses: Sequence[int]) -> None:
        for launcher in launchers:
            launcher(stream, addresses)

    return Program(launchers[0] if len(launchers) == 1 else in_turn, scratch_bytes)


def partials_start(jobs: Sequence[Job]) -> int:
    """In a call's one allocation of scratch, partial sums lie after the temporaries."""
    return ceil_div(max(map(scratch_end, jobs)), PACKET) * PACKET if len(jobs) > 1 else 0
