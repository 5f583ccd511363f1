"""Exact top-k. A tile of items lies across the lanes and stays in L1 while the users pass by."""

from typing import NamedTuple

import numpy as np

from ..architecture import Architecture
from ..tasks import per_thread
from . import simd
from .elementary import relu
from .jit import helper, inlined, kernel
from .matrix import (
    Arena,
    Matrix,
    at,
    copy,
    corner,
    load,
    multiply,
    round_up,
    start_of,
    store,
    transpose,
)
from .network import (
    ITEM_HALF,
    Network,
    bias_in,
    describe,
    exchange,
    output_in,
    projection,
    weight_in,
)
from .simd import BLOCK_ROWS, LANES

TILE = 64  # items: one word of a user's seen bits
EMPTY = np.iinfo(np.int64).min


class RankScratch(NamedTuple):
    net: Network
    packed: int
    item_mlp: Matrix  # [hidden[0], TILE]
    item_gmf: Matrix  # [factors, TILE]
    user_gmf: Matrix  # [users, factors]
    inputs: Matrix  # [widest layer, TILE]
    outputs: Matrix
    scores: Matrix  # [BLOCK_ROWS, TILE]
    biases: Matrix  # the output bias in every column
    zeros: Matrix


class RawHalves(NamedTuple):
    """`Halves`, by address."""

    mlp: Matrix
    gmf: Matrix


class RawSeen(NamedTuple):
    """`Seen`, by address."""

    starts: int = 0
    ends: int = 0
    indices: int = 0
    first: int = 0


@per_thread
def scratch_for(architecture: Architecture, users: int) -> tuple[RankScratch, Arena]:
    arena = Arena(1 << 16)
    net, widest = describe(architecture, arena), max(architecture.hidden, default=0)
    scratch = RankScratch(
        net,
        packed=arena.floats(net.packed_size),
        item_mlp=arena.matrix(widest, TILE),
        item_gmf=arena.matrix(net.factors, TILE),
        user_gmf=arena.matrix(users, net.factors),
        inputs=arena.matrix(widest, TILE),
        outputs=arena.matrix(widest, TILE),
        scores=arena.matrix(BLOCK_ROWS, TILE),
        biases=Matrix(arena.floats(TILE), 0),
        zeros=Matrix(arena.floats(TILE), 0),
    )
    return scratch, arena


@inlined
def activate(out: Matrix, x: Matrix, offsets: int, units: int) -> None:
    for unit in range(units):
        offset = simd.floats(offsets)[unit]
        for item in range(0, TILE, LANES):
            store(out, unit, item, relu(load(x, unit, item) + offset))


@helper
def add_tower(scratch: RankScratch, user_half: int, row: int) -> None:
    net, x, offsets = scratch.net, scratch.item_mlp, user_half
    for index in range(ITEM_HALF + 1, net.num_projections):
        layer = projection(net, index)
        activate(scratch.inputs, x, offsets, layer.inputs)
        weight = weight_in(scratch.packed, layer)
        multiply(
            scratch.outputs,
            scratch.zeros,
            weight,
            scratch.inputs,
            layer.outputs,
            layer.inputs,
            TILE,
        )
        x, offsets = scratch.outputs, bias_in(scratch.packed, layer).address
    h = simd.floats(output_in(scratch.packed, net).tower.address)
    for item in range(0, TILE, LANES):
        score = load(scratch.scores, row, item)
        for unit in range(net.last_width):
            score += h[unit] * relu(load(x, unit, item) + simd.floats(offsets)[unit])
        store(scratch.scores, row, item, score)


@inlined
def key_of(score: float, position: int) -> int:
    """An integer that is larger for the better score, then for the lower position. NaN is best."""
    bits = np.int64(np.float32(score + np.float32(0)).view(np.int32))  # adding 0 turns -0 into 0
    order = 0x7FFFFFFF if score != score else bits ^ ((bits >> 31) & 0x7FFFFFFF)
    return order << 32 | (0xFFFFFFFF - position)  # type: ignore[return-value]


@inlined
def score_of(key: int) -> float:
    if key == EMPTY:
        return np.float32(-np.inf)  # type: ignore[return-value]
    order = key >> 32
    return np.int32(order ^ ((order >> 31) & 0x7FFFFFFF)).view(np.float32)  # type: ignore[return-value]


@inlined
def row_of(key: int) -> int:
    return -1 if key == EMPTY else 0xFFFFFFFF - (key & 0xFFFFFFFF)


@inlined
def replace_worst(address: int, size: int, key: int) -> None:
    """Put `key` in place of the root of a heap whose root is its smallest key."""
    heap, node = simd.int64s(address), 0
    while 2 * node + 1 < size:
        left = 2 * node + 1
        child = left + (heap[min(left + 1, size - 1)] < heap[left])
        if heap[child] >= key:
            break
        heap[node] = heap[child]
        node = child
    heap[node] = key


@kernel
def rank(
    scratch: RankScratch,
    head: int,
    users: RawHalves,
    items: RawHalves,
    count: int,
    seen: RawSeen,
    scores: np.ndarray,
    positions: np.ndarray,
) -> None:
    """The best of `count` items for each row of `scores`, whose `positions` serve as its heap."""
    flags = simd.flush_denormals(simd.FLUSH)
    net = scratch.net
    rows, k = scores.shape
    heaps = start_of(positions)
    exchange(net, scratch.packed, head, True)
    copy(scratch.user_gmf, users.gmf, rows, net.factors)
    for item in range(0, TILE, LANES):
        store(scratch.biases, 0, item, simd.floats(output_in(scratch.packed, net).bias.address)[0])
    masked = np.zeros((round_up(count, TILE) // TILE, rows), np.int64)
    thresholds = np.empty(rows, np.float32)
    for user in range(rows):
        thresholds[user] = -np.inf
        for place in range(k):
            positions[user, place] = EMPTY
        if count % TILE:
            masked[-1, user] = -1 << count % TILE
        if seen.starts:
            for entry in range(simd.int64s(seen.starts)[user], simd.int64s(seen.ends)[user]):
                position = simd.int32s(seen.indices)[entry] - seen.first
                if 0 <= position < count:
                    masked[position // TILE, user] |= 1 << position % TILE

    first_width = projection(net, ITEM_HALF).outputs if net.num_projections else 0
    for first in range(0, count, TILE):
        size = min(TILE, count - first)
        transpose(scratch.item_mlp, corner(items.mlp, first, 0), size, first_width)
        transpose(scratch.item_gmf, corner(items.gmf, first, 0), size, net.factors)
        for block in range(0, rows, BLOCK_ROWS):
            user_gmf = corner(scratch.user_gmf, block, 0)
            multiply(
                scratch.scores,
                scratch.biases,
                user_gmf,
                scratch.item_gmf,
                BLOCK_ROWS,
                net.factors,
                TILE,
            )
            for user in range(block, min(block + BLOCK_ROWS, rows)):
                if net.num_projections:
                    add_tower(scratch, at(users.mlp, user, 0), user - block)
                heap = heaps + 8 * user * k
                entrants = 0  # a bit for each item of the tile that beats the user's k-th best
                for item in range(0, TILE, LANES):
                    entrants |= (
                        simd.lanes_above(load(scratch.scores, user - block, item), thresholds[user])
                        << item
                    )
                entrants &= ~masked[first // TILE, user]
                while entrants:
                    item = simd.lowest_bit(entrants)
                    entrants &= entrants - 1
                    key = key_of(
                        simd.floats(at(scratch.scores, user - block, item))[0], first + item
                    )
                    if key > positions[user, 0]:
                        replace_worst(heap, k, key)
                        thresholds[user] = score_of(positions[user, 0])

    for user in range(rows):
        for place in range(k - 1, -1, -1):
            worst = positions[user, 0]
            replace_worst(heaps + 8 * user * k, place, positions[user, place])
            scores[user, place] = score_of(worst)
            positions[user, place] = row_of(worst)
    simd.flush_denormals(flags)
