"""The spectral recipe, which a wide GMF part gets unless an option rules it out.

It starts from the spectrum and trains by cosine for a few epochs, and its rows are then
smoothed. Its numbers follow from the sizes of the data alone, so they are the same on every
machine. docs/models.md has the main ones.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from ..data import Interactions

WIDE_FACTORS = 32  # a GMF part is wide from this many on
FEWEST_FACTORS = 64  # even beyond `MOST_WEIGHTS`
MOST_FACTORS = 512
MOST_DENSE_FACTORS = 128
MOST_WEIGHTS = 1 << 26  # in the two GMF tables: 256 MB, and twice as much again for Adam
DENSE_SHARE = 0.02  # from here on, too many shared negatives would be items that the user has seen
FEWEST_SHARED_NEGATIVES = 32
HIGHEST_TEMPERATURE = 0.5  # a higher one is meant for scores without a bound
HIGHEST_RATE = 0.02  # a higher one would wipe out the start
SOFTNESS = 40
SOFTEST = 0.4  # temperature
STEPS_PER_EPOCH = 128
LONG_LIST = 16  # pairs
RATE_FACTORS = {"lazy_adam": 1, "rowwise_adagrad": 7}  # the recipe knows no others


class Regime(NamedTuple):
    temperature: float
    rate: float  # as a share of the size of a unit row's weights, which is 1 / sqrt(factors)
    decay: float
    epochs: int
    shared_negatives: int  # at least, if they are shared
    smoothing: float


DENSE = Regime(temperature=0.15, rate=0.03, decay=0.2, epochs=6, shared_negatives=64, smoothing=1.0)
SPARSE = DENSE._replace(temperature=0.11, rate=0.025, smoothing=1.5)
# With far fewer factors than the data could fill, the start does less and training must do more.
FEW_FACTORS = Regime(
    temperature=0.1, rate=0.06, decay=0.2, epochs=10, shared_negatives=256, smoothing=0.5
)


class DataSizes(NamedTuple):
    users: int
    items: int
    pairs: int

    @property
    def is_dense(self) -> bool:
        return self.pairs >= DENSE_SHARE * self.users * self.items


def sizes_of(data: Interactions) -> DataSizes:
    return DataSizes(data.num_users, data.num_items, len(data))


def is_wide(values: Mapping[str, Any]) -> bool:
    return values["model"] != "mlp" and (values["factors"] or WIDE_FACTORS) >= WIDE_FACTORS


def trains_gmf_first(values: Mapping[str, Any]) -> bool:
    """Whether these options ask for a wide NeuMF, and say nothing about its tower."""
    is_unset = all(values[name] is None for name in ("mlp_dim", "hidden", "head_learning_rate"))
    is_plain = not values["batch_norm"] and not values["dropout"]
    return values["model"] == "neumf" and is_wide(values) and is_unset and is_plain


def applies_to(values: Mapping[str, Any]) -> bool:
    if not is_wide(values) or (values["model"] == "neumf" and not trains_gmf_first(values)):
        return False
    if values["loss"] not in (None, "softmax") or values["optimizer"] not in (None, *RATE_FACTORS):
        return False
    if values["cosine"] is not None:
        return values["cosine"]
    # Whoever bounds the rows' lengths, or expects large scores, has the plain product in mind.
    is_penalised = values["l2"] or values["weight_decay"]
    highest_rate = HIGHEST_RATE * RATE_FACTORS[values["optimizer"] or "lazy_adam"]
    is_fast = (values["learning_rate"] or 0) > highest_rate
    return not (is_penalised or is_fast or (values["temperature"] or 0) > HIGHEST_TEMPERATURE)


def _power_of_two_below(number: float) -> int:
    return 1 << max(0, math.floor(math.log2(number)))


def wanted_factors(sizes: DataSizes) -> int:
    """Sparse data has many small niches, each of which needs a direction of its own."""
    most = MOST_DENSE_FACTORS if sizes.is_dense else MOST_FACTORS
    by_area = 6 * (sizes.users * sizes.items) ** 0.25
    by_rank = min(sizes.users, sizes.items) / 2
    return max(FEWEST_FACTORS, _power_of_two_below(min(most, by_area, by_rank)))


def regime_of(factors: int, sizes: DataSizes) -> Regime:
    """A short list from a small catalog is easy to learn by heart, so it is learned more softly."""
    regime = DENSE if sizes.is_dense else SPARSE
    softness = min(SOFTEST, SOFTNESS / math.sqrt(sizes.items * sizes.pairs / sizes.users))
    if softness > regime.temperature:
        smoothing = regime.smoothing * regime.temperature / softness
        return regime._replace(temperature=round(softness, 2), smoothing=round(smoothing, 1))
    return FEW_FACTORS if regime is SPARSE and 4 * factors <= wanted_factors(sizes) else regime


def epochs(factors: int, sizes: DataSizes) -> int:
    """An epoch in which each row takes many steps does the work of more than one."""
    has_long_epochs = sizes.pairs >= 50 * (sizes.users + sizes.items)
    return regime_of(factors, sizes).epochs - has_long_epochs


def smoothing_ridge(sizes: DataSizes) -> float:
    """Few users leave the items' weaker directions noisy, which a regression would magnify."""
    return round(min(3.0, max(0.2, 1200 / sizes.users)), 1)


def damping(factors: int, sizes: DataSizes) -> float:
    """With fewer factors or short lists, an item that is close to its users deserves its scores."""
    return 0.5 * (factors >= wanted_factors(sizes) and sizes.pairs >= LONG_LIST * sizes.users)


def _shared_negatives(regime: Regime, sizes: DataSizes, batch_size: int) -> int:
    """A larger catalog needs more to be covered, and so does a larger batch, drawn less often."""
    by_catalog = min(256, _power_of_two_below(sizes.items / 64))
    return min(512, max(regime.shared_negatives, by_catalog, batch_size // 16))


def choices(values: Mapping[str, Any], sizes: DataSizes, on_cuda: bool) -> dict[str, Any]:
    """The recipe's value for each option that it covers, given the options that are set."""
    by_memory = _power_of_two_below(MOST_WEIGHTS / (sizes.users + sizes.items))
    factors = min(wanted_factors(sizes), max(by_memory, FEWEST_FACTORS))
    factors = values["factors"] or factors
    regime = regime_of(factors, sizes)
    shared = values["shared_negatives"]
    if shared is None:
        are_enough = (values["negatives"] or FEWEST_SHARED_NEGATIVES) >= FEWEST_SHARED_NEGATIVES
        shared = are_enough and not sizes.is_dense
    chosen = {
        "factors": factors,
        "cosine": True,
        "initialization": "spectral",
        "shared_negatives": shared,
        "temperature": regime.temperature,
    }
    if shared:
        batch_size = max(64, _power_of_two_below(sizes.pairs / STEPS_PER_EPOCH))
        chosen["batch_size"] = values["batch_size"] or min(batch_size, 65_536 if on_cuda else 1024)
        chosen["negatives"] = _shared_negatives(regime, sizes, chosen["batch_size"])
        chosen["negative_sampling"] = "popularity"
    if values["learning_rate"] is None:
        rate = regime.rate * RATE_FACTORS[values["optimizer"] or "lazy_adam"]
        chosen["learning_rate"] = rate / math.sqrt(factors)
        chosen["learning_rate_decay"] = regime.decay
    return chosen
