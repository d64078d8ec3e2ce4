"""What may be watching a pass, and so decide its route to the kernels."""

import contextlib
from typing import NamedTuple

import torch
from torch.autograd import forward_ad
from torch.overrides import BaseTorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint


class Watching(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return operator(*args, **kwargs or {})


WATCHERS = {
    "nothing": contextlib.nullcontext,
    "profiler": torch.autograd.profiler.profile,
    "dispatch mode": Watching,
    "function mode": BaseTorchFunctionMode,
    "default device": lambda: torch.device("cpu"),
    "forward mode": forward_ad.dual_level,
}


class Routes(NamedTuple):
    """The watcher of each pass. With one for a recomputation, the call is checkpointed."""

    of_forward: str = "nothing"
    of_recomputation: str | None = None
    of_backward: str = "nothing"

    @classmethod
    def drawn(cls, draw):
        forward, again, backward = (draw.choice([*WATCHERS, "nothing"]) for _ in range(3))
        return cls(forward, again if draw.random() < 0.7 else None, backward)

    def forward(self, function):
        def contexts():  # the backward pass's watcher sees the recomputation too, and may not nest
            again = (
                "nothing" if self.of_recomputation == self.of_backward else self.of_recomputation
            )
            return contextlib.nullcontext(), WATCHERS[again]()

        with WATCHERS[self.of_forward]():
            if self.of_recomputation is None:
                return function()
            return checkpoint(function, use_reentrant=False, context_fn=contexts)

    def backward(self, outputs, inputs, grad_output):
        with WATCHERS[self.of_backward]():
            return torch.autograd.grad(outputs, inputs, grad_output)


DIRECT = Routes()
