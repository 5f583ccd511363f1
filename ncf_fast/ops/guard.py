"""Ways to learn cheaply that what was checked once is still as it was."""

from collections.abc import Iterable, Sequence
from itertools import chain
from operator import is_
from typing import Any

from torch import Tensor, UntypedStorage


def are_same(now: Sequence[Any], before: Sequence[Any]) -> bool:
    """Whether these are the very same objects."""
    return len(now) == len(before) and all(map(is_, now, before))


class Members:
    """What some lists, and the values of some dicts, hold."""

    def __init__(self, containers: Iterable[dict[Any, Any] | list[Any]]) -> None:
        views = [each.values() if isinstance(each, dict) else each for each in containers]
        self.empty = [view for view in views if not view]  # which are quicker to look at apart
        self.filled = [view for view in views if view]
        self.members = list(chain.from_iterable(self.filled))

    def are_unchanged(self) -> bool:
        members = list(chain.from_iterable(self.filled))
        return are_same(members, self.members) and not any(self.empty)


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
