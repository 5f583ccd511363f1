"""Weights in and out: the four-table NeuMF of RecBole and of NVIDIA's example, and ONNX."""

import os
import shutil
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ncf_fast_kernels.architecture import COSINE_EPS
from ncf_fast_kernels.contract import Model, Table
from ncf_fast_kernels.reference import formulas

from .common.files import replacing_by_path
from .common.limits import check_choice
from .nn import NCF, as_model, module_holding

__all__ = ["from_four_tables", "to_four_tables", "to_onnx"]

ONNX_FILE_BYTES = 1_500_000_000  # torch splits the file by itself from 1.5 GiB


class _Layout(NamedTuple):
    """State-dict names. In each layout the output layer reads the GMF product, then the tower."""

    tables: str  # a template with {side} and {part}
    tower: str
    first_linear: int
    modules_per_layer: int
    output: str

    def table(self, side: str, part: str) -> str:
        return self.tables.format(side=side, part=part) + ".weight"

    def layer(self, index: int, parameter: str) -> str:
        return f"{self.tower}.{self.first_linear + index * self.modules_per_layer}.{parameter}"


_LAYOUTS = {
    # A layer of RecBole's is Dropout, Linear, ReLU.
    "recbole": _Layout("{side}_{part}_embedding", "mlp_layers.mlp_layers", 1, 3, "predict_layer"),
    "nvidia": _Layout("{part}_{side}_embed", "mlp", 0, 1, "final"),
}
_SIDES = ("user", "item")


def from_four_tables(state_dict: Mapping[str, Tensor], **options: Any) -> NCF:
    """A NeuMF with a copy of these weights, whose names tell the layout and shapes the sizes.

    Args:
        state_dict: That of RecBole's NeuMF or of NVIDIA's.
        **options: `NCF`'s `dropout`, `sparse`, `backend` and `device`.
    """
    if unknown := options.keys() - {"dropout", "sparse", "backend", "device"}:
        raise TypeError(f"options are dropout, sparse, backend and device, not {min(unknown)}")
    # DistributedDataParallel adds the prefix.
    left = {name.removeprefix("module."): value for name, value in state_dict.items()}
    layout = next((x for x in _LAYOUTS.values() if x.table("user", "mf") in left), None)
    if layout is None:
        names = " or ".join(x.table("user", "mf") for x in _LAYOUTS.values())
        raise ValueError(f"expected a state dict with {names}; this one starts {list(left)[:4]}")

    def take(name: str, *shape: int | None) -> Tensor:
        if name not in left:
            raise ValueError(f"the state dict lacks {name}")
        value = left.pop(name).detach()
        sizes = zip(shape, value.shape, strict=True)
        if value.dim() != len(shape) or any(wanted not in (None, size) for wanted, size in sizes):
            wanted = ", ".join("any" if size is None else str(size) for size in shape)
            raise ValueError(f"{name} must be [{wanted}] in a NeuMF, not {list(value.shape)}")
        return value

    state: dict[str, Tensor] = {}
    factors = mlp_dim = None
    for side in _SIDES:
        gmf = take(layout.table(side, "mf"), None, factors)
        mlp = take(layout.table(side, "mlp"), len(gmf), mlp_dim)
        factors, mlp_dim = gmf.shape[1], mlp.shape[1]
        state[f"{side}_embedding.weight"] = torch.cat([mlp, gmf], 1)
    hidden: list[int] = []
    inputs = 2 * mlp.shape[1]
    while not hidden or layout.layer(len(hidden), "weight") in left:
        index = len(hidden)
        state[f"head.layers.{index}.weight"] = take(layout.layer(index, "weight"), None, inputs)
        inputs = len(state[f"head.layers.{index}.weight"])
        state[f"head.layers.{index}.bias"] = take(layout.layer(index, "bias"), inputs)
        hidden.append(inputs)
    output = take(f"{layout.output}.weight", 1, gmf.shape[1] + inputs)
    state["head.output.weight"] = output.roll(inputs, 1)  # ours reads the tower first
    state["head.output.bias"] = take(f"{layout.output}.bias", 1)
    if left:
        raise ValueError(f"the state dict holds weights that a NeuMF lacks: {', '.join(left)}")
    device = torch.device(options.pop("device", None) or gmf.device)
    sizes: dict[str, Any] = {"factors": factors, "mlp_dim": mlp_dim, "hidden": hidden}
    return module_holding(state, "neumf", device, **sizes, **options)


def to_four_tables(model: NCF, layout: str) -> dict[str, Tensor]:
    """A state dict for the NeuMF of "recbole" or "nvidia" that scores as `model` in eval mode.

    Neither has BatchNorm or cosine scores, so both are folded into the weights.

    Args:
        model: A "neumf".
        layout: "recbole" or "nvidia".
    """
    names = _LAYOUTS[check_choice("layout", layout, _LAYOUTS)]
    folded = _in_eval_mode(model)
    if model.head.model != "neumf":
        raise ValueError(f"the four-table layout holds a 'neumf', not a {model.head.model!r}")
    shape, head = folded.architecture, folded.head
    state = {}
    for side, table in zip(_SIDES, (folded.user, folded.item), strict=True):
        mlp, gmf = (part.to(head.dtype) for part in table.parts)
        state[names.table(side, "mf")] = F.normalize(gmf, eps=COSINE_EPS) if shape.cosine else gmf
        state[names.table(side, "mlp")] = mlp
    for index, layer in enumerate(shape.layers):
        state[names.layer(index, "weight")] = layer.weight_of(head)
        state[names.layer(index, "bias")] = layer.bias_of(head)
    output = head[shape.tower_output : shape.output_bias]
    state[f"{names.output}.weight"] = output.roll(shape.factors)[None]
    state[f"{names.output}.bias"] = head[shape.output_bias :]
    return {name: x.clone(memory_format=torch.contiguous_format) for name, x in state.items()}


def to_onnx(model: NCF, path: str | os.PathLike[str]) -> None:
    """Write the eval-mode scorer: int64 `users` and `items` in, float32 `logits` out, all [batch].

    Args:
        model: Any `NCF`, such as a Recommender's `module_`.
        path: Where to write. Weights of over 1.5 GB go to a second file, with `.data` added.
    """
    if find_spec("onnxscript") is None:
        raise ImportError('ONNX export needs the "onnx" extra: pip install onnx onnxscript')
    scorer = _PlainScorer(model).eval()
    batch = {0: torch.export.Dim("batch")}
    program: Any = torch.onnx.export(
        scorer,
        tuple(torch.zeros(2, dtype=torch.int64, device="cpu") for _ in _SIDES),
        input_names=["users", "items"],
        output_names=["logits"],
        dynamic_shapes=(batch, batch),
        verbose=False,
    )
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with the paths of this machine's files
    is_large = sum(buffer.nbytes for buffer in scorer.buffers()) > ONNX_FILE_BYTES
    target = Path(path)
    with replacing_by_path(target) as sibling:
        draft = sibling.with_name("onnx") / target.name  # after which the second file is named
        draft.parent.mkdir()
        program.save(draft, external_data=is_large)
        if is_large:
            shutil.move(f"{draft}.data", f"{target}.data")
        draft.replace(sibling)


def _in_eval_mode(model: NCF) -> Model:
    if not isinstance(model, NCF):
        raise TypeError(
            f"model must be an NCF (a Recommender's module_), not {type(model).__name__}"
        )
    return as_model(model, precision="fp32")


class _PlainScorer(torch.nn.Module):
    """The reference formulas, which use standard operators alone."""

    def __init__(self, model: NCF) -> None:
        super().__init__()
        folded = _in_eval_mode(model)
        self.architecture = folded.architecture
        self.user, self.item, self.head = (
            torch.nn.Buffer(weights.detach().to("cpu", torch.float32))
            for weights in (model.user_embedding.weight, model.item_embedding.weight, folded.head)
        )

    def forward(self, users: Tensor, items: Tensor) -> Tensor:
        # ONNX would count a negative index from the end. One past the end is an error.
        p, q = (
            F.embedding(torch.where(ids < 0, len(table), ids), table)
            for ids, table in ((users, self.user), (items, self.item))
        )
        model = Model(self.architecture, Table(None, None), Table(None, None), self.head)
        return formulas.with_bias(model, formulas.logits(model, p, q[:, None], None)[0])[:, 0]
