"""Small kernels with known faults. Import this afresh inside `simulated`, so that they compile."""

import triton
import triton.language as tl


@triton.jit
def reverse(out, scratch, BARRIER: tl.constexpr):
    """Each warp reads what another has written."""
    places = tl.arange(0, 128)
    tl.store(scratch + places, places)
    if BARRIER:
        tl.debug_barrier()
    tl.store(out + places, tl.load(scratch + 127 - places))


@triton.jit
def fill(out, size):
    places = tl.program_id(0) * 512 + tl.arange(0, 512)
    tl.store(out + places, 1.0, places < size)


@triton.jit(do_not_specialize=["offset"])
def fill_as_if_aligned(out, offset):
    tl.store(out + tl.multiple_of(offset + tl.arange(0, 512), 16), 1.0)


@triton.jit
def count_programs(total, ATOMIC: tl.constexpr):
    if ATOMIC:
        tl.atomic_add(total, 1.0, sem="relaxed")
    else:
        before = tl.load(total)
        tl.debug_barrier()
        tl.store(total, before + 1.0)


@triton.jit
def reverse_bits(x):
    bits = tl.load(x)
    tl.store(x, tl.inline_asm_elementwise("brev.b32 $0, $1;", "=r,r", [bits], tl.int32, True, 1))


@triton.jit
def product(out, sums, left, right, LEFT: tl.constexpr):
    """[64, 256] by [256, 64]. Pipelined, both kinds of left operand race on sm_90."""
    rows, inner = tl.arange(0, 64), tl.arange(0, 64)
    total, extra = tl.zeros((64, 64), tl.float32), tl.zeros((64, 64), tl.float32)
    for first in range(0, 256, 64):
        b = tl.load(right + (first + inner)[:, None] * 64 + rows[None, :])
        if LEFT == "also summed":
            a = tl.load(left + (first + inner)[:, None] * 64 + rows[None, :])
            total = tl.dot(tl.trans(a), b, total)
            extra += a
        else:
            a = tl.load(left + rows[:, None] * 256 + (first + inner)[None, :])
            total = tl.dot(tl.maximum(a, 0.0), b, total)
    tl.store(out + rows[:, None] * 64 + rows[None, :], total)
    tl.store(sums + rows, tl.sum(extra, 0))


@triton.jit
def take_roots(values, times):
    places = values + tl.program_id(0) * 128 + tl.arange(0, 128)
    x = tl.load(places)
    for _ in range(times):
        x = tl.sqrt(x)
    tl.store(places, x)
