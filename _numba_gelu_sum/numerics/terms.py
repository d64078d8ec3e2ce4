"""A job's `Term` as a compiled function."""

from ..core.jobs import Term
from . import gelu
from .arithmetic import Arithmetic, Function


def function(term: Term, arithmetic: Arithmetic) -> Function:
    if term.function == "identity":
        return arithmetic.jit(lambda x: x)
    return (gelu.slope if term.function == "slope" else gelu.value)(term.form, arithmetic)
