"""`fit(init=(gmf, mlp))`: a NeuMF that starts from two fitted models."""

from ..data import Interactions
from ..fitted.record import Fitted
from ..nn import NCF
from ..options import Options, checked_values, shape_options_of
from .cold import without_cold_ids
from .initial import module_with
from .settings import Settings

FINE_TUNING_RATE = 1e-3  # the rate for new weights would undo the pre-training


def joined_options(options: Options, init: tuple[Fitted, Fitted], data: Interactions) -> Options:
    """`options`, with the shapes of the two models."""
    gmf, mlp = init
    if options.model != "neumf":
        raise ValueError('init= joins a GMF and an MLP, so it needs model="neumf"')
    if gmf.settings["model"] not in ("gmf", "mf") or mlp.settings["model"] != "mlp":
        raise ValueError("init must be a fitted GMF and a fitted MLP, in that order")
    if options.initialization is not None:
        raise ValueError("init= gives the first weights, so it cannot go with initialization")
    for part in map(without_cold_ids, init):
        if part.user_ids != data.user_ids or part.item_ids != data.item_ids:
            raise ValueError("the models in init must have been fitted on these users and items")

    shape = {name: shape_options_of(gmf.settings)[name] for name in ("factors", "cosine")}
    shape |= {name: mlp.settings[name] for name in ("mlp_dim", "hidden", "batch_norm")}
    values = checked_values(options)
    for name, value in shape.items():
        if values[name] and values[name] != value:
            raise ValueError(f"{name}={values[name]!r}, but the model in init has {value!r}")
    values |= shape
    values["dropout"] = values["dropout"] or mlp.settings["dropout"]
    if values["learning_rate"] is None and values["optimizer"] in (None, "lazy_adam"):
        values["learning_rate"] = FINE_TUNING_RATE
    return Options(**values)


def joined_module(init: tuple[Fitted, Fitted], settings: Settings) -> NCF:
    gmf, mlp = map(without_cold_ids, init)
    state = NCF.from_pretrained(gmf.module, mlp.module).state_dict()
    for name in ("user_embedding.weight", "item_embedding.weight"):
        state[name] = state[name].to(settings.dtype)
    return module_with(state, settings)
