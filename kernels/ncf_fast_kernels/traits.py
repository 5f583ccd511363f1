"""The contract's two tables: what sets each loss and each optimizer apart, beside its formula.

Code that depends on a loss or an optimizer asks for a trait here, and does not compare names.
This module imports nothing heavy, because the command line lists these names.
"""

from collections.abc import Mapping
from typing import Literal, NamedTuple, TypeVar

T = TypeVar("T")
LossKind = Literal["bpr", "bce", "softmax", "given"]
RuleKind = Literal["sgd", "adam", "adagrad"]


class LossTraits(NamedTuple):
    term_per: Literal["negative", "pair", "user"]  # what each term of the sum belongs to
    # Column 0 is the positive, and only differences from it count, so the output bias cancels.
    is_ranking: bool
    needs_target: bool = False  # in training, the target is 1 for the positive and 0 elsewhere
    takes_shared_negatives: bool = False
    takes_log_probability: bool = False  # it can correct for how its negatives were drawn
    is_trainable: bool = True  # `Recommender` offers it


LOSSES: dict[str, LossTraits] = {
    "bpr": LossTraits("negative", is_ranking=True),
    "bce": LossTraits("pair", is_ranking=False, needs_target=True),
    "softmax": LossTraits(
        "user", is_ranking=True, takes_shared_negatives=True, takes_log_probability=True
    ),
    "given": LossTraits("pair", is_ranking=False, needs_target=True, is_trainable=False),
}


class OptimizerTraits(NamedTuple):
    rule: RuleKind
    # What `RowState.mean` and `RowState.square` hold one number for, if they exist.
    mean_per: Literal["weight"] | None = None
    square_per: Literal["weight", "row"] | None = None
    eps: float = 1e-8
    is_dense: bool = False  # it also updates the rows that a batch did not touch
    rescales_gradients: bool = True  # so its rate need not follow the batch size


OPTIMIZERS: dict[str, OptimizerTraits] = {
    "lazy_adam": OptimizerTraits("adam", mean_per="weight", square_per="weight"),
    "rowwise_adagrad": OptimizerTraits("adagrad", square_per="row", eps=1e-10),
    "sgd": OptimizerTraits("sgd", rescales_gradients=False),
    "adam": OptimizerTraits("adam", mean_per="weight", square_per="weight", is_dense=True),
}
_RULES: dict[str, OptimizerTraits] = {
    traits.rule: traits for traits in OPTIMIZERS.values() if not traits.is_dense
}


def look_up(what: str, table: Mapping[str, T], kind: str) -> T:
    """The entry for `kind`, or a ValueError that lists the kinds that the table has."""
    if kind not in table:
        raise ValueError(f"unknown {what} {kind!r}; there are {', '.join(table)}")
    return table[kind]


def loss_traits(kind: str) -> LossTraits:
    return look_up("loss", LOSSES, kind)


def optimizer_traits(name: str) -> OptimizerTraits:
    return look_up("optimizer", OPTIMIZERS, name)


def rule_traits(kind: str) -> OptimizerTraits:
    """The traits of the optimizer that applies this rule to the rows of a batch."""
    return look_up("update rule", _RULES, kind)


def terms_per_user(kind: str, columns: int) -> int:
    """How many terms the loss has for a user with `columns` items."""
    return {"negative": columns - 1, "pair": columns, "user": 1}[loss_traits(kind).term_per]
