"""A launch's arguments as a kernel takes them: one block of bytes, with room for the addresses."""

import typing
from typing import Any

from ...core.operands import accumulator
from ...core.symbolic import maximum
from ..launches import Launch

_CODES = {"int32": "i", "int64": "q", "float32": "f", "float64": "d"}


class Parameters:
    """Lays out every launch of one variant. A tuned kernel takes (addresses, arguments)."""

    def __init__(self, example: Launch) -> None:
        self._bits = example.variant.index_bits
        self._room = (0,) * len(example.variant.accesses)
        groups = [at for at, value in enumerate(example.arguments) if isinstance(value, tuple)]
        self._groups = (groups[0], groups[-1] + 1) if groups else (0, 0)
        addresses, arguments = map(_codes, parameter_types(example))
        padding = "0q" if {*arguments} & {*"qd"} else ""  # at the end of a C struct
        self.codes = addresses + arguments + padding  # of `values`, as `struct` writes them
        self.address_slots = tuple(range(len(self._room)))  # in 64-bit words

    def values(self, launch: Launch) -> tuple[Any, ...]:
        """The groups of axes stand together among the arguments, and the rest are numbers."""
        arguments, (first, end) = launch.arguments, self._groups
        values = self._room + arguments[:first]
        for axes in arguments[first:end]:
            for size, strides in axes[:-1]:
                values += division_by(size, self._bits) + strides
            values += axes[-1].size, 0, 0, *axes[-1].strides  # no index reaches past the last
        return *values, *arguments[end:]


def division_by(size: int, bits: int) -> tuple[int, int, int]:
    """(size, magic, shift) as `intrinsics.locate` takes them, with magic as a signed number."""
    divisor = maximum(size, 1)
    shift = (divisor - 1).bit_length()
    return size, -(1 << bits) - (-(1 << bits - 1) << shift) // divisor, shift


def parameter_types(launch: Launch) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """The dtypes of a tuned kernel's addresses and arguments, in tuples as it takes them."""
    index, real = f"int{launch.variant.index_bits}", accumulator(launch.variant.terms.dtype)

    def dtypes(label: str, value: Any) -> Any:
        if label == "axes":
            return tuple((index,) * (3 + len(axis.strides)) for axis in value)
        return {"index": index, "real": real}.get(label, label)

    hints = typing.get_type_hints(type(launch.arguments), include_extras=True).values()
    labels = (hint.__metadata__[0] for hint in hints)
    return ("int64",) * len(launch.variant.accesses), tuple(map(dtypes, labels, launch.arguments))


def _codes(dtypes: Any) -> str:
    return _CODES[dtypes] if isinstance(dtypes, str) else "".join(map(_codes, dtypes))
