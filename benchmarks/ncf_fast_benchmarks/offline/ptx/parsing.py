"""From the text of a PTX kernel to a list of instructions."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cache

import numpy as np

from .numbers import TYPES

STATEMENT = re.compile(r"[{}\s]*(?:@(\S+)\s+)?([a-z][\w.:]*)\s*(.*)")
OPERAND = re.compile(r"\{[^}]*\}|\[[^\]]*\]|[^,\s]+")
REGISTER = re.compile(r"%[a-z]+\d+")
WITHOUT_RESULT = {"st", "stmatrix", "red", "cp", "bar", "barrier", "bra", "ret", "prefetch"}


class UnknownInstructionError(NotImplementedError):
    """Guessing at an instruction could hide the very fault that is looked for."""


@dataclass(eq=False)
class Instruction:
    """`@guard opcode.modifiers operands`. A vector operand is one string, braces and all."""

    guard: str | None
    opcode: str
    modifiers: tuple[str, ...]
    operands: list[str]
    line: int  # in the PTX, from 1
    source: str  # the Python line that it came from
    last_uses: list[str] = field(default_factory=list)  # registers that are dead after it

    def __str__(self) -> str:
        return ".".join((self.opcode, *self.modifiers))

    @property
    def type(self) -> str:
        return self.modifiers[-1]

    @property
    def results(self) -> list[str]:
        if self.opcode in WITHOUT_RESULT or not self.operands:
            return []
        return REGISTER.findall(self.operands[0])

    def unknown(self) -> UnknownInstructionError:
        return UnknownInstructionError(f"unknown PTX instruction {self}, from {self.source}")


@dataclass(eq=False)
class Kernel:
    name: str
    parameters: dict[str, np.dtype]
    threads: int  # of one program
    code: list[Instruction]
    labels: dict[str, int]


@cache
def elements(operand: str) -> list[str]:
    """The registers of a vector operand, or a scalar operand by itself."""
    return [name.strip() for name in operand.strip("{}").split(",")]


def mark_last_uses(code: list[Instruction], labels: dict[str, int]) -> None:
    """Find the registers that live within one basic block, so that their lanes can be freed."""
    starts, block = set(labels.values()), 0
    blocks = defaultdict(set)
    first: dict[str, Instruction] = {}
    last: dict[str, Instruction] = {}
    for index, instruction in enumerate(code):
        if index in starts:
            block += 1
        for name in REGISTER.findall(" ".join([instruction.guard or "", *instruction.operands])):
            blocks[name].add(block)
            first.setdefault(name, instruction)
            last[name] = instruction
        if instruction.opcode == "bra":
            block += 1
    for name, writer in first.items():
        is_fresh = writer.guard is None and name not in " ".join(writer.operands[1:]).split()
        if len(blocks[name]) == 1 and is_fresh and name in writer.results:
            last[name].last_uses.append(name)


def parse(ptx: str) -> Kernel:
    name = re.findall(r"\.entry (\w+)", ptx)[0]
    declared = re.findall(rf"\.param \.(\w+)[^,\n]*? ({name}_param_\d+)", ptx)
    threads = int(re.findall(r"\.reqntid (\d+)", ptx)[0])
    body = ptx.index("{", ptx.index(".reqntid"))
    lines = ptx[body : ptx.index("$L__func_end0")].splitlines()

    code: list[Instruction] = []
    labels, source = {}, ""
    for number, line in enumerate(lines, 1 + ptx.count("\n", 0, body)):
        text, _, comment = (part.strip() for part in line.partition("//"))
        if text.startswith(".loc"):
            source = " < ".join(re.findall(r"\w+\.py:\d+", comment))
        elif text.endswith(":"):
            labels[text[:-1]] = len(code)
        else:
            for statement in filter(None, map(STATEMENT.match, text.split(";"))):
                guard, mnemonic, rest = statement.groups()
                opcode, *modifiers = mnemonic.split(".")
                operands = OPERAND.findall(rest)
                code.append(Instruction(guard, opcode, tuple(modifiers), operands, number, source))
    mark_last_uses(code, labels)
    return Kernel(name, {each: TYPES[kind] for kind, each in declared}, threads, code, labels)
