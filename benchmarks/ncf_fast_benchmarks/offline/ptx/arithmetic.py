"""Instructions that stay within a thread's registers. Approximate ones are computed exactly."""

from collections.abc import Callable

import numpy as np

from .numbers import TYPES, from_bf16, join, split, to_bf16
from .parsing import Instruction, elements
from .threads import Threads, handles

HALF_TYPES = ("bf16", "bf16x2", "f16x2")
SMALLEST_NORMAL = np.finfo(np.float32).smallest_normal


def divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """An integer quotient is rounded toward zero."""
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def multiply_add(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    """Floats are rounded only once."""
    return (a.astype(np.float64) * b + c).astype(a.dtype) if a.dtype.kind == "f" else a * b + c


FUNCTIONS: dict[str, Callable[..., np.ndarray]] = {
    "abs": np.abs,
    "add": np.add,
    "and": np.bitwise_and,
    "div": divide,
    "ex2": np.exp2,
    "fma": multiply_add,
    "lg2": np.log2,
    "mad": multiply_add,
    "max": np.fmax,
    "min": np.fmin,
    "mul": np.multiply,
    "neg": np.negative,
    "not": np.invert,
    "or": np.bitwise_or,
    "rcp": np.reciprocal,
    "rem": np.fmod,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sqrt": np.sqrt,
    "sub": np.subtract,
    "xor": np.bitwise_xor,
}
KEEPING_NAN: dict[str, Callable[..., np.ndarray]] = {"max": np.maximum, "min": np.minimum}
COMPARISONS: dict[str, Callable[..., np.ndarray]] = {
    "eq": np.equal,
    "ne": lambda a, b: (a < b) | (a > b),
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "nan": lambda a, b: np.isnan(a) | np.isnan(b),
    "num": lambda a, b: ~np.isnan(a) & ~np.isnan(b),
}
# Each of these is also true for NaN, so it is the negation of its opposite.
UNORDERED = {"equ": "ne", "neu": "eq", "ltu": "ge", "leu": "gt", "gtu": "le", "geu": "lt"}


def unpack_halves(bits: np.ndarray, kind: str) -> np.ndarray:
    """Give one of the `HALF_TYPES` as fp32, [1 or 2, lanes]."""
    parts = split(bits, 2) if kind.endswith("x2") else bits[None]
    return from_bf16(parts) if kind[0] == "b" else parts.view(np.float16).astype(np.float32)


def pack_halves(parts: list[np.ndarray], kind: str) -> np.ndarray:
    return join([to_bf16(x) if kind[0] == "b" else x.astype(np.float16) for x in parts])


def widening_product(threads: Threads, instruction: Instruction) -> np.ndarray:
    """Compute `mul` or `mad` with `.wide` or `.hi`."""
    kind, (_, *inputs) = instruction.type, instruction.operands
    bits = 8 * TYPES[kind].itemsize
    wide = f"{kind[0]}{2 * bits}"
    a, b = (threads.read(name, kind).astype(TYPES.get(wide, object)) for name in inputs[:2])
    product = a * b
    if "hi" in instruction.modifiers:
        product, wide = (product >> bits).astype(TYPES[kind]), kind
    return product + threads.read(inputs[2], wide) if instruction.opcode == "mad" else product


@handles(FUNCTIONS, ["lo", "hi", "wide", "rn", "approx", "full", "ftz", "NaN"])
def compute(threads: Threads, instruction: Instruction) -> None:
    kind, modifiers = instruction.type, instruction.modifiers
    target, *inputs = instruction.operands
    if "wide" in modifiers or "hi" in modifiers:
        threads.write(target, widening_product(threads, instruction))
        return
    function = (KEEPING_NAN if "NaN" in modifiers else FUNCTIONS)[instruction.opcode]
    values = [threads.read(name, kind) for name in inputs]
    if kind in HALF_TYPES:
        result = function(*(unpack_halves(bits, kind) for bits in values))
        threads.write(target, pack_halves(list(result), kind))
        return
    if "ftz" in modifiers:
        values = [x * ~(np.abs(x) < SMALLEST_NORMAL) for x in values]
    threads.write(target, function(*values))


@handles(["shl", "shr"], [])
def shift(threads: Threads, instruction: Instruction) -> None:
    target, source, amount = instruction.operands
    values = threads.read(source, instruction.type)
    places = np.minimum(threads.read(amount, "u32"), 64).astype(values.dtype)
    threads.write(target, values << places if instruction.opcode == "shl" else values >> places)


@handles(["bfe"], [])
def extract_bits(threads: Threads, instruction: Instruction) -> None:
    target, source, start, length = instruction.operands
    values = threads.read(source, instruction.type)
    spare = 8 * values.itemsize - int(length)
    threads.write(target, values << (spare - int(start)) >> spare)


@handles(["prmt"], [])
def permute_bytes(threads: Threads, instruction: Instruction) -> None:
    low, high, selectors = (threads.read(name, "u32") for name in instruction.operands[1:])
    both, chosen = join([low, high]), []
    for place in range(4):
        selector = selectors >> (4 * place)
        byte = (both >> (8 * (selector & 7))).astype(np.uint8)
        chosen.append(np.where(selector & 8, (byte >> 7) * 0xFF, byte))  # 8 spreads the sign
    threads.write(instruction.operands[0], join(chosen))


@handles(["selp"], [])
def select(threads: Threads, instruction: Instruction) -> None:
    target, *choices, condition = instruction.operands
    if_true, if_false = (threads.read(name, instruction.type) for name in choices)
    threads.write(target, np.where(threads.read(condition, "pred"), if_true, if_false))


@handles(["mov"], [])
def move(threads: Threads, instruction: Instruction) -> None:
    targets, sources = map(elements, instruction.operands)
    if len(sources) > 1:
        part = f"b{8 * TYPES[instruction.type].itemsize // len(sources)}"
        threads.write(targets[0], join([threads.read(name, part) for name in sources]))
        return
    values = threads.read(sources[0], instruction.type)
    parts = split(values, len(targets)) if len(targets) > 1 else [values]
    for target, each in zip(targets, parts, strict=True):
        threads.write(target, each)


@handles(["setp"], [*COMPARISONS, *UNORDERED])
def compare(threads: Threads, instruction: Instruction) -> None:
    relation, kind = instruction.modifiers
    targets, *inputs = instruction.operands
    a, b = (threads.read(name, kind) for name in inputs)
    if kind in HALF_TYPES:
        a, b = unpack_halves(a, kind), unpack_halves(b, kind)
    results = COMPARISONS[UNORDERED.get(relation, relation)](a, b) ^ (relation in UNORDERED)
    for target, result in zip(targets.split("|"), np.atleast_2d(results), strict=True):
        threads.write(target, result)


@handles(["cvt"], ["rn", "rzi"])
def convert(threads: Threads, instruction: Instruction) -> None:
    to_kind, from_kind = instruction.modifiers[-2:]
    target, *inputs = instruction.operands
    values = [threads.read(name, from_kind) for name in inputs]
    if from_kind == "bf16":
        values = [from_bf16(bits) for bits in values]
    if to_kind in HALF_TYPES:  # the first input goes to the upper half
        threads.write(target, pack_halves([x.astype(np.float32) for x in values[::-1]], to_kind))
    else:
        whole = np.trunc(values[0]) if "rzi" in instruction.modifiers else values[0]
        threads.write(target, whole.astype(TYPES[to_kind]))
