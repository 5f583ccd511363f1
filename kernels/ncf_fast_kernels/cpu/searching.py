"""One user's best items, scored straight from the tables. Threads divide the items.

`ranking` shares the work on an item among many users. For one user nothing is worth preparing, so
the items' halves and norms are made here, in the cache, from rows that are read once.
"""

import math
from typing import NamedTuple

import numpy as np

from ..architecture import COSINE_EPS, Architecture
from ..contract import Model
from ..screen import LARGEST, LARGEST_CODE, SMALLEST, TILE, Request
from ..tasks import per_thread, run_tasks, share, threads_for
from . import simd
from .elementary import relu
from .jit import call, helper, inlined, kernel
from .matrix import (
    Arena,
    Matrix,
    RawRows,
    at,
    dot,
    load,
    multiply,
    prefetch_row,
    read_row,
    start_of,
    store,
)
from .network import (
    ITEM_HALF,
    USER_HALF,
    Network,
    PackedWeights,
    bias_in,
    describe,
    output_in,
    pack,
    projection,
    transposed_weight,
)
from .operations import raw_table
from .ranking import EMPTY, key_of, replace_worst, row_of, score_of
from .rows import RawTable
from .simd import BLOCK_ROWS, LANES, single

# What fp32's rounding can add to a code's error, in both products and the norms, for each factor.
ROUNDING = LARGEST_CODE * 2.0**-22
GAVE_UP = -1

byte_products = simd.byte_products(TILE)


class RawScreen(NamedTuple):
    """`Screen`, by address, with the one row of scales that the model needs."""

    codes: int = 0
    scales: int = 0


@helper
def is_among(ascending: np.ndarray, row: int) -> bool:
    low, high = 0, len(ascending)
    while low < high:
        middle = (low + high) // 2
        if ascending[middle] < row:
            low = middle + 1
        else:
            high = middle
    return low < len(ascending) and ascending[low] == row


@inlined
def _still_in_reach(rows: np.ndarray, uppers: np.ndarray, count: int, threshold: float) -> int:
    kept = 0
    for place in range(count):
        if not uppers[place] < threshold:
            rows[kept] = rows[place]
            uppers[kept] = uppers[place]
            kept += 1
    return kept


@helper
def survivors(
    screen: RawScreen,
    user: int,
    factors: int,
    bias: float,
    item_bias: int,
    denied: np.ndarray,
    first: int,
    last: int,
    heap: np.ndarray,
    rows: np.ndarray,
) -> int:
    """Fill `rows` with the items that may be among the best `len(heap)`, and count them.

    `user` is the address of u, and `first` starts a tile. If too many survive for `rows`, or u
    is beyond the sizes that the bound allows for, the result is GAVE_UP.
    """
    length = 0.0
    for factor in range(factors):
        length += abs(simd.floats(user)[factor])
    if not SMALLEST <= length <= LARGEST:
        return GAVE_UP
    slack = single(length * (0.5 + ROUNDING * (factors + 8)))
    products = np.empty(TILE, np.float32)
    biases = np.zeros(TILE, np.float32)
    uppers = np.empty(len(rows), np.float32)
    for place in range(len(heap)):
        heap[place] = EMPTY
    threshold = single(-np.inf)
    count = 0

    for start in range(first, last, TILE):
        out = start_of(products)
        scales = screen.scales + 4 * start
        byte_products(out, screen.codes + start * factors, user, factors)
        for item in range(min(TILE, last - start) if item_bias else 0):
            biases[item] = simd.floats(item_bias)[start + item]
        entrants = 0  # a bit for each item of the tile whose upper bound beats the threshold
        for item in range(0, TILE, LANES):
            upper = (simd.load_all(out + 4 * item) + slack) * simd.load_all(scales + 4 * item)
            upper = upper + bias + simd.load_all(start_of(biases) + 4 * item)
            entrants |= simd.lanes_above(upper, threshold) << item
        while entrants:
            item = simd.lowest_bit(entrants)
            entrants &= entrants - 1
            if start + item >= last or is_among(denied, start + item):
                continue
            scale = simd.floats(scales)[item]
            rows[count] = start + item
            uppers[count] = (products[item] + slack) * scale + bias + biases[item]
            count += 1
            lower = (products[item] - slack) * scale + bias + biases[item]
            if lower > threshold:  # never NaN
                replace_worst(start_of(heap), len(heap), key_of(lower, start + item))
                threshold = score_of(heap[0])
        if count + TILE > len(rows):
            count = _still_in_reach(rows, uppers, count, threshold)
            if 2 * count > len(rows):
                return GAVE_UP
    return _still_in_reach(rows, uppers, count, threshold)


BLOCK = 32  # items that go through the tower together
AHEAD = 16  # rows that are fetched before they are needed
TASK_FLOPS = 1e10  # about 0.2 s, the longest that Ctrl-C should wait


class SearchScratch(NamedTuple):
    net: Network
    weights: PackedWeights
    user_mlp: Matrix  # its first row is the user's half of the first layer
    user_gmf: Matrix  # h * p
    item_gmf: Matrix  # one row
    inputs: Matrix  # [BLOCK, widest layer]
    outputs: Matrix
    scores: int  # [BLOCK]


class RawRequest(NamedTuple):
    """`Request` and its model, by address."""

    users: RawTable
    items: RawTable
    head: int
    user: int
    candidates: int
    screen: RawScreen
    item_bias: int


@per_thread
def scratch_for(architecture: Architecture) -> tuple[SearchScratch, Arena]:
    arena = Arena(1 << 16)
    net = describe(architecture, arena)
    widest = max((net.mlp_dim, *architecture.hidden))
    scratch = SearchScratch(
        net,
        PackedWeights(arena.floats(net.packed_size), arena.floats(net.transposed_size)),
        user_mlp=arena.matrix(BLOCK_ROWS, widest),
        user_gmf=arena.matrix(1, net.factors),
        item_gmf=arena.matrix(1, net.factors),
        inputs=arena.matrix(BLOCK, widest),
        outputs=arena.matrix(BLOCK, widest),
        scores=arena.floats(BLOCK),
    )
    return scratch, arena


@inlined
def _norm(squares: float) -> float:
    norm = np.sqrt(squares)
    return single(COSINE_EPS) if norm < COSINE_EPS else norm


@helper
def _prepare_user(scratch: SearchScratch, request: RawRequest) -> None:
    net, weights, gmf = scratch.net, scratch.weights, scratch.user_gmf
    pack(net, weights, request.head)
    read_row(gmf.address, request.users.gmf, request.user)
    norm = _norm(dot(gmf, 0, gmf, 0, net.factors)) if net.cosine else single(1)
    h = output_in(weights.packed, net).gmf
    for column in range(0, net.factors, LANES):
        store(gmf, 0, column, load(gmf, 0, column) / norm * load(h, 0, column))
    if net.num_projections:
        layer = projection(net, USER_HALF)
        read_row(scratch.inputs.address, request.users.mlp, request.user)
        bias, weight = bias_in(weights.packed, layer), transposed_weight(weights, layer)
        out, rows = scratch.user_mlp, BLOCK_ROWS
        multiply(out, bias, scratch.inputs, weight, rows, layer.inputs, layer.outputs)


@inlined
def _gmf_score(scratch: SearchScratch, table: RawRows, row: int) -> float:
    source = table.address + row * table.stride
    if table.element_size != 4 or table.width % LANES:
        source = scratch.item_gmf.address
        read_row(source, table, row)
    products = squares = simd.splat(0)
    for offset in range(0, 4 * table.width, 4 * LANES):
        weights = simd.load_all(source + offset)
        products += weights * simd.load_all(scratch.user_gmf.address + offset)
        squares += weights * weights
    if scratch.net.cosine:
        return simd.total(products) / _norm(simd.total(squares))
    return simd.total(products)


@helper
def _add_tower(scratch: SearchScratch, count: int) -> None:
    """For the items whose MLP parts are in `scratch.inputs`."""
    net, weights, x, out = scratch.net, scratch.weights, scratch.inputs, scratch.outputs
    for index in range(ITEM_HALF, net.num_projections):
        layer = projection(net, index)
        bias = bias_in(weights.packed, layer)
        if index == ITEM_HALF:
            bias = Matrix(scratch.user_mlp.address, 0)
        weight = transposed_weight(weights, layer)
        multiply(out, bias, x, weight, count, layer.inputs, layer.outputs)
        for column in range(0, layer.outputs, LANES):
            for item in range(count):
                store(x, item, column, relu(load(out, item, column)))
    h = output_in(weights.packed, net).tower
    for item in range(count):
        simd.floats(scratch.scores)[item] += dot(x, item, h, 0, net.last_width)


@inlined
def _row_at(candidates: int, place: int) -> int:
    return simd.int64s(candidates)[place] if candidates else place


@kernel
def search_part(
    scratch: SearchScratch,
    request: RawRequest,
    denied: np.ndarray,
    first: int,
    last: int,
    heap: np.ndarray,
    kept: np.ndarray,
) -> None:
    """Leave in `heap` the keys of the best among the candidates from `first` up to `last`.

    `kept` is room for the items that pass the screen.
    """
    flags = simd.flush_denormals(simd.FLUSH)
    net, items, candidates = scratch.net, request.items, request.candidates
    _prepare_user(scratch, request)
    bias = simd.floats(output_in(scratch.weights.packed, net).bias.address)[0]
    if request.screen.codes:
        screen, user = request.screen, scratch.user_gmf.address
        count = survivors(
            screen, user, net.factors, bias, request.item_bias, denied, first, last, heap, kept
        )
        if count != GAVE_UP:
            candidates, first, last = start_of(kept), 0, count

    for place in range(len(heap)):
        heap[place] = EMPTY
    threshold = single(-np.inf)
    scores = simd.floats(scratch.scores)
    for start in range(first, last, BLOCK):
        size = min(BLOCK, last - start)
        for item in range(size):
            row = _row_at(candidates, start + item)
            later = _row_at(candidates, min(start + item + AHEAD, last - 1))
            prefetch_row(items.gmf, later)
            scores[item] = _gmf_score(scratch, items.gmf, row) + bias
            if request.item_bias:
                scores[item] += simd.floats(request.item_bias)[row]
            if net.num_projections:
                prefetch_row(items.mlp, later)
                read_row(at(scratch.inputs, item, 0), items.mlp, row)
        if net.num_projections:
            _add_tower(scratch, size)
        for item in range(size):
            if scores[item] < threshold or scores[item] == -np.inf:
                continue
            row = _row_at(candidates, start + item)
            key = key_of(scores[item], row)
            if key > heap[0] and not is_among(denied, row):
                replace_worst(start_of(heap), len(heap), key)
                threshold = score_of(heap[0])
    simd.flush_denormals(flags)


@kernel
def unpack(ascending: np.ndarray, scores: np.ndarray, rows: np.ndarray) -> int:
    """The best of these keys, best first, and how many there are."""
    for place in range(len(rows)):
        key = ascending[len(ascending) - 1 - place]
        if key == EMPTY:
            return place
        scores[place] = score_of(key)
        rows[place] = row_of(key)
    return len(rows)


def _raw_request(model: Model, request: Request) -> RawRequest:
    screen = RawScreen()
    if request.screen is not None:
        codes, scales = request.screen
        second_row = 4 * scales.shape[1] if model.architecture.cosine else 0
        screen = RawScreen(codes.data_ptr(), scales.data_ptr() + second_row)
    candidates = 0 if request.candidates is None else request.candidates.ctypes.data
    tables = raw_table(model.user), raw_table(model.item)
    bias = 0 if request.item_bias is None else request.item_bias.data_ptr()
    return RawRequest(*tables, model.head.data_ptr(), request.user, candidates, screen, bias)


def search(model: Model, request: Request) -> tuple[np.ndarray, np.ndarray]:
    shape, count = model.architecture, model.item.rows
    if not 0 <= request.user < model.user.rows:
        raise IndexError(f"user index {request.user} is out of range")
    if request.candidates is not None:
        if request.candidates.view(np.uint64).max(initial=0) >= count:
            raise IndexError(f"an item index is out of range for a table of {count} rows")
        count = len(request.candidates)
    k = max(1, min(request.k, count))
    flops = 2 * count * (shape.factors + shape.tower_output)
    threads = threads_for(flops)
    tasks = threads * max(1, math.ceil(flops / TASK_FLOPS / threads))
    raw = _raw_request(model, request)
    heaps = np.empty((tasks, k), np.int64)
    room = 0 if request.screen is None else 8 * k + count // tasks // 16 + 4 * TILE

    def task(number: int) -> None:
        tiles = share(-(-count // TILE), number, tasks)
        first, last = tiles.start * TILE, min(tiles.stop * TILE, count)
        kept = np.empty(room, np.int64)
        arguments = scratch_for(shape), raw, request.denied, first, last, heaps[number], kept
        call(search_part, None, *arguments)

    run_tasks(task, tasks)
    keys = heaps.ravel()
    keys.sort()
    scores, rows = np.empty(k, np.float32), np.empty(k, np.int64)
    found = unpack(keys, scores, rows)
    return scores[:found], rows[:found]
