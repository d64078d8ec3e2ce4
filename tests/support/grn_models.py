"""Blocks with a GRN, in the forms that published models use, and near misses of those."""

import functools

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

C = 6


def norm(x, dim=(1, 2)):
    return torch.norm(x, p=2, dim=dim, keepdim=True)


def relative(n, dim=-1, eps=1e-6):
    return n / (n.mean(dim=dim, keepdim=True) + eps)


class Response(nn.Module):
    """Neither its name nor its parameters' say what it is. It computes formula(self, x, ...)."""

    def __init__(self, formula, shape=(1, 1, 1, C), has_bias=True):
        super().__init__()
        self.formula, self.has_bias, self.eps = formula, has_bias, 1e-6
        if has_bias:  # first, so that the order tells nothing
            self.b = nn.Parameter(torch.randn(shape))
        self.a = nn.Parameter(torch.randn(shape))

    def forward(self, x, *args, **kwargs):
        return self.formula(self, x, *args, **kwargs)


def usual(m, x):
    return m.a * (x * relative(norm(x), eps=m.eps)) + m.b + x


def optional_bias(m, x):
    y = (m.a * relative(norm(x)) + 1) * x
    return y + m.b if m.has_bias else y


def over_time(m, x):
    assert x.dim() == 3 and x.shape[-1] == C
    return m.a * (x * relative(norm(x, 1))) + m.b + x


def by_argument(m, x, layout="first"):
    if layout == "last":
        return usual(m, x)
    return m.a.view(1, -1, 1, 1) * (x * relative(norm(x, (2, 3)), 1)) + m.b[:, None, None] + x


def over_volume(m, x):
    n = x.square().sum((2, 3, 4), keepdim=True).sqrt()
    return x + torch.addcmul(m.b, m.a, x * relative(n, 1, 0.01))


def flattened_in_float32(m, x):
    n = torch.linalg.vector_norm(x.float().reshape(x.size(0), -1, C), dim=1)[:, None, None]
    return (m.a * x * relative(n) + m.b + x).to(x.dtype)


def with_mask(m, x, mask=None):
    return m.a * (x * relative(norm(x if mask is None else x * mask))) + m.b + x


class Block(nn.Module):
    def __init__(self, grn=None, act=None, drop=None):
        super().__init__()
        self.up, self.act = nn.Linear(C, C), act or nn.GELU()
        self.drop, self.norm, self.down = (
            drop or nn.Identity(),
            grn or Response(usual),
            nn.Linear(C, C),
        )

    def forward(self, x):
        return x + self.down(self.norm(self.drop(self.act(self.up(x)))))


class Written(Block):
    """Its `forward` is function(self, x)."""

    def __init__(self, function, grn=None):
        super().__init__(grn)
        self.function, self.more = function, nn.ModuleList([nn.GELU(), Response(usual)])
        del self.more[: 0 if function is two_sites else 2]

    def forward(self, x, mask=None):
        return self.function(self, x, mask)


class TanhFormula(nn.Module):
    def forward(self, x):
        return 0.5 * x * (1 + torch.tanh((2 / torch.pi) ** 0.5 * (x + 0.044715 * x.pow(3))))


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def last_by_argument(m, x, mask):
    return m.norm(m.act(x), layout="last")


def two_sites(m, x, mask):
    return m.more[1](m.more[0](m.norm(m.act(x))))


def branches(m, x, mask):
    batch, *_ = x.shape[0], x.shape[1]
    x = x if x.shape[1] > 2 or mask is None else x * mask
    hidden, beside = m.act(m.up(x)), m.down(x)
    return m.norm(hidden, mask).view(batch, -1) + beside.flatten(1)


def checkpointed(m, x, mask):
    def inner(x):
        return m.norm(m.act(m.up(x)))

    return checkpoint(inner, x, use_reentrant=False) if x.requires_grad else inner(x)


IMAGE, FIRST = (2, 3, 5, C), (2, C, 3, 5)
# A model, and the shape of its input.
FORMS = {
    "in a parent's forward": (Block, IMAGE),
    "in a Sequential": (
        lambda: nn.Sequential(nn.Linear(C, C), nn.GELU(), Response(usual), nn.Dropout(0.0)),
        IMAGE,
    ),
    "no bias": (lambda: nn.Sequential(nn.GELU(), Response(optional_bias, has_bias=False)), IMAGE),
    "one axis": (lambda: Block(Response(over_time, (1, 1, C))), (2, 7, C)),
    "last by argument": (lambda: Written(last_by_argument, Response(by_argument, (C,))), IMAGE),
    "first by default": (
        lambda: nn.Sequential(nn.GELU("tanh"), Response(by_argument, (C,))),
        FIRST,
    ),
    "three axes": (
        lambda: nn.Sequential(nn.GELU(), Response(over_volume, (1, C, 1, 1, 1))),
        (*FIRST, 2),
    ),
    "casts": (lambda: Block(Response(flattened_in_float32)), IMAGE),
    "an idle dropout": (lambda: Block(act=TanhFormula(), drop=nn.Dropout(0.0)), IMAGE),
    "two sites": (lambda: Written(two_sites), IMAGE),
    "branches": (lambda: Written(branches, Response(with_mask)), IMAGE),
    "checkpointed": (lambda: Written(checkpointed), IMAGE),
}


def without_gradient(m, x):
    with torch.no_grad():
        n = relative(norm(x))
    return m.a * x * n + m.b + x


def logs(m, x):
    m.latest = norm(x)
    return usual(m, x)


def with_response(response):
    return lambda m, x: m.a * x * response(x) + m.b + x


FORMULAS = {
    "the L1 norm": with_response(lambda x: relative(x.norm(1, (1, 2), True))),
    "one axis too few": with_response(lambda x: relative(norm(x, 1))),
    "the batch too": with_response(lambda x: relative(norm(x, (0, 1, 2)))),
    "a mean over the batch": with_response(lambda x: relative(norm(x), (0, 3))),
    "eps under the root": with_response(lambda x: relative((norm(x) ** 2 + 1e-12).sqrt())),
    "eps above too": with_response(lambda x: relative(norm(x) + 1e-9)),
    "a root mean square": with_response(lambda x: relative(x.pow(2).mean((1, 2), True).sqrt())),
    "a far clamp": with_response(lambda x: relative(norm(x)).clamp(max=1000)),
    "a far slice": with_response(lambda x: relative(norm(x[:, :100]))),
    "a far branch": with_response(lambda x: relative(norm(x)) * (2 if x.shape[1] > 99 else 1)),
    "a mask": with_response(lambda x: relative(norm(x * (x != 1e9)))),
    "a detached norm": with_response(lambda x: relative(norm(x.detach()))),
    "no gradient": without_gradient,
    "no residual": lambda m, x: m.a * x * relative(norm(x)) + m.b,
    "another weight": lambda m, x: (1 + m.a) * x * relative(norm(x)) + m.b + x,
    "only in evaluation": lambda m, x: usual(m, x) * (2 if m.training else 1),
    "a wider result": lambda m, x: usual(m, x).float(),
    "a log": logs,
}


def stashes(m, x, mask):
    m.features = m.act(x)
    return m.norm(m.features)


def overwrites(m, x, mask):
    hidden = m.act(x := x + 0)
    x += 1
    return m.norm(hidden)


def looks(m, x, mask):
    hidden = m.act(x)
    m.shape = hidden.shape
    return m.norm(hidden)


PARENTS = {
    "a result used twice": lambda m, x, mask: m.norm(h := m.act(x)) + h,
    "in training": lambda m, x, mask: m.norm(h := m.act(x)) + (h if m.training else 0),
    "with a mask": lambda m, x, mask: m.norm(h := m.act(x)) + (0 if mask is None else h),
    "for large inputs": lambda m, x, mask: m.norm(h := m.act(x)) + (h if x.shape[1] > 99 else 0),
    "a GELU used twice": lambda m, x, mask: m.act(m.norm(m.act(x))),
    "a GRN used twice": lambda m, x, mask: m.norm(m.act(x)) + m.norm(x),
    "a step between": lambda m, x, mask: m.norm(2 * m.act(x)),
    "a GELU that is no module": lambda m, x, mask: m.norm(F.gelu(x)),
    "untraceable": lambda m, x, mask: m.norm(m.act(x)) * len(x),
    "a stored result": stashes,
    "a look at its shape": looks,
    "an overwritten input": overwrites,
}
NEAR_MISSES = {
    **{name: lambda f=f: Block(Response(f)) for name, f in FORMULAS.items()},
    **{name: functools.partial(Written, function) for name, function in PARENTS.items()},
    "ReLU": lambda: Block(act=nn.ReLU()),
    "a quick GELU": lambda: Block(act=Function(lambda x: x * torch.sigmoid(1.702 * x))),
    "a clipped GELU": lambda: Block(act=Function(lambda x: F.gelu(x).clamp(-1000, 1000))),
    "a dropout that can be active": lambda: Block(drop=nn.Dropout(0.1)).eval(),
}
