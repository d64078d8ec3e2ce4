"""`fuse_grn` and `unfuse_grn`: find a model's sites, and say why any is left alone.

A *site* is a GELU module whose result goes only to a GRN module, perhaps through *idle* modules,
which return their input. Its *owner* is the module whose `forward` calls them.

formulas   proves, from what a module computes, that it is a GELU, a GRN, or idle
tracing    records what a module's `forward` does, on a copy
modules    what the modules of a fused site do when they are called
"""

import functools
import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn
from torch.fx import Node

from . import formulas, modules, tracing
from .tracing import LeftAlone, Path

_NAMED_AS_A_GRN = re.compile(r"grn|global_?response", re.IGNORECASE)
_ROOTS = formulas.NORMS | {"sqrt", "rsqrt", "pow"}  # Any way to write a norm has one of these.
_GIVE_NEW_TENSORS = nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d


def fuse(model: nn.Module, gelu_grn_class: type) -> list[str]:
    def is_fused(module: nn.Module) -> bool:
        return isinstance(module, gelu_grn_class) or bool(modules.role_of(module))

    _check_model(model)
    parents = Counter(id(child) for parent in model.modules() for child in parent._modules.values())
    changed: dict[str, None] = {}  # an ordered set
    reasons: dict[str, LeftAlone] = {}
    with tracing.leaving_no_trace():
        for owner_name, owner in [*model.named_modules()]:
            paths = functools.cache(functools.partial(tracing.all_paths, owner))
            children = _children(owner, owner_name)
            _unfuse_if_changed([*children.values()])
            for name, child in children.items():
                inside_reported = any(name.startswith(f"{other}.") for other in reasons)
                if inside_reported or is_fused(child):
                    continue
                try:
                    if _may_be_a_grn(name, child):
                        _fuse_site(owner, child, paths, parents)
                        changed[owner_name] = None
                except LeftAlone as reason:
                    if isinstance(reason, formulas.NoGrn) or _is_likely_a_grn(name, child):
                        reasons[name] = reason
    if reasons:
        lines = "".join(f"\n  {name}: {reason}" for name, reason in reasons.items())
        warnings.warn(f"fuse_grn left these as they were:{lines}", stacklevel=3)
    elif not any(map(is_fused, model.modules())):
        warnings.warn("fuse_grn found no GELU before a GRN that it could fuse", stacklevel=3)
    return [*changed]


def unfuse(model: nn.Module) -> list[str]:
    _check_model(model)
    changed: dict[str, None] = {}
    for name, owner in model.named_modules():
        for child in filter(modules.role_of, _children(owner, name).values()):
            modules.unmark(child)
            changed[name] = None
    return [*changed]


def _check_model(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")


def _children(owner: nn.Module, prefix: str) -> dict[str, nn.Module]:
    """A list or a dict of modules has no `forward`, so its members count as its parent's."""
    return {} if _is_container(owner) else dict(_members(owner, prefix))


def _members(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    for own_name, child in module.named_children():
        name = f"{prefix}.{own_name}" if prefix else own_name
        yield from _members(child, name) if _is_container(child) else [(name, child)]


def _is_container(module: nn.Module) -> bool:
    is_list = isinstance(module, (nn.ModuleList, nn.ModuleDict))
    return is_list and type(module).forward is nn.Module.forward


def _unfuse_if_changed(children: list[nn.Module]) -> None:
    """A site must be proved again if one of its modules has been replaced or has a new setting."""
    fused = [module for module in children if modules.role_of(module)]
    roles = Counter(map(modules.role_of, fused))
    if roles["gelu"] != roles["grn"] or not all(map(modules.has_its_settings, fused)):
        for module in fused:
            modules.unmark(module)


def _is_named_as_a_grn(name: str, module: nn.Module) -> bool:
    return bool(_NAMED_AS_A_GRN.search(f"{name.rpartition('.')[2]} {type(module).__name__}"))


def _may_be_a_grn(name: str, module: nn.Module) -> bool:
    """A cheap first test, so that few of a model's modules are traced."""
    parameters = [*module.parameters()]
    if not parameters or any(map(nn.parameter.is_lazy, parameters)):
        return False
    channels = parameters[0].numel()
    if not all(p.numel() == max(p.shape, default=0) == channels for p in parameters):
        return False
    return _is_named_as_a_grn(name, module) or bool(formulas.operations_of(module) & _ROOTS)


def _is_likely_a_grn(name: str, module: nn.Module) -> bool:
    """Whether the user would want to know why it was left alone."""
    if _is_named_as_a_grn(name, module) or formulas.operations_of(module) & formulas.NORMS:
        return True
    try:
        return bool(formulas.as_grn(module, (), {}))
    except LeftAlone:
        return False


def _fuse_site(
    owner: nn.Module, grn: nn.Module, paths: Callable[[], list[Path]], parents: Counter[int]
) -> None:
    """Mark the modules of this GRN's site, or raise `LeftAlone` with the reason not to."""
    if any(hasattr(parameter, "device_mesh") for parameter in grn.parameters()):
        raise LeftAlone("its parameters are sharded; fuse before FSDP2")
    if any("forward" in vars(module) for module in (owner, grn)):
        raise LeftAlone("it or its parent has a patched forward; fuse before offloading")
    if next(grn.children(), None) is not None:
        raise LeftAlone("it wraps or holds other modules; fuse before peft or other wrappers")
    if modules.is_watched(grn):
        raise LeftAlone("it has a hook")

    calls = [(path, node) for path in paths() for node in _calls(path, grn)]
    chains = [_chain(path, node) for path, node in calls]
    descriptions = {(*[node.meta["module"] for node in c], c[0].meta["caller"]) for c in chains}
    if len(descriptions) != 1:
        raise LeftAlone("its parent calls it in several ways" if calls else "it is never called")
    gelu, *idle, _, caller = descriptions.pop()
    for module in (gelu, *idle, grn):
        name = type(module).__name__
        counts = [(len(_calls(path, module)), len(_calls(path, grn))) for path in paths()]
        if parents[id(module)] > 1 or not all(uses == grn_uses <= 1 for uses, grn_uses in counts):
            raise LeftAlone(f"the site's {name} is used elsewhere too")
        if modules.is_watched(module):
            raise LeftAlone(f"the {name} before it has a hook or a patched forward")

    # The GRN is proved for one set of constant extra arguments. With any others it runs unfused.
    given = [(node.args[1:], dict(node.kwargs)) for _, node in calls]
    constant = [call for call in given if modules.is_constant([*call[0], *call[1].values()])]
    if not constant:
        raise LeftAlone("it takes more than the GELU's result")
    args, kwargs = constant[0]
    ranks, approximate = formulas.as_grn(grn, args, kwargs), formulas.gelu_approximation(gelu)
    modules.mark(grn, "grn", ranks=ranks, arguments=(*args, *kwargs.items()))
    for module in idle:
        modules.mark(module, "idle")
    modules.mark(gelu, "gelu", form=approximate, caller=caller)


def _calls(path: Path, module: nn.Module) -> list[Node]:
    return [node for node in path.graph.nodes if node.meta.get("module") is module]


def _chain(path: Path, grn: Node) -> list[Node]:
    """The nodes from the GELU to this GRN."""
    chain = [grn]
    while True:
        before = chain[0].args[0] if chain[0].args else None
        if not isinstance(before, Node) or "module" not in before.meta:
            raise LeftAlone("its input does not come straight from a GELU module")
        module, name = before.meta["module"], type(before.meta["module"]).__name__
        is_gelu = bool(formulas.gelu_approximation(module))
        if len(before.args) != 1 or before.kwargs or not (is_gelu or formulas.is_idle(module)):
            raise LeftAlone(f"the {name} before it is no GELU, and is not always idle")
        if len(before.users) > 1 or before in path.kept:
            raise LeftAlone(f"the result of the {name} before it is used elsewhere too")
        if before.meta["records_gradient"] != grn.meta["records_gradient"]:
            raise LeftAlone(f"the {name} before it runs in another gradient mode")
        chain.insert(0, before)
        if is_gelu:
            _check_input_stays(chain, path)
            return chain


def _check_input_stays(chain: list[Node], path: Path) -> None:
    """The GELU's input is read only when the GRN runs, so nothing may write to it meanwhile."""
    x: Any = chain[0].args[0]
    is_new = type(getattr(x, "meta", {}).get("module")) in _GIVE_NEW_TENSORS
    is_private = is_new and len(x.users) == 1 and x not in path.kept
    if not is_private and [node.next for node in chain[:-1]] != chain[1:]:
        raise LeftAlone("other work between the GELU and it could change the GELU's input")
