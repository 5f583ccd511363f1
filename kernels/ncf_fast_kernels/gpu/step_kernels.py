"""The kernels of a whole step that serve both tables, and the head, in one launch each."""

import triton
import triton.language as tl

from .blocks import Rows, load_each, load_rows, rows_from, zeros
from .duplicates import merge, resolve
from .launch import inline, sweep
from .rules import step_size, update_at_once
from .updates import Rebuilding, update_leaders

SHARES_AT_ONCE = tl.constexpr(64)
COUNTS = ["size", "item_count"]


@triton.jit(do_not_specialize=[*COUNTS, "pairs", "num_users", "num_items"])
def step_resolve_kernel(
    users: tl.tuple,
    items: tl.tuple,
    next_step: tl.tensor,
    this_step: tl.tensor,
    seed: tl.tensor,
    this_seed: tl.tensor,  # for dropout, or None
    size: tl.int32,
    item_count: tl.int32,
    pairs: tl.int32,
    num_users: tl.int32,
    num_items: tl.int32,
    TILE: tl.constexpr,
) -> None:
    """This also counts the step. The later launches read the copy that it makes."""
    start, user_end = tl.program_id(0) * TILE, tl.cdiv(size, TILE) * TILE
    if start < user_end:
        resolve(users, rows_from(start, size, TILE), num_users, size)
    else:
        resolve(items, rows_from(start - user_end, item_count, TILE), num_items, pairs)
    if start == 0:
        step = tl.load(next_step)
        tl.debug_barrier()
        tl.store(this_step, step)
        tl.store(next_step, step + 1)
        if this_seed is not None:
            tl.store(this_seed, tl.load(seed) + step)


@triton.jit(do_not_specialize=COUNTS)
def step_merge_kernel(
    users: tl.tuple,
    items: tl.tuple,
    size: tl.int32,
    item_count: tl.int32,
    SPAN: tl.constexpr,
    TILE: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    start, user_end = tl.program_id(0) * TILE, tl.cdiv(size, TILE) * TILE
    if start < user_end:
        places = rows_from(start, size, TILE)
        merge(users, start, places, load_each(users.leaders, places), SPAN, GROUP)
    else:
        places = rows_from(start - user_end, item_count, TILE)
        merge(items, start - user_end, places, load_each(items.leaders, places), SPAN, GROUP)


@inline
def update_head_block(
    head: tl.tuple,
    shares: tl.tensor,
    count: tl.tensor,
    block: tl.tensor,
    rule: tl.tuple,
    PART: tl.constexpr,  # where the shares' columns lie in the head, and the stride between them
    RULE: tl.constexpr,
) -> None:
    ELEMENT: tl.constexpr = PART.element  # the head is updated as a table of one column
    columns = rows_from(block * PART.block, PART.width, PART.block)
    total = zeros(SHARES_AT_ONCE, PART.block)
    for first in sweep(0, count, SHARES_AT_ONCE):
        some = rows_from(first, count, SHARES_AT_ONCE)
        # A row of shares is padded to a multiple of 16, so its end needs no finer mask than that.
        is_inside = some.valid[:, None] & (columns.numbers < PART.stride)[None, :]
        offsets = some.numbers.to(tl.int64)[:, None] * PART.stride + columns.numbers[None, :]
        total += tl.load(shares + offsets, is_inside, other=0.0)
    weights = Rows(PART.start + columns.numbers, columns.valid)
    values, size = load_rows(head.weights, ELEMENT, weights), step_size(rule, RULE, IS_DENSE=True)
    update_at_once(
        head, weights, values, tl.sum(total, 0)[:, None], rule, size, ELEMENT, ELEMENT, RULE
    )


@inline
def add_loss(loss_sum: tl.tensor, losses: tl.tensor, count: tl.tensor, size: tl.tensor) -> None:
    total = tl.full((1024,), 0.0, tl.float32)
    for first in sweep(0, count, 1024):
        total += load_each(losses, rows_from(first, count, 1024))
    before = tl.load(loss_sum)
    tl.debug_barrier()
    tl.store(loss_sum, before + tl.sum(total).to(before.dtype) * size)


@triton.jit(do_not_specialize=[*COUNTS, "columns", "programs", "layer_shares"])
def step_update_kernel(
    user_table: tl.tuple,
    item_table: tl.tuple,
    head: tl.tuple,
    users: tl.tuple,
    items: tl.tuple,
    partials: tl.tuple,
    scratch: tl.tuple,
    loss_sum: tl.tensor,
    rule: tl.tuple,
    head_rule: tl.tuple,
    size: tl.int32,
    item_count: tl.int32,
    columns: tl.int32,
    programs: tl.int32,  # of the pass
    layer_shares: tl.int32,
    LAYERS: tl.constexpr,
    OUTPUT: tl.constexpr,
    USER: tl.constexpr,  # an `UpdatePlan`, like the next
    ITEM: tl.constexpr,
    RULE: tl.constexpr,
    TILE: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    """Programs take, in turn, the loss, the output layer, the tower, the users and the items.

    The long serial sums come first, so that they run beside the rest.
    """
    output_block = tl.program_id(0) - 1
    layers_block = output_block - OUTPUT.chunks
    user_start = (layers_block - LAYERS.chunks) * TILE
    item_start = user_start - tl.cdiv(size, TILE) * TILE
    if output_block < 0:
        add_loss(loss_sum, partials.losses, programs, size)
    elif layers_block < 0:
        if partials.output is not None:
            update_head_block(
                head, partials.output, programs, output_block, head_rule, OUTPUT, RULE
            )
    elif user_start < 0:
        if partials.layers is not None:
            shares = partials.layers
            update_head_block(head, shares, layer_shares, layers_block, head_rule, LAYERS, RULE)
    elif item_start < 0:
        update_leaders(user_table, users, user_start, size, None, rule, USER, TILE, GROUP)
    else:
        rebuilding = Rebuilding(scratch, items.leaders, columns)
        update_leaders(
            item_table, items, item_start, item_count, rebuilding, rule, ITEM, TILE, GROUP
        )
