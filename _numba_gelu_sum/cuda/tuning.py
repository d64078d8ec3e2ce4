"""Every threshold that the GPU's planners use. They were measured on Hopper GPUs.

A rule stays only if it gains 20% on some layout, or 5% on one that models use. Each section uses
the words that its family's file defines. A *wave* is as many threads as the GPU holds at once, a
*run* is a contiguous range of memory, and *further operands* are those besides x and the result.
"""

from typing import NamedTuple

# Each entry is (max steps for a thread, items, unroll). The first with enough steps is chosen.
Shapes = tuple[tuple[int, int, int], ...]
_ANY = 1 << 62


class Tuning(NamedTuple):
    """The thresholds for one GPU. Tests lower them to reach a large input's plans cheaply."""

    multiprocessors: int

    # ---- Choosing a family ----

    # Up to this many elements the host sets the time, so the general kernel is quick enough.
    general_elements: int = 1 << 18
    # The general kernel batches its steps beyond this many elements, or this many terms in a sum.
    unbatched_elements: int = 1 << 15
    unbatched_terms: int = 512
    # Up to this many elements, latency sets the time and bandwidth does not.
    small_elements: int = 1 << 21
    # Up to this many elements, L2 hides the cost of narrow loads, and a second launch would show.
    cached_elements: int = 1 << 24
    # The plain kernel's serial loads show beyond this many outputs, or this many terms in a sum.
    plain_outputs: int = 1 << 15
    plain_terms: int = 4
    # A ragged row needs this many bytes, or its two unaligned edges cost too much.
    ragged_bytes: int = 256
    # A shifted row needs this many columns, or the overlap of its last slot wastes too much.
    shifted_columns: int = 24
    # Rows are widened only if x has this many bytes for each byte of one part's partial sums.
    widening_ratio: int = 200
    # Reordering a grad_output costs less than patches if each element is used this many times.
    reorder_uses: int = 16
    # Counts and strides below this get 32-bit indices. It leaves room to overshoot by a block.
    index_limit: int = (1 << 31) - (1 << 27)

    # ---- The sweep ----

    # A block usually has about this many threads.
    threads: int = 256
    # A small block has this many threads. It frees its registers sooner.
    few_threads: int = 128
    # A multiprocessor holds this many threads at once, given the registers that a sweep uses.
    resident_threads: int = 1536
    # A large job should run in this many waves, so that idling in the last one matters little.
    waves: int = 32
    # With fewer waves than this, the usual block is quicker than the small one.
    few_waves: int = 5
    # A thread should make this many batches of loads, or its set-up starts to show.
    batches: int = 4
    # If a thread of a small job would take more steps than this, a second pass is quicker.
    max_small_steps: int = 16
    # This replaces `max_small_steps` where the general kernel takes one step at a time.
    max_unbatched_steps: int = 8
    # Neighbouring threads should together read a run of this many bytes.
    run_bytes: int = 128
    # A slice that only lengthens a run should get this many steps, or double with further operands.
    min_steps: int = 4
    # Splitting sums to get more waves stops at this many blocks for each multiprocessor.
    split_blocks: int = 24
    # Once the GPU is full, splitting must leave this many bytes of x for each byte of partial sums.
    split_ratio: int = 400
    # A job of between one and this many waves has a *tail*: a last wave that is mostly idle.
    tail_waves: float = 1.4
    # This replaces `split_ratio` where more parts would avoid a tail.
    tail_ratio: int = 100
    # A tail is worth avoiding only if x has at least this many bytes.
    tail_bytes: int = 96 << 20
    # The last parts of a split sum are this many times shorter, so that blocks end together.
    taper: int = 4
    # Up to this many bytes of x and this many steps, short runs cost less than a second pass.
    medium_bytes: int = 32 << 20
    medium_steps: int = 2048
    # If x has more short pieces than this, reading neighbouring ones together repays a second pass.
    many_pieces: int = 3 << 20
    # One scattered store takes as long as this many scattered loads.
    loads_per_store: float = 1.5
    # A thread that has few steps gets more items, to keep enough loads in flight.
    wide_shapes: Shapes = ((1, 4, 1), (2, 2, 2), (_ANY, 1, 4))
    # The strided family's loads are single elements, so it keeps more of them in flight.
    narrow_shapes: Shapes = ((4, 8, 4), (_ANY, 4, 8))
    # With further operands, a strided thread runs out of registers at fewer loads.
    narrow_shapes_with_operands: Shapes = ((_ANY, 4, 4),)
    # With fewer slots than this, a strided thread gets one item and unrolls `max_unroll` steps.
    few_slots: int = 64
    max_unroll: int = 16
    # This replaces `few_slots` where a step's address is costly to find, since items share it.
    few_slots_if_steps_are_costly: int = 16

    # ---- Tiles ----

    # A thread should add up about this many bytes of a tile.
    tile_thread_bytes: int = 160
    # This many outputs fill the GPU, so a thread may take one output for each multiple of it.
    tile_round_outputs: int = 1 << 17
    # If sums start at most this many bytes apart, direct loads are close enough to need no tile.
    adjacent_bytes: int = 8
    # A tile can afford to have this many of a warp's reads meet in one bank of shared memory.
    bank_conflicts: int = 4

    # ---- Elementwise ----

    # A sheet of grad_output stays in L2 if it has fewer bytes than this for each multiprocessor.
    sheet_bytes: int = 32 << 10

    # ---- Transposing ----

    # Patches fill the GPU only beyond this many outputs.
    patch_outputs: int = 1 << 19
    # Even the largest patches fill the GPU evenly beyond this many outputs for each step of a sum.
    patch_outputs_per_step: int = 1 << 17
    # Beyond this many steps, only a sweep over vectors of half elements keeps up with patches.
    patch_long_sum: int = 16
    # Up to this many steps, the stores set the time.
    patch_few_steps: int = 4
    # A gradient's block that took more steps than this would fall behind its neighbours.
    patch_max_steps: int = 12
    # A multiprocessor should get this many elements for each step that a gradient's block takes.
    patch_filling: int = 32 << 10
    # A plane needs this many elements to keep a block's threads busy.
    min_plane: int = 384
    # Only a few warps of a sweep share a plane with fewer elements, so they hardly scatter.
    small_plane: int = 1024
    # Full patches overlap, and their total area may be up to this many times the plane's.
    max_overlap: float = 1.3
    # From this many columns on, a sweep's stores to one sector are too far apart to meet in L2.
    far_columns: int = 60_000
    # With such columns, patches take even long sums if there are more outputs than this.
    far_outputs: int = 1 << 20
    # This many consecutive blocks run at about the same time.
    near_blocks: int = 256

    # ---- Segments ----

    # A block has up to this many threads. The kernel's shared memory has room for no more.
    segment_threads: int = 128
    # A multiprocessor holds this many threads at once, given the registers that these kernels use.
    segment_resident_threads: int = 1024
    # A walk has this many rows. With fewer its first search shows; with more the last blocks lag.
    walk_rows: int = 96
    # A walk through an index has only this many rows, because each of them takes longer.
    edge_walk_rows: int = 64
    # A walk that stores a result for each row can be this short, since it leaves no seams to join.
    each_row_walk_rows: int = 32
    # This many threads add up a row's columns. More join in only if each still gets 8 loads.
    row_slices: int = 16
    # A walk of up to this many rows takes less time than a second pass.
    small_walk_rows: int = 16
    # If one segment has all the rows, a walker may have to make this many batches of loads. That
    # takes about as long as eager PyTorch's launches for a graph.
    hub_walk_batches: int = 64
    # From this many shares on, the GPU would idle behind the last long ones, so those are cut up.
    many_shares: int = 256
    # When the last shares are cut up, this fraction of the rows goes to the short ones.
    short_shares_fraction: float = 0.25
    # Up to this many walkers take turns at narrow rows, so that together they write whole sectors.
    max_turns: int = 8
    # A block of the second pass has up to this many threads, slots and seams.
    seam_threads: int = 256
    seam_slots: int = 8
    block_seams: int = 32

    # ---- Grouping ----

    # A block has this many warps. Each sorting block reads all edges, so a large one is quicker.
    grouping_warps: int = 32
    # Shared memory has room for this many bins, each with one count for each warp.
    grouping_bins: int = 256
    # A sorting block's set-up takes as long as reading this many edges.
    grouping_set_up: int = 8192
    # If the sorting blocks would together read more edges than this, PyTorch's sort is quicker.
    grouping_reads: int = 40 << 20
