"""The file that holds each family of tuned kernels."""

from ...numerics.arithmetic import Function
from ..plan import Variant
from . import backward, sweep, tiles, transposing
from .segments import backward as segments_backward
from .segments import forward as segments
from .segments import seams

_BUILDERS = {
    **dict.fromkeys(["columns", "shifted", "rows", "ragged", "strided"], sweep.build),
    "tiles": tiles.build,
    "transposing": transposing.build_forward,
    "transposing backward": transposing.build_backward,
    "backward": backward.build,
    "segments": segments.build,
    "seams": seams.build,
    "segments backward": segments_backward.build,
}


def build(variant: Variant, capability: tuple[int, int]) -> Function:
    return _BUILDERS[variant.family](variant, capability)
