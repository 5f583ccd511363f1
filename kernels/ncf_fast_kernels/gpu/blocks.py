"""Device helpers that move blocks, multiply them, and hash. Values in registers are fp32."""

import triton.language as tl

from .. import counter
from .launch import INTERPRETED, inline

EMULATED = tl.constexpr(INTERPRETED)
NAN_BITS = tl.constexpr(0x7FC00000)
MIX_FIRST = tl.constexpr(counter.MIX_FIRST)
MIX_SECOND = tl.constexpr(counter.MIX_SECOND)
GOLDEN = tl.constexpr(counter.GOLDEN)


@inline
def zeros(ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    return tl.full((ROWS, COLUMNS), 0.0, tl.float32)


@inline
def nan_where(condition: tl.tensor, values: tl.tensor) -> tl.tensor:
    return tl.where(condition, tl.full((), NAN_BITS, tl.int32).to(tl.float32, bitcast=True), values)


@inline
def tile_rows(size: tl.tensor, TILE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's rows, in 64 bits, and which of them exist."""
    rows = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    return rows, rows < size


@inline
def load_ids(
    ids: tl.tensor, live: tl.tensor, limit: tl.tensor, fault: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Row numbers, and which of them may be followed. A bad one sets the fault flag."""
    index = tl.load(ids, live, other=0)
    inside = (index >= 0) & (index < limit)
    tl.store(fault + tl.full(index.shape, 0, tl.int32), 1, live & ~inside)
    return index, live & inside


@inline
def block_of(SPAN: tl.constexpr, first: tl.tensor, START: tl.constexpr) -> tl.tensor:
    columns = tl.arange(START, START + SPAN.block)
    if SPAN.chunks > 1:
        columns = tl.add(columns, first, sanitize_overflow=False)
    return columns


@inline
def locate(
    matrix: tl.tensor, SPAN: tl.constexpr, rows: tl.tensor, live: tl.tensor, first: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Pointers, [rows, SPAN.block], and their mask. For a table, `rows` must be 64 bits wide."""
    columns, mask = block_of(SPAN, first, SPAN.start)[None, :], live[:, None]
    if SPAN.width % SPAN.block != 0:
        mask &= columns < SPAN.start + SPAN.width
    return (matrix + tl.mul(rows, SPAN.stride, sanitize_overflow=False))[:, None] + columns, mask


@inline
def load_rows(
    matrix: tl.tensor, SPAN: tl.constexpr, rows: tl.tensor, live: tl.tensor, first: tl.tensor = 0
) -> tl.tensor:
    pointers, mask = locate(matrix, SPAN, rows, live, first)
    return tl.load(pointers, mask, other=0.0).to(tl.float32)


@inline
def store_rows(
    matrix: tl.tensor,
    SPAN: tl.constexpr,
    rows: tl.tensor,
    live: tl.tensor,
    values: tl.tensor,
    first: tl.tensor = 0,
) -> None:
    pointers, mask = locate(matrix, SPAN, rows, live, first)
    if EMULATED and matrix.dtype.element_ty == tl.bfloat16:
        values = nearest_bf16(values)  # the interpreter's own cast truncates
    tl.store(pointers, values, mask)


@inline
def load_vector(head: tl.tensor, SPAN: tl.constexpr, first: tl.tensor = 0) -> tl.tensor:
    """[1, SPAN.block]."""
    columns = block_of(SPAN, first, SPAN.start)
    return tl.load(head + columns, columns < SPAN.start + SPAN.width, other=0.0)[None, :]


@inline
def locate_weights(
    head: tl.tensor, LAYER: tl.constexpr, first_output: tl.tensor, first_input: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    units = block_of(LAYER.outputs, first_output, 0)
    return locate(head, LAYER.inputs, units, units < LAYER.outputs.width, first_input)


@inline
def load_weights(
    head: tl.tensor, LAYER: tl.constexpr, first_output: tl.tensor = 0, first_input: tl.tensor = 0
) -> tl.tensor:
    """[outputs, inputs], padded with zeros."""
    pointers, mask = locate_weights(head, LAYER, first_output, first_input)
    return tl.load(pointers, mask, other=0.0)


@inline
def nearest_bf16(values: tl.tensor) -> tl.tensor:
    bits = values.to(tl.int32, bitcast=True)
    return ((bits + 0x7FFF + ((bits >> 16) & 1)) & -0x10000).to(tl.float32, bitcast=True)


@inline
def as_tensor_core_reads(values: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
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
        product = tl.dot(a, b, total, input_precision="tf32" if PRECISION == "tf32" else "ieee")
    return product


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
