"""Training steps of ConvNeXt V2 tiny, as timm and transformers build it, under autocast."""

import copy
import importlib.util
import json
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from numba_gelu_sum import fuse_grn

from . import timing, waits
from .cases import agrees

_BLOCKS = "ConvNeXtBlock", "ConvNextV2Layer"
_CONFIGS = {"tiny": {}, "nano": {"depths": [2, 2, 8, 2], "hidden_sizes": [80, 160, 320, 640]}}


def build(library: str, size: str = "tiny") -> nn.Module:
    """With random weights, in the layout in which its convolutions are fastest."""
    module = importlib.import_module(library)
    if library == "timm":
        model = module.create_model(f"convnextv2_{size}")
    else:
        model = module.ConvNextV2Model(module.ConvNextV2Config(**_CONFIGS[size]))
    for name, parameter in model.named_parameters():
        if ".grn." in name:  # they start at zero
            nn.init.normal_(parameter, std=0.3)
    return model.to(memory_format=torch.channels_last)


def step_of(model: nn.Module, images: Tensor) -> Callable[[], list[Tensor]]:
    """A forward and a backward pass, which give the output and every parameter's gradient."""

    def step() -> list[Tensor]:
        with torch.autocast("cuda", torch.bfloat16, enabled=images.is_cuda):
            output = model(images)
        output = getattr(output, "pooler_output", output).float()
        loss = (output - torch.arange(output.shape[1], device=output.device).cos()).square().mean()
        return [output.detach(), *torch.autograd.grad(loss, [*model.parameters()])]

    return step


def random_images(batch: int, device: str) -> Tensor:
    return torch.randn(batch, 224, 224, 3, device=device).permute(0, 3, 1, 2)


def measure(with_compile: bool) -> Iterator[dict[str, Any]]:
    for library in filter(importlib.util.find_spec, ("timm", "transformers")):
        for batch in (128, 1):
            yield run(library, batch, with_compile and (library, batch) == ("timm", 128))


def run(library: str, batch: int, with_compile: bool) -> dict[str, Any]:
    torch.compiler.reset()
    models = {"eager": build(library).cuda()}
    fuse_grn(models.setdefault("ours", copy.deepcopy(models["eager"])))
    for name, source in (("compile", "eager"), ("both", "ours")) if with_compile else ():
        for block in models.setdefault(name, copy.deepcopy(models[source])).modules():
            if type(block).__name__ in _BLOCKS:
                block.compile(dynamic=False)
    images = random_images(batch, "cuda")
    steps = {name: step_of(model, images) for name, model in models.items()}
    with torch._dynamo.config.patch(recompile_limit=32):  # all blocks share one function
        wanted = steps["eager"]()
        for name, step in steps.items():
            if not all(map(agrees, step(), wanted)):
                raise ArithmeticError(f"{name} disagrees with {library}'s own model")
    del wanted
    walls = timing.measure(steps, "cuda", rounds=5 if batch > 1 else 15, device_time=False)
    results = {
        name: {
            "ms": round(_kernel_time(step) / 1e3, 2),
            "wall ms": round(walls[name]["wall"] / 1e3, 2),
            "MiB": round(timing.peak_bytes(step) / 2**20),
        }
        for name, step in steps.items()
    }
    return {"group": "convnext", "library": library, "batch": batch, "results": results}


def _kernel_time(step: Callable[[], object]) -> float:
    """Microseconds, from the profiler: a step has more launches than a GPU's queue holds."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        step()
        torch.cuda.synchronize()
    return sum(event.self_device_time_total for event in profile.key_averages())


def first_step(library: str, device: str, batch: int) -> dict[str, Any]:
    """Our compiling in a new process with an empty cache."""
    ours = waits.in_a_new_process(__name__, library, device, str(batch))
    return {"scenario": "ConvNeXt V2's first step", "ours": ours}


if __name__ == "__main__":
    chosen, where, size = sys.argv[1:]
    fuse_grn(fused := build(chosen).to(where))
    with waits.logged_compiles() as compiles:
        step_of(fused, random_images(int(size), where))()
    seconds = sum(record.args[-1] for record in compiles)
    print(json.dumps({"seconds": round(seconds, 2), "kernels": len(compiles)}))
