"""Hypothesis, seeded. Without it the property tests skip, and the rest of their files still run."""

import functools
from unittest.mock import MagicMock

import pytest

try:
    from hypothesis import HealthCheck, assume, example, given, settings
    from hypothesis import strategies as st
except ModuleNotFoundError:
    assume = st = MagicMock()

    def given(*args, **kwargs):
        """The mark skips a test, and the call skips one that defines its property inside."""

        def skip(*args, **kwargs):
            pytest.skip("needs hypothesis")

        mark = pytest.mark.skip(reason="needs hypothesis")
        return lambda function: mark(functools.wraps(function)(skip))

    example = settings = given
else:
    # No deadline: an example may be the first to need a kernel, and compile it.
    settings.register_profile(
        "seeded",
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    settings.load_profile("seeded")

__all__ = ["assume", "example", "given", "settings", "st"]
