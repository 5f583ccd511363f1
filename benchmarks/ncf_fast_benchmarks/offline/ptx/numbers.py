"""PTX's types as NumPy's. A bf16 is held as its bits, since NumPy has no such type."""

import numpy as np

UNSIGNED = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}
TYPES: dict[str, np.dtype] = {
    "pred": np.dtype(bool),
    "bf16": UNSIGNED[2],
    "bf16x2": UNSIGNED[4],
    "f16x2": UNSIGNED[4],
    **{f"f{8 * size}": np.dtype(f"f{size}") for size in (2, 4, 8)},
    **{f"s{8 * size}": np.dtype(f"i{size}") for size in UNSIGNED},
    **{f"{letter}{8 * size}": UNSIGNED[size] for size in UNSIGNED for letter in "bu"},
}


def from_bf16(bits: np.ndarray) -> np.ndarray:
    return (bits.astype(np.uint32) << 16).view(np.float32)


def to_bf16(values: np.ndarray) -> np.ndarray:
    """Round to the nearest, with ties to even."""
    bits = values.view(np.uint32)
    rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return np.where(np.isnan(values), 0x7FFF, rounded).astype(np.uint16)


def split(words: np.ndarray, parts: int) -> np.ndarray:
    """Cut each word into equal parts, lowest first, which gives [parts, lanes]."""
    narrow = UNSIGNED[words.itemsize // parts]
    return np.ascontiguousarray(words).view(narrow).reshape(-1, parts).T


def join(parts: list[np.ndarray]) -> np.ndarray:
    """Undo `split`."""
    columns = np.stack(np.broadcast_arrays(*parts), 1)
    return columns.view(UNSIGNED[columns.itemsize * len(parts)])[:, 0]
