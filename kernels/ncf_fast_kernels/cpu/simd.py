"""Vectors of floats for Numba: the only module that knows about LLVM or the processor.

A `Vector` is LANES float32 values with + - * / and the functions below; a number on either side of
an operator is broadcast. All of it is target-independent LLVM, which becomes AVX-512, AVX2 or NEON.
The one exception, `flush_denormals`, does nothing off x86. Memory is named by integer addresses:
Numba's arrays would count references in the inner loops.
"""

import operator
import platform
import sys
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir
from numba import config, types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic, models, overload, register_model

from .jit import INLINED

_TARGET = config.CPU_FEATURES  # type: ignore[attr-defined]
_FEATURES = get_host_cpu_features() if _TARGET is None else _TARGET
# A narrow matmul block is BLOCK_ROWS x 2 vectors: half of the registers of AVX-512 or AVX2. A wide
# one is TALL_ROWS x WIDE_VECTORS: three quarters of them, for the fewest loads to a product.
LANES, BLOCK_ROWS, WIDE_VECTORS = (16, 8, 4) if "+avx512f" in _FEATURES else (8, 4, 2)
TALL_ROWS, SHORT_ROWS = 6, 4
LINE_VECTORS = 4  # in a block of one row
FREE_MASKS = "+avx512f" in _FEATURES  # elsewhere a masked access is slow, or is not one instruction

Vector: TypeAlias = Any
single: Any = np.float32  # Numba widens unmarked numbers to float64
int64: Any = np.int64  # Numba would compile a helper again for a literal or a narrower integer
_F32, _I16, _I32, _I64 = ir.FloatType(), ir.IntType(16), ir.IntType(32), ir.IntType(64)
_FLOATS, _HALVES, _INTS = (ir.VectorType(lane, LANES) for lane in (_F32, _I16, _I32))
FLUSH = 0x8040  # flush-to-zero and denormals-are-zero, in x86's control register
_PAGE = 4096
_FUSE = ("contract",)  # lets a * b + c become one instruction


class _VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__(f"Vector{LANES}")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _FLOATS)


_VECTOR, _INT = _VectorType(), types.int64


def _broadcast(builder: Any, value: Any) -> Any:
    empty = ir.Constant(ir.VectorType(value.type, LANES), ir.Undefined)
    return builder.shuffle_vector(builder.insert_element(empty, value, _I32(0)), empty, _INTS(None))


def _call(builder: Any, name: str, result: Any, *arguments: Any, **options: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, signature, name)
    return builder.call(function, arguments, **options)


def _instruction(result: Any, *parameters: Any) -> Callable[[Callable[..., Any]], Any]:
    """Make `emit(builder, *values)` callable from kernels, with arguments cast to `parameters`."""

    def define(emit: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            def cast(value: Any, given: Any, wanted: Any) -> Any:
                if wanted == _VECTOR and given != _VECTOR:
                    return _broadcast(builder, context.cast(builder, value, given, types.float32))
                return context.cast(builder, value, given, wanted)

            values = cgutils.unpack_tuple(builder, arguments[0])
            value = emit(builder, *map(cast, values, signature.args[0], parameters))
            return context.get_dummy_value() if result == types.void else value

        def resolve(typing_context: Any, *given: Any) -> Any:
            return result(types.StarArgTuple.from_types(given)), generate

        resolve.__name__, resolve.__doc__ = emit.__name__, emit.__doc__
        return intrinsic(resolve)

    return define


def _define_operator(symbols: tuple[Any, Any], name: str) -> None:
    apply = _instruction(_VECTOR, _VECTOR, _VECTOR)(
        lambda builder, a, b: getattr(builder, name)(a, b, flags=_FUSE)
    )
    for symbol in symbols:
        overload(symbol, jit_options=INLINED)(
            lambda a, b: (lambda a, b: apply(a, b)) if _VECTOR in (a, b) else None
        )


_define_operator((operator.add, operator.iadd), "fadd")
_define_operator((operator.sub, operator.isub), "fsub")
_define_operator((operator.mul, operator.imul), "fmul")
_define_operator((operator.truediv, operator.itruediv), "fdiv")


def _pointer_to(numba_type: Any, llvm_type: Any) -> Any:
    return _instruction(types.CPointer(numba_type), _INT)(
        lambda builder, address: builder.inttoptr(address, llvm_type.as_pointer())
    )


# floats(address)[i] reads or writes one element.
floats, int64s = _pointer_to(types.float32, _F32), _pointer_to(types.int64, _I64)
int32s, uint16s = _pointer_to(types.int32, _I32), _pointer_to(types.uint16, _I16)


def _at(builder: Any, address: Any, vector: Any = _FLOATS) -> Any:
    return builder.inttoptr(address, vector.as_pointer())


def _first_lanes(builder: Any, count: Any) -> Any:
    lanes = ir.Constant(_INTS, list(range(LANES)))
    return builder.icmp_signed("<", lanes, _broadcast(builder, builder.trunc(count, _I32)))


def _load_first(builder: Any, address: Any, count: Any, vector: Any, suffix: str) -> Any:
    source, mask = _at(builder, address, vector), _first_lanes(builder, count)
    name = f"llvm.masked.load.v{LANES}{suffix}.p0"
    return _call(builder, name, vector, source, _I32(2), mask, vector(None))


@_instruction(_VECTOR, _VECTOR)
def splat(builder: Any, value: Any) -> Any:
    return value


@_instruction(_VECTOR, _INT)
def load_all(builder: Any, address: Any) -> Any:
    return builder.load(_at(builder, address), align=4)


@_instruction(types.void, _INT, _VECTOR)
def store_all(builder: Any, address: Any, value: Any) -> None:
    builder.store(value, _at(builder, address), align=4)


@_instruction(_VECTOR, _INT, _INT)
def load_first(builder: Any, address: Any, count: Any) -> Any:
    """`count` floats and then zeros, touching no memory past them."""
    return _load_first(builder, address, count, _FLOATS, "f32")


@_instruction(_VECTOR, _INT, _INT)
def load_first_bf16(builder: Any, address: Any, count: Any) -> Any:
    halves = builder.zext(_load_first(builder, address, count, _HALVES, "i16"), _INTS)
    return builder.bitcast(builder.shl(halves, _broadcast(builder, _I32(16))), _FLOATS)


@_instruction(types.void, _INT, _INT, _VECTOR)
def store_first(builder: Any, address: Any, count: Any, value: Any) -> None:
    target, mask = _at(builder, address), _first_lanes(builder, count)
    _call(builder, f"llvm.masked.store.v{LANES}f32.p0", ir.VoidType(), value, target, _I32(4), mask)


def _prefetch(builder: Any, address: Any, to_write: bool = False) -> None:
    line = _at(builder, address, ir.IntType(8))
    _call(builder, "llvm.prefetch.p0", ir.VoidType(), line, _I32(int(to_write)), _I32(3), _I32(1))


prefetch = _instruction(types.void, _INT)(_prefetch)


@_instruction(types.void, _INT)
def prefetch_to_write(builder: Any, address: Any) -> None:
    """It also takes the line from any other core that holds it, which a store would wait for."""
    _prefetch(builder, address, to_write=True)


@_instruction(_VECTOR, _VECTOR, _VECTOR, _VECTOR, _VECTOR)
def if_less(builder: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    """Lane by lane, `then if a < b else otherwise`."""
    return builder.select(builder.fcmp_ordered("<", a, b), then, otherwise)


@_instruction(_INT, types.boolean, _INT)
def only_if(builder: Any, condition: Any, value: Any) -> Any:
    """An integer or 0, for a condition like a coin's toss, of which LLVM would make a branch."""
    chosen = builder.select(condition, value, _I64(0))
    chosen.set_metadata("unpredictable", builder.module.add_metadata([]))
    return chosen


@_instruction(_INT, _VECTOR, _VECTOR)
def lanes_above(builder: Any, values: Any, bar: Any) -> Any:
    """A bit for each lane that is above the bar, or NaN."""
    above = builder.fcmp_unordered(">", values, bar)
    return builder.zext(builder.bitcast(above, ir.IntType(LANES)), _I64)


@_instruction(_INT, _INT)
def lowest_bit(builder: Any, bits: Any) -> Any:
    return builder.cttz(bits, ir.IntType(1)(1))


@_instruction(types.float32, _VECTOR)
def total(builder: Any, values: Any) -> Any:
    name = f"llvm.vector.reduce.fadd.v{LANES}f32"
    return _call(builder, name, _F32, _F32(-0.0), values, fastmath=("reassoc",))


@_instruction(types.float32, _VECTOR)
def greatest(builder: Any, values: Any) -> Any:
    return _call(builder, f"llvm.vector.reduce.fmax.v{LANES}f32", _F32, values)


@_instruction(_VECTOR, _VECTOR)
def square_root(builder: Any, values: Any) -> Any:
    return _call(builder, f"llvm.sqrt.v{LANES}f32", _FLOATS, values)


@_instruction(_VECTOR, _VECTOR)
def rough_inverse_sqrt(builder: Any, values: Any) -> Any:
    """Within 4%, by halving and negating the exponent."""
    half = builder.lshr(builder.bitcast(values, _INTS), _broadcast(builder, _I32(1)))
    return builder.bitcast(builder.sub(_broadcast(builder, _I32(0x5F375A86)), half), _FLOATS)


@_instruction(_VECTOR, _VECTOR)
def floor(builder: Any, values: Any) -> Any:
    return _call(builder, f"llvm.floor.v{LANES}f32", _FLOATS, values)


@_instruction(_VECTOR, _VECTOR)
def power_of_two(builder: Any, exponents: Any) -> Any:
    """For whole exponents from -126 to 127."""
    biased = builder.add(builder.fptosi(exponents, _INTS), _broadcast(builder, _I32(127)))
    return builder.bitcast(builder.shl(biased, _broadcast(builder, _I32(23))), _FLOATS)


def _block_product(rows: int, vectors: int) -> Any:
    """out = start + a @ b for `rows` x `vectors` vectors, summed in registers.

    Each operand is an address and a row stride, and `a` has a column stride too, all in bytes.
    """

    def emit(builder: Any, *arguments: Any) -> None:
        out, out_row, start, start_row, a, a_row, a_column, b, b_row, depth = arguments

        def offset(address: Any, stride: Any, count: Any, vector: int = 0) -> Any:
            row = builder.add(address, builder.mul(stride, count))
            return builder.add(row, _I64(4 * LANES * vector))

        def load(address: Any) -> Any:
            return builder.load(_at(builder, address), align=4)

        cells = [(row, vector) for row in range(rows) for vector in range(vectors)]
        initial = [load(offset(start, start_row, _I64(row), vector)) for row, vector in cells]
        sums = [cgutils.alloca_once_value(builder, value) for value in initial]
        with cgutils.for_range(builder, depth) as loop:
            right = [load(offset(b, b_row, loop.index, vector)) for vector in range(vectors)]
            column = offset(a, a_column, loop.index)
            for (row, vector), cell in zip(cells, sums, strict=True):
                left = builder.load(_at(builder, offset(column, a_row, _I64(row)), _F32))
                product = builder.fmul(_broadcast(builder, left), right[vector], flags=_FUSE)
                builder.store(builder.fadd(builder.load(cell), product, flags=_FUSE), cell)
        for (row, vector), cell in zip(cells, sums, strict=True):
            target = _at(builder, offset(out, out_row, _I64(row), vector))
            builder.store(builder.load(cell), target, align=4)

    return _instruction(types.void, *[_INT] * 10)(emit)


single_block = _block_product(BLOCK_ROWS, 1)
double_block = _block_product(BLOCK_ROWS, 2)
short_block = _block_product(SHORT_ROWS, WIDE_VECTORS)
tall_block = _block_product(TALL_ROWS, WIDE_VECTORS)
single_line = _block_product(1, 1)
wide_line = _block_product(1, LINE_VECTORS)


@_instruction(types.void, _INT, _INT, _INT, _INT)
def transpose_block(builder: Any, out: Any, out_row: Any, source: Any, source_row: Any) -> None:
    """LANES x LANES floats, by repeatedly interleaving the upper rows with the lower."""

    def row_at(address: Any, stride: Any, row: int) -> Any:
        return _at(builder, builder.add(address, builder.mul(stride, _I64(row))))

    half = LANES // 2
    interleaved = [lane // 2 + lane % 2 * LANES for lane in range(2 * LANES)]
    masks = _INTS(interleaved[:LANES]), _INTS(interleaved[LANES:])
    rows = [builder.load(row_at(source, source_row, row), align=4) for row in range(LANES)]
    for _ in range(half.bit_length()):
        pairs = zip(rows[:half], rows[half:], strict=True)
        rows = [builder.shuffle_vector(a, b, mask) for a, b in pairs for mask in masks]
    for row, values in enumerate(rows):
        builder.store(values, row_at(out, out_row, row), align=4)


def byte_products(width: int) -> Any:
    """out[:width] = weights[:depth] @ codes[:depth, :width], of int8 codes, in registers."""
    bytes_ = ir.VectorType(ir.IntType(8), LANES)

    def emit(builder: Any, out: Any, codes: Any, weights: Any, depth: Any) -> None:
        columns = range(0, width, LANES)
        sums = [cgutils.alloca_once_value(builder, _FLOATS(None)) for _ in columns]
        with cgutils.for_range(builder, depth) as loop:
            row = builder.add(codes, builder.mul(loop.index, _I64(width)))
            _prefetch(builder, builder.add(row, _I64(_PAGE)))  # the hardware stops at a page's end
            weight = builder.load(builder.gep(_at(builder, weights, _F32), [loop.index]))
            for column, cell in zip(columns, sums, strict=True):
                source = _at(builder, builder.add(row, _I64(column)), bytes_)
                values = builder.sitofp(builder.load(source, align=1), _FLOATS)
                product = builder.fmul(_broadcast(builder, weight), values, flags=_FUSE)
                builder.store(builder.fadd(builder.load(cell), product, flags=_FUSE), cell)
        for column, cell in zip(columns, sums, strict=True):
            target = _at(builder, builder.add(out, _I64(4 * column)))
            builder.store(builder.load(cell), target, align=4)

    return _instruction(types.void, *[_INT] * 4)(emit)


@_instruction(_INT, _INT)
def flush_denormals(builder: Any, flags: Any) -> Any:
    """Set this thread's two denormal flags (FLUSH, or what an earlier call returned).

    Decaying weights and Adam's state pass through denormals, which cost x86 100 cycles each.
    """
    if platform.machine().lower() not in ("x86_64", "amd64"):
        return flags
    register = cgutils.alloca_once(builder, _I32)
    pointer = builder.bitcast(register, ir.IntType(8).as_pointer())
    _call(builder, "llvm.x86.sse.stmxcsr", ir.VoidType(), pointer)
    before = builder.load(register)
    others = builder.and_(before, _I32(~FLUSH))
    builder.store(builder.or_(others, builder.trunc(flags, _I32)), register)
    _call(builder, "llvm.x86.sse.ldmxcsr", ir.VoidType(), pointer)
    return builder.zext(builder.and_(before, _I32(FLUSH)), _I64)


@_instruction(types.boolean, _INT, _INT)
def advance_counter(builder: Any, address: Any, expected: Any) -> Any:
    """Add one to a counter if it holds `expected`, in one indivisible step. Say whether it did."""
    counter, following = _at(builder, address, _I64), builder.add(expected, _I64(1))
    return builder.extract_value(builder.cmpxchg(counter, expected, following, "seq_cst"), 1)


@_instruction(_INT, _INT)
def read_counter(builder: Any, address: Any) -> Any:
    """A counter's value. All that its last writer wrote before it is then visible too."""
    return builder.load_atomic(_at(builder, address, _I64), "seq_cst", 8)


@_instruction(types.void)
def give_way(builder: Any) -> None:
    """Let another thread have this core, if one wants it."""
    _call(builder, "SwitchToThread" if sys.platform == "win32" else "sched_yield", _I32)
