"""Integers that record the arithmetic done to them, as PyTorch's `SymInt`s do.

The planners are ordinary Python. Given a `SymInt` for each size, they leave a `Trace`: the integer
arithmetic that the plan depends on, with a *guard* for each branch that they took. Compiled, that
gives the planners' own result for any sizes that pass the guards, in a few microseconds.

Any code is traced correctly, or raises `Untraceable`. But each `if`, `or`, `min` and `max` on a
size is a guard, and sizes that fail one need another trace. So a rule that only chooses a number
should use `where`, `minimum`, `maximum`, `&` and `|`. They all work on plain integers too.
"""

import functools
import math
import operator
import struct
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

_UNBOUNDED = -math.inf


class Untraceable(Exception):
    """Traced code needed a size's plain value, as for the length of a loop or for a key."""


class Trace:
    """The lines of one Python function, as they are recorded."""

    def __init__(self) -> None:
        self.guards: dict[str, bool] = {}  # each condition's code, and the truth that it must have
        self._parameters: list[str] = []
        self._lines: list[tuple[str | None, str, set[str]]] = []  # (target, code, names read)
        self._variables: dict[Any, SymInt] = {}
        self._constants: dict[str, Any] = {}

    def parameter(self, example: Any) -> Any:
        """Add a parameter like `example`, an integer or a tuple of them, and return its symbols."""
        self._parameters.append(name := f"p{len(self._parameters)}")
        if isinstance(example, int):
            return SymInt(self, example, name, set())
        items = [SymInt(self, value, f"{name}_{k}", set()) for k, value in enumerate(example)]
        self._lines.append((None, f"{self.code(items) if items else '_'} = {name}", set()))
        return items

    def variable(
        self, template: str, value: Any, *operands: Any, bound: float = _UNBOUNDED, key: Any = None
    ) -> "SymInt":
        """Record `template`, filled in with the operands, unless its code or key is known."""
        code = template.format(*map(self.code, operands))
        if (key := key or code) not in self._variables:
            name = f"v{len(self._lines)}"
            self._lines.append((name, code, _names_in(operands)))
            self._variables[key] = SymInt(self, value, name, {name}, bound)
        return self._variables[key]

    def guard(self, condition: "SymInt") -> bool:
        if condition.code not in self.guards:
            failed = f"not {condition.code}" if condition.value else condition.code
            self._lines.append((None, f"if {failed}: return {len(self.guards)}", condition.names))
            self.guards[condition.code] = bool(condition.value)
        return bool(condition.value)

    def code(self, value: Any) -> str:
        """An expression that gives this value. Symbols may lie in tuples and lists."""
        if type(value) is SymInt:
            return value.code
        if type(value) is int:
            return f"({value})"
        if not _has_symbols(value):
            self._constants[name := f"c{id(value)}"] = value
            return name
        items = f"({''.join([f'{self.code(item)}, ' for item in value])})"
        if type(value) in (tuple, list):
            return items
        return f"{self.code(tuple.__new__)}({self.code(type(value))}, {items})"  # a named tuple

    def compile(self, result: Any) -> Callable[..., Any]:
        """A function that returns `result`, or else the number of the first guard that fails."""
        body, needed = [f"return {self.code(result)}"], _names_in([result])
        for target, code, names in reversed(self._lines):
            if target is None or target in needed:
                body.append(f"{target} = {code}" if target else code)
                needed |= names
        text = "\n    ".join([f"def traced({', '.join(self._parameters)}):", *reversed(body)])
        exec(compile(text, "<a traced plan>", "exec"), self._constants)
        return self._constants.pop("traced")


def _operator(sign: str, compute: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    """A method, and its reflection for when the `SymInt` stands on the right."""
    return (
        lambda self, other: _arithmetic(self.trace, sign, compute, self, other),
        lambda self, other: _arithmetic(self.trace, sign, compute, other, self),
    )


class SymInt:
    """A number or a condition that depends on sizes. It has a `value` for those being traced."""

    __slots__ = ("bound", "code", "names", "product", "trace", "value")

    def __init__(
        self, trace: Trace, value: Any, code: str, names: set[str], bound: float = _UNBOUNDED
    ) -> None:
        self.trace, self.value, self.code = trace, value, code
        self.names = names  # the variables that `code` reads
        self.bound = bound  # This lower bound settles most comparisons with 0 and 1.
        self.product: tuple[int, tuple[str, ...]] | None = None  # a constant times some sizes

    def __bool__(self) -> bool:
        return self.bound > 0 or self.trace.guard(self)

    def __index__(self) -> NoReturn:
        raise Untraceable

    __hash__ = __int__ = __float__ = __index__
    __add__, __radd__ = _operator("+", operator.add)
    __sub__, __rsub__ = _operator("-", operator.sub)
    __mul__, __rmul__ = _operator("*", operator.mul)
    __truediv__, __rtruediv__ = _operator("/", operator.truediv)
    __floordiv__, __rfloordiv__ = _operator("//", operator.floordiv)
    __mod__, __rmod__ = _operator("%", operator.mod)
    __lshift__, __rlshift__ = _operator("<<", operator.lshift)
    __rshift__, __rrshift__ = _operator(">>", operator.rshift)
    __and__, __rand__ = _operator("&", operator.and_)
    __or__, __ror__ = _operator("|", operator.or_)

    def __eq__(self, other: Any) -> Any:
        if self is other or _surely_less(self, other) or _surely_less(other, self):
            return self is other
        return _condition("{} == {}", self.value == value_of(other), self, other)

    def __ne__(self, other: Any) -> Any:
        return _negated(self == other)

    def __lt__(self, other: Any) -> Any:
        return _less(self, other)

    def __gt__(self, other: Any) -> Any:
        return _less(other, self)

    def __le__(self, other: Any) -> Any:
        return _negated(_less(other, self))

    def __ge__(self, other: Any) -> Any:
        return _negated(_less(self, other))

    def __neg__(self) -> Any:
        return self.trace.variable("-{}", -self.value, self)

    def __abs__(self) -> Any:
        return self if self.bound >= 0 else call(abs, self)

    def bit_length(self) -> Any:
        return self.trace.variable("{}.bit_length()", self.value.bit_length(), self, bound=0)


# ---- What planners call, on plain or symbolic integers ----


def where(condition: Any, a: Any, b: Any) -> Any:
    """`a if condition else b`, with no guard."""
    if type(condition) is not SymInt:
        return a if condition else b
    value, bound = value_of(a if condition.value else b), min(_bound(a), _bound(b))
    return condition.trace.variable("{} if {} else {}", value, a, condition, b, bound=bound)


def minimum(a: Any, *others: Any) -> Any:
    for b in others:
        a = where(b < a, b, a)
    return a


def maximum(a: Any, *others: Any) -> Any:
    for b in others:
        larger = where(a < b, b, a)
        if type(larger) is SymInt:
            larger.bound = max(_bound(a), _bound(b))
        a = larger
    return a


def specialised(number: Any) -> Any:
    """The number's plain value, fixed by a guard. Use it for a number that takes few values."""
    if type(number) is SymInt:
        bool(number == number.value)
    return value_of(number)


def as_size(size: Any) -> Any:
    """Sizes of 0 and 1 change a plan's structure, so they become plain. Others are at least 2."""
    if not size > 1:
        return specialised(size)
    if type(size) is SymInt:
        size.bound, size.product = 2, (1, (size.code,))
    return size


def call(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a pure function that needs plain numbers. A trace records the call, not its inside."""
    for argument in arguments:
        if type(argument) is SymInt:
            template = f"{{}}({', '.join(['{}'] * len(arguments))})"
            value = function(*map(value_of, arguments))
            return argument.trace.variable(template, value, function, *arguments)
    return function(*arguments)


def pack(codes: str, values: Sequence[Any]) -> bytes:
    """`struct.pack`, with one letter for each value. A trace packs the constants only once."""
    if SymInt not in map(type, values):
        return _packer(codes)(*values)
    packed, layout, end = _packer(codes)(*map(value_of, values)), "", 0
    pieces: list[Any] = []
    for k, value in enumerate(values):
        if type(value) is SymInt:
            size = struct.calcsize(codes[k])
            start = struct.calcsize(codes[: k + 1]) - size
            if start > end:
                layout += f"{start - end}s"
                pieces.append(packed[end:start])
            layout, end = layout + codes[k], start + size
            pieces.append(value)
    return call(_packer(f"{layout}{len(packed) - end}s"), *pieces, packed[end:])


def value_of(number: Any) -> Any:
    """The plain value, with no guard. Use it for a message, or a guess that a guard checks."""
    return number.value if type(number) is SymInt else number


@functools.lru_cache(1024)
def _packer(codes: str) -> Callable[..., bytes]:
    return struct.Struct(codes).pack


# ---- Recording arithmetic, and settling comparisons without a guard ----


def _arithmetic(trace: Trace, sign: str, compute: Callable[[Any, Any], Any], a: Any, b: Any) -> Any:
    value = compute(value_of(a), value_of(b))
    if type(value) is bool:
        return _logical(sign, value, a, b)
    if type(value) is not int:
        return trace.variable(f"{{}} {sign} {{}}", value, a, b)
    if sign in "*+|" and type(a) is int:  # These commute, so a constant can go last.
        a, b = b, a
    if type(b) is int:
        if b == (1 if sign in ("*", "//") else 0) and sign != "&" and type(a.value) is int:
            return a
        if (sign, b) == ("*", 0) or (sign == "%" and a.product and a.product[0] % b == 0):
            return 0
    product = _product(a, b) if sign == "*" else None
    bound = _result_bound(sign, a, b)
    result = trace.variable(f"{{}} {sign} {{}}", value, a, b, bound=bound, key=product)
    result.product = product
    return result


def _product(a: Any, b: Any) -> tuple[int, tuple[str, ...]] | None:
    """The normal form of a * b, so that a stride is recognised however it was multiplied."""
    left = getattr(a, "product", None)
    right = (b, ()) if type(b) is int and b > 0 else getattr(b, "product", None)
    return (left[0] * right[0], tuple(sorted(left[1] + right[1]))) if left and right else None


def _result_bound(sign: str, a: Any, b: Any) -> float:
    first, second = _bound(a), _bound(b)
    if sign == "+" or (sign == "-" and type(b) is int):
        return first + (second if sign == "+" else -b)
    if sign == "-" or min(first, second) < 0:
        return _UNBOUNDED
    if sign == "//" and type(b) is int:
        return first // b
    return first * second if sign == "*" else first if sign == "<<" else 0


def _bound(number: Any) -> float:
    return number.bound if type(number) is SymInt else number


def _less(a: Any, b: Any) -> Any:
    if _surely_less(a, b):
        return True
    if a is b or _surely_less(b, a) or (type(b) is not SymInt and a.bound >= b):
        return False
    return _condition("{} < {}", value_of(a) < value_of(b), a, b)


def _surely_less(a: Any, b: Any) -> bool:
    if type(a) is not SymInt:
        return a < b.bound
    if type(b) is not SymInt:
        return b == math.inf
    if not (a.product and b.product) or Counter(a.product[1]) - Counter(b.product[1]):
        return False
    # Each size that only b has among its factors is at least 2.
    return a.product[0] < b.product[0] << len(b.product[1]) - len(a.product[1])


def _logical(sign: str, value: bool, a: Any, b: Any) -> Any:
    if type(a) is bool or type(b) is bool:
        constant, other = (a, b) if type(a) is bool else (b, a)
        return other if constant == (sign == "&") else constant
    return _condition("{} and {}" if sign == "&" else "{} or {}", value, a, b)


def _negated(condition: Any) -> Any:
    if type(condition) is bool:
        return not condition
    return _condition("not {}", not condition.value, condition)


def _condition(template: str, value: bool, *operands: Any) -> Any:
    """A condition is written out where it is used, which Python runs quicker than a variable."""
    trace = next(operand.trace for operand in operands if type(operand) is SymInt)
    code = f"({template.format(*map(trace.code, operands))})"
    return value if code in trace.guards else SymInt(trace, value, code, _names_in(operands), 0)


def _has_symbols(value: Any) -> bool:
    if isinstance(value, (tuple, list)):
        return any(map(_has_symbols, value))
    return type(value) is SymInt


def _names_in(values: Sequence[Any]) -> set[str]:
    names: set[str] = set()
    for value in values:
        if type(value) is SymInt:
            names |= value.names
        elif isinstance(value, (tuple, list)):
            names |= _names_in(value)
    return names
