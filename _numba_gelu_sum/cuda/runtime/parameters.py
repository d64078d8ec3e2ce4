"""A launch's arguments as a kernel takes them: one block of bytes, with room for the addresses."""

import struct
import typing
from typing import Any

from ...core.jobs import Axis
from ...core.operands import accumulator
from ..plan import Launch

_CODES = {"int32": "i", "int64": "q", "float32": "f", "float64": "d"}


class Parameters:
    """Packs every launch of one variant. A tuned kernel takes (addresses, arguments)."""

    def __init__(self, example: Launch) -> None:
        self._bits = example.variant.index_bits
        self._room = [0] * len(example.operands)
        self._struct = struct.Struct(_codes(parameter_types(example)))
        self.address_slots = tuple(range(len(self._room)))  # in 64-bit words

    def pack(self, launch: Launch) -> bytes:
        values = self._room.copy()
        for argument in launch.arguments:
            if type(argument) is tuple:
                self._add_axes(values, argument)
            else:
                values.append(argument)
        return self._struct.pack(*values)

    def _add_axes(self, values: list[int], axes: tuple[Any, ...]) -> None:
        for axis in axes:
            if type(axis) is Axis:
                values += division_by(axis.size, self._bits) + axis.strides
            else:
                self._add_axes(values, axis)


def division_by(size: int, bits: int) -> tuple[int, int, int]:
    """(size, magic, shift) as `intrinsics.locate` takes them, with magic as a signed number."""
    shift = ((size or 1) - 1).bit_length()
    return size, -((-1 << bits - 1 + shift) // (size or 1)) - (1 << bits), shift


def parameter_types(launch: Launch) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """The dtypes of a tuned kernel's addresses and arguments, in tuples as it takes them."""
    index, real = f"int{launch.variant.index_bits}", accumulator(launch.variant.term.dtype)

    def dtypes(label: str, value: Any) -> Any:
        if label == "axes of each":
            return tuple(dtypes("axes", axes) for axes in value)
        if label == "axes":
            return tuple((index,) * (3 + len(axis.strides)) for axis in value)
        return {"index": index, "real": real}.get(label, label)

    hints = typing.get_type_hints(type(launch.arguments), include_extras=True).values()
    labels = (hint.__metadata__[0] for hint in hints)
    return ("int64",) * len(launch.operands), tuple(map(dtypes, labels, launch.arguments))


def _codes(dtypes: Any) -> str:
    return _CODES[dtypes] if isinstance(dtypes, str) else "".join(map(_codes, dtypes))
