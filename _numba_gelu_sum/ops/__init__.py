"""The operations that users call. Start with `reduce`.

reduce      `gelu_sum` and `gelu_mean`
segments    `gelu_segment_sum` and `gelu_segment_mean`, and the sums behind `graphs`
graphs      `gelu_scatter_sum`, `gelu_scatter_mean` and `group`
indices     the check and the sort of a graph's indices, for `graphs`
rescale     `gelu_rescale`
grn         `gelu_grn`, which is built from the passes of `rescale`
fuse/       `fuse_grn` and `unfuse_grn`, which put `gelu_grn` into an existing model
"""
