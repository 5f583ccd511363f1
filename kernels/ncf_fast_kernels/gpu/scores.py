"""The phase that has one number for each pair, and a thread for each user: scores and the loss.

A score is `tower_logit + bias + gmf`, where `gmf = product * user_factor * item_factor` and a
factor is 1 / norm under cosine. Since d (1 / |q|) = -q / |q|^3,

    d_product = d_score * user_factor * item_factor
    a row's decay = 2 * l2 * (the weight of the terms that read it) - d_score * gmf * its factor^2

where the last part is there only under cosine, and is summed over a user's pairs.
"""

from typing import NamedTuple

import triton.language as tl

from .blocks import Rows, load_each, look_up, nan_where, store_each
from .formulas import Tally, columns_ahead, inverse_norm, look_ahead, term_of
from .launch import inline, sweep
from .records import Sizes, items_at, pairs_at


class Scored(NamedTuple):
    """One column of a tile of users, each [users]."""

    pairs: Rows
    items: Rows  # valid only where the user is too
    score: tl.tensor
    gmf: tl.tensor
    item_factor: tl.tensor


@inline
def score_column(
    inputs: tl.tuple,
    sizes: Sizes,
    scratch: tl.tuple,
    places: Rows,
    users: Rows,
    column: tl.tensor,
    user_factor: tl.tensor,
    PLAN: tl.constexpr,
) -> Scored:
    pairs = pairs_at(places, column, sizes)
    known = Rows(pairs.numbers, users.valid)
    items = look_up(inputs.batch.items, known, sizes.num_items, inputs.fault)
    item_factor = inverse_norm(scratch.item.gmf_squares, pairs, PLAN)
    gmf = tl.full(item_factor.shape, 0.0, tl.float32)
    if scratch.products is not None:
        gmf = load_each(scratch.products, pairs) * user_factor * item_factor
    score = gmf
    if scratch.tower_logits is not None:
        score += load_each(scratch.tower_logits, pairs)
    if PLAN.has_output:
        score += tl.load(inputs.head + PLAN.output_bias)
    return Scored(pairs, items, score, gmf, item_factor)


@inline
def masked(scored: Scored, positives: Rows, column: tl.tensor, objective: tl.tuple) -> tl.tensor:
    score = scored.score
    if objective.masked_score is not None:
        is_repeat = (scored.items.numbers == positives.numbers) & (column != 0)
        score = tl.where(is_repeat, objective.masked_score, score)
    return score


@inline
def store_scores(
    scores: tl.tensor,
    inputs: tl.tuple,
    sizes: Sizes,
    scratch: tl.tuple,
    places: Rows,
    PLAN: tl.constexpr,
) -> None:
    users = look_up(inputs.batch.users, places, sizes.num_users, inputs.fault)
    user_factor = inverse_norm(scratch.user.gmf_squares, places, PLAN)
    for column in sweep(0, sizes.columns):
        scored = score_column(inputs, sizes, scratch, places, users, column, user_factor, PLAN)
        store_each(scores, scored.pairs, nan_where(~scored.items.valid, scored.score))


@inline
def settle_row(
    scalars: tl.tuple,
    places: Rows,
    weight: tl.tensor,  # of the terms that read the row
    d_gmf_times_gmf: tl.tensor,
    factor: tl.tensor,
    objective: tl.tuple,
    PLAN: tl.constexpr,
) -> tl.tensor:
    """Store the row's decays, and give its l2 penalty."""
    decay = tl.full(weight.shape, 0.0, tl.float32)
    penalty = decay
    if objective.l2 is not None:
        decay = 2 * objective.l2 * weight
        if scalars.gmf_squares is not None:
            penalty += objective.l2 * weight * load_each(scalars.gmf_squares, places)
        if scalars.mlp_squares is not None:
            penalty += objective.l2 * weight * load_each(scalars.mlp_squares, places)
    if scalars.mlp_decay is not None:
        store_each(scalars.mlp_decay, places, decay)
    if PLAN.cosine:
        decay -= d_gmf_times_gmf * factor * factor
    if scalars.gmf_decay is not None:
        store_each(scalars.gmf_decay, places, decay)
    return penalty


@inline
def settle_pair(
    scratch: tl.tuple,
    scored: Scored,
    d_score: tl.tensor,
    item_weight: tl.tensor,
    user_factor: tl.tensor,
    objective: tl.tuple,
    PLAN: tl.constexpr,
) -> tl.tensor:
    """Store what the backward needs of a pair. Give its item's penalty, or NaN for a bad index."""
    if scratch.d_scores is not None:
        store_each(scratch.d_scores, scored.pairs, d_score)
        if PLAN.cosine:
            store_each(scratch.d_products, scored.pairs, d_score * user_factor * scored.item_factor)
    penalty = settle_row(
        scratch.item,
        scored.pairs,
        item_weight,
        d_score * scored.gmf,
        scored.item_factor,
        objective,
        PLAN,
    )
    return nan_where(scored.pairs.valid & ~scored.items.valid, penalty)


@inline
def take_loss(
    inputs: tl.tuple,
    sizes: Sizes,
    scratch: tl.tuple,
    objective: tl.tuple,
    places: Rows,
    PLAN: tl.constexpr,
    KIND: tl.constexpr,
) -> Tally:
    """Give each user's sums, and fill in the derivatives in `scratch`."""
    users = look_up(inputs.batch.users, places, sizes.num_users, inputs.fault)
    user_factor = inverse_norm(scratch.user.gmf_squares, places, PLAN)
    nothing = tl.full(user_factor.shape, 0.0, tl.float32)
    baseline, positives = nothing, items_at(inputs, sizes, pairs_at(places, 0, sizes))
    for ahead in sweep(0, columns_ahead(sizes.columns, KIND)):
        early = score_column(inputs, sizes, scratch, places, users, ahead, user_factor, PLAN)
        score = masked(early, positives, ahead, objective)
        baseline = look_ahead(baseline, score, early.items, ahead, objective, KIND)

    tally, d_gmf_times_gmf = Tally(nothing, nothing, nothing), nothing
    for step in sweep(0, sizes.columns):
        column = sizes.columns - 1 - step
        scored = score_column(inputs, sizes, scratch, places, users, column, user_factor, PLAN)
        term = term_of(
            tally,
            masked(scored, positives, column, objective),
            baseline,
            places,
            scored.items,
            column,
            sizes.columns,
            objective,
            KIND,
        )
        penalty = settle_pair(
            scratch, scored, term.d_score, term.item_weight, user_factor, objective, PLAN
        )
        d_gmf_times_gmf += term.d_score * scored.gmf
        tally = Tally(
            tally.loss + term.loss + penalty,
            tally.d_score + term.d_score,
            tally.weight + term.weight,
        )
    penalty = settle_row(
        scratch.user, places, tally.weight, d_gmf_times_gmf, user_factor, objective, PLAN
    )
    return Tally(tally.loss + penalty, tally.d_score, tally.weight)
