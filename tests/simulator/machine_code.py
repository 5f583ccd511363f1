"""Scans sm_90 machine code for a register that is overwritten while a wgmma still reads it.

The PTX can be clean and the machine code not, since ptxas decides which values share a register.
"""

import re
from functools import cache

from ncf_fast_benchmarks.offline.driver import Binary
from ncf_fast_benchmarks.offline.sass import Operation, disassemble

from .races import Race

KIND = "machine code: a register is written under a wgmma in flight"
NO_REGISTER_RESULT = re.compile(r"ST|RED|R2UR|R2P|.*SETP|LDGSTS|HGMMA|WARPSYNC|BAR|BRA|CCTL")
GROUPS_KEPT = 8  # more than any wait leaves pending, and it bounds the search


def written_registers(operation: Operation) -> set[int]:
    target = re.match(r"(?:U?P\w+, )*R(\d+)\b", operation.operands)
    if target is None or NO_REGISTER_RESULT.match(operation.opcode):
        return set()
    suffixes = set(operation.opcode.split("."))
    count = 1
    if suffixes & {"128", "4"}:
        count = 4
    elif suffixes & {"64", "2", "WIDE", "CS2R"}:
        count = 2
    return set(range(int(target[1]), int(target[1]) + count))


def falls_through(operation: Operation) -> bool:
    is_certain = operation.guard is None and not re.match(r"!?U?P|UR", operation.operands)
    return not (is_certain and operation.opcode in ("BRA", "EXIT"))


def overwrites(code: list[Operation]) -> set[int]:
    """Follow every path, with the left operands of the committed groups and of the open one."""
    found, visited = set(), set()
    pending = [(0, (), frozenset())]
    while pending:
        state = pending.pop()
        index, groups, uncommitted = state
        if state in visited or index == len(code):
            continue
        visited.add(state)
        operation = code[index]
        if operation.opcode.startswith("HGMMA"):
            if left := re.match(r"R\w+, R(\d+)", operation.operands):
                uncommitted |= set(range(int(left[1]), int(left[1]) + 4))
            if "gsb0" in operation.operands:
                groups, uncommitted = (*groups, uncommitted)[-GROUPS_KEPT:], frozenset()
        elif operation.opcode.startswith("WARPGROUP.DEPBAR"):
            still_running = int(operation.operands.split(",")[1], 0)
            groups = groups[-still_running:] if still_running else ()
        elif written_registers(operation) & uncommitted.union(*groups):
            found.add(index)
        if operation.target is not None:
            pending.append((operation.target, groups, uncommitted))
        if falls_through(operation):
            pending.append((index + 1, groups, uncommitted))
    return found


@cache
def hazards(binary: Binary) -> list[Race]:
    if "wgmma" not in binary.source:
        return []
    code = disassemble(binary)
    places = [f"{code[index].opcode} {code[index].operands}" for index in sorted(overwrites(code))]
    return [Race(binary.name, KIND, place) for place in places[:1]]
