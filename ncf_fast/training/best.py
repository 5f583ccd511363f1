"""A copy of the best weights so far. A large one waits on disk, so that memory does not double."""

import io
import tempfile
from collections.abc import Iterator, Mapping

import numpy as np
import torch
from torch import Tensor

IN_MEMORY_BYTES = 1 << 28
PIECE_BYTES = 1 << 24


def _bytes_of(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1).view(torch.uint8)


class BestWeights:
    """`keep` and `restore` copy from and to the `live` tensors, unless they are given others."""

    def __init__(self, live: Mapping[str, Tensor]) -> None:
        self.live = live
        large = sum(tensor.nbytes for tensor in live.values()) > IN_MEMORY_BYTES
        self.file = tempfile.TemporaryFile() if large else io.BytesIO()  # noqa: SIM115

    def _pieces(self, tensors: Mapping[str, Tensor]) -> Iterator[Tensor]:
        self.file.seek(0)
        for name in self.live:
            yield from _bytes_of(tensors[name]).split(PIECE_BYTES)

    def keep(self, tensors: Mapping[str, Tensor] | None = None) -> None:
        for piece in self._pieces(tensors or self.live):
            self.file.write(piece.cpu().numpy().data)

    def restore(self, into: Mapping[str, Tensor] | None = None) -> None:
        for piece in self._pieces(into or self.live):
            buffer = np.empty(len(piece), np.uint8)
            self.file.readinto(buffer.data)
            piece.copy_(torch.from_numpy(buffer))

    def copy(self) -> dict[str, Tensor]:
        tensors = {name: torch.empty_like(t, device="cpu") for name, t in self.live.items()}
        self.restore(tensors)
        return tensors

    def close(self) -> None:
        self.file.close()
