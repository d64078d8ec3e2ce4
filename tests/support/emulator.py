"""Runs the tuned GPU kernels' own Python source on CPU tensors, a greenlet for each thread.

Numba's simulator cannot run intrinsics, so this stands in for `cuda` and for its `intrinsics`.
Every access is checked for alignment and bounds, and every 32-bit cast for overflow.
"""

import contextlib
import contextvars
import ctypes
import functools
import math
import struct
from collections import deque, namedtuple
from types import SimpleNamespace
from unittest import mock

import numba
import numpy as np
import pytest
import torch
from cases import cuda_fuses, options_for, tuned, tuning, views_of

# A test that imports this module is skipped without these.
pytest.importorskip("numba_cuda", reason="needs numba-cuda")
pytest.importorskip("greenlet", reason="needs greenlet")
from greenlet import getcurrent, greenlet

from _numba_gelu_sum.core import program
from _numba_gelu_sum.core.layout import ITEMSIZE, extent, result_shape
from _numba_gelu_sum.cuda import common, launches, planner, segment_kernels, segment_rows
from _numba_gelu_sum.cuda.common import blocks, operands
from _numba_gelu_sum.cuda.runtime import compiler
from _numba_gelu_sum.frontend import backends, dispatch
from _numba_gelu_sum.frontend import tensors as direct
from _numba_gelu_sum.numerics.arithmetic import WORD, Arithmetic
from _numba_gelu_sum.ops import indices, segments
from _numba_gelu_sum.ops import reduce as reduce_op

_Xy = namedtuple("_Xy", ["x", "y"])
_regions = []
loads = []  # the address of each load that the last pass made from global memory


class _Compiled(Arithmetic):
    def jit(self, function):
        return numba.njit(function)


@functools.cache
def _scalar(dtype, name, *options):
    function = getattr(_Compiled(dtype), name)(*options)
    if name == "decoder":
        real = _Compiled(dtype).real
        return lambda word: real(function(int(word)))
    return function


class _Arithmetic(Arithmetic):
    def __init__(self, dtype, capability):
        super().__init__(dtype)

    def jit(self, function):
        return function

    def polynomial(self, lowest_first):
        def horner(t):
            t, value = float(t), 0.0
            for coefficient in reversed(lowest_first):
                value = value * t + coefficient
            return self.real(value)

        return horner

    def multiply_add(self):
        return lambda a, b, c: a * b + c

    def select(self):
        return lambda condition, a, b: a if condition else b

    def exp2(self):
        tiny = np.finfo(self.real).minexp
        return lambda p: self.real(0) if p < tiny else np.exp2(p)

    def decoder(self, dtype):
        return _scalar(self.dtype, "decoder", dtype)

    def encoder(self, dtype):
        return _scalar(self.dtype, "encoder", dtype)

    def pair_encoder(self, dtype):
        encode = self.encoder(dtype)
        return lambda low, high: ctypes.c_int32(encode(low) | encode(high) << 16).value


def _integer(bits):
    limit = 1 << bits - 1

    def cast(value):
        assert -limit <= value < limit
        return int(value)

    cast.dtype = np.dtype(np.int64)  # for an array of them
    return cast


def _locate(index, axes):
    bits, offsets = getcurrent().block.bits, [0] * (len(axes[0]) - 3)
    for a, (size, magic, shift, *strides) in enumerate(axes):
        position = index
        if a < len(axes) - 1:
            index = 2 * index * (magic % (1 << bits)) >> bits >> shift
            position -= index * size
        offsets = [o + position * s for o, s in zip(offsets, strides, strict=True)]
    return offsets


def _global(address, length):
    address = int(address)
    assert address % length == 0, "misaligned access"
    assert any(low <= address <= high - length for low, high in _regions), "out of bounds"
    return np.frombuffer((ctypes.c_char * length).from_address(address), np.uint8)


def _shared(address, length):
    shared = getcurrent().block.shared
    assert address % length == 0 and 0 <= address <= len(shared) - length
    return shared[address : address + length]


def _loader(dtype, width, shared=False, cached=False, streamed=False):
    length = width * ITEMSIZE[dtype]

    def load(address, words, at):
        loaded = (_shared if shared else _global)(address, length)
        loaded = loaded.view({1: np.uint8, 2: np.uint16}.get(length, np.int32))
        assert at + len(loaded) <= len(words)
        words[at : at + len(loaded)] = loaded.tolist()
        if not shared:
            loads.append(int(address))

    return load


def _storer(dtype, width, streamed=False):
    length = width * ITEMSIZE[dtype]
    register = {1: np.int8, 2: np.int16}.get(length, np.int64 if dtype == "float64" else np.int32)

    def store(address, words, at):
        target = _global(address, length).view(register)
        target[:] = words[at : at + len(target)].astype(register)

    return store


def _add_to_shared(address, count):
    _shared(address, 4).view(np.int32)[0] += count


def _shared_access(dtype):
    word_type = WORD.get(dtype, dtype)

    def element(address):
        return _shared(address, ITEMSIZE[dtype]).view(word_type)

    def write(address, word):
        element(address)[0] = np.int64(word).astype(word_type)

    return lambda address: element(address)[0].item(), write


def _copy(shared, address):
    _shared(shared, 16)[:] = _global(address, 16)


def _registers(length, dtype):
    """Numba widens an integer before it shifts one, and NumPy does not."""
    return np.full(length, -77, np.int64 if dtype is np.int32 else dtype)


_INTRINSICS = SimpleNamespace(
    arithmetic=functools.cache(_Arithmetic),
    integer=_integer,
    registers=_registers,
    locate=_locate,
    advance=lambda address, steps, stride: address + int(steps) * stride,
    join_halves=lambda a, b: ctypes.c_int32(a >> 16 & 0xFFFF | b << 16).value,
    loader=_loader,
    storer=_storer,
    shared_memory=lambda: lambda: 0,
    shared_access=_shared_access,
    add_to_shared=_add_to_shared,
    vector_copier=lambda arithmetic: (_copy, lambda: None),
    switch=lambda *cases: lambda i, arguments: cases[i](*arguments),
    unrolled=lambda times, body: lambda arguments: [body(i, *arguments) for i in range(times)],
)


class _Cuda:
    def __getattr__(self, name):
        return getattr(getcurrent(), name)


def _unpacked(launch):
    """The arguments, read back from the bytes that a GPU would get."""
    dtypes = launches.parameter_types(launch)
    layout = launches.Parameters(launch)
    packed = struct.pack(layout.codes, *layout.values(launch))
    values = iter(struct.unpack_from(launches._codes(dtypes), packed))

    def take(dtype):
        if isinstance(dtype, tuple):
            return tuple(map(take, dtype))
        return np.dtype(dtype).type(next(values)) if "float" in dtype else next(values)

    return launch.arguments._make(take(dtypes)[1])


@contextlib.contextmanager
def _standing_in():
    """Some modules import these two at their top, and the builders of others as they run."""
    stand_ins = {"cuda": _Cuda(), "intrinsics": _INTRINSICS}
    with contextlib.ExitStack() as patches:
        for module in (blocks, operands, segment_kernels, segment_rows):
            patches.enter_context(mock.patch.multiple(module, create=True, **stand_ins))
        patches.enter_context(mock.patch.object(common, "intrinsics", _INTRINSICS))
        patches.enter_context(mock.patch.object(numba, "cuda", stand_ins["cuda"]))
        yield


class _Block:
    """Runs one block's threads in turn. Each runs until it ends, or must wait for others."""

    def __init__(self, launch, index):
        self.dim, self.index, self.size = _Xy(*launch.block), index, math.prod(launch.block)
        self.shared = np.full(launch.shared_bytes, 0xFF, np.uint8)
        self.bits = launch.variant.index_bits
        self._meetings, self._ready = {}, deque()

    def run(self, kernel, backwards):
        """A missing barrier shows in one order of the threads or in the other."""
        threads = [_Thread(self, number, kernel) for number in range(self.size)]
        self._ready.extend(reversed(threads) if backwards else threads)
        while self._ready:
            self._ready.popleft().switch()
        assert not self._meetings, "not every thread reached a barrier"

    def meet(self, name, count, value=None):
        """Wait until `count` threads have come. Returns the value that each brought."""
        values = self._meetings.setdefault(name, {})
        values[thread := getcurrent()] = value
        if len(values) == count:
            self._ready.extend(self._meetings.pop(name))
        thread.parent.switch()
        return values


class _Thread(greenlet):
    """It has the names of `numba.cuda` that the kernels use."""

    popc, threadfence_system = staticmethod(int.bit_count), staticmethod(lambda: None)

    def __init__(self, block, number, kernel):
        super().__init__(kernel)
        self.gr_context = contextvars.copy_context()  # NumPy keeps its `errstate` there.
        self.block, self.blockDim, self.blockIdx = block, block.dim, block.index
        self.threadIdx = _Xy(number % block.dim.x, number // block.dim.x)
        self.warp, self.laneid = divmod(number, 32)

    def syncthreads(self):
        self.block.meet("block", self.block.size)

    def syncthreads_count(self, vote):
        return sum(self.block.meet("block", self.block.size, bool(vote)).values())

    def syncwarp(self, mask, value=None):
        assert mask >> self.laneid & 1
        values = self.block.meet((self.warp, mask), int(mask).bit_count(), value)
        return {thread.laneid: one for thread, one in values.items()}

    def shfl_xor_sync(self, mask, value, distance):
        return self.syncwarp(mask, value)[self.laneid ^ distance]

    def ballot_sync(self, mask, vote):
        return sum(bool(one) << lane for lane, one in self.syncwarp(mask, vote).items())

    def match_any_sync(self, mask, value):
        return sum((one == value) << lane for lane, one in self.syncwarp(mask, value).items())

    def lanemask_lt(self):
        return (1 << self.laneid) - 1


def _run(launch, addresses):
    given = {one.role: at for one, at in zip(launch.operands, addresses, strict=True)}
    values = tuple(given.get(one.role, 0) for one in launch.variant.accesses), _unpacked(launch)
    with _standing_in(), np.errstate(all="ignore"):
        kernel = functools.partial(compiler.build_kernel(launch.variant, (9, 0)), *values)
        for x, y in np.ndindex(launch.grid):
            _Block(launch, _Xy(x, y)).run(kernel, backwards=(x + y) % 2)


class _Backend:
    def __init__(self):
        self.launches, self.tuning = [], tuning(4)

    def plan(self, job):
        return planner.plan(job, tuning(4)._replace(plain_terms=-1))  # the simulator tests that one

    fuses = staticmethod(cuda_fuses)

    def load(self, launch, sources):
        self.launches.append(launch)
        return launch, sources

    def run(self, commands, stream, addresses):
        for launch, sources in commands:
            _run(launch, [addresses[k] + offset for k, offset in sources])

    def start_check(self, commands, checkers, stream, addresses):
        statuses = (ctypes.c_char * checkers)()
        _regions.append((ctypes.addressof(statuses), ctypes.addressof(statuses) + checkers))
        self.run(commands, stream, [ctypes.addressof(statuses), *addresses])
        assert program.PENDING not in statuses.raw
        return lambda: program.INVALID in statuses.raw

    def read(self, address, length):
        return ctypes.string_at(address, length)


@contextlib.contextmanager
def in_place_of_the_cpu():
    """Have calls on CPU tensors run the GPU's kernels."""
    find_plan, allocate = direct.find_plan, direct.allocate_on_cpu

    def find_plan_with_bounds(cache_key, tensors, *found):
        _regions.clear()
        return find_plan(cache_key, [*map(_register, tensors)], *found)

    with (
        mock.patch.object(backends, "backend", lambda device: _Backend()),
        mock.patch.object(direct, "find_plan", find_plan_with_bounds),
        mock.patch.object(dispatch, "find_plan", find_plan_with_bounds),
        mock.patch.object(
            direct, "allocate_on_cpu", lambda *how: _register(allocate(*how).fill_(99))
        ),
        tuned(),  # which forgets all plans, before and after
    ):
        yield


@contextlib.contextmanager
def grouping_in_place_of_pytorch():
    """Have the GPU's kernel check and sort indices on the CPU. Gives the list of its launches."""
    run, backend = indices._run, _Backend()

    def run_with_bounds(ready, ends, limits):
        return run(ready, {name: _register(one) for name, one in ends.items()}, limits)

    with (
        mock.patch.object(backends, "gpu", lambda device: backend),
        mock.patch.multiple(
            indices,
            is_on_nvidia_gpu=lambda index: True,
            current_device=lambda: backends.CPU,
            current_stream=lambda device: 0,
            allocate_on_gpu=lambda *how: _register(direct.allocate_on_cpu(*how).fill_(-99)),
            _run=run_with_bounds,
        ),
        tuned(),
    ):
        yield backend.launches


def _register(tensor):
    _regions.append((tensor.data_ptr(), tensor.data_ptr() + extent(views_of(x=tensor)["x"])[1]))
    return tensor


def _emulate(jobs_of, request, **tensors):
    def build(backend, views, request):
        return program.build(backend, jobs_of(views, request, fuses=cuda_fuses), views)

    return _emulate_program(build, request, **tensors)


def _emulate_program(build, request, **tensors):
    tensors = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    backend, views = _Backend(), views_of(**tensors)
    loads.clear()
    compiled = build(backend, views, request)
    scratch = torch.full((compiled.scratch_bytes,), 0xFF, dtype=torch.uint8)
    addresses = [tensor.data_ptr() for tensor in (*tensors.values(), scratch)]
    lengths = [*(extent(view)[1] for view in views.values()), len(scratch)]
    _regions[:] = [
        (start, start + length) for start, length in zip(addresses, lengths, strict=True)
    ]
    compiled.run(compiled.commands, 0, addresses if compiled.scratch_bytes else addresses[:-1])
    return backend.launches


def reduce(x, dim, mean=False, form="none", out=None, empty=torch.nan, **others):
    """The result, and the launches that made it."""
    request = options_for(x.dim(), dim, mean, form, empty)
    if out is None:
        out = x.new_full(result_shape(x.shape, request.dim, False), torch.nan)
    return out, _emulate(reduce_op.forward_jobs, request, x=x, out=out, **others)


def gradient(grad_output, x, dim, mean=False, form="none", of="x", **others):
    out = torch.full_like(others.get(of, x), torch.nan)
    request = options_for(x.dim(), dim, mean, form)
    jobs_of = functools.partial(reduce_op.backward_jobs, wrt=of)
    return out, _emulate(jobs_of, request, x=x, out=out, grad_output=grad_output, **others)


def gradient_pair(grad_output, x, dim, mean, of, **others):
    """The gradient of an operand, x's, and the launches that made both."""
    out, of_x = (torch.full_like(tensor, torch.nan) for tensor in (others[of], x))
    request = options_for(x.dim(), dim, mean, "none")
    jobs_of = functools.partial(reduce_op.backward_jobs, wrt=of)
    tensors = {"x": x, "out": out, "grad_output": grad_output, **others, "stored": of_x}
    return out, of_x, _emulate(jobs_of, request, **tensors)


def segment_reduce(x, offsets, mean=False, check=True, empty=0.0, dtype=None):
    out = x.new_full((len(offsets) - 1, *x.shape[1:]), -77, dtype=dtype)
    request = segments.SegmentOptions(mean, "none", check, empty)
    return out, _emulate_program(segments.forward_program, request, x=x, out=out, offsets=offsets)


def segment_gradient(grad_output, x, offsets, mean=False):
    out, request = torch.full_like(x, torch.nan), segments.SegmentOptions(mean, "none")
    build = functools.partial(segments.backward_program, wrt=["x"])
    _emulate_program(build, request, x=x, out=out, offsets=offsets, grad_output=grad_output)
    return out
