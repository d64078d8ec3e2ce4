"""Every threshold of the planner. They were measured on Hopper GPUs.

A rule stays only if it gains 20% on some layout, or 5% on one that models use.
"""

from typing import NamedTuple

Shapes = tuple[tuple[int, int, int], ...]  # (the most steps that a thread takes, lanes, depth)
_ANY = 1 << 62


class Tuning(NamedTuple):
    multiprocessors: int

    # Choosing a family
    general_elements: int = 1 << 18  # up to here, the host sets the time and not the kernel
    single_elements: int = 1 << 15  # beyond these two, its steps are worth batching
    single_terms: int = 512
    small_elements: int = 1 << 21  # up to here, latency sets the time and not bandwidth
    cached_elements: int = 1 << 24  # up to here, L2 hides narrow loads and a second launch shows
    plain_outputs: int = 1 << 15  # beyond these two, the plain kernel's serial loads start to show
    plain_terms: int = 4
    ragged_bytes: int = 256  # in a row, below which its two edges cost too much
    shifted_columns: int = 24  # below which the overlap of a row's last slot does
    fold_share: int = 200  # bytes of x that a fold needs for each byte of its partial sums
    reorder_uses: int = 16  # of each incoming element, for a copy to cost less than patches
    index_limit: int = (1 << 31) - (1 << 27)  # for 32 bits, with room to overshoot by a block

    # The sweep
    threads: int = 256  # in a block
    few_threads: int = 128  # a smaller block frees its registers sooner
    resident_threads: int = 1536  # that a multiprocessor holds, at the sweep's use of registers
    waves: int = 32  # times that the GPU should be filled, so that the last one's idling is small
    few_waves: int = 5  # below which the larger block is quicker
    batches: int = 4  # of loads for each thread, below which its set-up starts to show
    most_small_steps: int = 16  # for a thread of a small job, beyond which a second pass is quicker
    most_single_steps: int = 8  # the same where the general kernel takes them one at a time
    least_steps: int = 4  # for a slice that only widens a run; twice that with further operands
    run_bytes: int = 128  # that neighbouring threads should read side by side
    split_blocks: int = 24  # for each multiprocessor, at most, from splitting sums
    split_share: int = 400  # bytes of x for each byte of partial sums, once the GPU is full
    tail_waves: float = 1.4  # up to which the last wave leaves the GPU mostly idle
    tail_share: int = 100  # `split_share` where more parts would avoid that
    tail_bytes: int = 96 << 20  # of x, from which it is worth avoiding
    taper: int = 4  # how much shorter the last parts of a split sum are
    medium_bytes: int = 32 << 20  # up to these two, short runs cost less than a second pass
    medium_steps: int = 2048
    many_pieces: int = 3 << 20  # short pieces in x, from which joining them repays a second pass
    loads_per_store: float = 1.5  # scattered loads that take as long as one scattered store
    # Lanes make up for a short walk. With further operands, registers run out at fewer loads.
    wide_shapes: Shapes = ((1, 4, 1), (2, 2, 2), (_ANY, 1, 4))
    narrow_shapes: Shapes = ((4, 8, 4), (_ANY, 4, 8))
    narrow_shapes_with_operands: Shapes = ((_ANY, 4, 4),)
    few_slots: int = 64  # below which narrow loads get one lane and the greatest depth
    few_slots_if_steps_are_dear: int = 16  # lanes then pay sooner, by sharing a step's address
    greatest_depth: int = 16

    # Tiles
    tile_thread_bytes: int = 160  # that a thread should take from a tile
    tile_round_outputs: int = 1 << 17  # that fill the GPU, so that a thread may take one more
    adjacent_bytes: int = 8  # between outputs, up to which direct loads lie close enough together
    bank_conflicts: int = 4  # that a tile can afford

    # Elementwise
    sheet_bytes: int = 32 << 10  # of incoming gradient for each multiprocessor, that stay in L2

    # Transposing
    patch_outputs: int = 1 << 19  # from which patches fill the GPU
    patch_outputs_per_step: int = 1 << 17  # from which even the largest patches do so evenly
    patch_long_sum: int = 16  # steps, beyond which only a sweep over packets of halves keeps up
    patch_few_steps: int = 4  # up to which the stores set the time
    patch_most_steps: int = 12  # with more, a gradient's block falls behind its neighbours
    patch_filling: int = 32 << 10  # elements that a multiprocessor should get, at one step a block
    least_plane: int = 384  # elements, that keep a block's lanes busy
    small_plane: int = 1024  # elements, that only a few warps share
    most_overlap: float = 1.3  # the area of full patches over the plane's
    far_columns: int = 60_000  # from which a sweep's stores to one sector no longer meet in L2
    far_outputs: int = 1 << 20  # that patches need for such long sums
    near_blocks: int = 256  # that run at about the same time

    # Segments
    segment_threads: int = 128  # in a block; the kernel has room for no more
    segment_resident_threads: int = 1024  # that a multiprocessor holds, at their use of registers
    walk_rows: int = 96  # shorter, and the first search shows; longer, and the last blocks lag
    edge_walk_rows: int = 64  # through an index, where each row takes longer
    each_row_walk_rows: int = 32  # shorter, since it leaves no seams to join
    row_slices: int = 16  # threads that add up a row's columns, until each has 8 loads
    small_walk_rows: int = 16  # that take less time than a second pass
    hub_walk_batches: int = 64  # of loads, which take about as long as eager's launches for a graph
    many_shares: int = 256  # from which the GPU would idle behind the last long ones
    short_shares_part: float = 0.25  # of the rows, that then goes to short shares
    most_turns: int = 8  # walkers that take turns at narrow rows, to write whole sectors together
    seam_threads: int = 256  # in a block of the second pass, which takes so many slots and seams
    seam_slots: int = 8
    block_seams: int = 32

    # Grouping
    grouping_warps: int = 32  # in a block. Each sorting block reads all edges, so more are quicker
    grouping_bins: int = 256  # that shared memory has room for, at one count for each warp
    grouping_set_up: int = 8192  # edges that take a sorting block as long as its own set-up does
    grouping_reads: int = 40 << 20  # of edges by all those blocks, beyond which PyTorch is quicker
