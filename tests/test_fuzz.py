"""A few seconds of the fuzzer, and the proof that it would notice a fault."""

import itertools

import fuzz
import pytest
import torch
from cases import thorough

import numba_gelu_sum


@pytest.mark.parametrize("first", [*range(0, 40, 10), *map(thorough, range(40, 80, 10))])
def test_random_calls_are_right_and_repeat_their_bits(device, first):
    for seed in range(first, first + (10 if device == "cpu" else 5)):
        if report := fuzz.failure(seed, device, quick=True):
            pytest.fail(report, pytrace=False)


@pytest.mark.parametrize(
    ("factors", "complaint"), [([1.01], "times the bound"), ([1, 1 + 2e-7], "changed their bits")]
)
def test_a_fault_is_reported_with_the_way_to_replay_it(monkeypatch, factors, complaint):
    def is_plain_sum(case):
        return (len(case.inputs), case.mean, case.dtype) == (1, False, torch.float32)

    def faulty(*args, **options):
        return numba_gelu_sum.gelu_sum(*args, **options) * next(turns)

    turns = itertools.cycle(factors)
    seed = next(seed for seed in range(0, 160, 2) if is_plain_sum(fuzz.Case(seed, "cpu", True)))
    monkeypatch.setattr(fuzz, "gelu_sum", faulty)
    report = fuzz.failure(seed, "cpu", quick=True)
    assert complaint in report and f"--seed {seed} --cases 1 --quick" in report


def test_a_large_call_with_a_bias_repeats_its_bits(device):
    x, bias = torch.randn(64, 133313, device=device), torch.randn(133313, device=device)
    first = numba_gelu_sum.gelu_sum(x, bias=bias)
    for _ in range(30 if device == "cuda" else 2):
        torch.randn_like(x).erf_()  # leaves other values in the registers
        assert torch.equal(numba_gelu_sum.gelu_sum(x, bias=bias), first)
