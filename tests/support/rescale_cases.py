"""Checks of `gelu_rescale`, and the plain forms of it and of `GeluGRN`."""

import torch
import torch.nn.functional as F
from routes import DIRECT

from benchmarks import reference
from numba_gelu_sum import GeluGRN, gelu_rescale


def observed(x, dim, scale, shift, outer, statistic, approximate="none", routes=DIRECT):
    """All that each pass takes and gives, by the names in `reference.rescale_errors`."""
    found = {"scale": scale} | ({} if shift is None else {"shift": shift})

    def function(s):
        found.setdefault("statistic", s)  # a checkpoint calls this again
        return scale, shift

    options = {"statistic": statistic, "approximate": approximate}
    y = routes.forward(lambda: gelu_rescale(x, dim, function, **options))
    s, inputs = found["statistic"], {"x": x, "scale": scale, "shift": shift}
    trained = {name: one for name, one in inputs.items() if one is not None and one.requires_grad}
    found |= {"result": y, "of result": outer}
    outputs, grad_output = [y], [outer]
    if s.requires_grad:  # any gradient of the statistic, but the same each time
        found["of statistic"] = torch.arange(s.numel(), device=s.device).cos().to(s).view(s.shape)
        outputs, grad_output = [y, s], [outer, found["of statistic"]]
    gradients = routes.backward(outputs, [*trained.values()], grad_output)
    return found | {f"of {name}": one for name, one in zip(trained, gradients, strict=True)}


def assert_right(x, dim, statistic, shifted=True, approximate="none", outer=None):
    x, wide = x.detach().requires_grad_(), torch.promote_types(x.dtype, torch.float32)
    shape = x.to("meta").sum(dim, True).shape
    scale = torch.randn(shape, dtype=wide, device=x.device, requires_grad=True)
    shift = torch.randn_like(scale, requires_grad=True) if shifted else None
    outer = torch.randn_like(x) if outer is None else outer
    found = observed(x, dim, scale, shift, outer, statistic, approximate)
    y, s = found["result"], found["statistic"]
    assert (y.shape, y.dtype, y.stride()) == (x.shape, x.dtype, torch.empty_like(x).stride())
    assert (s.shape, s.dtype) == (shape, wide)
    errors = reference.rescale_errors(x, dim, found, statistic, approximate)
    assert len(errors) == 4 + shifted and max(errors.values()) <= 1, errors


def plain_rescale(x, dim, function, statistic="mean", approximate="none"):
    g = F.gelu(x, approximate=approximate)
    norm = statistic == "norm"
    returned = function(torch.linalg.vector_norm(g, 2, dim, True) if norm else g.mean(dim, True))
    return g * returned[0] + returned[1] if isinstance(returned, tuple) else g * returned


def plain_grn(layer, x):
    g = F.gelu(x if layer.channels_last else x.movedim(1, -1), approximate=layer.approximate)
    n = torch.linalg.vector_norm(g, 2, [*range(1, x.dim() - 1)], True) if x.dim() > 2 else g.abs()
    y = g + layer.weight * g * n / (n.mean(-1, True) + layer.eps) + layer.bias
    return y if layer.channels_last else y.movedim(-1, 1)


def trained_grn(channels, **options):
    """At its start the layer is GELU alone, which would hide most faults."""
    layer = GeluGRN(channels, **options)
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter)
    return layer


def assert_same_step(model, plain, x, parameters, **tolerances):
    """The result, and the gradients of x and the parameters."""
    x = x.detach().requires_grad_()
    results = model(x), plain(x)
    outer = torch.randn_like(results[1])
    got, wanted = ((y, *torch.autograd.grad(y, [x, *parameters], outer)) for y in results)
    torch.testing.assert_close(got, wanted, **tolerances)
