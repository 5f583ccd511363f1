"""How the CPU kernels find a batch's equal ids, in a small catalog and in a large one."""

import numpy as np
import pytest

from ncf_fast_kernels.cpu import operations, slots

GUARD = -7


def assigned(ids, in_place):
    """The distinct ids and the slots. Nothing may be written past the end of any list."""
    count = len(ids)
    given = np.append(ids, GUARD)
    distinct = given if in_place else np.full(count + 1, GUARD)
    places = np.full(count + 1, GUARD, np.int32)
    table = np.full(slots.table_size(count) + 1, GUARD, np.int32)
    addresses = (array.ctypes.data for array in (table, places, distinct))
    found = operations._assign(given.ctypes.data, count, *addresses)
    assert distinct[-1] == places[-1] == table[-1] == GUARD
    return distinct[:found], places[:-1]


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("largest", [0, 40, 255, 256, 511, 512, 10**6, 2**40])
def test_each_id_gets_one_place_and_its_repeats_are_marked(largest, in_place):
    rng = np.random.default_rng(0)
    ids = rng.choice(rng.integers(largest + 1, size=60), 128)
    ids[[3, 90]] = largest
    distinct, places = assigned(ids, in_place)
    expected, firsts = np.unique(ids, return_index=True)
    assert np.array_equal(np.sort(distinct), expected)
    assert np.array_equal(distinct[places >> 1], ids)
    assert np.array_equal(np.flatnonzero(places & 1 == 0), np.sort(firsts))


@pytest.mark.parametrize("count", [0, 1, 100, 129])
def test_ids_that_are_dense_in_their_range_are_listed_in_order(count):
    distinct, _ = assigned(np.arange(count)[::-1], in_place=True)
    assert np.array_equal(distinct, np.arange(count))
