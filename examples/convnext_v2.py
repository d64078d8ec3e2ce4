"""ConvNeXt V2 tiny before and after `fuse_grn`: the same results in less time and memory."""

import argparse
import copy
import sys
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parent.parent))  # so that a checkout needs no install
from benchmarks import convnext, timing
from benchmarks.cases import agrees
from numba_gelu_sum import fuse_grn


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--library", choices=["transformers", "timm"], default="transformers")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--batch", type=int, help="by default 128 on a GPU, and else 1")
    options = parser.parse_args()
    device, batch = options.device, options.batch or (128 if options.device == "cuda" else 1)

    plain = convnext.build(options.library).to(device)
    fused = copy.deepcopy(plain)
    print(f"Fused {len(fuse_grn(fused))} blocks.")  # the one line that your own model needs

    images = convnext.random_images(batch, device)
    steps = {"eager": convnext.step_of(plain, images), "fused": convnext.step_of(fused, images)}
    if not all(map(agrees, steps["fused"](), steps["eager"]())):
        raise ArithmeticError("the fused model disagrees with the plain one")
    print("The output and every gradient match the plain model's.")

    print(f"A forward and backward pass, batch {batch}, on {device}:")
    for name, times in timing.measure(steps, device, rounds=3, device_time=False).items():
        peak = f", {timing.peak_bytes(steps[name]) / 2**20:,.0f} MiB" if device == "cuda" else ""
        print(f"  {name}: {times['wall'] / 1e3:.1f} ms{peak}")


if __name__ == "__main__":
    main()
