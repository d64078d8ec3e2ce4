"""A planned launch as a cubin. Needs the CUDA compiler but no GPU."""

import re

from cuda.bindings import nvjitlink

from ...core import disk_cache
from ...frontend.torch_internals import compiling_for, load_numba_cuda
from ..plan import Launch
from . import toolkit


def cubin(launch: Launch, capability: tuple[int, int]) -> tuple[bytes, bytes]:
    """The kernel's name and machine code. PTX would fail on a driver older than the compiler."""

    def build() -> bytes:
        text = ptx(launch, capability)
        (name,) = re.findall(r"\.entry (\w+)", text)
        return name.encode() + b"\0" + _assemble(text, capability)

    key = launch.variant, capability, toolkit.require()
    name, _, code = disk_cache.fetch(key, build).partition(b"\0")
    return name, code


def ptx(launch: Launch, capability: tuple[int, int]) -> str:
    load_numba_cuda()
    from numba import cuda, typeof, types

    from ..kernels import backward, plain, sweep, tiles

    variant = launch.variant
    with compiling_for(capability):
        if variant.family == "plain":
            real = getattr(types, variant.source)
            kernel, signature = plain.gelu_sum_kernel.py_func, (real[:, :, :], real[:, :])
        else:
            module = {"tiles": tiles, "backward": backward}.get(variant.family, sweep)
            kernel = module.build(variant, capability)
            signature = tuple(typeof(argument) for argument in launch.arguments)
        text, _ = cuda.compile(kernel, signature, device=False, abi="numba", cc=capability)
    return str(text)


def _assemble(text: str, capability: tuple[int, int]) -> bytes:
    linker = nvjitlink.create(1, ["-arch=sm_{}{}".format(*capability)])
    try:
        source = text.encode()
        nvjitlink.add_data(linker, nvjitlink.InputType.PTX, source, len(source), "kernel")
        nvjitlink.complete(linker)
        code = bytearray(nvjitlink.get_linked_cubin_size(linker))
        nvjitlink.get_linked_cubin(linker, code)
        return bytes(code)
    finally:
        nvjitlink.destroy(linker)
