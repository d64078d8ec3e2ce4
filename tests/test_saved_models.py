"""What users stored with a released version still opens, and gives the same numbers.

The files in saved/ were written at commit 318414c under PyTorch 2.11, and are never rewritten. The
model is Linear (x + 1), GeluMean((0,), True, approximate="tanh") and GeluSum(1).
"""

import pickle
from pathlib import Path

import pytest
import torch

import numba_gelu_sum  # noqa: F401 (registers the operators)

SAVED = Path(__file__).parent / "saved"
LOADERS = {
    "model.pt": lambda path: torch.load(path, weights_only=False),
    "fx.pt": lambda path: torch.load(path, weights_only=False),
    "traced.pt": lambda path: load_torchscript(path),
    "exported.pt2": lambda path: torch.export.load(path).module(),
}


def load_torchscript(path):
    """PyTorch 2.16 keeps this loader only under a private name."""
    return (getattr(torch.jit, "load", None) or torch.jit._serialization.load)(path)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", LOADERS)
def test_a_saved_model_runs_and_trains(a, name):
    model = LOADERS[name](SAVED / name).to(a.device)
    result = model(a.repeat(2, 1).requires_grad_())
    assert result.tolist() == [34.5]
    result.backward()
    assert dict(model.named_parameters())["0.bias"].grad.tolist() == [1, 1, 1]


def test_a_saved_backward_operator(a):
    module = torch.export.load(SAVED / "exported_backward.pt2").module()
    assert module(a[0], a).tolist() == [[4, 4.5, 5]] * 2


def test_pickled_modules(a):
    summed, mean, kernelbench = pickle.loads((SAVED / "modules.pickle").read_bytes())
    assert repr(summed) == "GeluSum(dim=(1,), keepdim=True, approximate='tanh')"
    assert summed(a).tolist() == [[27], [36]]
    assert (mean(a).tolist(), kernelbench(a).tolist()) == (10.5, [19, 21, 23])
