"""For the fuzzer: a random call with a layer after it, as a program that runs at other sizes."""

import random

import programs
import torch
from rescale_cases import trained_grn
from routes import DIRECT, Routes
from torch import nn

import numba_gelu_sum as ours

MAKERS = [programs.traced, programs.exported, programs.lowered]
MAKERS += [programs.onnx_by_tracing] * programs.HAS_ONNX
SLOW_MAKERS = [programs.onnx, programs.lowered_to_onnx] * programs.HAS_ONNX


class Model(nn.Module):
    def __init__(self, draw, rank, width):
        super().__init__()
        self.kind = draw.choice(["dense", "segments", "scatter", "graph", "rescale", "grn"])
        self.reduction, self.form = draw.choice(["sum", "mean"]), draw.choice(["none", "tanh"])
        self.dim, self.keepdim = draw.choice([0, -2, (0, -2)[: rank - 1]]), draw.random() < 0.5
        self.operands = [name for name in ("weight", "bias") if draw.random() < 0.5]
        self.size = draw.choice(["shape", "data"])
        self.grouped = draw.random() < 0.3
        self.grn, self.gate = trained_grn(width, approximate=self.form), nn.Linear(width, width)
        self.after = nn.Linear(width, 3)

    def forward(self, x, weight, bias, offsets, index, source, nodes):
        others = {"weight": weight, "bias": bias}
        options = {name: others[name] for name in self.operands} | {"approximate": self.form}
        options |= {"empty": 0.5} if self.reduction == "mean" else {}
        if self.kind == "dense":
            y = getattr(ours, f"gelu_{self.reduction}")(x, self.dim, self.keepdim, **options)
        elif self.kind == "segments":
            y = getattr(ours, f"gelu_segment_{self.reduction}")(x, offsets, **options)
        elif self.kind == "rescale":
            statistic = {"sum": "norm", "mean": "mean"}[self.reduction]
            y = ours.gelu_rescale(x, self.dim, self.gate, statistic=statistic)
        elif self.kind == "grn":
            y = self.grn(x)
        else:
            size = nodes.shape[0] if self.size == "shape" else index.max() + 1
            if self.kind == "graph":
                x, options["source"] = nodes, source
            index = ours.group(index, size) if self.grouped else index
            y = getattr(ours, f"gelu_scatter_{self.reduction}")(x, index, size, **options)
        return self.after(y / y.size(-1)) + y.size(0)  # a wrongly declared shape would show


class Program:
    def __init__(self, seed, device, quick):
        self.draw = draw = random.Random(seed)
        torch.manual_seed(seed)
        self.device, self.columns = device, [draw.randint(2, 9) for _ in range(draw.randint(1, 2))]
        self.model = Model(draw, 1 + len(self.columns), self.columns[-1]).to(device)
        self.maker = draw.choice(MAKERS + ([] if quick else SLOW_MAKERS))
        self.is_open = draw.random() < 0.7

    def inputs(self, rows, nodes, segments):
        x, cuts = torch.randn(rows, *self.columns), torch.randint(rows, (segments - 1,))
        weight = (torch.rand(rows, *[1] * len(self.columns)) - 0.2).relu()
        offsets = torch.cat([torch.tensor([0, rows]), cuts]).sort().values
        given = x, weight, torch.randn_like(x), offsets, *torch.randint(nodes, (2, rows))
        return [one.to(self.device) for one in (*given, torch.randn(nodes, *self.columns))]

    def check(self):
        sizes, others = ([self.draw.randint(3, 40) for _ in range(3)] for _ in range(2))
        self.check_routes(self.inputs(*sizes))
        self.model.requires_grad_(False)
        open_axes = [[0]] * 7 if self.is_open else None
        program = programs.make(self.maker, self.model, self.inputs(*sizes), open_axes)
        given = self.inputs(*(others if self.is_open else sizes))
        torch.testing.assert_close(program(*given), [self.model(*given)], rtol=1e-4, atol=1e-4)

    def check_routes(self, given):
        def gradients(routes):
            loss = routes.forward(lambda: self.model(*given)).square().sum()
            return routes.backward(loss + 0 * sum(one.sum() for one in trained), trained, None)

        trained = [one.requires_grad_() for one in given if one.is_floating_point()]
        trained += self.model.parameters()
        routes = Routes.drawn(self.draw)
        torch.testing.assert_close(gradients(routes), gradients(DIRECT), rtol=0, atol=0)

    def __str__(self):
        options = {name: one for name, one in vars(self.model).items() if name[0] != "_"}
        return f"{self.maker.__name__}, open: {self.is_open}, columns {self.columns}, {options}"
