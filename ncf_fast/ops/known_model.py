"""A model's parameters, checked and sliced once, for a loop that passes them with every batch.

At a small batch that work takes longer than the arithmetic. Autograd is given the head's weights
themselves, so it has no concatenation to record and undo either.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.parametrize import is_parametrized

from . import arguments, checks, flat_head
from .door import Differentiator
from .head import KNOWN, Head
from .pinned import Members, Pinned, are_same


class KnownModel:
    """Good for as long as it `serves`. The head keeps it, but not in its copies or pickles."""

    def __init__(self, user: Tensor, item: Tensor, head: Head, weights: list[Tensor]) -> None:
        shape = head.architecture
        self.given = user, item, shape, head._modules
        self.weights = weights
        self.pinned = Pinned([user, item, *weights])
        owners = head.modules()
        self.members = Members(each for m in owners for each in (m._modules, m._parameters))

        user_alias, item_alias, *weight_aliases = self.pinned.aliases
        self.user = arguments.table_of(user_alias, None, shape)
        self.item = arguments.table_of(item_alias, None, shape)
        no_weights = user_alias.new_empty(0, dtype=torch.float32)
        self.pieces = [alias.view(-1) for alias in weight_aliases] or [no_weights]
        self.places = []
        start = 0
        for weight in weights:
            self.places.append((weight.shape, weight.stride(), start))
            start += weight.numel()
        self.last: tuple[object, Differentiator | None] = None, None  # a `Call`, and what took it

    def serves(self, user: Tensor, item: Tensor, head: Head) -> bool:
        return (
            are_same((user, item, head.architecture, head._modules), self.given)
            and self.members.are_unchanged()
            and self.pinned.holds()
        )

    def flat_head(self) -> Tensor:
        """A copy of the weights as they are now, which autograd does not follow."""
        return torch.cat(self.pieces)

    def weight_gradients(self, of_flat_head: Tensor) -> Sequence[Tensor]:
        """Views of the flat head's gradient, each made in one operation."""
        view, first = of_flat_head.as_strided, int(of_flat_head.storage_offset())
        return [view(shape, strides, first + start) for shape, strides, start in self.places]


def _is_plain(tensor: Tensor, *dtypes: torch.dtype) -> bool:
    """Only on the CPU, since an alias would keep a GPU's memory after the model has left it."""
    is_parameter = type(tensor) is torch.nn.Parameter
    return is_parameter and tensor.is_cpu and tensor.dtype in dtypes and tensor.is_contiguous()


def _examined(user: Tensor, item: Tensor, head: Head) -> KnownModel | None:
    if not all(_is_plain(table, torch.float32, torch.bfloat16) for table in (user, item)):
        return None
    if any(map(is_parametrized, head.modules())):  # to read such a weight is to compute it
        return None
    for name, table in (("the user table", user), ("the item table", item)):
        checks.check_memory(name, table, table.numel())
    weights = flat_head.tensors_of(head)
    if not all(_is_plain(weight, torch.float32) for weight in weights):
        return None
    return KnownModel(user, item, head, weights)


def known_model(user: list[Tensor], item: list[Tensor], head: Head) -> KnownModel | None:
    """For packed tables and plain parameters in eager training. Anything else gives None."""
    if torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active():
        return None
    if len(user) + len(item) > 2 or head.architecture.batch_norm or not torch.is_grad_enabled():
        return None
    known: KnownModel | None = vars(head).get(KNOWN)
    if known is None or not known.serves(user[0], item[0], head):
        known = vars(head)[KNOWN] = _examined(user[0], item[0], head)
    return known
