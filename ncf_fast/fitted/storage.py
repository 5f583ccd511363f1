"""A fitted model as one safetensors file. docs/data.md describes the format."""

import json
import os
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from ..common.files import sibling_of
from ..data import Ids
from ..data.lists import Lists
from ..nn import NCF, module_holding
from ..options import shape_options_of
from .record import Fitted
from .saved_settings import checked_options, checked_settings

FORMAT_VERSION = 1
_KEY = "ncf_fast"


class Snapshot(NamedTuple):
    """What a checkpoint holds beyond a model."""

    progress: dict[str, Any]
    tensors: Mapping[str, Tensor]


class Saved(NamedTuple):
    fitted: Fitted
    options: dict[str, Any]
    snapshot: Snapshot | None = None


def _checksum(tensor: Tensor) -> list[Any]:
    raw = tensor.reshape(-1).view(torch.uint8).numpy()
    return [str(tensor.dtype), list(tensor.shape), zlib.crc32(raw.data)]


def _prefixed(prefix: str, values: Mapping[str, Any]) -> dict[str, Tensor]:
    return {f"{prefix}.{name}": torch.as_tensor(value) for name, value in values.items()}


def under(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    start = f"{prefix}."
    return {name.removeprefix(start): t for name, t in tensors.items() if name.startswith(start)}


def contents(saved: Saved) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """A description that JSON can hold, and the live tensors."""
    fitted, options, snapshot = saved
    description = {
        "version": FORMAT_VERSION,
        "options": options,
        "settings": fitted.settings,
        "history": fitted.history,
        "progress": None if snapshot is None else snapshot.progress,
    }
    weights = fitted.module.state_dict()
    for name, value in weights.items():
        if name.startswith("head.") and value.dtype in (torch.bfloat16, torch.float16):
            weights[name] = value.float()  # as after `module_.bfloat16()`; a head loads as fp32
    return description, (
        weights
        | _prefixed("user_ids", fitted.user_ids.to_arrays())
        | _prefixed("item_ids", fitted.item_ids.to_arrays())
        | _prefixed("seen", fitted.seen._asdict())
        | _prefixed("training", {} if snapshot is None else snapshot.tensors)
    )


def save(path: str | os.PathLike[str], saved: Saved) -> None:
    write(path, *contents(saved))


def write(
    path: str | os.PathLike[str], description: dict[str, Any], tensors: dict[str, Tensor]
) -> None:
    tensors = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    checksums = {name: _checksum(tensor) for name, tensor in tensors.items()}
    text = json.dumps(description | {"tensors": checksums})
    metadata = {_KEY: text, "checksum": str(zlib.crc32(text.encode()))}
    with sibling_of(Path(path)) as sibling:
        try:
            save_file(tensors, sibling, metadata)
        except SafetensorError as error:
            raise OSError(f"cannot write {path}: {error}") from None


def _read(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    with safe_open(path, "pt") as file:
        metadata = file.metadata() or {}
        if _KEY not in metadata:
            raise ValueError("it is a safetensors file, but not an ncf_fast model")
        description = json.loads(metadata[_KEY])
        if description["version"] != FORMAT_VERSION:
            raise ValueError(
                f"it has format version {description['version']}, and this release reads "
                f"version {FORMAT_VERSION}; upgrade ncf_fast"
            )
        if metadata.get("checksum") != str(zlib.crc32(metadata[_KEY].encode())):
            raise ValueError("its description fails its checksum, so the file was altered")
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    for name in sorted(tensors.keys() | description["tensors"].keys()):
        if name not in tensors or _checksum(tensors[name]) != description["tensors"].get(name):
            raise ValueError(f"{name} fails its checksum, so the file was altered")
    return description, tensors


def _checked_history(history: Any) -> list[dict[str, Any]]:
    if not isinstance(history, list) or not all("phase" in record for record in history):
        raise ValueError("its history is not a list of epochs")
    return history


def _ids(prefix: str, tensors: Mapping[str, Tensor]) -> Ids:
    return Ids.from_arrays({name: array.numpy() for name, array in under(prefix, tensors).items()})


def _module(
    tensors: Mapping[str, Tensor],
    settings: Mapping[str, Any],
    rows: tuple[int, int],
    device: torch.device,
) -> NCF:
    shape = shape_options_of(settings)
    dtype = tensors["user_embedding.weight"].dtype
    expected = NCF(*rows, **shape, device="meta", dtype=dtype).state_dict()
    for name, blank in expected.items():
        if tensors[name].shape != blank.shape or tensors[name].dtype != blank.dtype:
            raise ValueError(f"{name} does not have the shape that the model's description gives")
    return module_holding({name: tensors[name] for name in expected}, device=device, **shape).eval()


def _rebuild(
    description: dict[str, Any], tensors: dict[str, Tensor], device: torch.device
) -> Saved:
    options = checked_options(description["options"])
    settings = checked_settings(description["settings"], description["options"])
    history = _checked_history(description["history"])
    user_ids = _ids("user_ids", tensors)
    item_ids = _ids("item_ids", tensors)
    seen = Lists(tensors["seen.offsets"].numpy().copy(), tensors["seen.items"].numpy().copy())
    if not seen.fits(len(user_ids), len(item_ids)):
        raise ValueError("its lists of seen items do not fit its tables")
    module = _module(tensors, settings, (len(user_ids), len(item_ids)), device)
    progress = description["progress"]
    snapshot = None if progress is None else Snapshot(progress, under("training", tensors))
    return Saved(Fitted(module, user_ids, item_ids, seen, settings, history), options, snapshot)


def load(path: str | os.PathLike[str], device: torch.device) -> Saved:
    """Everything is checked before a kernel can see it."""
    open(path, "rb").close()  # for the usual OSError, which names the file
    try:
        return _rebuild(*_read(Path(path)), device)
    except SafetensorError as error:
        reason = f"it is truncated, or not a safetensors file ({error})"
    except (KeyError, TypeError, json.JSONDecodeError) as error:
        reason = f"its description is damaged ({type(error).__name__}: {error})"
    except ValueError as error:
        reason = str(error)
    raise ValueError(f"cannot load the model {path}: {reason}")
