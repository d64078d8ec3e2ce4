"""The family for small jobs and second passes, where the host or the latency sets the time.

It takes its terms, operands, dtypes and axes as data, so a few variants serve nearly all such jobs.
All threads take the same side of each branch on a dtype or a term. They share out slots and steps
as the threads of a strided `sweep` do.
"""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from ..core import jobs
from ..core.jobs import PARTIALS, Axis, Elementwise, Reduction, Term, Terms, X
from ..core.layout import FLOATS, ITEMSIZE, Role, accumulator, ceil_div
from ..core.symbolic import maximum, where
from ..numerics import Function, Registers
from . import grids
from .launches import Access, Axes, Index, Int32, Int64, Launch, Real, Variant, index_bits
from .tuning import Tuning

if TYPE_CHECKING:
    from .common.intrinsics import CudaArithmetic


# The kernel knows each dtype by its position in DTYPES, and each role and term by its position in
# a term set. A variant that batches its steps can read only BATCH_DTYPES, which come first.
BATCH_DTYPES = *FLOATS, "bool", "int64"
DTYPES = *BATCH_DTYPES, *[dtype for dtype in ITEMSIZE if dtype not in BATCH_DTYPES]
FIELD_BITS = 4  # the bits that each role has in `Arguments.dtypes` and `Arguments.itemsizes`
_RANK = 4  # The kept and the reduced axes are each padded to a multiple of this many.


# ---- The plan ----


class TermSet(NamedTuple):
    """The terms that one variant can compute. One set of all would compile and run slower."""

    terms: tuple[Term, ...]
    read: tuple[Role, ...]  # the operands that a term may read
    unroll: int = 1  # Batches of steps are quicker, but allow only one term and one reduced axis.

    @property
    def roles(self) -> tuple[Role, ...]:
        return *self.read, Role.OUT, Role.STORED


_SUMS = TermSet(
    (Term.X_GRAD, Term.WEIGHT_GRAD, Term.GELU, Term.IDENTITY),
    (Role.X, Role.WEIGHT, Role.BIAS, Role.GRAD_OUTPUT, Role.WEIGHT_SUM, Role.MEAN),
)
# These read only a GRN's statistics, which are too small to repay compiling a tuned kernel.
ALWAYS_GENERAL = Term.SCALED, Term.RESPONSE_WEIGHT_GRAD, Term.RESPONSE_X_GRAD
_RESCALING = TermSet(
    (
        *(Term.SQUARE, Term.RESCALED, Term.SCALE_GRAD, Term.X_GRAD_VIA_MEAN, Term.X_GRAD_VIA_NORM),
        *(Term.ROOT, Term.RESPONSE, *ALWAYS_GENERAL),
    ),
    (Role.X, Role.GRAD_OUTPUT, Role.SCALE, Role.SHIFT, Role.NORM),
)
_BARE = TermSet((Term.IDENTITY,), (Role.X, Role.WEIGHT), unroll=8)  # partial sums, or weights
_FORWARD = TermSet((Term.GELU,), (Role.X, Role.WEIGHT, Role.BIAS), unroll=4)
# A variant names its term set by the set's first term.
TERM_SETS: dict[Term | None, TermSet] = {
    term_set.terms[0]: term_set for term_set in (_SUMS, _RESCALING, _BARE, _FORWARD)
}


class Arguments(NamedTuple):
    part_stride: Int64  # bytes between the sums of one part and the next
    second_offset: Int64  # bytes from a partial sum to the sum of its weights
    dtypes: Int64  # a bit field for each role
    itemsizes: Int64  # a bit field for each role, which is 0 if the job lacks that operand
    kept: Axes
    reduced: Axes
    slots: Index
    steps: Index
    part_steps: Index
    slices_log2: Int32
    summed: Int32  # the summed term's position in the term set
    stored: Int32  # the stored term's position in the term set
    sums_weights: Int32  # whether each sum is divided by the sum of its weights
    repeats: Real
    divisor: Real
    alpha: Real
    empty: Real


def plan(job: Reduction | Elementwise, tuning: Tuning) -> tuple[Launch, ...]:
    if job.kind == "elementwise":
        job = _as_sums_of_one_term(job)
    work = grids.workload(job, "strided", tuning)
    term_set = _term_set(job, work, tuning)
    max_steps = tuning.max_small_steps if term_set.unroll > 1 else tuning.max_unbatched_steps
    # A second pass reads the only scratch there is, and so cannot be split again.
    max_parts = 1 if job.operands[X].array == PARTIALS else jobs.max_parts(job)
    grid = grids.small_grid(work, term_set.unroll, max_steps, max_parts, tuning)
    if grid.parts == 1:
        return (_launch(job, term_set, work, grid, tuning),)
    first, second = jobs.split(job, grid.parts)
    first_pass = _launch(first, term_set, work, grid, tuning, jobs.partial_bytes(job))
    return first_pass, *plan(second, tuning)


def _term_set(job: Reduction, work: grids.Workload, tuning: Tuning) -> TermSet:
    term = job.terms.summed
    if len(job.reduced) == 1 and all([operand.dtype in BATCH_DTYPES for operand in job.operands]):
        if term == Term.IDENTITY:
            return _BARE
        # Tiny sums keep to the kernel that their gradients need anyway.
        many = work.slots * work.terms > tuning.unbatched_elements
        if term == Term.GELU and (work.terms > tuning.unbatched_terms) | many:
            return _FORWARD
    return _SUMS if term in _SUMS.terms else _RESCALING


def _as_sums_of_one_term(job: Elementwise) -> Reduction:
    terms, operands = job.terms._replace(summed=job.terms.stored, stored=None), job.operands
    kept, one_step = (jobs.merge(axes, len(operands)) for axes in (job.unmerged, ()))
    return Reduction(operands, terms, kept, one_step, alpha=job.alpha)


def _launch(
    job: Reduction,
    term_set: TermSet,
    work: grids.Workload,
    grid: grids.Grid,
    tuning: Tuning,
    part_stride: int = 0,
) -> Launch:
    summed, stored, approximate, dtype, _ = job.terms
    _, _, block_x, slices, groups, parts, cuts = grid
    terms, roles, real = term_set.terms, term_set.roles, accumulator(dtype)
    dtypes = itemsizes = 0
    # Each role's position in the job. A missing role has -1, which picks an appended stride of 0.
    positions = [-1] * len(roles)
    for k, operand in enumerate(job.operands):
        at = roles.index(operand.role)
        positions[at] = k
        dtypes |= DTYPES.index(operand.dtype) << FIELD_BITS * at
        itemsizes |= ITEMSIZE[operand.dtype] << FIELD_BITS * at
    rank = ceil_div(max(len(job.kept), len(job.reduced)), _RANK) * _RANK

    def for_all_roles(axes: tuple[Axis, ...]) -> tuple[Axis, ...]:
        given = [Axis(n, (*map((*strides, 0).__getitem__, positions),)) for n, strides in axes]
        return *given, *[Axis(1, (0,) * len(roles))] * (rank - len(axes))

    bits = index_bits(maximum(work.slots, work.terms), job.kept + job.reduced, tuning)
    return Launch(
        _variant(term_set, approximate, real, bits, rank),
        job.operands,
        (ceil_div(work.slots, block_x * groups), parts),
        (block_x, slices * groups),
        where(slices > 1, block_x * (slices * groups) * (2 * ITEMSIZE[real]), 0),
        Arguments(
            *(part_stride, job.second_offset, dtypes, itemsizes),
            *(for_all_roles(job.kept), for_all_roles(job.reduced)),
            *(work.slots, work.steps, cuts[1], slices.bit_length() - 1),
            *(terms.index(summed), terms.index(stored or summed), job.terms.sums_weights),
            *(job.repeats, job.divisor, job.alpha, job.empty),
        ),
        parts * part_stride,
    )


@functools.cache
def _variant(term_set: TermSet, approximate: str, real: str, bits: int, rank: int) -> Variant:
    accesses = tuple([Access(role, real) for role in term_set.roles])
    terms = Terms(term_set.terms[0], None, approximate, real)
    return Variant("general", terms, accesses, 1, 1, term_set.unroll, bits, (rank, rank))


# ---- The kernel ----


# A batch is (its first step, slices, the end of the part).
_Batch: TypeAlias = tuple[Index, Index, Index]


def build(variant: Variant, arithmetic: "CudaArithmetic") -> Function:
    from numba import cuda

    from .common import blocks, intrinsics

    real, index, locate = arithmetic.real, intrinsics.integer(variant.index_bits), intrinsics.locate
    int32, carry, registers = intrinsics.integer(32), arithmetic.carry(), intrinsics.registers
    arrays, out_at = len(variant.accesses), variant.position(Role.OUT)
    field_of = _field(arithmetic)
    write_as = intrinsics.switch(*(blocks.writer(dtype, 1, arithmetic) for dtype in FLOATS))
    write_real = blocks.writer(variant.terms.dtype, 1, arithmetic)
    # Either body of the loop adds terms to recent[0], and their weights to recent[1].
    if (unroll := variant.unroll) > 1:
        add_steps = _batch_adder(variant, arithmetic)
    else:
        add_steps = _step_adder(variant, write_as, arithmetic)
    add_slices = blocks.slice_adder(2, arithmetic)

    def gelu_sum_general(addresses: Any, plan: Arguments) -> None:
        slices = index(1 << plan.slices_log2)
        slice_id = index(cuda.threadIdx.y & (slices - 1))
        group = cuda.threadIdx.y >> plan.slices_log2
        group = index(group + cuda.blockIdx.x * int32(cuda.blockDim.y >> plan.slices_log2))
        slot = index(group * cuda.blockDim.x + cuda.threadIdx.x)
        offsets = locate(min(slot, index(plan.slots - 1)), plan.kept)
        starts = registers(arrays, np.int64)
        for k in range(arrays):
            starts[k] = addresses[k] + offsets[k]

        first = index(cuda.blockIdx.y * plan.part_steps)
        end = min(index(first + plan.part_steps), plan.steps)
        step = index(first + slice_id) if slot < plan.slots else end
        sums, recent = registers(2, real), registers(2, real)
        sums[0] = sums[1] = recent[0] = recent[1] = real(0)
        while step < end:
            add_steps(recent, starts, plan, (step, slices, end))
            for k in range(2):
                sums[k], recent[k] = carry(sums[k], recent[k])
            step = index(step + unroll * slices)
        for k in range(2):
            sums[k] += recent[k]

        add_slices(sums, slices)
        if slice_id == 0 and slot < plan.slots:
            out = starts[out_at] + cuda.blockIdx.y * plan.part_stride
            if plan.part_stride == 0:
                divisor = sums[1] if plan.sums_weights else plan.divisor
                sums[0] = (
                    plan.empty if sums[0] == divisor == 0 else sums[0] / divisor * plan.repeats
                )
            elif plan.sums_weights:
                write_real(out + plan.second_offset, sums, 1)
            write_as(field_of(plan.dtypes, out_at), (out, sums, 0))

    return gelu_sum_general


def _step_adder(variant: Variant, write_as: Function, arithmetic: "CudaArithmetic") -> Function:
    """Builds the loop's body for one step of any term in the set, from operands of any dtype."""
    from ..numerics.terms import adder
    from .common import intrinsics

    real, jit, switch = arithmetic.real, arithmetic.jit, intrinsics.switch
    (terms, read, _), stored_at = TERM_SETS[variant.terms.summed], variant.position(Role.STORED)
    weight_at = read.index(Role.WEIGHT) if Role.WEIGHT in read else -1
    first_float = weight_at + 1  # A weight, or x in a sum of weights, may have any dtype.
    num_values, num_words = len(read) + 1, 2 * len(read)  # The last value is alpha.
    field_of, bits = _field(arithmetic), _bits(arithmetic)
    load_1, load_2, load_4, load_8 = (intrinsics.loader(f"int{n}", 1) for n in (8, 16, 32, 64))
    decode_any, decode_float = (switch(*map(arithmetic.decoder, each)) for each in (DTYPES, FLOATS))
    neutral = _neutral(read, real)

    @jit
    def load(k: Index, plan: Arguments, starts: Registers, offsets: Any, words: Registers) -> None:
        """Start to fetch an element. Nothing waits for it until it is decoded."""
        address, size = starts[k] + offsets[k], field_of(plan.itemsizes, k)
        if size & 4:
            load_4(address, words, 2 * k)
        elif size:
            if size & 2:
                load_2(address, words, 2 * k)
            elif size & 1:
                load_1(address, words, 2 * k)
            else:
                load_8(address, words, 2 * k)

    @jit
    def decode(k: Index, plan: Arguments, words: Registers, values: Registers) -> None:
        values[k] = neutral[k]
        if field_of(plan.itemsizes, k):
            dtype, word = field_of(plan.dtypes, k), (bits(words, k),)
            values[k] = decode_any(dtype, word) if k < first_float else decode_float(dtype, word)

    elements = {role: _element(k, arithmetic) for k, role in enumerate((*read, Role.ALPHA))}
    add = switch(*(adder(term, variant.terms.approximate, elements, arithmetic) for term in terms))
    load_all, decode_all = (intrinsics.unrolled(len(read), each) for each in (load, decode))

    def add_step(recent: Registers, starts: Registers, plan: Arguments, batch: _Batch) -> None:
        words = intrinsics.registers(num_words, np.int32)
        values = intrinsics.registers(num_values, real)
        offsets = intrinsics.locate(batch[0], plan.reduced)
        load_all((plan, starts, offsets, words))
        decode_all((plan, words, values))
        values[num_values - 1] = plan.alpha
        recent[0] = add(plan.summed, (recent[0], values, 0))
        if weight_at >= 0:
            recent[1] += values[weight_at]
        if field_of(plan.itemsizes, stored_at):
            values[X] = add(plan.stored, (real(0), values, 0))
            address = starts[stored_at] + offsets[stored_at]
            write_as(field_of(plan.dtypes, stored_at), (address, values, X))

    return jit(add_step)


def _batch_adder(variant: Variant, arithmetic: "CudaArithmetic") -> Function:
    """Builds the loop's body for a batch of steps, whose loads share their branches on dtypes."""
    from ..numerics.terms import adder
    from .common import intrinsics
    from .common.intrinsics import FIRST_STRIDE

    real, jit, index = arithmetic.real, arithmetic.jit, intrinsics.integer(variant.index_bits)
    (term,), read, unroll = TERM_SETS[variant.terms.summed]
    num_values, num_words = len(read) * unroll, 2 * len(read) * unroll
    weight_at, neutral = read.index(Role.WEIGHT), _neutral(read, real)
    field_of, bits = _field(arithmetic), _bits(arithmetic)

    def loader(dtype: str) -> Function:
        load_one = intrinsics.loader(dtype, 1)

        def load_steps(
            k: Index, plan: Any, starts: Registers, batch: _Batch, words: Registers
        ) -> None:
            (step, slices, end), stride = batch, plan.reduced[0][FIRST_STRIDE + k]
            for u in range(unroll):
                if index(step + u * slices) < end:
                    address = intrinsics.advance(starts[k], index(step + u * slices), stride)
                    load_one(address, words, 2 * (k * unroll + u))

        return jit(load_steps)

    def decoder(dtype: str) -> Function:
        decode_one = arithmetic.decoder(dtype)

        def decode_steps(k: Index, words: Registers, values: Registers) -> None:
            for at in range(k * unroll, (k + 1) * unroll):
                values[at] = decode_one(bits(words, at))

        return jit(decode_steps)

    load_as = intrinsics.switch(*(loader(f"int{8 * ITEMSIZE[dtype]}") for dtype in BATCH_DTYPES))
    decode_as = intrinsics.switch(*map(decoder, BATCH_DTYPES))

    @jit
    def load(k: Index, plan: Arguments, starts: Registers, batch: _Batch, words: Registers) -> None:
        for at in range(2 * k * unroll, 2 * (k + 1) * unroll):
            words[at] = 0  # A step past the end adds a term of 0.
        if field_of(plan.itemsizes, k):
            load_as(field_of(plan.dtypes, k), (k, plan, starts, batch, words))

    @jit
    def decode(k: Index, plan: Arguments, words: Registers, values: Registers) -> None:
        for at in range(k * unroll, (k + 1) * unroll):
            values[at] = neutral[k]
        if field_of(plan.itemsizes, k):
            decode_as(field_of(plan.dtypes, k), (k, words, values))

    elements = {role: _element(k * unroll, arithmetic) for k, role in enumerate(read)}
    add_term = adder(term, variant.terms.approximate, elements, arithmetic)

    @jit
    def add(u: Index, recent: Registers, values: Registers) -> None:
        recent[0] = add_term(recent[0], values, u)
        recent[1] += values[weight_at * unroll + u]

    load_all, decode_all = (intrinsics.unrolled(len(read), each) for each in (load, decode))
    add_all = intrinsics.unrolled(unroll, add)

    def add_batch(recent: Registers, starts: Registers, plan: Arguments, batch: _Batch) -> None:
        words = intrinsics.registers(num_words, np.int32)
        values = intrinsics.registers(num_values, real)
        load_all((plan, starts, batch, words))
        decode_all((plan, words, values))
        add_all((recent, values))

    return jit(add_batch)


_ADDED = Role.BIAS, Role.MEAN, Role.SHIFT  # Every other operand is a factor.


def _field(arithmetic: "CudaArithmetic") -> Function:
    """Builds field_of(fields, k), which gives operand k's entry in `dtypes` or `itemsizes`."""
    from .common import intrinsics

    int32 = intrinsics.integer(32)
    return arithmetic.jit(lambda fields, k: int32(fields >> FIELD_BITS * k & (1 << FIELD_BITS) - 1))


def _bits(arithmetic: "CudaArithmetic") -> Function:
    """Builds bits(words, k), which joins the two words that element k has, whatever its size."""
    return arithmetic.jit(
        lambda words, k: np.int64(np.uint32(words[2 * k])) | words[2 * k + 1] << 32
    )


def _neutral(read: Sequence[Role], real: Any) -> tuple[Any, ...]:
    """The value that stands in for each operand that a job lacks, and leaves the term unchanged."""
    return tuple(real(0 if role in _ADDED else 1) for role in read)


def _element(first: int, arithmetic: "CudaArithmetic") -> Function:
    return arithmetic.jit(lambda values, j: values[first + j])
