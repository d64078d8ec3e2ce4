"""Random calls of the public functions, checked against float64 and repeated for equal bits.

The repeats take other routes. One case in eight is a traced or exported program instead, and one is
a sequence of sizes.
A case follows from its seed alone, and a failure prints the command that replays it.
"""

import argparse
import functools
import itertools
import math
import multiprocessing
import random
import sys
import time
import traceback
import warnings
from concurrent.futures import ProcessPoolExecutor

import graph_cases
import rescale_cases
import torch
from fuzz_programs import Program
from fuzz_sequences import Sequence
from routes import DIRECT, Routes

from benchmarks import reference
from numba_gelu_sum import gelu_mean, gelu_sum

FLOATS = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
# Ranges of log2(elements). The planners change their ways at about 12, 15, 18, 21 and 24.
SIZES = {
    "cpu": [(0, 12), (11, 16), (14, 19), (17, 22)],
    "cuda": [(0, 12), (11, 20), (20, 22), (22, 24), (23.5, 25)],
}


class Case:
    """A `quick` one keeps to small sizes on a CPU and to few dtypes, so that little compiles."""

    def __init__(self, seed, device, quick, resize=list):
        self.draw, self.device, self.quick = random.Random(seed), device, quick
        torch.manual_seed(seed)
        draw, sizes = self.draw, SIZES[device][: 3 if quick and device == "cpu" else None]
        self.dtype = draw.choice(FLOATS[:2] * 2 + ([] if quick else FLOATS[2:]))
        self.mean, elements = draw.random() < 0.5, 2 ** draw.uniform(*draw.choice(sizes))
        shape = resize(self.shape(elements))
        self.options = {"approximate": "tanh" if self.rarely() else "none"}
        if self.mean:
            self.options["empty"] = draw.choice([math.nan, 0.0, -1.5])
        self.result_dtype = draw.choice(FLOATS) if self.rarely() else self.dtype
        self.inputs = {"x": self.laid_out(2 * self.normal(shape), self.dtype)}
        self.keepdim = draw.random() < 0.2
        self.rescales = draw.random() < 0.2
        if shape and not self.rescales and draw.random() < 0.4:
            self.size, self.grouped = None, draw.random() < 0.5
            edges = (self.add_offsets if draw.random() < 0.4 else self.add_edges)(shape[0])
            if "index" in self.inputs or draw.random() < 0.6:
                self.add_weight_and_bias([edges, *shape[1:]], 2)
        else:
            axes = draw.sample(range(len(shape)), min(len(shape), draw.choice([1, 1, 1, 2, 4])))
            self.dim = tuple(sorted(axes))
            (self.add_scale_and_shift if self.rescales else self.add_weight_and_bias)(shape)

    def rarely(self):
        return self.draw.random() < 0.12 and not self.quick

    def shape(self, elements):
        draw = self.draw
        shares = [draw.uniform(0.1, 1) ** 2 for _ in range(draw.choice([1, 2, 2, 3, 3, 3, 4, 5]))]
        shape = [round(elements ** (share / sum(shares))) for share in shares]
        if draw.random() < 0.5:  # whole vectors, as most real sizes are
            shape = [size // 8 * 8 or size for size in shape]
        if draw.random() < 0.03:
            shape[draw.randrange(len(shape))] = 0
        return shape if elements > 1.5 else []

    def normal(self, shape):
        return torch.randn(shape, device=self.device)

    def laid_out(self, values, dtype):
        """Perhaps permuted, with gaps that hold NaN, misaligned, or repeated along an axis."""
        draw, order, strides = self.draw, [*range(values.dim())], [0] * values.dim()
        if draw.random() < 0.35:
            draw.shuffle(order)
        stride, gaps = 1, draw.random() < 0.2
        for d in reversed(order):
            strides[d] = stride * (2 if gaps and draw.random() < 0.2 else 1)
            stride = strides[d] * max(values.shape[d], 1) + gaps * draw.choice([0, 0, 1, 8])
        start = draw.choice([0, 0, 0, 0, 1, 3, 4])
        filling = math.nan if dtype.is_floating_point else 1
        room = torch.full([start + stride], filling, dtype=dtype, device=self.device)
        tensor = room.as_strided(values.shape, strides, start).copy_(values)
        if tensor.numel() and order and draw.random() < 0.06:
            tensor = tensor.narrow(order[0], 0, 1).expand(values.shape)
        return tensor

    def add_offsets(self, rows):
        draw = self.draw
        segments = round(min(2 * rows + 2, 3000) ** draw.random())
        cuts = rows * torch.rand(segments + 1, device=self.device) ** draw.choice([1, 6])
        offsets = cuts.double().sort().values.round().clamp(max=rows)
        self.checked = draw.random() < 0.7
        if self.checked:
            offsets[0], offsets[-1] = 0, rows
        self.inputs["offsets"] = self.laid_out(offsets, draw.choice([torch.int64, torch.int32]))
        self.checked &= self.inputs["offsets"].stride(0) != 0  # or they are all the first one
        return rows

    def add_edges(self, rows):
        """Returns their number. With a source, x keeps only some of its rows."""
        draw, x = self.draw, self.inputs["x"]
        self.size = round((2 * rows + 2) ** draw.random())
        ends = {"index": self.size}
        if rows and draw.random() < 0.7:
            ends["source"] = round(rows ** draw.random())
            self.inputs["x"] = x[: ends["source"]]
        for name, size in ends.items():
            drawn = graph_cases.ends(rows, size, self.device, draw.choice([1, 6]))
            self.inputs[name] = self.laid_out(drawn, draw.choice([torch.int64, torch.int32]))
        return rows

    def add_weight_and_bias(self, shape, likelier=1):
        draw, x = self.draw, self.inputs["x"]

        def broadcast():
            return [draw.choice([size, 1]) for size in shape[draw.random() < 0.3 :]]

        if draw.random() < 0.35 * likelier:
            dtype = draw.choice(FLOATS) if self.rarely() else self.dtype
            self.inputs["bias"] = self.laid_out(self.normal(broadcast()), dtype)
        if draw.random() < 0.45:
            others = [*FLOATS, torch.uint8, torch.int64]
            dtype = draw.choice(others if self.rarely() else [torch.bool, self.dtype])
            own = broadcast()
            kept = torch.rand(own, device=self.device) < draw.choice([0.1, 0.7, 1])
            weight = self.laid_out(kept * (1 + self.normal(own).abs()), dtype)
            self.inputs["weight"] = weight
            if 0 not in x.stride() and "source" not in self.inputs and draw.random() < 0.3:
                x.masked_fill_(weight == 0, draw.choice([math.nan, math.inf, -math.inf]))

    def add_scale_and_shift(self, shape):
        self.result_dtype, self.statistic = self.dtype, "mean" if self.mean else "norm"
        dtype = torch.promote_types(self.dtype, torch.float32)
        for name in ("scale", "shift")[: self.draw.randint(1, 2)]:
            own = [1 if d in self.dim else self.draw.choice([n, n, 1]) for d, n in enumerate(shape)]
            self.inputs[name] = self.laid_out(self.normal(own), dtype)

    def rescale(self, grad_output, routes):
        x, scale, shift = map(self.inputs.get, ("x", "scale", "shift"))
        if grad_output is None:
            alike = self.draw.random() < 0.7
            grad_output = (
                torch.randn_like(x) if alike else self.laid_out(self.normal(x.shape), x.dtype)
            )
        how = self.statistic, self.options["approximate"]
        found = rescale_cases.observed(x, self.dim, scale, shift, grad_output, *how, routes)
        self.errors = functools.cache(lambda: reference.rescale_errors(x, self.dim, found, *how))
        given = "scale", "shift", "of result", "of statistic"
        return grad_output, {name: one.detach() for name, one in found.items() if name not in given}

    def call(self, grad_output=None, routes=DIRECT):
        """The result, the grad_output, and the gradient of each input that is trained."""
        if self.rescales:
            return self.rescale(grad_output, routes)
        given, options = self.inputs, self.options | {"dtype": self.result_dtype}
        if "offsets" in given:
            options["check"] = self.checked

        def forward():
            if self.on_edges():
                return graph_cases.call(given, self.size, self.mean, self.grouped, **options)
            function = gelu_mean if self.mean else gelu_sum
            return function(dim=self.dim, keepdim=self.keepdim, **given, **options)

        result = routes.forward(forward)
        if grad_output is None:
            grad_output = self.laid_out(self.normal(result.shape), result.dtype)
        trained = {name: tensor for name, tensor in given.items() if tensor.requires_grad}
        gradients = routes.backward(result, [*trained.values()], grad_output)
        found = {"result": result.detach(), **dict(zip(trained, gradients, strict=True))}
        how = self.options | {"mean": self.mean}
        self.errors = functools.cache(lambda: graph_cases.errors(found, given, grad_output, **how))
        return grad_output, found

    def on_edges(self):
        return "offsets" in self.inputs or "index" in self.inputs

    def error(self, name, got, grad_output):
        """As a fraction of the promised bound."""
        if self.rescales or (self.on_edges() and [*self.inputs] != ["x", "offsets"]):
            return self.errors()[name]
        given, options = dict(self.inputs), self.options | {"mean": self.mean}
        x, offsets = given.pop("x").detach(), given.pop("offsets", None)
        if name == "result" and offsets is None:
            assert got.shape == x.sum(self.dim, self.keepdim).shape
            return reference.sum_error(got, x, self.dim, **given, **options)
        if name == "result":
            assert got.shape == (len(offsets) - 1, *x.shape[1:])
            return reference.segment_error(got, x, offsets, **options)
        options.pop("empty", None)
        if offsets is None:
            return reference.gradient_error(
                got, x, grad_output, self.dim, of=name, **given, **options
            )
        return reference.segment_gradient_error(got, x, offsets, grad_output, **options)

    def train_some(self):
        floats = [tensor for tensor in self.inputs.values() if tensor.is_floating_point()]
        for tensor in [one for one in floats if self.draw.random() < 0.8] or floats:
            tensor.requires_grad_()

    def assert_same_bits(self, grad_output, outcomes, routes=DIRECT):
        for name, again in self.call(grad_output, routes)[1].items():
            same = (again == outcomes[name]) & (again.signbit() == outcomes[name].signbit())
            same |= again.isnan() & outcomes[name].isnan()
            assert again.stride() == outcomes[name].stride()
            assert same.all(), f"{name}: {(~same).sum()} changed their bits by {routes}"

    def check(self):
        self.train_some()
        grad_output, outcomes = self.call()
        assert outcomes["result"].dtype == self.result_dtype
        assert self.rescales or outcomes["result"].is_contiguous()
        for name, got in outcomes.items():
            error = self.error(name, got, grad_output)
            assert error <= 1, f"{name}: {error:.3g} times the bound"
        threads = torch.get_num_threads()
        try:
            for other_threads in (1, self.draw.choice([3, 4, 7])):
                torch.set_num_threads(other_threads if self.device == "cpu" else threads)
                self.normal(1 << 20 if self.device == "cuda" else 1).erf_()  # stirs the registers
                self.assert_same_bits(grad_output, outcomes, Routes.drawn(self.draw))
        finally:
            torch.set_num_threads(threads)

    def __str__(self):
        arrays = [
            f"{name} {tuple(t.shape)} {t.dtype} strides {t.stride()} from {t.storage_offset()}"
            for name, t in self.inputs.items()
        ]
        options = self.options | {"mean": self.mean, "dtype": self.result_dtype}
        return f"{'; '.join(arrays)}; dim {getattr(self, 'dim', 0)}, {options}"


def failure(seed, device, quick):
    """What went wrong and how to replay it, or None."""
    if seed % 8 == 3:
        case = Sequence(seed, functools.partial(Case, seed, device, quick), 8 if quick else 16)
    else:
        case = (Program if seed % 8 == 7 else Case)(seed, device, quick)
    try:
        case.check()
    except Exception:
        flags = f"--device {device} --seed {seed} --cases 1" + " --quick" * quick
        return f'{traceback.format_exc()}{case}\nReplay: make fuzz ARGS="{flags}"'
    return None


def work(options, worker):
    """Every `jobs`th seed, until the time is up. Returns the numbers of cases and of failures."""
    warnings.simplefilter("ignore")  # TorchScript warns of every check of a size.
    torch.set_num_threads(2)
    deadline, cases, failures = time.monotonic() + options.seconds, 0, 0
    seeds = itertools.islice(itertools.count(options.seed), worker, options.cases, options.jobs)
    for seed in itertools.takewhile(lambda _: time.monotonic() < deadline, seeds):
        cases += 1
        if report := failure(seed, options.device, options.quick):
            failures += 1
            print(report, flush=True)
    return cases, failures


def main():
    parser = argparse.ArgumentParser("make fuzz ARGS=", description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--seed", type=int, default=0, help="of the first case")
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--cases", type=int, help="stop after so many")
    parser.add_argument(
        "--jobs", type=int, default=1, help="processes: most time goes to compiling"
    )
    parser.add_argument("--quick", action="store_true", help="the cases of `make test`")
    options = parser.parse_args()
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        counts = pool.map(functools.partial(work, options), range(options.jobs))
        cases, failures = map(sum, zip(*counts, strict=True))
    print(f"{cases} cases on {options.device} from seed {options.seed}: {failures} failed")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
