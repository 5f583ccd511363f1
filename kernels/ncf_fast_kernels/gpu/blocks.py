"""Device helpers that move blocks, multiply them, and hash. Values in registers are fp32."""

from typing import NamedTuple

import triton.language as tl

from .. import counter
from .launch import INTERPRETED, inline

EMULATED = tl.constexpr(INTERPRETED)
NAN_BITS = tl.constexpr(0x7FC00000)
MIX_FIRST = tl.constexpr(counter.MIX_FIRST)
MIX_SECOND = tl.constexpr(counter.MIX_SECOND)
GOLDEN = tl.constexpr(counter.GOLDEN)
DIVIDE = tl.constexpr("div.approx.ftz.f32 $0, $1, $2;")
PREFETCH = tl.constexpr("prefetch.global.L2 [$1]; mov.u32 $0, 0;")


@inline
def zeros(ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    return tl.full((ROWS, COLUMNS), 0.0, tl.float32)


@inline
def nan_where(condition: tl.tensor, values: tl.tensor) -> tl.tensor:
    return tl.where(condition, tl.full((), NAN_BITS, tl.int32).to(tl.float32, bitcast=True), values)


class Rows(NamedTuple):
    """Some rows of a matrix, each [tile]. Those that are not valid are never followed."""

    numbers: tl.tensor  # int32
    valid: tl.tensor  # or None for all of them, which saves filling a masked load with zeros


@inline
def rows_from(start: tl.tensor, end: tl.tensor, TILE: tl.constexpr) -> Rows:
    numbers = start + tl.arange(0, TILE)
    return Rows(numbers, numbers < end)


@inline
def look_up(ids: tl.tensor, places: Rows, limit: tl.tensor, fault: tl.tensor = None) -> Rows:
    """The table rows that `ids` holds at these places. A bad id sets `fault`, if that is given."""
    index = tl.load(ids + places.numbers, places.valid, other=None if places.valid is None else -1)
    UNSIGNED: tl.constexpr = tl.uint64 if index.dtype == tl.int64 else tl.uint32
    valid = index.to(UNSIGNED) < limit.to(UNSIGNED)
    if fault is not None:
        tl.store(fault + tl.full(index.shape, 0, tl.int32), 1, places.valid & ~valid)
    return Rows(index.to(tl.int32), valid)


@inline
def load_each(values: tl.tensor, rows: Rows) -> tl.tensor:
    """One number for each row, or zero."""
    return tl.load(values + rows.numbers, rows.valid, other=None if rows.valid is None else 0)


@inline
def store_each(values: tl.tensor, rows: Rows, new: tl.tensor) -> None:
    tl.store(values + rows.numbers, new, rows.valid)


@inline
def prefetch(matrix: tl.tensor, SPAN: tl.constexpr, rows: Rows) -> None:
    """Start these rows on their way to the L2 cache. Each lane asks for one 128-byte line."""
    if not EMULATED and matrix is not None:
        starts = matrix + tl.where(rows.valid, rows.numbers, 0).to(tl.int64) * SPAN.stride
        for first in range(0, SPAN.width, 32):
            tl.inline_asm_elementwise(PREFETCH, "=r,l", [starts + first], tl.int32, False, 1)


@inline
def block_of(SPAN: tl.constexpr, first: tl.tensor, START: tl.constexpr) -> tl.tensor:
    columns = tl.arange(START, START + SPAN.block)
    if SPAN.chunks > 1:
        columns = tl.add(columns, first, sanitize_overflow=False)
    return columns


@inline
def locate(
    matrix: tl.tensor, SPAN: tl.constexpr, rows: Rows, first: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Pointers, [rows, SPAN.block], and their mask. A table may have over 2^31 elements."""
    columns = block_of(SPAN, first, SPAN.start)[None, :]
    mask = tl.full((1, 1), True, tl.int1) if rows.valid is None else rows.valid[:, None]
    if SPAN.width % SPAN.block != 0:
        mask &= columns < SPAN.start + SPAN.width
    offsets = tl.mul(rows.numbers.to(tl.int64), SPAN.stride, sanitize_overflow=False)
    return (matrix + offsets)[:, None] + columns, mask


@inline
def load_operand(
    matrix: tl.tensor, SPAN: tl.constexpr, rows: Rows, first: tl.tensor = 0
) -> tl.tensor:
    """A block in its stored type, padded with zeros, for `dot`."""
    pointers, mask = locate(matrix, SPAN, rows, first)
    return tl.load(pointers, mask, other=0.0)


@inline
def load_rows(matrix: tl.tensor, SPAN: tl.constexpr, rows: Rows, first: tl.tensor = 0) -> tl.tensor:
    return load_operand(matrix, SPAN, rows, first).to(tl.float32)


@inline
def store_rows(
    matrix: tl.tensor, SPAN: tl.constexpr, rows: Rows, values: tl.tensor, first: tl.tensor = 0
) -> None:
    pointers, mask = locate(matrix, SPAN, rows, first)
    if EMULATED and matrix.dtype.element_ty == tl.bfloat16:
        values = nearest_bf16(values)  # the interpreter's own cast truncates
    tl.store(pointers, values, mask)


@inline
def store_column_sums(
    vector: tl.tensor, SPAN: tl.constexpr, values: tl.tensor, first: tl.tensor = 0
) -> None:
    columns = block_of(SPAN, first, SPAN.start)
    tl.store(vector + columns, tl.sum(values, 0), columns < SPAN.start + SPAN.width)


@inline
def load_vector(head: tl.tensor, SPAN: tl.constexpr, first: tl.tensor = 0) -> tl.tensor:
    """[1, SPAN.block]."""
    columns = block_of(SPAN, first, SPAN.start)
    if SPAN.width % SPAN.block == 0:
        values = tl.load(head + columns)
    else:
        values = tl.load(head + columns, columns < SPAN.start + SPAN.width, other=0.0)
    return values[None, :]


@inline
def locate_weights(
    head: tl.tensor, LAYER: tl.constexpr, first_output: tl.tensor, first_input: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    units = block_of(LAYER.outputs, first_output, 0)
    valid = None if LAYER.outputs.width % LAYER.outputs.block == 0 else units < LAYER.outputs.width
    return locate(head, LAYER.inputs, Rows(units, valid), first_input)


@inline
def load_weights(
    head: tl.tensor, LAYER: tl.constexpr, first_output: tl.tensor = 0, first_input: tl.tensor = 0
) -> tl.tensor:
    """[outputs, inputs], padded with zeros."""
    pointers, mask = locate_weights(head, LAYER, first_output, first_input)
    return tl.load(pointers, mask, other=0.0)


@inline
def divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """For b below 2^126. Plain division spends four more instructions on larger ones."""
    if EMULATED:
        quotient = a / b
    else:
        quotient = tl.inline_asm_elementwise(DIVIDE, "=r,r,r", [a, b], tl.float32, True, 1)
    return quotient


@inline
def nearest_bf16(values: tl.tensor) -> tl.tensor:
    bits = values.to(tl.int32, bitcast=True)
    return ((bits + 0x7FFF + ((bits >> 16) & 1)) & -0x10000).to(tl.float32, bitcast=True)


@inline
def as_tensor_core_reads(values: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    values = values.to(tl.float32)
    if PRECISION == "bf16":
        values = nearest_bf16(values)
    elif PRECISION == "tf32":
        values = (values.to(tl.int32, bitcast=True) & -0x2000).to(tl.float32, bitcast=True)
    return values


@inline
def dot(a: tl.tensor, b: tl.tensor, PRECISION: tl.constexpr, total: tl.tensor = None) -> tl.tensor:
    """total + a @ b."""
    if EMULATED:  # the interpreter multiplies bf16 wrongly, and ignores tf32
        a, b = as_tensor_core_reads(a, PRECISION), as_tensor_core_reads(b, PRECISION)
        product = tl.dot(a, b, total, input_precision="ieee")
    elif PRECISION == "bf16":
        product = tl.dot(a.to(tl.bfloat16), b.to(tl.bfloat16), total)
    else:
        a, b = a.to(tl.float32), b.to(tl.float32)
        product = tl.dot(a, b, total, input_precision="tf32" if PRECISION == "tf32" else "ieee")
    return product


@inline
def in_operand_order(x: tl.tensor) -> tl.tensor:
    """Reorder each 8 columns to 0 2 4 6 1 3 5 7, which makes a tf32 product the next left operand.

    A lane holds columns 2i and 2i + 1 of a product, but i and i + 4 of an operand. So this moves no
    data, where the plain order takes shuffles. The right operand's rows must be reordered alike.
    """
    pairs = tl.reshape(x, (x.shape[0], x.shape[1] // 8, 4, 2))
    return tl.reshape(tl.permute(pairs, (0, 1, 3, 2)), x.shape)


@inline
def mix(bits: tl.tensor) -> tl.tensor:
    bits = tl.mul(bits ^ (bits >> 16), MIX_FIRST, sanitize_overflow=False)
    bits = tl.mul(bits ^ (bits >> 13), MIX_SECOND, sanitize_overflow=False)
    return bits ^ (bits >> 16)


@inline
def random_bits(seed: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """`counter.random_bits` as uint32, for rows and columns that broadcast together."""
    streams = mix(tl.add(mix(seed.to(tl.uint32)), rows.to(tl.uint32), sanitize_overflow=False))
    steps = tl.mul(columns.to(tl.uint32), GOLDEN, sanitize_overflow=False)
    return mix(tl.add(streams, steps, sanitize_overflow=False))
