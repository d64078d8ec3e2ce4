"""One small model for each operation, with inputs of any size and a check of its results."""

import graph_cases
import torch
from cases import assert_right, assert_right_gradient
from rescale_cases import assert_same_step, plain_grn, plain_rescale, trained_grn
from torch import nn

from numba_gelu_sum import GeluMean, gelu_rescale, gelu_scatter_mean, gelu_segment_mean, group


class Model(nn.Module):
    """Each of these has the following, where `size` is a small positive integer.

    inputs(size, device)            its arguments, by name
    assert_right(program, given)    checks what `program` gives for those, and its gradients
    open_axes                       for each argument, the axes that change with the size
    vmapped                         the sets of arguments to try a batch of
    """

    fault = None  # An argument, a position in it, a bad value for that, and the error's words.

    def arguments(self, given):
        return (*given.values(),)


class Mean(Model):
    """Its x comes from other work, and is not contiguous."""

    open_axes, vmapped = ([0, 1],), (["x"],)

    def __init__(self):
        super().__init__()
        self.pool = GeluMean((0, 2), approximate="tanh")

    def forward(self, x):
        return self.pool(x.transpose(0, 2) * 2)

    def inputs(self, size, device):
        return {"x": torch.randn(4 + size, 5 + 3 * size, 3, device=device)}

    def assert_right(self, program, given):
        found, grad_output = graph_cases.outcomes(lambda given: program(given["x"]), given)
        x = 2 * given["x"]
        assert_right(found["result"], x, (0, 2), approximate="tanh", mean=True)
        assert_right_gradient(found["x"] / 2, x, grad_output, (0, 2), "tanh", mean=True)


class WeightedMean(Model):
    open_axes, vmapped = ([0, 1], [0, 1], []), (["x", "weight"], ["bias"])

    def __init__(self):
        super().__init__()
        self.pool = GeluMean(1)

    def forward(self, x, weight, bias):
        return self.pool(x, weight, bias)

    def inputs(self, size, device):
        rows = 2 + size, 3 + 2 * size
        x, weight, bias = (torch.randn(s, device=device) for s in ((*rows, 2), (*rows, 1), 2))
        weight = weight.abs() + 1
        weight[1:, 0] = 0
        return {"x": x, "weight": weight, "bias": bias}

    def assert_right(self, program, given):
        found, grad_output = graph_cases.outcomes(lambda given: program(*given.values()), given)
        x, options = given["x"], {"mean": True, "weight": given["weight"], "bias": given["bias"]}
        assert_right(found["result"], x, 1, **options)
        for name in given:
            assert_right_gradient(found[name], x, grad_output, 1, of=name, **options)


class _OverRows(Model):
    def assert_right(self, program, given):
        found, grad_output = graph_cases.outcomes(lambda own: program(*self.arguments(own)), given)
        worst = graph_cases.errors(found, given, grad_output, mean=True, empty=self.empty)
        assert len(worst) == 1 + len(given.keys() - {"offsets", "index", "source"})
        assert max(worst.values()) <= 1, worst


class Segments(_OverRows):
    open_axes, vmapped = ([0], [0]), (["x"], ["offsets"], ["x", "offsets"])
    fault, empty = ("offsets", 2, 999, r"offsets\[2\] = 999"), torch.nan

    def forward(self, x, offsets):
        return gelu_segment_mean(x, offsets)

    def inputs(self, size, device):
        """The first segment is empty."""
        rows = 11 * size**2
        cuts = torch.randint(rows, (2 + size,)).sort().values.tolist()
        offsets = torch.tensor([0, 0, *cuts, rows], device=device)
        return {"x": torch.randn(rows, 4, device=device), "offsets": offsets}


class Scatter(_OverRows):
    """It takes plain indices or groupings, and with `groups` it makes the groupings itself."""

    open_axes, vmapped = ([0],) * 5, (["x"], ["weight", "bias"], ["index", "source"])
    fault, empty = ("index", 3, 999, r"index\[3\] = 999"), 0.0

    def __init__(self, groups=False):
        super().__init__()
        self.groups = groups

    def forward(self, x, index, source, weight, bias):
        size = x.shape[0] - 7
        if self.groups:
            index, source = group(index, size), group(source, x.shape[0])
        return gelu_scatter_mean(x, index, size, source=source, weight=weight, bias=bias)

    def inputs(self, size, device):
        return graph_cases.graph("edge weights", 14 * size**2, (2, 3), device, rows=4 + 5 * size)


class GroupedScatter(Scatter):
    fault, vmapped = None, ()

    def arguments(self, given):
        return (*with_groupings(given).values(),)


def with_groupings(given):
    nodes = len(given["x"])
    ends = {"index": group(given["index"], nodes - 7), "source": group(given["source"], nodes)}
    return given | ends


class Block(Model):
    """GRN and then squeeze-excite: both statistics, with a shift and without."""

    open_axes, vmapped = ([0, 1],), (["x"],)

    def __init__(self):
        super().__init__()
        self.grn, self.gate = trained_grn(8), nn.Sequential(nn.Linear(8, 8), nn.Sigmoid())

    def forward(self, x):
        return gelu_rescale(self.grn(x), -2, self.gate)

    def plain(self, x):
        return plain_rescale(plain_grn(self.grn, x), -2, self.gate)

    def inputs(self, size, device):
        return {"x": torch.randn(2 + size, 1 + 4 * size**2, 8, device=device)}

    def assert_right(self, program, given):
        """A program that was stored has parameters of its own, whose gradients go unchecked."""
        own = {*map(id, self.parameters())}
        shared = [one for one in program.parameters() if id(one) in own]
        assert_same_step(program, self.plain, given["x"], shared, rtol=1e-4, atol=1e-4)


MODELS = {
    "mean": Mean,
    "weighted mean": WeightedMean,
    "segments": Segments,
    "plain indices": Scatter,
    "grouped inside": lambda: Scatter(groups=True),
    "grouped": GroupedScatter,
    "rescaling": Block,
}
