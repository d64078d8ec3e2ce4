"""A job becomes something to call, on either back end. A back end is imported when first used."""

from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple

from ..core import jobs
from ..cpu import plan as cpu_plan
from ..cuda import plan as cuda_plan

if TYPE_CHECKING:
    from ..cuda.runtime.driver import Device

# (x, out, stream[, incoming]) as integers. The CPU back end ignores the stream.
Launcher = Callable[..., None]
Launch = cpu_plan.Launch | cuda_plan.Launch
CPU = -1  # in place of a GPU's index, as in Tensor.get_device()


class Program(NamedTuple):
    """No pass for an empty result, one as a rule, or two with scratch between them."""

    passes: tuple[Launcher, ...]
    scratch_bytes: int

    def run(self, x: int, out: int, scratch: int, stream: int) -> None:
        if len(self.passes) == 2:
            self.passes[0](x, scratch, stream)
            self.passes[1](scratch, out, stream)
        elif self.passes:
            self.passes[0](x, out, stream)


def plan(job: jobs.Reduction, device: int) -> tuple[Launch, ...]:
    if jobs.count(job.kept) == 0:
        return ()
    if device == CPU:
        return cpu_plan.plan_reduction(job)
    return cuda_plan.plan_reduction(job, gpu(device).multiprocessors)


def scratch_bytes(job: jobs.Reduction, launches: tuple[Launch, ...]) -> int:
    return launches[0].parts * jobs.partial_bytes(job) if len(launches) == 2 else 0


def reduction(job: jobs.Reduction, device: int) -> Program:
    launches = plan(job, device)
    return Program(tuple(_launcher(one, device) for one in launches), scratch_bytes(job, launches))


def gradient(job: jobs.Gradient, device: int) -> Launcher:
    if jobs.count(job.x.axes) == 0:
        return lambda *addresses: None
    return _launcher((cpu_plan if device == CPU else cuda_plan).plan_gradient(job), device)


def gpu(index: int) -> "Device":
    device: Device = cuda_driver().device(index)
    return device


def cuda_driver() -> ModuleType:
    from ..cuda.runtime import toolkit

    toolkit.require()
    from ..cuda.runtime import driver

    return driver


def _launcher(launch: Launch, device: int) -> Launcher:
    if isinstance(launch, cpu_plan.Launch):
        from ..cpu.runtime import launcher as on_cpu

        return on_cpu(launch)
    target = gpu(device)
    from ..cuda.runtime.launch import launcher as on_gpu

    return on_gpu(launch, target)
