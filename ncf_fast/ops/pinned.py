"""Ways to learn cheaply that what was checked once is still as it was."""

from collections.abc import Iterable, Sequence
from operator import is_
from typing import Any

from torch import Tensor, UntypedStorage


def are_same(now: Sequence[Any], before: Sequence[Any]) -> bool:
    """Whether these are the very same objects."""
    return len(now) == len(before) and all(map(is_, now, before))


class Storages:
    """The memory of some tensors, which whoever shares it can free, shrink or move."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        # Views give the same object for their storage.
        self.storages = list(dict.fromkeys(tensor.untyped_storage() for tensor in tensors))
        self.sizes = list(map(UntypedStorage.nbytes, self.storages))

    def are_whole(self) -> bool:
        return list(map(UntypedStorage.nbytes, self.storages)) == self.sizes


class Pinned:
    """Some tensors of the user's, with aliases whose shapes and types nobody else can change.

    Only the addresses of the `others` are watched, which is cheaper.
    """

    def __init__(self, tensors: Sequence[Tensor], others: Sequence[Tensor] = ()) -> None:
        self.tensors = tensors
        self.aliases = [tensor.detach() for tensor in tensors]
        self.watched = [*tensors, *others]
        self.addresses = list(map(Tensor.data_ptr, self.watched))
        self.storages = Storages(self.watched)

    def holds(self) -> bool:
        """Whether each tensor is still its alias's memory, at the same place and in its shape."""
        return (
            all(map(Tensor.is_set_to, self.tensors, self.aliases))
            and list(map(Tensor.data_ptr, self.watched)) == self.addresses
            and self.storages.are_whole()
        )
