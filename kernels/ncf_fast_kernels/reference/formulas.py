"""The models and losses of He et al. 2017, as formulas on gathered rows."""

from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from ..architecture import BATCH_NORM_EPS, COSINE_EPS
from ..contract import Batch, Gradients, Model, Objective, Precision, Result, Table, check_batch
from ..counter import keeps
from ..traits import loss_traits


def gather(table: Table, ids: Tensor, dtype: torch.dtype) -> Tensor:
    """Packed rows, [*ids.shape, width]."""
    return torch.cat([F.embedding(ids, part) for part in table.parts], -1).to(dtype)


def linear(inputs: Tensor, weight: Tensor, precision: Precision) -> Tensor:
    if precision == "bf16" and inputs.dtype == torch.float32:
        inputs, weight = inputs.bfloat16().float(), weight.bfloat16().float()
    return inputs @ weight.T


def tower(model: Model, inputs: Tensor, seed: Tensor | None) -> tuple[Tensor, list[Tensor]]:
    """The last activations of [pairs, 2 * mlp_dim] inputs, and each layer's batch statistics."""
    architecture, head = model.architecture, model.head
    x, statistics = inputs, []
    for layer in architecture.layers:
        x = F.relu(linear(x, layer.weight_of(head), model.precision) + layer.bias_of(head))
        if architecture.batch_norm:
            variance, mean = torch.var_mean(x, dim=0, correction=0)
            scale, shift = layer.norm_of(head)
            x = (x - mean) * torch.rsqrt(variance + BATCH_NORM_EPS) * scale + shift
            statistics.append(torch.stack([mean, variance]))
        if architecture.dropout:
            assert seed is not None
            pairs = torch.arange(len(x), device=x.device)
            units = layer.first_unit + torch.arange(layer.outputs, device=x.device)
            x = x * keeps(seed, pairs, units, architecture.dropout) / (1 - architecture.dropout)
    return x, statistics


def gmf_part(model: Model, rows: Tensor, *, weighted: bool) -> Tensor:
    """p or q of the GMF product. The output weights h go with one of the two."""
    architecture = model.architecture
    part = rows[..., architecture.mlp_dim :]
    if architecture.cosine:
        part = F.normalize(part, dim=-1, eps=COSINE_EPS)
    if weighted and architecture.has_output:
        part = part * model.head[architecture.gmf_output : architecture.output_bias]
    return part


def logits(model: Model, p: Tensor, q: Tensor, seed: Tensor | None) -> tuple[Tensor, list[Tensor]]:
    """h . [tower([p; q]); p * q], less the bias, of users [B, width] and items [B, C, width]."""
    architecture = model.architecture
    gmf = gmf_part(model, p, weighted=True)[:, None] * gmf_part(model, q, weighted=False)
    if not architecture.hidden:
        return gmf.sum(-1), []
    split = architecture.mlp_dim
    inputs = torch.cat([p[:, None, :split].expand(-1, q.shape[1], -1), q[..., :split]], -1)
    x, statistics = tower(model, inputs.flatten(0, 1), seed)
    h = model.head[architecture.tower_output : architecture.gmf_output]
    return gmf.sum(-1) + (x @ h).view(q.shape[:2]), statistics


def with_bias(model: Model, scores: Tensor) -> Tensor:
    return scores + model.head[-1] if model.architecture.has_output else scores


def corrected(objective: Objective, scores: Tensor, batch: Batch) -> Tensor:
    """The scores of `items` and then of `shared`, with softmax's correction and its mask."""
    items = batch.items
    if batch.shared is not None:
        items = torch.cat([items, batch.shared.expand(len(items), -1)], 1)
    if objective.log_probability is not None:
        scores = scores - objective.temperature * objective.log_probability[items]
    if batch.shared is not None or objective.masks_columns:
        is_positive = F.pad(items[:, 1:] == items[:, :1], (1, 0))
        scores = scores.masked_fill(is_positive, -torch.inf)
    return scores


def terms(objective: Objective, scores: Tensor, p_square: Tensor, q_square: Tensor) -> Tensor:
    """The weighted terms, from scores [B, C] and squared row norms [B, 1] and [B, C]."""
    if objective.kind == "bpr":
        term = -F.logsigmoid(scores[:, :1] - scores[:, 1:])
        q_square = q_square[:, :1] + q_square[:, 1:]
    elif objective.kind == "softmax":
        term = -F.log_softmax(scores / objective.temperature, 1)[:, :1]
        q_square = q_square.sum(1, keepdim=True)
    elif objective.kind == "bce":
        term = -F.logsigmoid(-scores) - cast(Tensor, objective.target) * scores
    elif objective.kind == "given":
        term = cast(Tensor, objective.target) * scores
    else:
        raise ValueError(f"unknown loss {objective.kind!r}")
    if objective.l2:
        term = term + objective.l2 * (p_square + q_square)
    return term if objective.weight is None else term * objective.weight


def score(model: Model, batch: Batch) -> Result:
    check_batch(model, batch)
    p = gather(model.user, batch.users, model.head.dtype)
    q = gather(model.item, batch.items, model.head.dtype)
    with torch.autocast("cuda" if p.is_cuda else "cpu", enabled=False):
        scores, statistics = logits(model, p, q, batch.seed)
    return Result(with_bias(model, scores), torch.cat(statistics, 1) if statistics else None)


def total_loss(
    model: Model, batch: Batch, objective: Objective, p: Tensor, rows: Tensor
) -> tuple[Tensor, list[Tensor]]:
    """From the rows of the batch's users and of its `item_ids`."""
    q = rows[: batch.items.numel()].unflatten(0, batch.items.shape)
    shared = rows[batch.items.numel() :]
    scores, statistics = logits(model, p, q, batch.seed)
    q_square = q.square().sum(-1)
    if batch.shared is not None:
        parts = gmf_part(model, p, weighted=True), gmf_part(model, shared, weighted=False)
        scores = torch.cat([scores, linear(*parts, model.precision)], 1)
        q_square = q_square + shared.square().sum()
    scores = corrected(objective, scores, batch)
    if not loss_traits(objective.kind).is_ranking:  # a ranking loss cancels the bias
        scores = with_bias(model, scores)
    each = terms(objective, scores, p.square().sum(1, keepdim=True), q_square)
    return objective.scale * (each.sum() if objective.is_summed else each[:, 0]), statistics


def loss(model: Model, batch: Batch, objective: Objective, gradients: bool) -> Result:
    check_batch(model, batch)
    p = gather(model.user, batch.users, model.head.dtype)
    rows = gather(model.item, batch.item_ids, model.head.dtype)
    # A graph of its own. Leaving inference mode switches autograd back on even inside a custom op,
    # and these hooks displace the caller's, such as activation checkpointing's.
    with (
        torch.inference_mode(False),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach),
        torch.autocast("cuda" if p.is_cuda else "cpu", enabled=False),
    ):
        leaves = [x.detach().clone().requires_grad_(gradients) for x in (p, rows, model.head)]
        value, statistics = total_loss(
            model._replace(head=leaves[2]), batch, objective, leaves[0], leaves[1]
        )
        grads = torch.autograd.grad(value, leaves, materialize_grads=True) if gradients else ()
    return Result(
        value.detach(),
        torch.cat(statistics, 1).detach() if statistics else None,
        Gradients(*(grad.detach().contiguous() for grad in grads)) if gradients else None,
    )
