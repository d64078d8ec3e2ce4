"""The function that builds each family's kernel."""

from ..numerics.lowering import Function
from .common import intrinsics
from .elementwise import kernel as elementwise
from .general import kernel as general
from .grouping import kernel as grouping
from .launches import Variant
from .segments import each_row, seams, sums
from .sweep import kernel as sweep
from .tiles import kernel as tiles
from .transposing import kernel as transposing

_BUILDERS = {
    **dict.fromkeys(["columns", "shifted", "rows", "ragged", "strided"], sweep.build),
    "general": general.build,
    "tiles": tiles.build,
    "transposing": transposing.build_forward,
    "transposing backward": transposing.build_backward,
    "elementwise": elementwise.build,
    "segments": sums.build,
    "seams": seams.build,
    "each row": each_row.build,
    "grouping": grouping.build,
}


def build(variant: Variant, capability: tuple[int, int]) -> Function:
    arithmetic = intrinsics.arithmetic(variant.terms.dtype, capability)
    return _BUILDERS[variant.family](variant, arithmetic)
