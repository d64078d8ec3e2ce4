"""The function that builds each family's kernel."""

from ..numerics.lowering import Function
from .common import intrinsics
from .elementwise import kernel as elementwise
from .general import kernel as general
from .launches import Variant
from .segments import backward, forward, seams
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
    "segments": forward.build,
    "seams": seams.build,
    "segments backward": backward.build,
}


def build(variant: Variant, capability: tuple[int, int]) -> Function:
    arithmetic = intrinsics.arithmetic(variant.terms.dtype, capability)
    return _BUILDERS[variant.family](variant, arithmetic)
