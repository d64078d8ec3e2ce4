"""Where the library is, and how to import it as an older or newer PyTorch would."""

import importlib
import pkgutil
import sys
from pathlib import Path
from unittest import mock

ROOT = Path(__file__).parents[2]


def import_without(missing):
    """Import the library as if PyTorch lacked each private name for which `missing` is true."""
    assert "numba_gelu_sum" not in sys.modules
    resolve = pkgutil.resolve_name

    def resolve_unless_missing(name):
        return resolve(f"{name}_is_gone" if name.startswith("torch") and missing(name) else name)

    with mock.patch.object(pkgutil, "resolve_name", resolve_unless_missing):
        return importlib.import_module("numba_gelu_sum")
