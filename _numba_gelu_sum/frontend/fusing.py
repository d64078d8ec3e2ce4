"""`fuse_grn`: where the models of timm and transformers have GELU and then a GRN."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn

# Classes go by their names, so that neither library is imported and no subclass matches.
_TIMM_MLP, _TIMM_GRN = "timm.layers.mlp.GlobalResponseNormMlp", "timm.layers.grn.GlobalResponseNorm"
_HF_LAYER, _HF_GRN = (
    f"transformers.models.convnextv2.modeling_convnextv2.ConvNextV2{name}"
    for name in ("Layer", "GRN")
)
_FORMS = {
    "timm.layers.activations.GELU": "none",
    "timm.layers.activations.GELUTanh": "tanh",
    "transformers.activations.GELUActivation": "none",
    "transformers.activations.GELUTanh": "tanh",
    "transformers.activations.PytorchGELUTanh": "tanh",
    "transformers.activations.NewGELUActivation": "tanh",
    "transformers.activations.AccurateGELUActivation": "tanh",
}
_TIMM_AXES = {((1, 2), -1, (1, 1, 1, -1)): True, ((2, 3), 1, (1, -1, 1, 1)): False}


class _Site(NamedTuple):
    before: tuple[str, ...]  # the owner's modules from GELU up to the GRN
    eps: float
    channels_last: bool


def fuse(model: nn.Module, fused_class: Callable[..., Any]) -> list[str]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    changed = []
    for name, owner in [*model.named_modules()]:
        site = _site(owner)
        if site and _is_as_built(owner, site) and (form := _form(owner.get_submodule("act"))):
            old = owner.get_submodule("grn")
            options = {"eps": site.eps, "channels_last": site.channels_last}
            new = fused_class(old.get_parameter("weight").numel(), approximate=form, **options)
            new.weight, new.bias, new.rank = old.weight, old.bias, 4
            owner.grn = new.train(old.training)
            for child in site.before:
                setattr(owner, child, nn.Identity().train(old.training))
            changed.append(name)
    if not changed and not any(type(module) is fused_class for module in model.modules()):
        warnings.warn("fuse_grn found no GELU before a GRN that it could fuse", stacklevel=3)
    return changed


def _site(owner: Any) -> _Site | None:
    """What a module does from GELU to its GRN, if it is one that we know."""
    kinds = _class_name(owner), _class_name(getattr(owner, "grn", None))
    if kinds == (_HF_LAYER, _HF_GRN):
        return _Site(("act",), 1e-6, True)
    if kinds != (_TIMM_MLP, _TIMM_GRN):
        return None
    grn, dropout = owner.grn, owner.drop1
    idle = type(dropout) is nn.Identity or (type(dropout) is nn.Dropout and dropout.p == 0)
    last = _TIMM_AXES.get((grn.spatial_dim, grn.channel_dim, grn.wb_shape))
    return _Site(("act", "drop1"), grn.eps, last) if idle and last is not None else None


def _form(act: nn.Module) -> str | None:
    return act.approximate if type(act) is nn.GELU else _FORMS.get(_class_name(act))


def _is_as_built(owner: Any, site: _Site) -> bool:
    replaced = [getattr(owner, child) for child in (*site.before, "grn")]
    own = sorted(name for name, _ in (*owner.grn.named_parameters(), *owner.grn.named_buffers()))
    hooked = "forward" in vars(owner) or any(map(_is_hooked, replaced))
    return own == ["bias", "weight"] and not hooked


def _class_name(module: Any) -> str:
    return f"{type(module).__module__}.{type(module).__qualname__}"


def _is_hooked(module: nn.Module) -> bool:
    """Some libraries hook a module by giving it a `forward` of its own."""
    return any(
        name == "forward" or (name.endswith("_hooks") and value)
        for name, value in vars(module).items()
    )
