"""Records what a module's `forward` does as torch.fx graphs, in which each child is one node.

`symbolic_trace` would stop at a branch on a size, and would let `forward` change the model. So
this runs `forward` on a copy, once for each way through its branches.
"""

import contextlib
import inspect
import itertools
import random
import sys
import warnings
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.fx import Graph, Node, Proxy
from torch.fx.proxy import GraphAppendingTracer

INPUT = object()  # Among the arguments of a trace, this stands for any tensor.
_MAX_PATHS = 64


class LeftAlone(Exception):
    """Says why a site is not fused."""


class Path(NamedTuple):
    """One way through a `forward`. A child's node has its "module" and "caller" in `meta`."""

    graph: Graph
    kept: set[Node]  # results that `forward` stored somewhere, a use that no node shows
    sets_attributes: bool


def all_paths(module: nn.Module) -> list[Path]:
    """Trace the module's `forward` with and without each optional argument."""
    declared = inspect.signature(module.forward).parameters.values()
    parameters = [p for p in declared if p.kind != p.VAR_KEYWORD]
    optional = [p.name for p in parameters if p.default is not p.empty]
    required = [p for p in parameters if p.default is p.empty]
    args = [INPUT for p in required if p.kind != p.KEYWORD_ONLY]
    named = [p.name for p in required if p.kind == p.KEYWORD_ONLY]
    traced: list[Path] = []
    for is_given in itertools.product((False, True), repeat=len(optional)):
        kwargs = dict.fromkeys([*named, *itertools.compress(optional, is_given)], INPUT)
        traced += paths(module, args, kwargs)
        if len(traced) > _MAX_PATHS:
            raise LeftAlone(f"{type(module).__name__}.forward has too many branches")
    return traced


def paths(
    module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any], rank: int | None = None
) -> list[Path]:
    """Trace each path in training and in evaluation, except where `forward` refuses its input."""
    traced, name = [], type(module).__name__
    untried: list[tuple[bool, tuple[bool, ...]]] = [(True, ()), (False, ())]
    for tried, (training, answers) in enumerate(untried):
        if tried == _MAX_PATHS:
            raise LeftAlone(f"{name}.forward has too many branches")
        tracer = _Tracer(answers, rank)
        try:
            traced.append(tracer.run(module, training, args, kwargs))
        except (AssertionError, ValueError):
            pass
        except Exception as error:
            raise LeftAlone(f"{name}.forward cannot be traced: {error!r:.80}") from error
        for k in range(len(answers), len(tracer.answers)):
            untried.append((training, (*tracer.answers[:k], True)))
    return traced


def copy_of(
    module: nn.Module, replace: Callable[[Tensor], Any], on_child: Callable[..., None] | None = None
) -> nn.Module:
    """Copy a module without its hooks, replacing each tensor. The two share no list or dict."""
    copies: dict[int, nn.Module] = {}

    def copied(value: Any) -> Any:
        if isinstance(value, Tensor):
            return replace(value)
        if type(value) in (list, tuple, set):
            return type(value)(map(copied, value))
        if type(value) in (dict, OrderedDict):
            return type(value)((key, copied(item)) for key, item in value.items())
        if isinstance(value, nn.Module) and id(value) not in copies:
            copies[id(value)] = new = object.__new__(type(value))
            for name, item in vars(value).items():
                vars(new)[name] = {} if name.endswith("_hooks") else copied(item)
            vars(new).pop("_compiled_call_impl", None)
            if on_child and value is not module:
                on_child(value, new)
        return copies.get(id(value), value)

    return copied(module)


@contextlib.contextmanager
def leaving_no_trace() -> Iterator[None]:
    """Keep a `forward`'s random draws and warnings from the user, and the user's modes from it."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with (
            torch.random.fork_rng(devices=[]),
            torch.device("cpu"),
            torch.inference_mode(False),
            torch.enable_grad(),
            warnings.catch_warnings(action="ignore"),
        ):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


class _Tracer(GraphAppendingTracer):
    """Decides each branch on a tensor by the next of its `answers`, and by False after those."""

    def __init__(self, answers: Sequence[bool], rank: int | None) -> None:
        super().__init__(Graph())
        self.answers, self._asked, self._rank = [*answers], 0, rank
        self._proxies: list[weakref.ref[Proxy]] = []

    def run(
        self, module: nn.Module, training: bool, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Path:
        def given(value: Any) -> Any:
            return self._input("input", self._rank) if value is INPUT else value

        copy = copy_of(module, lambda tensor: self._input("tensor", tensor.dim()), self._record)
        copy.training = training
        args, kwargs = [*map(given, args)], {name: given(arg) for name, arg in kwargs.items()}
        before = _attributes(copy)
        self.graph.output(self.create_arg(type(module).forward(copy, *args, **kwargs)))
        # A proxy that is still alive was stored somewhere by `forward`.
        kept = {proxy.node for ref in self._proxies if (proxy := ref()) is not None}
        return Path(self.graph, kept, _attributes(copy) != before)

    def proxy(self, node: Node) -> Proxy:
        node.meta["records_gradient"] = torch.is_grad_enabled()
        proxy = (_ChildsResult if node.op == "call_module" else Proxy)(node, self)
        if node.op != "placeholder":
            self._proxies.append(weakref.ref(proxy))
        return proxy

    def to_bool(self, obj: Proxy) -> bool:
        self._asked += 1
        self.answers += [False] * (self._asked - len(self.answers))
        return self.answers[self._asked - 1]

    def create_arg(self, a: Any) -> Any:
        try:
            return super().create_arg(a)
        except NotImplementedError:  # The graph holds the object, so results inside it are `kept`.
            return a

    def _input(self, name: str, rank: int | None) -> Proxy:
        proxy = self.create_proxy("placeholder", name, (), {})
        if rank is not None:
            vars(proxy).update(ndim=rank, dim=lambda: rank)
        return proxy

    def _record(self, child: nn.Module, copy: nn.Module) -> None:
        """Have a child's copy add one node to the graph, in place of running."""

        def forward(*args: Any, **kwargs: Any) -> Proxy:
            frame: Any = sys._getframe(1)
            while frame.f_globals.get("__name__") == nn.Module.__module__:
                frame = frame.f_back
            proxy = self.create_proxy("call_module", "child", args, kwargs)
            proxy.node.meta.update(module=child, caller=frame.f_code.co_qualname)
            return proxy

        vars(copy)["forward"] = forward


class _ChildsResult(Proxy):
    def __getattr__(self, name: str) -> Any:
        """Even reading the result's shape is a use of it, though torch.fx would record none."""
        if not name.startswith("_"):
            self.tracer.create_proxy("call_function", getattr, (self, name), {})
        return super().__getattr__(name)


def _attributes(module: nn.Module) -> dict[str, Any]:
    return {
        name: [*map(id, value)] if isinstance(value, (list, dict, set)) else id(value)
        for name, value in vars(module).items()
    }
