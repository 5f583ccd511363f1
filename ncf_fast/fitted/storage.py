"""A model as one safetensors file, with a checksum for each tensor. See docs/data.md."""

import io
import json
import os
import shutil
import tempfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save as to_bytes
from safetensors.torch import save_file
from torch import Tensor

from ..common.files import replacing_by_path
from ..data import Ids
from ..data.lists import Lists
from ..nn import NCF, module_holding
from ..options import shape_options_of
from . import cache
from .record import KINDS, UNRECORDED_MOVE, UNRECORDED_POWER, Fitted, Move, PairValues
from .saved_settings import checked_options, checked_settings
from .tags import Tags
from .terms import Terms

Place = str | os.PathLike[str] | IO[bytes]

FORMAT_VERSION = 3
MOST_WRITTEN_AT_ONCE = 1 << 24
_KEY = "ncf_fast"


class Snapshot(NamedTuple):
    """What a checkpoint holds beyond a model."""

    progress: dict[str, Any]
    tensors: Mapping[str, Tensor]


class Saved(NamedTuple):
    fitted: Fitted
    options: dict[str, Any]
    snapshot: Snapshot | None = None


def _check_is_place(place: Place, method: str) -> None:
    is_byte_stream = hasattr(place, method) and not isinstance(place, io.TextIOBase)
    if not is_byte_stream and not isinstance(place, str | os.PathLike):
        raise TypeError(f"expected a path or a binary stream, not {type(place).__name__}")


def _checksum(tensor: Tensor) -> list[Any]:
    raw = tensor.reshape(-1).view(torch.uint8).numpy()
    return [str(tensor.dtype), list(tensor.shape), zlib.crc32(raw.data)]


def _write_whole(stream: IO[bytes], data: bytes) -> None:
    """An unbuffered stream may take only a part of what it is given."""
    done = 0
    while done < len(data):
        part = data[done : done + MOST_WRITTEN_AT_ONCE]
        taken = stream.write(part)
        if taken is None and not isinstance(stream, io.RawIOBase):  # a writer that does not count
            taken = len(part)
        if not taken:
            raise OSError(f"the stream took only {done:,} of the model's {len(data):,} bytes")
        done += taken


def write(place: Place, description: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    _check_is_place(place, "write")
    tensors = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    checksums = {name: _checksum(tensor) for name, tensor in tensors.items()}
    text = json.dumps(description | {"tensors": checksums})
    metadata = {_KEY: text, "checksum": str(zlib.crc32(text.encode()))}
    if not isinstance(place, str | os.PathLike):
        _write_whole(place, to_bytes(tensors, metadata))
        return
    with replacing_by_path(Path(place)) as sibling:
        try:
            save_file(tensors, sibling, metadata)
        except SafetensorError as error:
            raise OSError(f"cannot write {place}: {error}") from None


@contextmanager
def _name_to_open(place: Place, mmap: bool) -> Iterator[str]:
    """safetensors needs a file in which it can seek, and may open the name twice."""
    is_path = isinstance(place, str | os.PathLike)
    with open(place, "rb") if isinstance(place, str | os.PathLike) else nullcontext(place) as file:
        if is_path and file.seekable():
            # A save cannot take this name over meanwhile. Windows replaces no file that is open.
            yield f"/dev/fd/{file.fileno()}" if os.name == "posix" else file.name
        elif mmap:
            raise ValueError("mmap needs the path of a regular file, not a stream or a pipe")
        else:
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
                with open(Path(folder) / "model", "wb") as copy:
                    shutil.copyfileobj(file, copy)
                yield copy.name


def read(place: Place, mmap: bool = False) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Mapped tensors share their pages between processes, and a write changes a private one."""
    backend = "mmap" if mmap else "pread"
    with _name_to_open(place, mmap) as name, safe_open(name, "pt", backend=backend) as file:
        tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
        metadata = file.metadata() or {}
    if _KEY not in metadata:
        raise ValueError("it is a safetensors file, but not an ncf_fast model")
    description = json.loads(metadata[_KEY])
    if description["version"] not in range(1, FORMAT_VERSION + 1):
        raise ValueError(
            f"it has format version {description['version']}, and this release reads "
            f"up to version {FORMAT_VERSION}; upgrade ncf_fast"
        )
    if metadata.get("checksum") != str(zlib.crc32(metadata[_KEY].encode())):
        raise ValueError("its description fails its checksum, so the file was altered")
    for name in sorted(tensors.keys() | description["tensors"].keys()):
        if name not in tensors or _checksum(tensors[name]) != description["tensors"].get(name):
            raise ValueError(f"{name} fails its checksum, so the file was altered")
    return description, tensors


def description_of(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Unchecked, with no tensor read. It is empty for a file that is not ours."""
    try:
        with safe_open(path, "pt") as file:
            return json.loads((file.metadata() or {})[_KEY])
    except (SafetensorError, KeyError, ValueError):
        return {}


def _prefixed(prefix: str, values: Mapping[str, Any]) -> dict[str, Tensor]:
    return {
        f"{prefix}.{name}": torch.from_numpy(value) if isinstance(value, np.ndarray) else value
        for name, value in values.items()
        if value is not None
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
        "version": FORMAT_VERSION,
        "options": options,
        "settings": fitted.settings,
        "history": fitted.history,
        "terms": fitted.terms.numbers,
        "item_move": fitted.item_move,
        "user_move_power": fitted.user_move_power,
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
        | _prefixed("values", fitted.values._asdict())
        | _prefixed("terms", fitted.terms.tensors)
        | _prefixed("training", {} if snapshot is None else snapshot.tensors)
    )


def save(place: Place, saved: Saved) -> None:
    description, tensors = contents(saved)
    if saved.snapshot is None:
        tensors |= _prefixed("screen", cache.screen_to_save(saved.fitted.module))
    write(place, description, tensors)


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
    cache.keep_saved_screen(module, under("screen", tensors))
    snapshot = None if progress is None else Snapshot(progress, under("training", tensors))
    fitted = Fitted(module, user_ids, item_ids, seen, settings, history)
    fitted.user_tags, fitted.item_tags = (_tags(kind, tensors, module) for kind in KINDS)
    fitted.values = PairValues(**{name: x.numpy() for name, x in under("values", tensors).items()})
    terms = Terms(**description.get("terms", {}) | under("terms", tensors))
    if not (fitted.values.fits(len(seen.items)) and terms.fits(len(item_ids), settings["factors"])):
        raise ValueError("its weights, times or terms do not fit its tables")
    fitted.terms = terms.to(device)
    fitted.item_move = Move(*map(float, description.get("item_move", UNRECORDED_MOVE)))
    fitted.user_move_power = float(description.get("user_move_power", UNRECORDED_POWER))
    return Saved(fitted, options, snapshot)


def load(place: Place, device: torch.device, *, mmap: bool = False) -> Saved:
    """Everything is checked before a kernel can see it, and whatever is wrong is a ValueError."""
    _check_is_place(place, "read")
    try:
        return _rebuild(*read(place, mmap), device)
    except SafetensorError as error:
        reason = f"it is truncated, or not a safetensors file ({error})"
    except (KeyError, TypeError, json.JSONDecodeError) as error:
        reason = f"its description is damaged ({type(error).__name__}: {error})"
    except ValueError as error:
        reason = str(error)
    name = place if isinstance(place, str | os.PathLike) else "in the stream"
    raise ValueError(f"cannot load the model {name}: {reason}")
