"""Learn cheaply that what was checked and bound once is still as it was."""

from collections.abc import Iterable, Sequence
from itertools import chain
from operator import is_
from typing import Any

from torch import Tensor, UntypedStorage


def are_same(now: Sequence[Any], before: Sequence[Any]) -> bool:
    """Whether these are the very same objects."""
    return len(now) == len(before) and all(map(is_, now, before))


class Guard:
    """Valid until a tensor is replaced, moved, reshaped or freed. Then its owner binds again.

    Args:
        owners: What the tensors were found in, which `is_valid` must be given again.
        containers: The lists and dicts in between, none of whose members may change.
        tensors: The user's. Bind their `aliases`, whose shapes and types nobody else can change.
        others: Tensors of which only the memory is watched, which is cheaper.
    """

    def __init__(
        self,
        owners: Sequence[Any],
        containers: Iterable[dict[Any, Any] | list[Any]],
        tensors: Sequence[Tensor],
        others: Sequence[Tensor] = (),
    ) -> None:
        views = [each.values() if isinstance(each, dict) else each for each in containers]
        self.empty = [view for view in views if not view]  # which are quicker to look at apart
        self.filled = [view for view in views if view]
        self.members = list(chain(owners, *self.filled))
        self.tensors = tensors
        self.aliases = [tensor.detach() for tensor in tensors]
        self.watched = [*tensors, *others]
        self.addresses = list(map(Tensor.data_ptr, self.watched))
        # Views give the same object for their storage.
        self.storages = list(dict.fromkeys(tensor.untyped_storage() for tensor in self.watched))
        self.sizes = list(map(UntypedStorage.nbytes, self.storages))

    def is_valid(self, *owners: Any) -> bool:
        return (
            are_same(list(chain(owners, *self.filled)), self.members)
            and not any(self.empty)
            and all(map(Tensor.is_set_to, self.tensors, self.aliases))
            and list(map(Tensor.data_ptr, self.watched)) == self.addresses
            and list(map(UntypedStorage.nbytes, self.storages)) == self.sizes
        )
