"""Exact top-k. A tile of items lies across the lanes and stays in L1 while the users pass by."""

from typing import NamedTuple

import numpy as np

from ..architecture import Architecture
from . import simd
from .elementary import relu
from .jit import helper, inlined, kernel
from .matrix import Arena, Matrix, at, copy, load, multiply, round_up, store, transpose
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


class Scratch(NamedTuple):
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


class SeenLists(NamedTuple):
    """`Seen`, by address."""

    starts: int = 0
    ends: int = 0
    indices: int = 0
    first: int = 0


def scratch_for(architecture: Architecture, users: int, arena: Arena) -> Scratch:
    net, widest = describe(architecture, arena), max(architecture.hidden, default=0)
    return Scratch(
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


@inlined
def activate(out: Matrix, x: Matrix, offsets: int, units: int) -> None:
    for unit in range(units):
        offset = simd.floats(offsets)[unit]
        for item in range(0, TILE, LANES):
            store(out, unit, item, relu(load(x, unit, item) + offset))


@helper
def add_tower(s: Scratch, user_half: int, row: int) -> None:
    net, x, offsets = s.net, s.item_mlp, user_half
    for index in range(ITEM_HALF + 1, net.num_projections):
        layer = projection(net, index)
        activate(s.inputs, x, offsets, layer.inputs)
        weight = weight_in(s.packed, layer)
        multiply(s.outputs, s.zeros, weight, s.inputs, layer.outputs, layer.inputs, TILE)
        x, offsets = s.outputs, bias_in(s.packed, layer).address
    h = simd.floats(output_in(s.packed, net)[0].address)
    for item in range(0, TILE, LANES):
        score = load(s.scores, row, item)
        for unit in range(net.last_width):
            score += h[unit] * relu(load(x, unit, item) + simd.floats(offsets)[unit])
        store(s.scores, row, item, score)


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
def replace_worst(address: int, size: int, key: int) -> None:
    """In a heap whose root is its smallest key."""
    heap, node = simd.int64s(address), 0
    while 2 * node + 1 < size:
        left = 2 * node + 1
        child = left + (heap[min(left + 1, size - 1)] < heap[left])
        if heap[child] >= key:
            break
        heap[node], node = heap[child], child
    heap[node] = key


@kernel
def rank(
    s: Scratch,
    head: int,
    users: tuple[Matrix, Matrix],
    items: tuple[Matrix, Matrix],
    count: int,
    seen: SeenLists,
    scores: np.ndarray,
    positions: np.ndarray,
) -> None:
    """The best of `count` items for each row of `scores`, whose `positions` serve as its heap."""
    flags = simd.flush_denormals(simd.FLUSH)
    net, (rows, k), heaps = s.net, scores.shape, np.int64(positions.ctypes.data)
    exchange(net, s.packed, head, True)
    copy(s.user_gmf, users[1], rows, net.factors)
    for item in range(0, TILE, LANES):
        store(s.biases, 0, item, simd.floats(output_in(s.packed, net)[2].address)[0])
    masked = np.zeros((round_up(count, TILE) // TILE, rows), np.int64)
    bars = np.empty(rows, np.float32)
    for user in range(rows):
        bars[user] = -np.inf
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
        transpose(s.item_mlp, Matrix(at(items[0], first, 0), items[0].stride), size, first_width)
        transpose(s.item_gmf, Matrix(at(items[1], first, 0), items[1].stride), size, net.factors)
        for block in range(0, rows, BLOCK_ROWS):
            user_gmf = Matrix(at(s.user_gmf, block, 0), s.user_gmf.stride)
            multiply(s.scores, s.biases, user_gmf, s.item_gmf, BLOCK_ROWS, net.factors, TILE)
            for user in range(block, min(block + BLOCK_ROWS, rows)):
                if net.num_projections:
                    add_tower(s, at(users[0], user, 0), user - block)
                entrants, heap = 0, heaps + 8 * user * k
                for item in range(0, TILE, LANES):
                    entrants |= (
                        simd.lanes_above(load(s.scores, user - block, item), bars[user]) << item
                    )
                entrants &= ~masked[first // TILE, user]
                while entrants:
                    item = simd.lowest_bit(entrants)
                    entrants &= entrants - 1
                    key = key_of(simd.floats(at(s.scores, user - block, item))[0], first + item)
                    if key > positions[user, 0]:
                        replace_worst(heap, k, key)
                        bars[user] = score_of(positions[user, 0])

    for user in range(rows):
        for place in range(k - 1, -1, -1):
            worst = positions[user, 0]
            replace_worst(heaps + 8 * user * k, place, positions[user, place])
            scores[user, place] = score_of(worst)
            positions[user, place] = -1 if worst == EMPTY else 0xFFFFFFFF - (worst & 0xFFFFFFFF)
    simd.flush_denormals(flags)
