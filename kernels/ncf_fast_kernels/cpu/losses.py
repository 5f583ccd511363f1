"""From a tile's scores to its loss, to d loss / d score, and to each row's weight under l2.

With w a term's weight times the objective's scale, and t the temperature:

    bpr      term = softplus(s_neg - s_pos)    d s_neg = w sigmoid(s_neg - s_pos) = -d s_pos
    bce      term = softplus(s) - y s          d s     = w (sigmoid(s) - y)
    given    term = y s                        d s     = w y
    softmax  term = log_sum_exp(s / t) - s_0 / t
                                               d s_j   = w (softmax(s / t)_j - [j = 0]) / t

A row's l2 weight is the sum of w over the terms that read the row.
"""

from typing import NamedTuple

import numpy as np

from . import simd
from .elementary import exp, softplus_and_sigmoid
from .jit import helper, inlined
from .matrix import at, clear, load_part, whole_vectors
from .simd import LANES
from .workspace import Workspace

SCORES, BPR, BCE, SOFTMAX, GIVEN = range(5)  # SCORES is no loss: the pass stops at the logits
KINDS = {"bpr": BPR, "bce": BCE, "softmax": SOFTMAX, "given": GIVEN}


class RawObjective(NamedTuple):
    """An `Objective` by address, with the traits of its loss."""

    kind: int
    terms_per_user: int = 0
    is_ranking: bool = False
    target: int = 0
    weight: int = 0
    l2: float = 0.0
    temperature: float = 1.0
    scale: float = 1.0
    log_probability: int = 0
    masks_columns: bool = False


@helper
def correct(scores: int, items: int, count: int, objective: RawObjective) -> None:
    """Lower the scores of these items, so that each logit falls by its item's log-probability."""
    log_probability = simd.floats(objective.log_probability)
    for place in range(count if objective.log_probability else 0):
        item = simd.int64s(items)[place]
        simd.floats(scores)[place] -= objective.temperature * log_probability[item]


@helper
def chain_shared(ws: Workspace, shared: int, count: int) -> None:
    """Link the negatives whose ids are equal modulo `count`. A link is 1 + a place, or 0."""
    links = simd.int32s(ws.links)
    clear(ws.links, count)
    for place in range(count):
        cell = simd.int64s(shared)[place] % count
        links[count + place], links[cell] = links[cell], place + 1


@helper
def mask(ws: Workspace, user: int, items: int, columns: int, shared: int, count: int) -> None:
    """Give a score of -inf to any of a user's negatives that is their positive."""
    ids, links = simd.int64s(items + 8 * user * columns), simd.int32s(ws.links)
    for column in range(1, columns):
        if ids[column] == ids[0]:
            simd.floats(ws.scores)[user * columns + column] = -np.inf
    link = links[ids[0] % count] if count else 0
    while link:
        if simd.int64s(shared)[link - 1] == ids[0]:
            simd.floats(at(ws.shared_scores, user, 0))[link - 1] = -np.inf
        link = links[count + link - 1]


@helper
def load_weights(ws: Workspace, objective: RawObjective, first_term: int, terms: int) -> None:
    for term in range(0, terms, LANES):
        weight = simd.splat(objective.scale)
        if objective.weight:
            weight *= load_part(objective.weight + 4 * (first_term + term), terms - term)
        simd.store_all(ws.term_weights + 4 * term, weight)


@helper
def softplus_terms(ws: Workspace, terms: int) -> float:
    """The weighted sum of softplus(margin). Each margin becomes the sum's derivative by it."""
    loss = simd.splat(0)
    for term in range(0, terms, LANES):
        weight = load_part(ws.term_weights + 4 * term, terms - term)
        softplus, sigmoid = softplus_and_sigmoid(load_part(ws.margins + 4 * term, terms - term))
        loss += weight * softplus
        simd.store_all(ws.margins + 4 * term, weight * sigmoid)
    return simd.total(loss)


@helper
def bpr(ws: Workspace, users: int, columns: int) -> float:
    scores = simd.floats(ws.scores)
    d_scores = simd.floats(ws.d_scores)
    margins = simd.floats(ws.margins)
    weights = simd.floats(ws.term_weights)
    item_l2_weights = simd.floats(ws.items.l2_weights)
    negatives = columns - 1
    for user in range(users):
        for term in range(user * negatives, (user + 1) * negatives):
            negative = term + user + 1  # each user's positive takes a place before its negatives
            margins[term] = scores[negative] - scores[user * columns]
    loss = softplus_terms(ws, users * negatives)
    for user in range(users):
        d_positive = np.float32(0)
        total_weight = np.float32(0)
        for term in range(user * negatives, (user + 1) * negatives):
            negative = term + user + 1
            d_margin, weight = margins[term], weights[term]
            d_scores[negative] = d_margin
            item_l2_weights[negative] = weight
            d_positive -= d_margin
            total_weight += weight
        d_scores[user * columns] = d_positive
        item_l2_weights[user * columns] = total_weight
        simd.floats(ws.users.l2_weights)[user] = total_weight
    return loss


@helper
def pointwise(
    ws: Workspace, objective: RawObjective, first_user: int, users: int, columns: int
) -> float:
    """A term that is linear in the score, to which BCE adds softplus(score)."""
    scores = simd.floats(ws.scores)
    d_scores = simd.floats(ws.d_scores)
    margins = simd.floats(ws.margins)
    weights = simd.floats(ws.term_weights)
    item_l2_weights = simd.floats(ws.items.l2_weights)
    targets = simd.floats(objective.target + 4 * first_user * columns)
    is_bce = objective.kind == BCE
    loss = 0.0
    if is_bce:
        for pair in range(users * columns):
            margins[pair] = scores[pair]
        loss += softplus_terms(ws, users * columns)
    for user in range(users):
        total_weight = np.float32(0)
        for pair in range(user * columns, (user + 1) * columns):
            linear = weights[pair] * (-targets[pair] if is_bce else targets[pair])
            loss += linear * scores[pair]
            d_scores[pair] = linear + margins[pair] if is_bce else linear
            item_l2_weights[pair] = weights[pair]
            total_weight += weights[pair]
        simd.floats(ws.users.l2_weights)[user] = total_weight
    return loss


@inlined
def largest(address: int, count: int, so_far: float) -> float:
    """The largest of `so_far` and `count` floats."""
    whole = whole_vectors(count)
    if whole:
        best = simd.splat(so_far)
        for start in range(0, whole, LANES):
            values = simd.load_all(address + 4 * start)
            best = simd.if_less(best, values, values, best)
        so_far = simd.greatest(best)
    for index in range(whole, count):
        so_far = max(so_far, simd.floats(address)[index])
    return so_far


@helper
def exponentiate(out: int, scores: int, count: int, max_score: float, factor: float) -> float:
    """Write exp((scores - max_score) * factor) in whole vectors, and return its sum."""
    sum_exp = simd.splat(0)
    for start in range(0, count, LANES):
        rest = count - start
        value = exp((load_part(scores + 4 * start, rest) - max_score) * factor)
        simd.store_all(out + 4 * start, value)
        sum_exp += value if rest >= LANES else simd.load_first(out + 4 * start, rest)
    return simd.total(sum_exp)


@inlined
def rescale(address: int, count: int, factor: float) -> None:
    for vector in range(address, address + 4 * count, 4 * LANES):
        simd.store_all(vector, simd.load_all(vector) * factor)


@inlined
def shift(address: int, count: int, amount: float) -> None:
    for vector in range(address, address + 4 * count, 4 * LANES):
        simd.store_all(vector, simd.load_all(vector) + amount)


@helper
def softmax(ws: Workspace, temperature: float, users: int, columns: int, shared: int) -> float:
    """The scores of the `shared` negatives become their gradients, and `margins` the terms."""
    inverse_temperature = 1 / temperature
    loss = 0.0
    for user in range(users):
        scores = ws.scores + 4 * user * columns
        d_scores = ws.d_scores + 4 * user * columns
        shared_scores = at(ws.shared_scores, user, 0)
        positive = simd.floats(scores)[0]
        weight = simd.floats(ws.term_weights)[user]

        max_score = largest(shared_scores, shared, largest(scores, columns, positive))
        # The negatives' sum is kept apart, or a small one would be lost beside the positive's 1.
        others = exponentiate(d_scores, scores, columns, max_score, inverse_temperature)
        others -= simd.floats(d_scores)[0]
        others += exponentiate(shared_scores, shared_scores, shared, max_score, inverse_temperature)
        sum_exp = np.float64(simd.floats(d_scores)[0]) + others
        term = weight * (np.log(sum_exp) + (max_score - positive) * inverse_temperature)
        simd.floats(ws.margins)[user] = term
        loss += term

        rescale(d_scores, columns, weight * inverse_temperature / sum_exp)
        rescale(shared_scores, shared, weight * inverse_temperature / sum_exp)
        simd.floats(d_scores)[0] = -others * weight * inverse_temperature / sum_exp
        simd.floats(ws.users.l2_weights)[user] = weight
        for pair in range(user * columns, (user + 1) * columns):
            simd.floats(ws.items.l2_weights)[pair] = weight
    return loss


@helper
def tile_loss(
    ws: Workspace, objective: RawObjective, first_user: int, users: int, columns: int, shared: int
) -> float:
    """The loss of a tile, without l2. It fills `ws.d_scores` and both sides' `l2_weights`."""
    terms = objective.terms_per_user
    load_weights(ws, objective, first_user * terms, users * terms)
    if objective.kind == BPR:
        return bpr(ws, users, columns)
    if objective.kind == SOFTMAX:
        return softmax(ws, objective.temperature, users, columns, shared)
    if objective.kind == BCE or objective.kind == GIVEN:
        return pointwise(ws, objective, first_user, users, columns)
    raise ValueError("the CPU kernels have no formula for this loss")
