"""What a saved model holds, and how it becomes a model again. See docs/data.md."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..data import Ids
from ..data.lists import Lists
from ..nn import NCF, module_holding
from ..options import shape_options_of
from . import catalog, container
from .record import KINDS, Fitted
from .saved_settings import checked_options, checked_settings
from .tags import Tags

FORMAT_VERSION = 2
WITHOUT_TAGS_VERSION = 1  # all that a model without features needs, so older releases open it


class Snapshot(NamedTuple):
    """What a checkpoint holds beyond a model."""

    progress: dict[str, Any]
    tensors: Mapping[str, Tensor]


class Saved(NamedTuple):
    fitted: Fitted
    options: dict[str, Any]
    snapshot: Snapshot | None = None


def _prefixed(prefix: str, values: Mapping[str, Any]) -> dict[str, Tensor]:
    return {
        f"{prefix}.{name}": value if isinstance(value, Tensor) else torch.from_numpy(value)
        for name, value in values.items()
    }


def under(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    start = f"{prefix}."
    return {name.removeprefix(start): t for name, t in tensors.items() if name.startswith(start)}


def _tensors_of(tags: Tags) -> dict[str, Tensor]:
    return (
        _prefixed("ids", tags.ids.to_arrays())
        | _prefixed("names", tags.names.to_arrays())
        | _prefixed("lists", tags.lists._asdict())
        | {"weights": tags.weights}
    )


def contents(saved: Saved) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """A description that JSON can hold, and the live tensors."""
    fitted, options, snapshot = saved
    description = {
        "version": FORMAT_VERSION if fitted.tags else WITHOUT_TAGS_VERSION,
        "options": options,
        "settings": fitted.settings,
        "history": fitted.history,
        "progress": None if snapshot is None else snapshot.progress,
    }
    weights = fitted.module.state_dict()
    for name, value in weights.items():
        if name.startswith("head.") and value.dtype in (torch.bfloat16, torch.float16):
            weights[name] = value.float()  # as after `module_.bfloat16()`; a head loads as fp32
    for kind, tags in fitted.tags.items():
        weights |= _prefixed(f"{kind}_tags", _tensors_of(tags))
    return description, (
        weights
        | _prefixed("user_ids", fitted.user_ids.to_arrays())
        | _prefixed("item_ids", fitted.item_ids.to_arrays())
        | _prefixed("seen", fitted.seen._asdict())
        | _prefixed("training", {} if snapshot is None else snapshot.tensors)
    )


def save(path: container.Place, saved: Saved) -> None:
    description, tensors = contents(saved)
    if saved.snapshot is None:
        tensors |= _prefixed("screen", catalog.screen_to_save(saved.fitted.module))
    container.write(path, description, tensors)


def _checked_history(history: Any) -> list[dict[str, Any]]:
    if not isinstance(history, list) or not all("phase" in record for record in history):
        raise ValueError("its history is not a list of epochs")
    return history


def _ids(prefix: str, tensors: Mapping[str, Tensor]) -> Ids:
    arrays = {name: array.numpy() for name, array in under(prefix, tensors).items()}
    return Ids.from_arrays(arrays, copy=False)


def _lists(prefix: str, tensors: Mapping[str, Tensor]) -> Lists:
    return Lists(*(tensors[f"{prefix}.{name}"].numpy() for name in Lists._fields))


def _tags(kind: str, tensors: Mapping[str, Tensor], module: NCF) -> Tags | None:
    if not (own := under(f"{kind}_tags", tensors)):
        return None
    ids, names, lists = _ids("ids", own), _ids("names", own), _lists("lists", own)
    weights, shape = own["weights"], (len(names), module.head.embedding_dim)
    is_table = weights.shape == shape and weights.dtype == torch.float32
    if not is_table or not lists.fits(len(ids), len(names)):
        raise ValueError(f"its {kind} tags do not fit their table")
    return Tags(ids, names, lists, weights)


def _module(
    tensors: Mapping[str, Tensor],
    settings: Mapping[str, Any],
    rows: tuple[int, int],
    device: torch.device,
) -> NCF:
    shape = shape_options_of(settings)
    dtype = tensors["user_embedding.weight"].dtype
    module = NCF(*rows, **shape, device="meta", dtype=dtype)
    expected = module.state_dict()
    for name, blank in expected.items():
        if tensors[name].shape != blank.shape or tensors[name].dtype != blank.dtype:
            raise ValueError(f"{name} does not have the shape that the model's description gives")
    state = {name: tensors[name] for name in expected}
    if device.type != "cpu" or under("training", tensors):  # training wants huge pages
        return module_holding(state, device=device, **shape).eval()
    module.load_state_dict(state, assign=True)
    return module.eval()


def _rebuild(
    description: dict[str, Any], tensors: dict[str, Tensor], device: torch.device
) -> Saved:
    options = checked_options(description["options"])
    settings = checked_settings(description["settings"], description["options"])
    history = _checked_history(description["history"])
    progress = description["progress"]
    if progress is not None:  # a run maps its checkpoint, but must not end with a mapped model
        copied_later = ("training.", "user_embedding.", "item_embedding.")
        tensors |= {n: t.clone() for n, t in tensors.items() if not n.startswith(copied_later)}
    user_ids = _ids("user_ids", tensors)
    item_ids = _ids("item_ids", tensors)
    seen = _lists("seen", tensors)
    if not seen.fits(len(user_ids), len(item_ids)):
        raise ValueError("its lists of seen items do not fit its tables")
    module = _module(tensors, settings, (len(user_ids), len(item_ids)), device)
    catalog.keep_saved_screen(module, under("screen", tensors))
    snapshot = None if progress is None else Snapshot(progress, under("training", tensors))
    fitted = Fitted(module, user_ids, item_ids, seen, settings, history)
    fitted.user_tags, fitted.item_tags = (_tags(kind, tensors, module) for kind in KINDS)
    return Saved(fitted, options, snapshot)


def load(path: container.Place, device: torch.device, *, mmap: bool = False) -> Saved:
    """Everything is checked before a kernel can see it."""
    return container.load(path, FORMAT_VERSION, partial(_rebuild, device=device), mmap)
