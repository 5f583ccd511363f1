"""Exact top-k over a catalog of any size, one chunk of items at a time.

What a user or an item adds to a score by itself, its `Halves`, comes from one matmul. A back end
then scores and ranks the pairs.
"""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from ncf_fast_kernels.architecture import COSINE_EPS, Architecture
from ncf_fast_kernels.contract import Halves, Model, Seen, Table
from ncf_fast_kernels.reference.ranking import best_first, expand_lists

from . import checks
from .backends import CheckedBackend

CHUNK_FLOATS = 1 << 22  # of item rows and halves at a time
BIAS_FACTORS = 8  # the first carries an item's bias, and the others keep rows aligned


def _halves(model: Model, table: Table, rows: Tensor | slice, *, of_users: bool) -> Halves:
    shape, head = model.architecture, model.head
    mlp, gmf = (None if part is None else part[rows].to(head.dtype) for part in table)
    if mlp is not None:
        first = shape.layers[0]
        user_weight, item_weight = first.weight_of(head).chunk(2, 1)
        mlp = F.linear(mlp, user_weight, first.bias_of(head)) if of_users else mlp @ item_weight.T
    if gmf is not None:
        if shape.cosine:
            gmf = F.normalize(gmf, eps=COSINE_EPS)
        if of_users and shape.has_output:
            gmf = gmf * head[shape.gmf_output : shape.output_bias]
        gmf = gmf.contiguous()
    return Halves(mlp, gmf)


def gmf_halves(model: Model, *, of_users: bool) -> Tensor:
    """Those of all users or all items, for a model without a tower. They may be the table."""
    halves = _halves(model, model.user if of_users else model.item, slice(None), of_users=of_users)
    assert halves.gmf is not None
    return halves.gmf


def without_unused_tower(model: Model) -> Model:
    """The GMF part alone if the tower's output weights are all zero. This waits for a GPU."""
    shape, head = model.architecture, model.head
    if not shape.hidden or not shape.factors or head[shape.tower_output : shape.gmf_output].any():
        return model
    return gmf_part(model)


def gmf_part(model: Model) -> Model:
    """The model less its tower, if it has one."""
    shape, head = model.architecture, model.head
    if not shape.hidden:
        return model
    return model._replace(
        architecture=Architecture(shape.factors, 0, (), cosine=shape.cosine),
        user=Table(None, model.user.gmf),
        item=Table(None, model.item.gmf),
        head=head[shape.gmf_output :].clone(),
    )


def _among(seen: Seen, candidates: Tensor) -> Seen:
    """The same lists, as positions in the sorted candidates."""
    items = seen.indices[expand_lists(seen.starts, seen.ends)[1]].long()
    positions = torch.searchsorted(candidates, items).clamp(max=len(candidates) - 1)
    positions = positions.masked_fill(candidates[positions] != items, -1)
    counts = seen.ends - seen.starts
    ends = counts.cumsum(0)
    return Seen(ends - counts, ends, positions.int())


def candidates_of(model: Model, allowed: Tensor | None, denied: Tensor | None) -> Tensor | None:
    """Sorted distinct item rows, or None for all of them."""
    if denied is None:
        return None if allowed is None else allowed.unique()
    keep = torch.full((model.item.rows,), allowed is None, device=denied.device)
    if allowed is not None:
        keep[allowed] = True
    keep[denied] = False
    return keep.nonzero()[:, 0]


def _with_bias(halves: Halves, bias: Tensor | float) -> Halves:
    assert halves.gmf is not None
    gmf = F.pad(halves.gmf, (0, BIAS_FACTORS))
    gmf[:, -BIAS_FACTORS] = bias
    return Halves(halves.mlp, gmf)


def _for_halves_with_bias(model: Model) -> Model:
    """Ranking reads no table, so one row of each will do."""
    shape, head = model.architecture, model.head
    wider = replace(shape, factors=shape.factors + BIAS_FACTORS)
    table = Table.from_packed(head.new_zeros(1, wider.width), wider)
    if shape.has_output:
        head = torch.cat([head[:-1], head.new_ones(BIAS_FACTORS), head[-1:]])
    return model._replace(architecture=wider, user=table, item=table, head=head)


def padded_to(k: int, scores: Tensor, best: Tensor) -> tuple[Tensor, Tensor]:
    """What `top_k` gave, with k columns."""
    padding = (0, k - scores.shape[1])
    return F.pad(scores, padding, value=-torch.inf), F.pad(best, padding, value=-1)


@torch.no_grad()
def top_k(
    model: Model,
    users: Tensor,
    k: int,
    backend: str,
    seen: Seen | None = None,
    candidates: Tensor | None = None,
    item_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Scores and item rows, [users, min(k, candidates)], padded with -inf and -1.

    `item_bias` is added to each item's scores, as one more factor of the GMF part.
    """
    checks.check_model(model)  # before torch reads the tables, which it too does on trust
    count = model.item.rows if candidates is None else len(candidates)
    if not count or not len(users):
        return model.head.new_empty(len(users), 0), users.new_empty(len(users), 0)
    if seen is not None and candidates is not None:
        seen = _among(seen, candidates)
    shape = model.architecture
    floats = CHUNK_FLOATS * CheckedBackend(backend).chunk_factor(model)
    chunk = max(1, floats // (shape.width + sum(shape.hidden[:1])))

    def rank(first: int) -> tuple[Tensor, Tensor]:
        span = slice(first, first + chunk)
        rows = span if candidates is None else candidates[span]
        items = _halves(model, model.item, rows, of_users=False)
        if item_bias is not None:
            items = _with_bias(items, item_bias[rows])
        masked = None if seen is None else seen._replace(first=first)
        values, positions = CheckedBackend(backend).top_k(
            ranked, user_halves, items, masked, min(k, items.rows)
        )
        if first:
            positions = torch.where(positions < 0, -1, positions + first)
        return values, positions

    with torch.autocast("cuda" if users.is_cuda else "cpu", enabled=False):
        ranked, user_halves = model, _halves(model, model.user, users, of_users=True)
        if item_bias is not None:
            ranked, user_halves = _for_halves_with_bias(model), _with_bias(user_halves, 1.0)
        scores, best = rank(0)
        for first in range(chunk, count, chunk):
            values, positions = rank(first)
            scores, best = best_first(
                torch.cat([scores, values], 1), torch.cat([best, positions], 1), k
            )
    if candidates is not None:
        best = candidates[best].masked_fill(best < 0, -1)
    return scores, best
