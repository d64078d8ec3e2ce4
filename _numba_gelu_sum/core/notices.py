"""Tells the user that a call is waiting for the compiler."""

import contextlib
import logging
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path

_log = logging.getLogger("numba_gelu_sum")
_announced = False


def announce(cache: Path) -> None:
    """Once in a process, and only where somebody is watching."""
    global _announced
    if _announced or os.environ.get("NUMBA_GELU_SUM_QUIET", "") not in ("", "0"):
        return
    _announced = True
    kept = "they are cached in" if os.access(cache, os.W_OK) else "they cannot be cached in"
    with contextlib.suppress(AttributeError, OSError, ValueError):  # no stream, or a closed one
        if sys.stderr.isatty() or "ipykernel" in sys.modules:
            sys.stderr.write(
                f"numba_gelu_sum: compiling kernels, for a few seconds each; {kept} {cache} "
                "(NUMBA_GELU_SUM_QUIET=1 hides this)\n"
            )
            sys.stderr.flush()


@contextlib.contextmanager
def timed(label: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    _log.info("compiled %s in %.2f s", label, time.perf_counter() - start)
