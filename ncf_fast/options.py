"""What a user may set on a `Recommender`. Free of heavy imports, for the command line."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from functools import partial
from typing import Any

from ncf_fast_kernels.traits import LOSSES, OPTIMIZERS, loss_traits

from .common import limits
from .common.limits import check_choice, checked_count, checked_number

SHAPE_OPTIONS = ("model", "factors", "mlp_dim", "hidden", "batch_norm", "dropout", "cosine")
TERMS = ("recency", "item_to_item", "trend")
TERM_BELOW = 1e6
_LOSSES = tuple(name for name, traits in LOSSES.items() if traits.is_trainable)


def _option(meaning: str, kind: Any, check: Callable[..., Any], default: Any = None) -> Any:
    """`meaning` is the flag's help, and `kind` its type or the tuple of its choices."""
    return field(default=default, metadata={"help": meaning, "kind": kind, "check": check})


def _choice(meaning: str, choices: tuple[str, ...], default: str | None = None) -> Any:
    return _option(meaning, choices, partial(check_choice, choices=choices), default)


def _switch(meaning: str, default: bool | None = False) -> Any:
    return _option(meaning, bool, limits.checked_switch, default)


def _count(meaning: str, most: int, least: int = 1) -> Any:
    return _option(meaning, int, partial(checked_count, most=most, least=least))


def _number(meaning: str, default: float | None = None, **bounds: Any) -> Any:
    return _option(meaning, float, partial(checked_number, **bounds), default)


def _device_name(name: str, value: Any) -> str:
    """A bare number is a GPU's, as it is to torch."""
    return f"cuda:{value}" if str(value).isdecimal() else str(value)


@dataclass(eq=False, repr=False)
class Options:
    """Each field is an argument of `Recommender` and a flag. None leaves it to the library.

    A new one also needs a field in `training.settings.Settings`, a choice in `training.defaults`,
    and the value that older files were trained with in `fitted.saved_settings`.
    """

    model: str = _choice("which of the paper's models", limits.MODELS, "neumf")
    _: KW_ONLY
    factors: int | None = _count("width of the GMF part", limits.MAX_WIDTH)
    mlp_dim: int | None = _count("width of the MLP part of one row", limits.MAX_WIDTH)
    hidden: Sequence[int] | None = _option("the tower's widths", list, limits.checked_widths)
    batch_norm: bool = _switch("BatchNorm after each ReLU")
    dropout: float = _number("share of the tower's units to drop", 0.0, below=1)
    cosine: bool | None = _switch("scale GMF parts to unit length", None)
    initialization: str | None = _choice("how the GMF parts start", limits.INITIALIZATIONS)
    smoothing: float | None = _number(
        "weight of the pass over the neighbours; 0 is off", below=limits.SMOOTHING_BELOW
    )
    smoothing_ridge: float | None = _number("penalty of the users' part of it", positive=True)
    popularity_boost: float | None = _number(
        "scale an item by its number of users to this power", below=limits.BOOST_BELOW
    )
    recency: float | None = _number("weight of a user's latest items; 0 is off", below=TERM_BELOW)
    item_to_item: float | None = _number("weight of items' neighbours; 0 is off", below=TERM_BELOW)
    trend: float | None = _number("weight of recent popularity; 0 is off", below=TERM_BELOW)
    loss: str | None = _choice("training loss", _LOSSES)
    negatives: int | None = _count("negatives for each positive", limits.MAX_NEGATIVES)
    shared_negatives: bool | None = _switch("one set of negatives for a whole batch", None)
    negative_sampling: str | None = _choice("how negatives are drawn", limits.NEGATIVE_SAMPLING)
    popularity_correction: bool | None = _switch("correct softmax for popularity sampling", None)
    temperature: float | None = _number("temperature of the softmax loss", positive=True)
    epochs: int | None = _count("default: as many as help", limits.MAX_EPOCHS, 0)
    batch_size: int | None = _count("positives in a step", limits.MAX_BATCH_SIZE)
    learning_rate: float | None = _number("step size", positive=True)
    head_learning_rate: float | None = _number("step size of the tower and the output layer")
    learning_rate_decay: float | None = _number("share of the rate lost each epoch", below=1)
    optimizer: str | None = _choice("adam is the paper's dense one", tuple(OPTIMIZERS))
    l2: float | None = _number("penalty on the rows that each loss term reads")
    weight_decay: float | None = _number("the optimizer's coupled weight decay")
    precision: str | None = _choice("precision of matmuls on a GPU", limits.PRECISIONS)
    table_dtype: str | None = _choice("how the tables are stored", limits.TABLE_DTYPES)
    device: Any = _option("default: cuda if there is one, else cpu", str, _device_name)  # noqa: RUF009
    backend: str = _choice("which kernels to run", limits.BACKENDS, "auto")
    random_state: int | None = _count("seed of all randomness", (1 << 63) - 1, 0)

    def __post_init__(self) -> None:
        checked_values(self)


_BY_NAME = {option.name: option for option in fields(Options)}
OPTION_NAMES = tuple(_BY_NAME)


def checked_value(name: str, value: Any) -> Any:
    """One option's value in a plain form that JSON can hold. A bad one raises ValueError."""
    option = _BY_NAME[name]
    if value is None and option.default is None:
        return None
    if name in ("precision", "table_dtype"):
        value = limits.DTYPE_SPELLINGS.get(str(value).removeprefix("torch."), value)
    return option.metadata["check"](name, value)


def checked_values(options: Options) -> dict[str, Any]:
    return {name: checked_value(name, getattr(options, name)) for name in OPTION_NAMES}


def shape_options_of(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The options that `NCF` takes too. Smoothed or boosted rows score by the plain product."""
    is_plain = settings["smoothing"] or settings["popularity_boost"]
    shape = {name: settings[name] for name in SHAPE_OPTIONS}
    return shape | {"cosine": shape["cosine"] and not is_plain}


def check_has_gmf_part(values: Mapping[str, Any]) -> None:
    asked = [name for name in ("smoothing", "popularity_boost", "recency", "trend") if values[name]]
    asked += ["a spectral initialization"] * (values["initialization"] == "spectral")
    if asked and values["model"] == "mlp":
        raise ValueError(f'{asked[0]} works on the GMF part, which model="mlp" lacks')


def check_shared_negatives(loss: str, shared_negatives: bool) -> None:
    if shared_negatives and not loss_traits(loss).takes_shared_negatives:
        able = (f'loss="{name}"' for name in LOSSES if LOSSES[name].takes_shared_negatives)
        raise ValueError(f"shared_negatives needs {' or '.join(able)}")
