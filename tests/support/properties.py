"""Hypothesis, seeded. Without it the property tests skip, and the rest of their files still run."""

from unittest.mock import MagicMock

import pytest

try:
    from hypothesis import HealthCheck, assume, example, given, settings
    from hypothesis import strategies as st
except ModuleNotFoundError:
    assume = st = MagicMock()

    def given(*args, **kwargs):
        return pytest.mark.skip(reason="needs hypothesis")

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
