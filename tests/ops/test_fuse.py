"""Which sites `fuse_grn` fuses, and what it leaves of the model."""

import copy
import io
import pickle
import random
import warnings

import grn_models
import numpy as np
import pytest
import torch
from grn_models import FORMS, IMAGE, NEAR_MISSES, Block, C, Response, usual
from grn_sites import assert_same_step, fused_calls, pair
from torch import nn

from numba_gelu_sum import GeluGRN, fuse_grn, unfuse_grn


@pytest.mark.parametrize("form", FORMS)
def test_each_form_is_fused_and_right(device, form):
    make, shape = FORMS[form]
    fused, plain = pair(make().to(device).double())
    x, loose = torch.randn(shape, device=device).double(), {"rtol": 1e-4, "atol": 1e-4}
    with fused_calls() as calls:
        assert_same_step(fused, plain, x, **(loose if form == "casts" else {}))
    assert calls.call_count == 1 + (form in ("two sites", "checkpointed"))
    with torch.no_grad():
        torch.testing.assert_close(fused.eval()(x), plain.eval()(x), **loose)


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_is_left_alone_and_named(name):
    model = nn.Sequential(NEAR_MISSES[name](), Block())
    before = [(type(one), dict(vars(one))) for one in model[0].modules()]
    with pytest.warns(UserWarning, match=r"were:\n  0\.norm: [^\n]+$") as caught:
        assert fuse_grn(model) == ["1"]
    assert [one.filename for one in caught] == [__file__]
    assert [(type(one), vars(one)) for one in model[0].modules()] == before


class Wrapper(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.grn = inner

    def forward(self, x):
        return self.grn(x)


def shared_gelu(model):
    model.append(model[0].act)


SPOILERS = {
    "GELU before it has a hook": lambda m: m[0].act.register_forward_hook(print),
    "Identity before it has a hook": lambda m: m[0].drop.register_forward_pre_hook(print),
    "it has a hook": lambda m: m[0].norm.register_full_backward_hook(print),
    "patched forward; fuse before offloading": lambda m: setattr(m[0], "forward", torch.relu),
    "has a hook or a patched forward": lambda m: setattr(m[0].act, "forward", torch.relu),
    "does not come straight from a GELU": lambda m: setattr(m[0], "norm", Wrapper(m[0].norm)),
    "GELU is used elsewhere": shared_gelu,
}


@pytest.mark.parametrize("reason", SPOILERS)
def test_the_warning_gives_the_reason(reason):
    SPOILERS[reason](model := nn.Sequential(Block(), Block()))
    with pytest.warns(UserWarning, match=rf"0\.norm[.a-z]*: .*{reason}"):
        assert fuse_grn(model) == ["1"]


def test_a_model_with_no_site_gets_a_warning():
    with pytest.warns(UserWarning, match="found no GELU before a GRN"):
        assert fuse_grn(nn.Sequential(nn.GELU(), nn.LayerNorm(3), nn.LazyLinear(3))) == []
    assert fuse_grn(nn.Sequential(GeluGRN(3))) == []
    for function in (fuse_grn, unfuse_grn):
        with pytest.raises(TypeError, match="model must be"):
            function({})


def test_a_block_that_is_used_twice_is_fused_once():
    fused, plain = pair(nn.Sequential(block := Block(), block).double(), ["0"])
    assert_same_step(fused, plain, torch.randn(IMAGE).double())


def test_the_model_keeps_its_modules_and_unfusing_leaves_no_trace():
    def described():
        return [(n, id(m), type(m), dict(vars(m))) for n, m in model.named_modules()]

    model, x = nn.Sequential(Block(), Block()), torch.randn(IMAGE)
    before, text, state, wanted = (
        described(),
        repr(model),
        model.state_dict(keep_vars=True),
        model(x),
    )
    assert fuse_grn(model) == ["0", "1"] and fuse_grn(model) == []
    for (_, identity, kind, attributes), module in zip(before, model.modules(), strict=True):
        assert id(module) == identity and isinstance(module, kind)
        assert all(vars(module)[name] is value for name, value in attributes.items())
    now = model.state_dict(keep_vars=True)
    assert repr(model) == text and [*now] == [*state] and all(now[n] is state[n] for n in now)
    assert unfuse_grn(model) == ["0", "1"] and unfuse_grn(model) == []
    assert described() == before and torch.equal(model(x), wanted)


def test_fusing_changes_no_state_and_draws_no_random_number():
    def restless(m, x, mask):
        m.calls.append(random.random() + np.random.rand() + torch.rand(()).item())
        m.steps.add_(1)
        warnings.warn("a warning of the model's", stacklevel=1)
        return m.norm(m.act(x))

    def draws():
        return random.random(), np.random.rand(), torch.rand(()).item()

    model, found = grn_models.Written(restless), []
    model.calls, model.steps = [], nn.Buffer(torch.zeros(()))
    for action in (lambda model: [""], fuse_grn):
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        with warnings.catch_warnings(action="error"), torch.inference_mode():
            found.append((action(model), draws()))
    assert found[0] == found[1] and model.calls == [] and model.steps == 0


def test_on_meta():
    with torch.device("meta"):
        model = Block()
        assert fuse_grn(model) == [""]
        assert model(torch.empty(IMAGE)).shape == IMAGE
    model.to_empty(device="cpu").load_state_dict((plain := Block()).state_dict())
    assert_same_step(model.double(), plain.double(), torch.randn(IMAGE).double())


def saved_and_loaded(model):
    torch.save(model, stored := io.BytesIO())
    return torch.load(io.BytesIO(stored.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_a_copy_is_fused_and_has_its_own_parameters(duplicate):
    fused, plain = pair(Block().double())
    other = duplicate(fused)
    nn.init.zeros_(fused.norm.a)
    with fused_calls() as calls:
        assert_same_step(other, plain, torch.randn(IMAGE).double())
    assert calls.call_count == 1 and b"_numba_gelu_sum" not in pickle.dumps(other)
    assert unfuse_grn(other) == [""] and type(other.norm) is Response


@pytest.mark.gpu
def test_a_replica_uses_its_own_parameters():
    fused, plain = pair(Block().cuda().double())
    (replica,) = nn.parallel.replicate(fused, [0])
    replica.norm.a = 2 * replica.norm.a
    plain.norm.a.data *= 2
    with fused_calls() as calls:
        torch.testing.assert_close(replica(x := torch.randn(IMAGE).cuda().double()), plain(x))
    assert calls.call_count == 1


HOOKS = {
    "forward": lambda module, see: module.register_forward_hook(lambda _, x, y: see([*x, y])),
    "pre": lambda module, see: module.register_forward_pre_hook(lambda _, x: see(x)),
    "backward": lambda m, see: m.register_full_backward_hook(lambda _, x, y: see([*x, *y])),
    "global": lambda module, see: nn.modules.module.register_module_forward_hook(
        lambda called, x, y: see([*x, y]) if called is module else None
    ),
}


@pytest.mark.parametrize("hook", HOOKS)
@pytest.mark.parametrize("name", ["act", "drop", "norm"])
def test_a_hook_sees_what_it_would_unfused(name, hook):
    models, x, seen = pair(Block().double()), torch.randn(IMAGE).double(), []
    handles = [HOOKS[hook](model.get_submodule(name), seen.append) for model in models]
    try:
        assert_same_step(*models, x)
    finally:
        for handle in handles:
            handle.remove()
    torch.testing.assert_close(*seen)
    with fused_calls() as calls:
        models[0](x)
    assert calls.call_count == 1


CHANGES = {
    "eps": lambda m: setattr(m.norm, "eps", 0.5),
    "the GELU's form": lambda m: setattr(m.act, "approximate", "tanh"),
    "another GELU": lambda m: setattr(m, "act", nn.GELU("tanh")),
    "a folded bias": lambda m: (delattr(m.norm, "b"), setattr(m.norm, "has_bias", False)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_later_change_counts_and_the_site_can_be_fused_again(change):
    formula = grn_models.optional_bias if change == "a folded bias" else usual
    models, x = pair(Block(Response(formula)).double()), torch.randn(IMAGE).double()
    for model in models:
        CHANGES[change](model)
    with fused_calls() as calls:
        assert_same_step(*models, x)
        assert calls.call_count == 0 and fuse_grn(models[0]) == [""]
        assert_same_step(*models, x)
    assert calls.call_count == 1


def test_a_dropout_that_is_switched_on_and_a_forward_that_is_patched():
    fused, plain = pair(Block(drop=nn.Dropout(0.0)))
    fused.drop.p = plain.drop.p = 1.0
    assert torch.equal(fused(x := torch.randn(IMAGE)), plain(x))
    fused.drop.p = plain.drop.p = 0.0
    fused.norm.forward = plain.norm.forward = torch.cos
    assert torch.equal(fused(x), plain(x))


def test_a_module_on_its_own_is_right_or_raises():
    (fused, plain), x = pair(Block()), torch.randn(IMAGE)
    assert torch.equal(fused.norm(fused.drop(fused.act(x))), plain.norm(plain.act(x)))
    assert torch.equal(fused.act(input=x), plain.act(x))
    fused.norm = nn.Tanh()
    with pytest.raises(RuntimeError, match=r"call unfuse_grn\(model\)"):
        fused(x)


def test_inputs_that_it_was_not_proved_for_run_unfused():
    fused, plain = pair(nn.Sequential(nn.GELU(), Response(usual)))
    masked = pair(FORMS["branches"][0]())
    with fused_calls() as calls:
        for x in (torch.randn(3, 5, C), torch.randn(2, 3, 5, 1), torch.randn(IMAGE).bfloat16()):
            assert torch.equal(fused(x), plain(x))
        x, mask = torch.randn(IMAGE), torch.rand(2, 3, 5, 1)
        assert torch.equal(*(model(x, mask) for model in masked))
    assert calls.call_count == 0


def test_no_model_library_is_imported_and_nothing_is_compiled(python):
    script = """
        import sys, grn_models, numba_gelu_sum
        assert numba_gelu_sum.fuse_grn(grn_models.Block()) == [""]
        print({"timm", "transformers", "numba", "llvmlite", "sympy"} & {*sys.modules})
    """
    assert python(script) == "set()"
