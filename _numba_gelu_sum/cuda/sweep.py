"""The main families for sums: each thread walks the reduced axes with several loads in flight.

A *slot* is a position in the kept axes and a *step* is one in the reduced axes. A thread owns
`items` slots, and at each step makes one load of `width` elements for each. The families are:

    columns   the load runs along a kept axis, so a slot is `width` outputs
    shifted   unaligned columns of half elements; a row's last slot overlaps its neighbour
    rows      the load runs along a reduced axis, so a step is `width` terms
    ragged    rows that start or end between two 16-byte boundaries
    strided   width 1, for any layout at all

A *batch* is `unroll` steps whose loads are in flight together. `slices` threads of a block take
turns at the steps of a slot. blockIdx.y picks one *part* of a split sum, and a second launch adds
the parts up. With 2 parts, 2 slices and an unroll of 2:

              slot 0  slot 1  slot 2
    step 0      A       B       C       slice 0    Part 0 is one block. Thread A loads steps 0
    step 1      D       E       F       slice 1    and 2 together, and then adds D's sum to its
    step 2      A       B       C       slice 0    own through shared memory.
    step 3      D       E       F       slice 1
    step 4      a       b       c                  Part 1 is another block.
"""

from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from ..core import jobs
from ..core.jobs import OUT, PARTIALS, Axis, Reduction, Term, X, bare_sum, count, merge, scaled
from ..core.layout import ITEMSIZE, VECTOR_BYTES, Operand, Role, accumulator, alignment, ceil_div
from ..core.symbolic import maximum, specialised, where
from ..numerics import Address, Function, Registers
from . import general, grids, launches
from .grids import Grid, Workload
from .launches import WARP, Access, Axes, Index, Int64, Launch, Real, Variant
from .tuning import Tuning

if TYPE_CHECKING:
    from .common.intrinsics import CudaArithmetic


# ---- The plan ----


class Arguments(NamedTuple):
    part_stride: Int64  # bytes between the sums of one part and the next, or 0 if there is one
    second_offset: Int64  # bytes from a sum to the same output's second sum
    kept: Axes  # counted in slots
    reduced: Axes  # counted in steps
    columns: Index  # the length of the first kept axis
    slots: Index
    steps: Index  # for ragged rows, their length in elements
    long_parts: Index  # This many parts have `long_steps`, and the rest have `short_steps`.
    long_steps: Index
    short_steps: Index
    slices_log2: Index
    output_stride: Index  # bytes between the outputs of a slot
    wide_store: Index  # whether one instruction can store them all
    repeats: Real
    divisor: Real
    alpha: Real
    empty: Real


def plan(job: Reduction, family: str, tuning: Tuning) -> tuple[Launch, ...]:
    work, target = grids.workload(job, family, tuning), job.operands[OUT].dtype
    if count(job.kept) * work.terms <= tuning.small_elements:
        unroll = tuning.wide_shapes[-1][-1]
        grid = grids.small_grid(work, unroll, tuning.max_small_steps, jobs.max_parts(job), tuning)
    else:
        grid = grids.large_grid(job, work, tuning)
    if grid.parts == 1:
        return (_launch(job, work, grid, tuning, target),)
    first, second = jobs.split(job, grid.parts)
    first_pass = _launch(first, work, grid, tuning, target, jobs.partial_bytes(job))
    return first_pass, *general.plan(second, tuning)


def _launch(
    job: Reduction, work: Workload, grid: Grid, tuning: Tuning, target: str, part_stride: int = 0
) -> Launch:
    """`target` is the final result's dtype even in a first pass, so one variant serves both."""
    family, _, width, slot_outputs, slots, _, terms, steps, _ = work
    items, unroll, block_x, slices, groups, parts, cuts = grid
    kept, reduced, out = job.kept, job.reduced, job.operands[OUT]
    along_load = kept + reduced if family in grids.COLUMNS else reduced + kept
    x_mode = "shifted" if family == "shifted" else "wide"
    aligned = family in ("columns", "rows")
    x, _, *further = launches.reduction_accesses(job, x_mode, width, along_load, aligned)
    accesses = x, Access(Role.OUT, target), *further
    kept = launches.padded(kept, 2) if len(accesses) > 2 else kept
    if family in grids.COLUMNS:
        kept = launches.in_units_of(width, kept)
    elif family != "strided":
        reduced = launches.in_units_of(width, reduced)

    out_size, output_stride = ITEMSIZE[out.dtype], job.kept[0].strides[OUT]
    out_strides = [axis.strides[OUT] for axis in kept]
    offsets = out.misalignment, part_stride, job.second_offset, *out_strides
    aligned = launches.all_multiples(offsets, min(VECTOR_BYTES, slot_outputs * out_size))
    wide_store = (output_stride == out_size) & aligned

    sum_size = ITEMSIZE[accumulator(job.terms.dtype)]
    thread_bytes = items * slot_outputs * len(job.terms.sums) * sum_size
    bits = launches.index_bits(maximum(slots * slot_outputs, terms), kept + reduced, tuning)
    ranks, steps = (len(kept), len(reduced)), terms if family == "ragged" else steps
    return Launch(
        Variant(family, job.terms, accesses, width, items, unroll, bits, ranks, slot_outputs),
        job.operands,
        (ceil_div(slots, block_x * groups * items), parts),
        (block_x, slices * groups),
        where(slices > 1, block_x * (slices * groups) * thread_bytes, 0),
        Arguments(
            *(part_stride, job.second_offset, kept, reduced, job.kept[0].size, slots, steps, *cuts),
            *(slices.bit_length() - 1, output_stride, wide_store),
            *(job.repeats, job.divisor, job.alpha, job.empty),
        ),
        parts * part_stride,
    )


# ---- A result that is a transpose of x ----


def scatters_stores(job: Reduction, tuning: Tuning) -> bool:
    """Whether the result is a transpose of x, and the sums are too short to hide that."""
    short = count(job.reduced) * ITEMSIZE[job.operands[X].dtype] <= tuning.run_bytes
    first = abs(job.kept[0].strides[OUT])
    return any(abs(axis.strides[OUT]) < first for axis in job.kept) and short


def in_patches(job: Reduction, family: str, tuning: Tuning) -> Reduction:
    """Reorder the slots of a job that `scatters_stores`.

    A warp that follows x scatters its stores, and one that follows the result scatters its loads.
    So it takes a patch: a few slots along x, and then the same few further along the result.
    """
    work, (first, *others) = grids.workload(job, family, tuning), job.kept

    def requests(side: int) -> float:
        """The memory requests for each output, if the patch has `side` slots along x."""
        return work.steps / (side * work.slot_outputs) + tuning.loads_per_store * side / WARP

    sides = (n for n in range(1, WARP + 1) if first.size % (n * work.slot_outputs) == 0)
    side = min(sides, key=requests)
    if requests(side) >= requests(WARP):
        return job
    size = side * work.slot_outputs
    others.append(Axis(first.size // size, scaled(first.strides, size)))
    others.sort(key=lambda axis: abs(axis.strides[OUT]))
    return job._replace(kept=merge([(size, first.strides), *others], len(job.operands)))


# ---- Widened rows ----


def widen_rows(job: Reduction, tuning: Tuning) -> Reduction | None:
    """A job that reads several dense rows as one, so that a row is a whole number of vectors.

    It omits the rows left over. None if the layout does not suit, or its sums would be too many.
    """
    (columns, strides), (rows, row_strides) = job.kept[0], job.reduced[0]
    size, sum_size = ITEMSIZE[job.operands[X].dtype], ITEMSIZE[accumulator(job.terms.dtype)]
    together = VECTOR_BYTES // alignment(VECTOR_BYTES, columns * size)
    if (
        (len(job.operands), len(job.reduced)) != (2, 1)
        or (strides[X], row_strides[X]) != (size, columns * size)
        or together == 1
        or rows * size < together * sum_size * tuning.widening_ratio
    ):
        return None
    return job._replace(
        kept=(Axis(together * columns, strides), *job.kept[1:]),
        reduced=(Axis(rows // together, (together * row_strides[X], 0)),),
    )


def plan_widened(
    job: Reduction, wide: Reduction, family: str, tuning: Tuning
) -> tuple[Launch, ...]:
    """Sum the `wide` rows, then any rows left over, and then add up those sums at the true width.

    The partial sums are laid out like x, with a few rows for each part and one for the left-overs.
    """
    x, dtype, (rows, row_strides) = job.operands[X], accumulator(job.terms.dtype), job.reduced[0]
    together = specialised(wide.kept[0].size // job.kept[0].size)
    row_bytes = job.kept[0].size * ITEMSIZE[dtype]
    work = grids.workload(wide, family, tuning)
    grid = grids.large_grid(wide, work, tuning)
    left_over = rows % together
    sum_rows = grid.parts * together + bool(left_over)

    sum_strides, sums_bytes = [ITEMSIZE[dtype]], sum_rows * row_bytes
    for axis in job.kept[1:]:
        sum_strides.append(sums_bytes)
        sums_bytes *= axis.size

    def into_partials(source: Operand, like: Reduction, reduced: Axis, row: int) -> Reduction:
        pairs = zip(like.kept, sum_strides, strict=True)
        kept = tuple([Axis(size, (strides[X], stride)) for (size, strides), stride in pairs])
        target = Operand(Role.OUT, PARTIALS, dtype).moved(row * row_bytes)
        return Reduction((source, target), job.terms, kept, (reduced,))

    first = into_partials(x, wide, wide.reduced[0], 0)
    first_pass = _launch(first, work, grid, tuning, job.operands[OUT].dtype, together * row_bytes)
    planned = [first_pass._replace(partial_bytes=sums_bytes)]
    if left_over:
        last_rows = x.moved((rows - left_over) * row_strides[X])
        rest = into_partials(last_rows, job, Axis(left_over, row_strides), sum_rows - 1)
        planned += general.plan(rest, tuning)
    pairs = zip(job.kept, sum_strides, strict=True)
    second_pass = job._replace(
        operands=(Operand(Role.X, PARTIALS, dtype), job.operands[OUT]),
        terms=bare_sum(dtype),
        kept=merge([(size, (stride, strides[OUT])) for (size, strides), stride in pairs], 2),
        reduced=(Axis(sum_rows, (row_bytes, 0)),),
    )
    return *planned, *general.plan(second_pass, tuning)


# ---- The kernel ----


class _Thread(NamedTuple):
    sums: Registers  # what it has added up since the last carry
    starts: Registers  # for each item, the address of its slot in each operand
    invariant: Registers  # the operands that are constant along the sum
    plan: Arguments


# A batch is (its first step, slices, the end of the part, whether all its steps surely exist).
_Batch: TypeAlias = tuple[Index, Index, Index, bool]
# A thread's slots are (the first, the distance to the next item's, the end of all slots).
_Slots: TypeAlias = tuple[Index, Index, Index]


def build(variant: Variant, arithmetic: "CudaArithmetic") -> Function:
    """The sweep's kernel. It reads weights first, and skips a load whose weights are all zero."""
    from numba import cuda

    from .common import blocks, intrinsics
    from .common.intrinsics import FIRST_STRIDE
    from .common.operands import Load, Operands, one_at_a_time

    source, width, items, unroll = variant.x_dtype, variant.width, variant.items, variant.unroll
    real, index, locate = arithmetic.real, intrinsics.integer(variant.index_bits), intrinsics.locate
    int32 = intrinsics.integer(32)
    jit, unrolled, carry = arithmetic.jit, intrinsics.unrolled, arithmetic.carry()

    size, carry_steps = ITEMSIZE[source], blocks.carry_steps(variant)
    # Narrow loads cannot afford a bounds check each, so whole batches skip them. Wide loads keep
    # theirs: without those branches, ptxas saves registers by issuing one load at a time.
    unchecked = width == 1 and variant.terms.summed != Term.IDENTITY
    lookahead = unroll - 1 if unchecked else 0
    ragged, shifted = variant.family == "ragged", variant.family == "shifted"
    columns = shifted or variant.family == "columns"
    slot_outputs, arrays = variant.slot_outputs, len(variant.accesses)
    results, width_log2 = len(variant.terms.sums), width.bit_length() - 1
    first_sums, sums_weights = items * slot_outputs, variant.terms.sums_weights
    outputs = results * first_sums  # The sums of a second result, or of the weights, come last.

    @jit
    def element_stride(plan: Any, k: Index) -> Index:
        """The bytes between the elements of one load of operand k. The axes count whole loads."""
        axis = plan.kept[0] if columns else plan.reduced[0]
        return axis[FIRST_STRIDE + k] >> width_log2

    def addressing(k: int, access: Access) -> Function:
        gathered, itemsize = access.mode == "gather", ITEMSIZE[access.dtype]

        def address(where: Any, j: Index) -> Address:
            thread, item, offsets = where
            stride = element_stride(thread.plan, k) if gathered else itemsize
            return thread.starts[item * arrays + k] + offsets[k] + j * stride

        return jit(address)

    divide = blocks.divider(variant.index_bits, arithmetic)

    @jit
    def overlap(slot: Index, plan: Arguments) -> Index:
        """By how many columns a shifted slot must move back, to end with its row."""
        return max(0, index((divide(slot, plan.kept[0])[1] + 1) * width - plan.columns))

    operands = Operands(variant.accesses, width, addressing, variant.terms, arithmetic)
    load_invariants, settle, store = operands.load_invariants, operands.settle, operands.store
    invariant_words, batch_words = items * operands.invariant_words, unroll * items * operands.words
    start_words, invariant_length = items * arrays, max(invariant_words, 1)
    no_offsets = (0,) * arrays
    # Outputs that have the same weights share one sum of them, which is copied out at the end.
    shared_weight_sum = sums_weights and (operands.repeats_weight or slot_outputs == 1)
    running = first_sums + items if shared_weight_sum else outputs
    add_slices = blocks.slice_adder(running, arithmetic)
    scale = blocks.finisher(first_sums if sums_weights else outputs, sums_weights, arithmetic)

    def for_each_load(action: Function) -> Function:
        """Calls action(load, where) for each item, at each step u of a batch that exists."""

        @jit
        def at_item(item: Index, u: Index, offsets: Any, thread: _Thread, words: Registers) -> None:
            load = Load(thread.invariant, item, words, u * items + item, thread.plan.alpha)
            action(load, (thread, item, offsets))

        at_items = unrolled(items, at_item)

        @jit
        def at_step(u: Index, thread: _Thread, words: Registers, batch: _Batch) -> None:
            step, slices, end, in_bounds = batch
            if in_bounds or index(step + u * slices) < end:
                at_items((u, locate(index(step + u * slices), thread.plan.reduced), thread, words))

        return unrolled(unroll, at_step)

    def load_adder(result: int, add: Function) -> Function:
        """Builds add_terms(sums, load), which adds a load's terms to the sums of one result."""
        if result and shared_weight_sum:
            count = operands.counter(width // slot_outputs)

            def add_weights(sums: Registers, load: Load) -> None:
                sums[first_sums + load.item] += count(load)

            return jit(add_weights)
        subtotal = operands.subtotal(add)

        @jit
        def add_column(j: Index, sums: Registers, load: Load) -> None:
            k = (result * items + load.item) * slot_outputs + j
            sums[k] = add(sums[k], load, j)

        def add_row(sums: Registers, load: Load) -> None:
            sums[result * items + load.item] += subtotal(load)

        add_columns = unrolled(slot_outputs, add_column)
        if slot_outputs < width:
            return jit(add_row)
        return jit(lambda sums, load: add_columns((sums, load)))

    add_terms = operands.in_turn(load_adder(*pair) for pair in enumerate(operands.adders))

    @jit
    def add_load(load: Load, where: Any) -> None:
        settle(load, where)
        add_terms(where[0].sums, load)
        store(load, where)

    load_weights, load_steps = map(for_each_load, (operands.load_weight, operands.load_rest))
    add_steps = for_each_load(operands.if_wanted(add_load, operands.store_zeros))
    # The loads of x must wait for their weights, so weights that take few registers are prefetched
    # one batch ahead.
    weights_ahead, weights_in_batch = 0 < operands.weight_words <= 2, operands.weight_words > 2

    @jit
    def copy_word(k: Index, words: Registers, ahead: Registers) -> None:
        words[k] = ahead[k]

    copy_words = unrolled(batch_words, copy_word)

    @jit
    def add_batch(thread: _Thread, ahead: Registers, batch: _Batch) -> None:
        """Add `unroll` steps, or those before the end. All loads start before any is used."""
        words, (step, slices, end, _) = intrinsics.registers(batch_words, np.int32), batch
        if weights_ahead:
            copy_words((words, ahead))
        if weights_in_batch:
            load_weights((thread, words, batch))
        load_steps((thread, words, batch))
        if weights_ahead:
            load_weights((thread, ahead, (index(step + unroll * slices), slices, end, False)))
        add_steps((thread, words, batch))

    def edge_addressing(k: int, access: Access) -> Function:
        itemsize, is_x = ITEMSIZE[access.dtype], k == X

        def address(where: Any, j: Index) -> Address:
            starts, element, plan = where
            return starts[k] + element * (itemsize if is_x else element_stride(plan, k))

        return jit(address)

    def edge_adder(result: int, term: Term) -> Function:
        terms = variant.terms._replace(summed=term)
        add_element = one_at_a_time(variant.accesses, edge_addressing, terms, arithmetic)

        def add_edges(thread: _Thread, row: Any) -> None:
            """Add the terms of a ragged row that lie before and after its whole vectors."""
            (sums, starts, _, plan), (head, vectors, n, slices) = thread, row
            while n < index(plan.steps - vectors * width):
                element = n if n < head else n + vectors * width
                sums[result] = add_element(sums[result], (starts, element, plan), plan.alpha)
                n = index(n + slices)

        return jit(add_edges)

    add_edges = operands.in_turn(
        edge_adder(*pair) for pair in enumerate(variant.terms.sums) if ragged
    )

    @jit
    def start_item(item: Index, addresses: Any, thread: _Thread, owned_slots: _Slots) -> None:
        (_, starts, invariant, plan), (slot, spacing, end) = thread, owned_slots
        # An item past the last slot repeats that slot, and stores no sums.
        slot = min(index(slot + item * spacing), index(end - 1))
        offsets = locate(slot, plan.kept)
        for k in range(arrays):
            starts[item * arrays + k] = addresses[k] + offsets[k]
            if shifted:
                starts[item * arrays + k] -= overlap(slot, plan) * element_stride(plan, k)
        if invariant_words:
            load_invariants(Load(invariant, item, invariant, 0), (thread, item, no_offsets))

    start_items = unrolled(items, start_item)

    def storer(dtype: str, sums_stored: int) -> Function:
        """Stores a thread's first `sums_stored` results as `dtype`, for each of its items."""
        write, write_one = (blocks.writer(dtype, n, arithmetic) for n in (slot_outputs, 1))

        @jit
        def store_item(
            n: Index, out: Address, sums: Registers, plan: Arguments, owned_slots: _Slots
        ) -> None:
            (slot, spacing, end), stride, item = owned_slots, plan.output_stride, n % items
            out += n // items * plan.second_offset
            # The sums of the weights are stored only for a second pass.
            if index(slot + item * spacing) < end and (
                n < items or not sums_weights or plan.part_stride != 0
            ):
                back = overlap(index(slot + item * spacing), plan) if shifted else 0
                address = out + locate(index(slot + item * spacing), plan.kept)[OUT] - back * stride
                if slot_outputs == 1 or (plan.wide_store and back == 0):
                    write(address, sums, n * slot_outputs)
                else:
                    for k in range(slot_outputs):
                        write_one(address + k * stride, sums, n * slot_outputs + k)

        return unrolled(sums_stored * items, store_item)

    sums_dtype = accumulator(variant.terms.dtype)
    store_results = storer(variant.out_dtype, 1 if sums_weights else results)
    store_partials = storer(sums_dtype, results)
    needs_rounding = variant.out_dtype != sums_dtype

    def gelu_sum_sweep(addresses: Any, plan: Arguments) -> None:
        slots, steps = plan.slots, plan.steps
        slices = index(1 << plan.slices_log2)
        slice_id = index(cuda.threadIdx.y & (slices - 1))
        block_slots = index(cuda.blockDim.x * int32(cuda.blockDim.y >> plan.slices_log2))
        group = int32(cuda.threadIdx.y >> plan.slices_log2)
        slot = index(group * cuda.blockDim.x + cuda.threadIdx.x)
        slot = index(slot + cuda.blockIdx.x * items * block_slots)
        owned_slots = slot, block_slots, slots

        totals, recent = intrinsics.registers(outputs, real), intrinsics.registers(outputs, real)
        starts = intrinsics.registers(start_words, np.int64)
        invariant = intrinsics.registers(invariant_length, np.int32)
        thread = _Thread(recent, starts, invariant, plan)
        start_items((addresses, thread, owned_slots))
        for k in range(running):
            totals[k] = recent[k] = real(0)
        if ragged:  # The first part adds the edges, and the loop below takes the whole vectors.
            head = min(index((-starts[X] & (VECTOR_BYTES - 1)) // size), steps)
            steps = index((steps - head) // width)
            if cuda.blockIdx.y == 0:
                add_edges(thread, (head, steps, slice_id, slices))
            starts[X] += head * size
            for k in range(OUT + 1, arrays):
                starts[k] += head * element_stride(plan, k)

        part, long, short = cuda.blockIdx.y, plan.long_steps, plan.short_steps
        first = index(part * short + min(part, plan.long_parts) * index(long - short))
        end = min(index(first + (long if part < plan.long_parts else short)), steps)
        step = index(first + slice_id) if slot < slots else end
        carry_mask = index(carry_steps * slices - 1)
        ahead = intrinsics.registers(batch_words, np.int32)
        if weights_ahead:
            load_weights((thread, ahead, (step, slices, end, False)))
        while index(step + lookahead * slices) < end:
            add_batch(thread, ahead, (step, slices, end, unchecked))
            if index(step & carry_mask) >= index((carry_steps - unroll) * slices):
                for k in range(running):
                    totals[k], recent[k] = carry(totals[k], recent[k])
            # Keep this last. NVVM may move it to the loop's end, even past code that uses it.
            step = index(step + unroll * slices)
        if unchecked and step < end:
            add_batch(thread, ahead, (step, slices, end, False))
        for k in range(running):
            totals[k] += recent[k]

        add_slices(totals, slices)
        if slice_id != 0:
            return
        if running < outputs:
            for k in range(first_sums):  # Go backwards, so that none is overwritten unread.
                totals[outputs - 1 - k] = totals[first_sums + (first_sums - 1 - k) // slot_outputs]
        if plan.part_stride == 0:
            scale(totals, plan)
        if needs_rounding and plan.part_stride == 0:
            store_results((addresses[OUT], totals, plan, owned_slots))
        else:
            out = addresses[OUT] + cuda.blockIdx.y * plan.part_stride
            store_partials((out, totals, plan, owned_slots))

    return gelu_sum_sweep
