"""From a tile's scores to its loss, the slope of each score, and how much each row is read."""

from typing import NamedTuple

import numpy as np

from ..contract import Objective
from . import simd
from .elementary import exp, softplus_and_sigmoid
from .jit import helper, inlined
from .matrix import address_of, at, load_part
from .simd import LANES
from .workspace import Workspace

BPR, BCE, SOFTMAX, GIVEN, SCORES = range(5)
KINDS = {"bpr": BPR, "bce": BCE, "softmax": SOFTMAX, "given": GIVEN}


class Goal(NamedTuple):
    """An `Objective`, by address."""

    kind: int
    target: int = 0
    weight: int = 0
    l2: float = 0.0
    temperature: float = 1.0
    scale: float = 1.0


def goal_of(objective: Objective) -> Goal:
    kind, target, weight, *numbers = objective
    return Goal(KINDS[kind], address_of(target), address_of(weight), *map(float, numbers))


@helper
def load_weights(ws: Workspace, goal: Goal, first_term: int, terms: int) -> None:
    for term in range(0, terms, LANES):
        weight = simd.splat(goal.scale)
        if goal.weight:
            weight *= load_part(goal.weight + 4 * (first_term + term), terms - term)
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
def bpr(ws: Workspace, goal: Goal, first_user: int, users: int, columns: int) -> float:
    scores = simd.floats(ws.scores)
    slopes = simd.floats(ws.slopes)
    margins = simd.floats(ws.margins)
    weights, reads = simd.floats(ws.term_weights), simd.floats(ws.items.reads)
    negatives = columns - 1
    load_weights(ws, goal, first_user * negatives, users * negatives)
    for user in range(users):
        for term in range(user * negatives, (user + 1) * negatives):
            margins[term] = scores[term + user + 1] - scores[user * columns]
    loss = softplus_terms(ws, users * negatives)
    for user in range(users):
        slope = weight = np.float32(0)
        for term in range(user * negatives, (user + 1) * negatives):
            slopes[term + user + 1], reads[term + user + 1] = margins[term], weights[term]
            slope, weight = slope - margins[term], weight + weights[term]
        slopes[user * columns] = slope
        reads[user * columns] = simd.floats(ws.users.reads)[user] = weight
    return loss


@helper
def pointwise(ws: Workspace, goal: Goal, first_user: int, users: int, columns: int) -> float:
    """BCE, or a given gradient."""
    scores = simd.floats(ws.scores)
    slopes = simd.floats(ws.slopes)
    margins = simd.floats(ws.margins)
    weights, reads = simd.floats(ws.term_weights), simd.floats(ws.items.reads)
    targets = simd.floats(goal.target + 4 * first_user * columns)
    load_weights(ws, goal, first_user * columns, users * columns)
    loss = 0.0
    if goal.kind == BCE:
        for pair in range(users * columns):
            margins[pair] = scores[pair]
        loss += softplus_terms(ws, users * columns)
    for user in range(users):
        weight = np.float32(0)
        for pair in range(user * columns, (user + 1) * columns):
            linear = weights[pair] * (-targets[pair] if goal.kind == BCE else targets[pair])
            loss += linear * scores[pair]
            slopes[pair] = linear + margins[pair] if goal.kind == BCE else linear
            reads[pair] = weights[pair]
            weight += weights[pair]
        simd.floats(ws.users.reads)[user] = weight
    return loss


@inlined
def largest(address: int, count: int, peak: float) -> float:
    """Of `peak` and `count` floats."""
    for start in range(0, count, LANES):
        lanes = simd.lanes_above(simd.load_all(address + 4 * start), peak)
        if lanes:
            for index in range(start, min(start + LANES, count)):
                peak = max(peak, simd.floats(address)[index])
    return peak


@helper
def exponentiate(out: int, scores: int, count: int, peak: float, sharpness: float) -> float:
    """out = exp((scores - peak) * sharpness), and its sum. Writes whole vectors."""
    mass = simd.splat(0)
    for start in range(0, count, LANES):
        value = exp((load_part(scores + 4 * start, count - start) - peak) * sharpness)
        simd.store_all(out + 4 * start, value)
        mass += value if start + LANES <= count else simd.load_first(out + 4 * start, count - start)
    return simd.total(mass)


@inlined
def rescale(address: int, count: int, factor: float) -> None:
    for vector in range(address, address + 4 * count, 4 * LANES):
        simd.store_all(vector, simd.load_all(vector) * factor)


@inlined
def shift(address: int, count: int, amount: float) -> None:
    for vector in range(address, address + 4 * count, 4 * LANES):
        simd.store_all(vector, simd.load_all(vector) + amount)


@helper
def softmax(
    ws: Workspace, goal: Goal, first_user: int, users: int, columns: int, shared: int
) -> float:
    load_weights(ws, goal, first_user, users)
    sharpness, loss = 1 / goal.temperature, 0.0
    for user in range(users):
        scores, slopes = ws.scores + 4 * user * columns, ws.slopes + 4 * user * columns
        others, positive = at(ws.shared_scores, user, 0), simd.floats(scores)[0]
        peak = largest(others, shared, largest(scores, columns, positive))
        mass = exponentiate(slopes, scores, columns, peak, sharpness)
        mass += exponentiate(others, others, shared, peak, sharpness)
        weight = simd.floats(ws.users.reads)[user] = simd.floats(ws.term_weights)[user]
        loss += weight * (np.log(mass) + (peak - positive) * sharpness)
        rescale(slopes, columns, weight * sharpness / mass)
        rescale(others, shared, weight * sharpness / mass)
        simd.floats(slopes)[0] -= weight * sharpness
        for pair in range(user * columns, (user + 1) * columns):
            simd.floats(ws.items.reads)[pair] = weight
    return loss
