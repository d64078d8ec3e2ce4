"""The general kernel is right for any small job, and so a program waits for few compiles."""

import random

import pytest
import torch
from cases import (
    DTYPES,
    FAMILIES,
    assert_right,
    assert_right_gradient,
    cuda_fuses,
    cuda_plan,
    layouts,
    options_for,
    strided_tensor,
    tuned,
    views_of,
    weighted_layouts,
    weighted_tensors,
    weights,
)
from properties import assume, given, settings, st

from _numba_gelu_sum.ops import reduce as reduce_op
from benchmarks.waits import SCENARIOS


def variants_of_a_step(x, dim, mean, **others):
    """Of a forward pass, and of a backward pass for each input that is trained."""
    inputs = {"x": x} | {name: one for name, one in others.items() if one is not None}
    request, result = options_for(x.dim(), dim, mean), x.new_empty(x.to("meta").sum(dim).shape)
    jobs = reduce_op.forward_jobs(views_of(**inputs, out=result), request, cuda_fuses)
    trained = [name for name in others if name in inputs and inputs[name].requires_grad]
    for of in trained or ["x"]:
        stored = {"stored": x} if [of] == trained[:1] else {}
        views = views_of(**inputs, grad_output=result, out=inputs[of], **stored)
        jobs += reduce_op.backward_jobs(views, request, of, cuda_fuses)
    return {launch.variant for job in jobs for launch in cuda_plan(job)}


def needs_of_masked_training(batch, width):
    """The sets of kernels that its steps need, as their length varies."""
    bias, needs = torch.empty(width).bfloat16().requires_grad_(), set()
    for length in range(4, 1200, 3):
        x, mask = bias.new_empty(batch, length, width), torch.ones(batch, length, 1).bool()
        needs.add(frozenset(variants_of_a_step(x, 1, True, weight=mask, bias=bias)))
    return needs


@pytest.mark.parametrize(("batch", "width"), [(32, 768), (24, 1024), (64, 512)])
def test_masked_training_needs_three_kernels_and_pauses_once_whatever_the_lengths(batch, width):
    assert [*map(len, needs_of_masked_training(batch, width))] == [3]


@pytest.mark.parametrize(("batch", "width"), [(8, 1024), (16, 768), (32, 256), (4, 128), (1, 512)])
def test_masked_training_on_smaller_batches_needs_three_kernels_too(batch, width):
    assert len(set().union(*needs_of_masked_training(batch, width))) <= 3


def test_a_masked_mean_counts_its_mask_in_its_one_launch():
    for length in range(16, 300, 7):
        x, mask = torch.empty(32, length, 640).bfloat16(), torch.empty(32, length, 1).bool()
        views = views_of(x=x, weight=mask, out=x[:, 0].clone())
        (job,) = reduce_op.forward_jobs(views, options_for(3, 1, True), cuda_fuses)
        assert [launch.variant.family for launch in cuda_plan(job)] == ["columns"]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("name", "most"), [("25 tiny calls", 8), ("300 small calls", 16)])
def test_small_calls_of_any_kind_share_their_kernels(name, most, seed):
    rng, variants = random.Random(seed), set()
    for _ in range(SCENARIOS[name].steps):
        x, dim, weight, bias = SCENARIOS[name].draw(rng)
        variants |= variants_of_a_step(x, dim, rng.random() < 0.5, weight=weight, bias=bias)
    assert len(variants) <= most


@pytest.mark.parametrize("case", [case for case in FAMILIES if "d" in case.family][::2], ids=str)
def test_it_adds_every_term_once(emulator, case):
    x = case.tensor(torch.bfloat16, "cpu").random_(8, 100)
    out, launches = emulator.reduce(x, case.dim, out=torch.full(x.sum(case.dim).shape, torch.nan))
    assert {launch.variant.family for launch in launches} == {"general"}
    assert torch.equal(out, x.float().sum(case.dim))


@pytest.mark.parametrize(
    ("weight_dtype", "shape"),
    [(torch.bool, (1301, 3)), (torch.int64, (7, 2)), (torch.float16, (530,)), (torch.int8, (600,))],
    ids=str,
)
@tuned(unbatched_elements=0, max_small_steps=4, max_unbatched_steps=1)
def test_batches_of_steps_weigh_and_count_every_term_once(emulator, weight_dtype, shape):
    x, bias = torch.empty(shape).random_(8, 100).bfloat16(), torch.ones(shape[1:])
    weight = (
        weights(shape, weight_dtype, "cpu").floor_divide(1)
        if weight_dtype != torch.bool
        else x > 30
    )
    wanted = (weight * (x + bias).double()).sum(0) / weight.double().sum(0)
    x[weight == 0] = torch.nan
    out = torch.full(shape[1:], torch.nan)
    _, launches = emulator.reduce(x, 0, True, out=out, weight=weight, bias=bias)
    assert (launches[0].variant.unroll > 1) == (weight_dtype != torch.int8)
    assert torch.equal(out, wanted.float())


def test_any_layout(emulator):
    @settings(max_examples=30)
    @given(layouts(most_elements=600), st.sampled_from(DTYPES), st.booleans())
    def check(drawn, dtype, mean):
        *where, dim = drawn
        x = strided_tensor(*where, dtype, "cpu")
        assume(x.numel())
        result, _ = emulator.reduce(x, dim, mean)
        assert_right(result, x, dim, mean=mean)
        gradient, _ = emulator.gradient(result, x, dim, mean)
        assert_right_gradient(gradient, x, result, dim, mean=mean)

    check()


def test_any_operands(emulator):
    weight_dtypes = st.sampled_from([*DTYPES, torch.bool, torch.int8, torch.int64])

    @settings(max_examples=30)
    @given(
        weighted_layouts(most_elements=400), st.sampled_from(DTYPES), weight_dtypes, st.booleans()
    )
    def check(drawn, dtype, weight_dtype, mean):
        x, dim, weight, bias = weighted_tensors(drawn, dtype, weight_dtype, "cpu")
        others = {"weight": weight, "bias": bias}
        result, _ = emulator.reduce(x, dim, mean, **others)
        assert_right(result, x, dim, mean=mean, **others)
        grad_output = torch.randn_like(result)
        for of, tensor in others.items():
            if tensor is not None and tensor.is_floating_point():
                gradient, of_x, _ = emulator.gradient_pair(grad_output, x, dim, mean, of, **others)
                assert_right_gradient(gradient, x, grad_output, dim, mean=mean, of=of, **others)
                assert_right_gradient(of_x, x, grad_output, dim, mean=mean, **others)

    check()
