"""Global and shared memory, which refuse an address that is out of bounds or misaligned."""

from collections.abc import Iterable
from types import SimpleNamespace

import numpy as np
from torch import Tensor

WIDTHS = (1, 2, 4, 8, 16)  # bytes that one thread can move at once


class AccessError(Exception):
    """A kernel followed an address that a GPU would refuse, or that is not its own."""


class Memory:
    """Bytes that lanes read and write, `width` at a time, at addresses counted from `origin`."""

    def __init__(self, name: str, data: np.ndarray, origin: int = 0) -> None:
        self.name = name
        self.origin = origin
        self.units = {width: data.view(f"V{width}") for width in WIDTHS}

    def read(self, addresses: np.ndarray, width: int) -> np.ndarray:
        """Give [lanes, width] bytes."""
        units = self.units[width].take((addresses - self.origin) // width)
        return units.view(np.uint8).reshape(-1, width)

    def write(self, addresses: np.ndarray, data: np.ndarray) -> None:
        width = data.shape[1]
        units = np.ascontiguousarray(data).view(f"V{width}")[:, 0]
        self.units[width][(addresses - self.origin) // width] = units

    def check_alignment(self, addresses: np.ndarray, width: int) -> None:
        if np.bitwise_or.reduce(addresses) % width:
            raise AccessError(f"a misaligned address in {self.name} memory")


def span_of(tensor: Tensor) -> tuple[int, int]:
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    elements = 1 + sum((size - 1) * stride for size, stride in steps)
    return tensor.data_ptr(), tensor.data_ptr() + elements * tensor.element_size()


class GlobalMemory(Memory):
    """This process's own memory, of which a launch may touch only the tensors that it was given."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        spans: list[list[int]] = []
        for start, end in sorted(span_of(tensor) for tensor in tensors if tensor.numel()):
            if spans and start < spans[-1][1]:
                spans[-1][1] = max(spans[-1][1], end)
            else:
                spans.append([start, end])
        self.starts, self.ends = np.array(spans).T
        origin = int(self.starts[0]) // 16 * 16
        size = (int(self.ends[-1]) - origin + 15) // 16 * 16
        interface = {"data": (origin, False), "shape": (size,), "typestr": "u1", "version": 3}
        data = np.asarray(SimpleNamespace(__array_interface__=interface))
        super().__init__("global", data, origin)

    def spans_at(self, addresses: np.ndarray) -> np.ndarray:
        """Find the last span that starts at or before each address, or -1."""
        return np.searchsorted(self.starts, addresses, side="right") - 1

    def check_bounds(self, addresses: np.ndarray, width: int) -> None:
        extremes = np.array([addresses.min(), addresses.max()])
        low, high = self.spans_at(extremes)
        if low == high:  # nearly always, and then the others lie between these two
            addresses = extremes
        if low < 0 or (addresses + width > self.ends[self.spans_at(addresses)]).any():
            raise AccessError("an address out of bounds in global memory")


class SharedMemory(Memory):
    """The shared memory of several programs, end to end. It starts as NaN."""

    def __init__(self, programs: int, size: int) -> None:
        self.size = size
        self.stride = -(-size // 16) * 16
        super().__init__("shared", np.full(programs * self.stride, 0xFF, np.uint8))

    def check_bounds(self, addresses: np.ndarray, width: int) -> None:
        """The addresses are still relative to their own program."""
        if addresses.min() < 0 or addresses.max() + width > self.size:
            raise AccessError("an address out of bounds in shared memory")
