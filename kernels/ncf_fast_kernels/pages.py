"""Host memory on huge pages. Rows are read at random, so on small ones most would miss the TLB."""

import numpy as np

CACHE_LINE = 64
HUGE_PAGE = 1 << 21
WORTH_A_HUGE_PAGE = HUGE_PAGE // 4


def zero_bytes(size: int) -> np.ndarray:
    """From NumPy, which asks for huge pages from 4 MB up; torch's allocator never does.

    The padding that gets a block to that size and boundary is never touched, so it costs nothing.
    """
    boundary = HUGE_PAGE if size >= WORTH_A_HUGE_PAGE else CACHE_LINE
    block = np.zeros(size + 2 * boundary, np.uint8)
    skip = -block.ctypes.data % boundary
    return block[skip : skip + size]
