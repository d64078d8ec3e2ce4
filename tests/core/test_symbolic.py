"""A trace gives what the traced code gives, for any numbers that pass its guards."""

import math
import operator
import struct

import pytest
import torch
from cases import layouts
from properties import given, settings, st

from _numba_gelu_sum.core import symbolic
from _numba_gelu_sum.core.layout import ceil_div, floor_power_of_two, strides_like
from _numba_gelu_sum.core.symbolic import Trace, Untraceable, as_size, maximum, minimum, where

STEPS = [
    *(operator.add, operator.sub, operator.mul, operator.mul, operator.or_, operator.and_),
    *(operator.lt, operator.le, operator.eq, operator.ne, operator.gt, operator.ge),
    *(minimum, maximum, min, max),
    lambda a, b: a // maximum(b, 1),
    lambda a, b: a % (b or 3),
    lambda a, b: ceil_div(a, maximum(b, 1)),
    lambda a, b: floor_power_of_two(abs(a)) >> (b > 2),
    lambda a, b: where((a > 4) & (b != 2) | (a == b), -a, b),
    lambda a, b: a if b else 5,
    lambda a, b: symbolic.specialised(a) * b,
    lambda a, b: symbolic.call(math.gcd, a, b),
]
numbers = st.tuples(*[st.integers(0, 9)] * 3, st.integers(-9, 9))


@settings(max_examples=600)
@given(
    st.lists(st.tuples(st.sampled_from(STEPS), st.integers(0, 99), st.integers(0, 99)), max_size=9),
    numbers,
    st.lists(numbers, min_size=8, max_size=8),
)
def test_random_arithmetic(steps, example, others):
    def program(given):
        values = [0, 1, 4, -2, *map(as_size, given[:3]), given[3]]
        for step, a, b in steps:
            values.append(step(values[-1 - a % len(values)], values[-1 - b % len(values)]))
        return tuple(values)

    trace = Trace()
    traced = trace.compile(program(trace.parameter(example)))
    assert traced(example) == program(example)
    for other in others:
        assert type(traced(other)) is int or traced(other) == program(other)


def test_rules_that_only_choose_a_number_need_no_guard():
    trace = Trace()
    a, b = map(as_size, trace.parameter((5, 7)))
    assert a * (4 * b) == b * a * 4 and a < a * b and 0 not in (a, b) and a * 16 % 8 == 0
    traced = trace.compile([minimum(a, b), where(a > 6, 0, maximum(a, b, 3))])
    assert len(trace.guards) == 2
    assert (traced((9, 2)), traced((2, 2)), traced((1, 2)), traced((2, 0))) == (
        (2, 0),
        (2, 3),
        0,
        1,
    )


def test_packing_keeps_the_padding():
    def pack(a, b):
        return symbolic.pack("iqifdii0q", (a, 1, 2, 1 / b, 0.5, b, a > b))

    trace = Trace()
    traced = trace.compile(pack(trace.parameter(3), trace.parameter(4)))
    assert traced(9, 8) == pack(9, 8) == struct.pack("iqifdii0q", 9, 1, 2, 1 / 8, 0.5, 8, 1)


@pytest.mark.parametrize("use", [range, hash, int, float, lambda n: [0][n], math.isqrt])
def test_no_size_becomes_a_constant_unnoticed(use):
    with pytest.raises(Untraceable):
        use(Trace().parameter(3))


any_strides = st.integers(1, 5).flatmap(
    lambda rank: st.tuples(
        *[st.lists(st.integers(0, n), min_size=rank, max_size=rank) for n in (4, 9)]
    )
)


@settings(max_examples=1000)
@given(layouts().map(lambda drawn: drawn[:2]) | any_strides)
def test_a_gradients_strides_are_those_of_empty_like(drawn):
    x = torch.empty_strided(*drawn)
    assert strides_like(tuple(x.shape), x.stride()) == torch.empty_like(x).stride()
