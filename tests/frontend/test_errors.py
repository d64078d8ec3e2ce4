"""Bad input is refused by name before anything is written, and the next call works."""

import types

import numpy as np
import pytest
import torch

from numba_gelu_sum import GeluSum, explain, gelu_mean, gelu_segment_sum, gelu_sum


def freed(a):
    x = a.clone()
    x.untyped_storage().resize_(0)
    return x


BAD_X = {
    "list": (TypeError, lambda a: a.tolist()),
    "None": (TypeError, lambda a: None),
    "integer": (TypeError, lambda a: a.long()),
    "bool": (TypeError, lambda a: a.bool()),
    "complex": (TypeError, lambda a: a.cfloat()),
    "float8": (TypeError, lambda a: a.to(torch.float8_e4m3fn)),
    "sparse": (TypeError, lambda a: a.to_sparse()),
    "csr": (TypeError, lambda a: a.to_sparse_csr()),
    "nested": (TypeError, lambda a: torch.nested.nested_tensor([a, a[:1]])),
    "jagged": (TypeError, lambda a: torch.nested.nested_tensor([a, a[:1]], layout=torch.jagged)),
    "quantized": (TypeError, lambda a: torch.quantize_per_tensor(a.cpu(), 1.0, 0, torch.qint8)),
    "masked": (TypeError, lambda a: torch.masked.masked_tensor(a, a > 9)),
    "NumPy integer": (TypeError, lambda a: np.ones((2, 3), int)),
    "NumPy opaque": (TypeError, lambda a: np.zeros((2, 3), "V2")),
    "NumPy masked": (TypeError, lambda a: np.ma.ones((2, 3))),
    "byte order": (ValueError, lambda a: np.ones((2, 3), np.dtype("f4").newbyteorder())),
    "misaligned": (ValueError, lambda a: np.zeros(25, "u1")[1:].view("f4")),
    "freed": (ValueError, freed),
}


@pytest.mark.parametrize("name", BAD_X)
def test_bad_x(a, name):
    error, make = BAD_X[name]
    x, out = make(a), torch.full_like(a[0], 7)
    for call in (lambda: gelu_sum(x), lambda: gelu_mean(x, out=out), lambda: explain(x)):
        assert gelu_sum(a).tolist() == [19, 21, 23]
        with pytest.raises(error, match=r"^x.* got "):
            call()
    assert out.tolist() == [7, 7, 7]


@pytest.mark.parametrize("name", ["sparse", "csr", "nested", "jagged", "masked"])
def test_a_bad_weight_after_a_good_one(a, name):
    assert gelu_sum(a, weight=a / a).tolist() == [19, 21, 23]
    with pytest.raises(TypeError, match=r"^weight.* got "):
        gelu_sum(a, weight=BAD_X[name][1](a))


@pytest.mark.parametrize(
    ("error", "argument", "value"),
    [
        *[(TypeError, "dim", dim) for dim in (0.0, False, "0", (0.0,), [None], {0}, [[0]])],
        *[(IndexError, "dim", dim) for dim in (2, -3, (0, 5))],
        *[(ValueError, "dim", dim) for dim in ((0, 0), (1, -1))],
        *[(ValueError, "approximate", form) for form in ("erf", "identity", None, ["tanh"])],
        *[(TypeError, "dtype", dtype) for dtype in (torch.int32, np.complex64, "nonsense", 3)],
        *[(TypeError, "keepdim", keepdim) for keepdim in ("yes", 0.0)],
    ],
    ids=str,
)
def test_bad_options(a, error, argument, value):
    for x, out in ((a, torch.full_like(a[0], 7)), (a.cpu().numpy(), np.full(3, 7, "f4"))):
        for extra in ({}, {"out": out}):
            assert gelu_sum(x).tolist() == gelu_sum(x, (0,)).tolist() == [19, 21, 23]
            with pytest.raises(error, match=f"^{argument}.* got "):
                gelu_sum(x, **{argument: value}, **extra)
        assert out.tolist() == [7, 7, 7]


BAD_OUT = {
    "shape": lambda x, new: new((1, 3)),
    "dtype": lambda x, new: new(3, "float64"),
    "integer dtype": lambda x, new: new(3, "int32"),
    "overlaps x": lambda x, new: x[1],
    "overlaps itself": lambda x, new: (
        new(1).expand(3)
        if torch.is_tensor(x)
        else np.lib.stride_tricks.as_strided(new(1), (3,), (0,))
    ),
}


@pytest.mark.parametrize("name", BAD_OUT)
def test_bad_out(a, name):
    for x, new in (
        (a, lambda shape, dtype="float32": a.new_ones(shape, dtype=getattr(torch, dtype))),
        (a.cpu().numpy(), lambda shape, dtype="float32": np.ones(shape, dtype)),
    ):
        out = BAD_OUT[name](x, new)
        before = out.tolist()
        with pytest.raises(ValueError, match=r"^out.* got "):
            gelu_sum(x, out=out)
        assert out.tolist() == before


def test_out_whose_axes_collide(device):
    out = torch.zeros(20, device=device).as_strided((3, 4), (3, 2))
    with pytest.raises(ValueError, match="overlap itself"):
        gelu_sum(torch.ones(2, 3, 4, device=device), out=out)
    assert not out.any()


def test_out_of_another_kind_or_device(a):
    with pytest.raises(ValueError, match="out must be on"):
        gelu_sum(a, out=torch.empty(3, device="cpu" if a.is_cuda else "meta"))
    array = a.cpu().numpy()
    for x, out in ((a, array[0].copy()), (array, torch.empty(3)), (array, [0, 0, 0])):
        with pytest.raises(TypeError, match=r"^out"):
            gelu_sum(x, out=out)


def test_read_only_x_works_and_read_only_out_does_not():
    x, out = np.full((2, 3), 8, "f4"), np.zeros(3, "f4")
    x.flags.writeable = out.flags.writeable = False
    assert gelu_sum(x).tolist() == [16, 16, 16]
    with pytest.raises(ValueError, match="read-only"):
        gelu_sum(x, out=out)
    with torch.inference_mode():
        frozen = torch.zeros(3)
    with pytest.raises(ValueError, match="writable"):
        gelu_sum(torch.ones(2, 3), out=frozen)
    assert not out.any() and not frozen.any()


def test_out_while_recording(a):
    out = torch.zeros_like(a[0])
    for x, target in ((a.clone().requires_grad_(), out), (a, out.clone().requires_grad_())):
        with pytest.raises(RuntimeError, match=r"^out"):
            gelu_sum(x, out=target)
        assert not target.any()
    with torch.no_grad():
        assert gelu_sum(a.requires_grad_(), out=out).tolist() == [19, 21, 23]


@pytest.mark.parametrize(
    ("error", "change"),
    [
        (ValueError, {"stream": 0}),
        (ValueError, {"typestr": np.dtype("f4").newbyteorder().str}),
        (ValueError, {"data": (4098, False)}),
        (ValueError, {"strides": (12, 2)}),
        (ValueError, {"strides": (4,)}),
        (TypeError, {"typestr": "<i4"}),
        (TypeError, {"mask": object()}),
    ],
)
def test_bad_interface(error, change):
    interface = {"version": 3, "shape": (2, 3), "typestr": "<f4", "data": (4096, False), **change}
    with pytest.raises(error, match=r"^x.* got "):
        gelu_sum(types.SimpleNamespace(__cuda_array_interface__=interface))


def test_modules_check_when_they_are_made():
    with pytest.raises(ValueError, match="approximate"):
        GeluSum(approximate="erf")
    with pytest.raises(TypeError, match="dim"):
        GeluSum(1.5)


@pytest.mark.gpu
def test_recovery_after_running_out_of_memory():
    x = torch.full((2, 1), 8.0, device="cuda")
    with pytest.raises(torch.OutOfMemoryError):
        gelu_sum(x.expand(2, 1 << 38))
    assert gelu_sum(x).tolist() == [16]


@pytest.mark.gpu
@pytest.mark.parametrize("columns", [1 << 41, 1 << 44, 1 << 52])
def test_a_result_of_terabytes(columns):
    x = torch.full((2, 1), 8.0, device="cuda")
    for call in (gelu_sum, lambda x: gelu_segment_sum(x, torch.arange(2, device="cuda"))):
        with pytest.raises((torch.OutOfMemoryError, ValueError), match=r"memory|too large"):
            call(x.expand(2, columns))
    assert gelu_sum(x).tolist() == [16]


@pytest.mark.parametrize("victim", ["x", "weight", "bias"])
@pytest.mark.parametrize(
    "transform",
    [
        torch.func.grad,
        torch.func.functionalize,
        lambda f: torch.func.grad(lambda x: torch.func.grad(f)(x).sum()),
        lambda f: lambda x: torch.func.jvp(f, (x,), (torch.ones(2, 3, device=x.device),)),
    ],
)
def test_a_freed_storage_under_a_transform(a, victim, transform):
    given = {"weight": a, "bias": a} | {victim: freed(a)}
    with pytest.raises(ValueError, match=f"^{victim} must have memory"):
        transform(lambda a: gelu_sum(**({"x": a} | given), dim=None))(a)
    with pytest.raises(ValueError, match=f"^{victim} must have memory"):
        others = {name: a for name in ("x", "weight", "bias") if name != victim}
        torch.func.grad(lambda t: gelu_sum(**others, **{victim: t}, dim=None))(given[victim])
