"""Finds the registers that a kernel's PTX can read before it has written them.

NVVM can make such PTX from a valid loop, and the assembler takes it without a word. The kernel
then computes with whatever an earlier one left in the register.
"""

import re

_REGISTER = re.compile(r"%(?:p|rs?|rd|fd?)\d+")
_LABEL_OR_INSTRUCTION = re.compile(
    r"(?P<label>\$\w+):"
    r"|(?P<guard>@\S+)?\s*(?P<opcode>[a-z][\w.:]*)\s*(?P<first>\{.*?\}|[^,;]*)(?P<rest>[^;]*);"
)


def read_before_written(ptx: str) -> set[str]:
    """The registers that are live at the kernel's entry, by the usual backward analysis."""
    body = re.sub(r"(?m)//.*|^\s*\..*", "", ptx[ptx.index("{", ptx.index(".entry")) :])
    statements = [*_LABEL_OR_INSTRUCTION.finditer(body)][::-1]
    live_at: dict[str, set[str]] = {}
    while True:  # each pass carries what is live round one more level of loops
        before, live = dict(live_at), set[str]()
        for statement in statements:
            label, guard, opcode, first, rest = statement.groups("")
            if label:
                live_at[label] = set(live)
            elif opcode.startswith(("bra", "ret", "exit")):
                live = live_at.get(first, set()) | (live if guard else set())
            elif first.startswith("["):  # a store writes no register
                live.update(_REGISTER.findall(first))
            else:
                live.difference_update(_REGISTER.findall(first))
            live.update(_REGISTER.findall(guard + rest))
        if live_at == before:
            return live
