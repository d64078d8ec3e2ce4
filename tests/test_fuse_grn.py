"""`fuse_grn` on the ConvNeXt V2 of transformers and of timm."""

import copy
import pickle
import warnings

import pytest
import torch
from cases import thorough
from torch import nn

from numba_gelu_sum import GeluGRN, fuse_grn

DEPTHS, WIDTHS = [1, 2, 1, 1], [4, 8, 8, 16]


def from_transformers(**options):
    library = pytest.importorskip("transformers", reason="needs transformers")
    config = library.ConvNextV2Config(depths=DEPTHS, hidden_sizes=WIDTHS, **options)
    return library.ConvNextV2Model(config)


def from_timm(**options):
    library = pytest.importorskip("timm", reason="needs timm")
    return library.create_model("convnextv2_tiny", depths=DEPTHS, dims=WIDTHS, **options)


MODELS = {
    "transformers": from_transformers,
    "transformers tanh": lambda: from_transformers(hidden_act="gelu_pytorch_tanh"),
    "timm": from_timm,
    "timm channels first": lambda: from_timm(conv_mlp=True, act_layer="gelu_tanh"),
}


def trained(model):
    for name, parameter in model.named_parameters():
        if ".grn." in name:
            nn.init.normal_(parameter)
    return model


def output(model, images):
    result = model(images)
    return getattr(result, "last_hidden_state", result)


def sites(model):
    return [(name, module) for name, module in model.named_modules() if hasattr(module, "grn")]


@pytest.mark.parametrize("name", [*[*MODELS][::2], *map(thorough, [*MODELS][1::2])])
def test_outputs_gradients_and_a_short_training_run_stay_the_same(device, name):
    plain = trained(MODELS[name]()).to(device).double()
    fused, images = copy.deepcopy(plain), torch.randn(2, 3, 64, 64, device=device).double()
    optimisers = [torch.optim.SGD(model.parameters(), 0.05) for model in (fused, plain)]
    assert fuse_grn(fused) == [name for name, _ in sites(plain)] and len(sites(plain)) == 5
    target, losses = torch.randn_like(output(plain, images)), []
    for _ in range(4):
        found = []
        for model, optimiser in zip((fused, plain), optimisers, strict=True):
            optimiser.zero_grad()
            (loss := ((y := output(model, images)) - target).square().mean()).backward()
            found.append({n: p.grad for n, p in model.named_parameters()} | {"y": y, "loss": loss})
            optimiser.step()
        torch.testing.assert_close(*found)
        losses.append(loss.item())
    assert losses[-1] < losses[0]


@pytest.mark.parametrize("name", [*MODELS][::2])
def test_parameters_checkpoints_and_copies(name):
    model, other, images = trained(MODELS[name]()).eval(), MODELS[name](), torch.randn(1, 3, 32, 32)
    before, wanted = [*model.named_parameters()], output(model, images)
    fuse_grn(model)
    assert [(n, id(p)) for n, p in model.named_parameters()] == [(n, id(p)) for n, p in before]
    assert not any(module.training for module in model.modules())
    other.load_state_dict(model.state_dict())
    model.load_state_dict(other.state_dict())
    modules = [*model.modules()]
    with warnings.catch_warnings(action="error"):
        assert fuse_grn(model) == [] and [*model.modules()] == modules
    for one in (other.eval(), copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        torch.testing.assert_close(output(one, images), wanted, rtol=1e-4, atol=1e-4)
    with pytest.raises(ValueError, match="x must have 4 axes"):
        sites(model)[0][1].grn(torch.randn(2, 3, 16))


def subclassed(module):
    module.__class__ = type(type(module).__name__, (type(module),), {})


SPOILERS = {
    "another activation": lambda site: setattr(site, "act", nn.ReLU()),
    "a subclass of the block": subclassed,
    "a subclass of GELU": lambda site: subclassed(site.act),
    "a subclass of the GRN": lambda site: subclassed(site.grn),
    "a hook on GELU": lambda site: site.act.register_forward_hook(print),
    "a hook on the GRN": lambda site: site.grn.register_forward_pre_hook(print),
    "a backward hook": lambda site: site.grn.register_full_backward_hook(print),
    "a patched forward": lambda site: setattr(site.grn, "forward", torch.relu),
    "a further buffer": lambda site: site.grn.register_buffer("count", torch.zeros(())),
}


@pytest.mark.parametrize("spoiler", SPOILERS)
@pytest.mark.parametrize("name", [*MODELS][::2])
def test_a_site_that_may_differ_is_left_alone(name, spoiler):
    (_, first), *others = sites(model := MODELS[name]())
    SPOILERS[spoiler](first)
    children = [*first.children()]
    assert fuse_grn(model) == [name for name, _ in others]
    assert [*first.children()] == children and type(others[0][1].grn) is GeluGRN


def test_a_dropout_that_can_be_active_is_left_alone():
    (_, first), *others = sites(model := from_timm().eval())
    first.drop1.p = 0.1
    assert fuse_grn(model) == [name for name, _ in others]


def test_a_model_with_no_site_gets_a_warning():
    with pytest.warns(UserWarning, match="found no GELU before a GRN") as caught:
        assert fuse_grn(nn.Sequential(nn.GELU())) == []
    assert caught[0].filename == __file__
    with pytest.raises(TypeError, match="model must be"):
        fuse_grn({})


def test_neither_library_is_imported(python):
    script = """
        import sys, torch, numba_gelu_sum
        numba_gelu_sum.fuse_grn(numba_gelu_sum.GeluGRN(3))
        print({"timm", "transformers"} & {*sys.modules})
    """
    assert python(script) == "set()"
