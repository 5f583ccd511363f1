"""Reads a kernel's machine code (SASS), as nvdisasm prints it."""

import re
from typing import NamedTuple

from .driver import Binary

OPERATION = re.compile(r"\s*/\*[0-9a-f]{4,}\*/\s+(?:@(\S+)\s+)?([A-Z][\w.]*)\s*(.*?)\s*;")
LABEL = re.compile(r"\.L_x_\d+")


class Operation(NamedTuple):
    guard: str | None
    opcode: str
    operands: str
    ptx_line: int  # that it was made from
    target: int | None = None  # of a branch, as an index into the code


def disassemble(binary: Binary) -> list[Operation]:
    """Leave out the subroutines after the kernel, which are the slow paths of division."""
    code: list[Operation] = []
    labels, ptx_line = {}, 0
    for line in binary.inspect(
        "nvdisasm", "--print-code", "--no-dataflow", "--print-line-info-ptx"
    ).splitlines():
        if line.startswith("$"):
            break
        if label := LABEL.match(line):
            labels[label[0]] = len(code)
        elif "//## File" in line:
            ptx_line = int(re.findall(r"line (\d+)", line)[0])
        elif operation := OPERATION.match(line):
            code.append(Operation(operation[1], operation[2], operation[3], ptx_line))
    for index, each in enumerate(code):
        if each.opcode.startswith("BRA"):
            code[index] = each._replace(target=labels.get(LABEL.findall(each.operands)[0]))
    return code
