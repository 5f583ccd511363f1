"""What validation chooses once the GMF part is trained: the smoothing, the tower and the terms.

The catalog is ranked for a shortlist of each validation user's best items. A boost, a tower or a
term's weight then only has to order that shortlist.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from ncf_fast_kernels.compiling import working_time

from ..fitted.record import Fitted
from ..fitted.scorer import Scorer
from ..fitted.terms import MOST_ITEMS, NO_TERMS
from ..options import Options
from . import tower
from .defaults import tower_settings
from .examples import examples_of
from .loop import DIVERGED_LOSS, Position, Run
from .processes import OneProcess
from .progress import Display
from .schedule import usual_boost
from .settings import settings_of
from .smoothing import Smoother
from .terms import NEIGHBOURS, TermMaker, TermWeights, drifts
from .validation import SCORE, Scores, Shortlist, Validation, affordable_users

BOOSTS = (0.0, 0.05, 0.1, 0.15, 0.2, 0.25, 0.3, 0.4, 0.6, 0.8, 1.1)
RECENCIES = (0.0, 0.3, 1.0, 3.0)
ITEM_TO_ITEMS = (0.0, 0.5, 1.0, 2.0, 4.0, 8.0, 16.0)
JUDGED_SHARE = 0.4  # of the pairs, at most, whose neighbours are summed to choose that weight
TRENDS = (0.0, 0.5, 1.0, 2.0, 4.0)
HALF_LIVES = NO_TERMS.half_life, 0.01
USUAL_TREND = 1.5  # for the next period, if the items drift
# A boost this far from the shortlist's own would lift items that it lacks, and needs a new one.
FAR_BOOST = 0.25
MOST_SHORTLISTS = 3
FEWEST_IN_A_FIRST_LOOK = 500  # users
# A small validation set is noisy, so it overrules the usual choice only by a clear margin.
STANDARD_ERRORS = 1
# A few users' next weeks say little about the weeks after those.
SMALL_PERIOD_ERRORS, SMALL_PERIOD_USERS = 3, 500
UNSMOOTHED_ERRORS = 2  # the best of several boosts flatters rows that are seldom the better
TOWER_ERRORS = 2  # a tower also makes ranking several times slower
KEPT = "kept the tower, which raised the validation score"
DROPPED = "left the tower out, since it gave no clear rise in the validation score"

T = TypeVar("T")


class Candidate(NamedTuple):
    smoothing: float
    boost: float
    scores: Scores


class TowerTurn(NamedTuple):
    record: dict[str, Any]
    backend: str
    weights: list[Tensor] | None  # if it is kept


def _best_of(
    shortlist: Shortlist,
    scores_at: Callable[[T], Tensor],
    usual: T,
    others: Iterable[T],
    standard_errors: float,
) -> tuple[T, Scores]:
    """The usual choice, unless one of the others does better by this margin."""
    scores = {each: shortlist.judge(scores_at(each)) for each in dict.fromkeys((usual, *others))}
    best = max(scores, key=lambda each: scores[each].merit.mean())
    best = best if scores[best].beat(scores[usual], standard_errors) else usual
    return best, scores[best]


class Trials:
    """Works on a model that was trained on `validation.seen`, and leaves it as it is served.

    The weights in its settings are the usual choices, which stand unless others clearly do better.
    """

    def __init__(
        self,
        fitted: Fitted,
        validation: Validation,
        processes: OneProcess,
        display: Display,
        is_period: bool = False,
    ) -> None:
        self.fitted = fitted
        self.validation = validation
        self.is_period = is_period
        is_small = is_period and len(validation.users) < SMALL_PERIOD_USERS
        self.margin = SMALL_PERIOD_ERRORS if is_small else STANDARD_ERRORS
        self.processes = processes
        self.display = display
        self._shortlist: Shortlist | None = None

    def best_boost(self, validation: Validation, boosts: tuple[float, ...]) -> Candidate:
        """The boost that the tables hold, unless one of these does better."""
        self._shortlist = shortlist = validation.shortlist(self.fitted.scorer())
        settings = self.fitted.settings
        held = settings["popularity_boost"]
        counts = validation.seen.item_counts(len(self.fitted.item_ids))
        log_degrees = counts[shortlist.items].clamp(min=1).log()

        def scores_at(boost: float) -> Tensor:
            return shortlist.scores * (log_degrees * (boost - held)).exp()

        best = _best_of(shortlist, scores_at, held, boosts, self.margin)
        return Candidate(settings["smoothing"], *best)

    def _try(
        self, smoother: Smoother, smoothing: float, given_boost: float | None, step: int = 1
    ) -> Candidate:
        """Smooth the trained rows this much, and give them the best boost unless it is given.

        One validation user in `step` is ranked.
        """
        validation = self.validation.of_every(step)
        boost = given_boost
        if boost is None:
            boost = usual_boost(smoothing, self.fitted.settings, self.fitted.item_move.damping)
        smoother.apply(smoothing, boost)
        # A tower adds to the score what the boost does not multiply.
        boosts = BOOSTS if given_boost is None and not self.fitted.scorer().has_tower else ()
        for _ in range(MOST_SHORTLISTS):
            best = self.processes.once(lambda: self.best_boost(validation, boosts))
            smoother.boost(best.boost)
            if abs(best.boost - boost) < FAR_BOOST:
                break
            boost = best.boost
        return best

    def _best_of_both(self, smoother: Smoother, smoothing: float, boost: float | None) -> Candidate:
        """With this smoothing or with none.

        The smoothing usually wins. So where ranking is costly, a part of the users get a first look
        at the rows without it, and all of them do only if those rows lead.
        """
        affordable = affordable_users(self.validation.seen, len(self.fitted.item_ids))
        step = max(1, round(len(self.validation.users) / max(affordable, FEWEST_IN_A_FIRST_LOOK)))
        without = self._try(smoother, 0.0, boost, step)
        smoother.undo()
        best = self._try(smoother, smoothing, boost)
        margin = max(self.margin, UNSMOOTHED_ERRORS)
        if not without.scores.beat(best.scores.of_every(step), margin if step == 1 else 0):
            return best
        if step > 1:
            smoother.undo()
            without = self._try(smoother, 0.0, boost)
        best = without if without.scores.beat(best.scores, margin) else best
        smoother.undo()
        smoother.apply(best.smoothing, best.boost)
        self._shortlist = None  # which may be the loser's
        return best

    def choose_smoothing(self, smoother: Smoother, smoothing: float, options: Options) -> None:
        """Try this smoothing. Validation may overrule what `options` leave open."""
        started = working_time()
        self.display.stage("smoothing")
        choose = self._best_of_both if options.smoothing is None and smoothing else self._try
        best = choose(smoother, smoothing, options.popularity_boost)
        outcome = f"chose smoothing {best.smoothing:g} and popularity boost {best.boost:g}"
        self.display.trial(outcome, best.scores.means[SCORE], working_time() - started)

    def _tower_turn(self, weights: Tensor | None) -> TowerTurn:
        fitted, validation = self.fitted, self.validation
        without = fitted.scorer()
        shortlist = self._shortlist or validation.shortlist(without)
        settings = tower_settings(settings_of(fitted))
        examples = examples_of(validation.seen, len(fitted.item_ids), settings, weights)
        trainer = tower.TowerTrainer(fitted, examples, settings)
        record = Run(fitted, trainer, Position("tower", 1), self.display).train_epoch()
        if not record["loss"] <= DIVERGED_LOSS:  # which must not cost the fit its GMF part
            return TowerTurn(record | {"kept": False}, trainer.served_by, None)

        started = working_time()
        joined = Scorer(trainer.joined, fitted.module.backend)
        before, after = (shortlist.judge(shortlist.scored_by(each)) for each in (without, joined))
        if after.beat(before, TOWER_ERRORS):
            # The tower may also lift items that the shortlist was right to leave out.
            after = validation.judge(joined)
        record |= after.means
        record["validation_seconds"] = working_time() - started
        record["kept"] = is_kept = after.beat(before, TOWER_ERRORS)
        return TowerTurn(record, trainer.served_by, trainer.weights() if is_kept else None)

    def try_tower(self, weights: Tensor | None) -> dict[str, Any]:
        """Train the tower briefly, keep it if validation rises, and return the turn's record."""
        turn = self.processes.once(lambda: self._tower_turn(weights))
        if turn.weights is None:
            tower.discard_tower(self.fitted.module, settings_of(self.fitted))
        else:
            tower.adopt_tower(self.fitted, turn.weights)
            self._shortlist = None
        self.fitted.history.append(turn.record)
        self.display.finish(turn.record, turn.backend)
        self.display.say(KEPT if turn.record["kept"] else DROPPED)
        return turn.record

    def _trend(
        self, maker: TermMaker, lists: Shortlist, usual: TermWeights, weights: Iterable[float]
    ) -> tuple[TermWeights, Shortlist]:
        lifts = {h: maker.spread * maker.trend(h).lifts[lists.items] for h in HALF_LIVES}

        def scores_at(each: TermWeights) -> Tensor:
            return lists.scores + each.trend * lifts[each.half_life]

        others = (TermWeights(trend=w, half_life=h) for h in HALF_LIVES for w in weights)
        best, _ = _best_of(lists, scores_at, usual, others, self.margin)
        return best, lists._replace(scores=scores_at(best))

    def _time_weights(
        self, maker: TermMaker, given: Mapping[str, float | None]
    ) -> tuple[TermWeights, Shortlist]:
        """The recency and the trend, and a shortlist that holds the best items with and without."""
        validation, plain, usual = self.validation, maker.scorer, self.fitted.settings
        recency, trend = given["recency"], given["trend"]
        if trend is None:
            is_drifting = self.is_period and drifts(maker.pairs, maker.timeline)
            trend = usual["trend"] or USUAL_TREND * is_drifting
        weights = TermWeights(trend=trend, half_life=self.fitted.terms.half_life)
        both = plain._replace(terms=maker.terms(weights._replace(recency=float(recency != 0))))
        shortlists = self._shortlist or validation.shortlist(plain), validation.shortlist(both)
        without = validation.shortlist_of(torch.cat([each.items for each in shortlists], 1), plain)
        tried = TRENDS if given["trend"] is None else ()
        weights, lists = self._trend(maker, without, weights, tried)
        if recency is None:
            halfway = lists.scored_by(plain._replace(terms=maker.terms(TermWeights(1.0))))
            moves = 2 * (halfway - without.scores).nan_to_num(0)
            # Last items gain from some recency unless the order is noise, so they need no margin.
            margin, held = self.margin * self.is_period, usual["recency"]
            recency, _ = _best_of(
                lists, lambda w: lists.scores + w / (1 + w) * moves, held, RECENCIES, margin
            )
        return weights._replace(recency=recency, is_sequential=recency > 0), lists

    def _item_to_item(
        self, maker: TermMaker, weights: TermWeights, shortlist: Shortlist, given: float | None
    ) -> tuple[TermWeights, Scores]:
        """The term's own best items join the shortlist, since it may lift them into the lists."""
        unit, pairs = maker.terms(weights._replace(item_to_item=1.0)), self.validation.seen
        # Where long histories of a few users would cost more than the term, a part of them judge.
        read = pairs.counts[shortlist.users].clamp(max=MOST_ITEMS).sum() * (unit.decay == 1)
        step = 1 + int(read / (JUDGED_SHARE * len(pairs.items)))
        validation = self.validation.of_every(step)
        scorer = maker.scorer._replace(terms=unit._replace(recency=0.0))
        users, rows, values = validation.users.cpu().numpy(), [], []
        for block in scorer.blocks(len(users)):
            items, sparse = shortlist.items[::step][block], scorer.query(users[block]).sparse
            assert sparse is not None
            rows.append(torch.cat([items, sparse.largest(len(items), NEIGHBOURS)[0]], 1))
            owners = torch.arange(len(items), device=items.device)
            values.append(sparse.at(owners[:, None], rows[-1]))
        dense = scorer._replace(terms=unit._replace(neighbours=None))
        lists, lifts = validation.shortlist_of(torch.cat(rows), dense), torch.cat(values)
        others = ITEM_TO_ITEMS if given is None else ()
        usual = given or self.fitted.settings["item_to_item"]
        best, scores = _best_of(
            lists, lambda w: lists.scores + w * lifts, usual, others, self.margin
        )
        return weights._replace(item_to_item=best), scores

    def _term_weights(
        self, maker: TermMaker, given: Mapping[str, float | None]
    ) -> tuple[TermWeights, Scores]:
        weights = TermWeights()
        if given["recency"] == given["trend"] == 0:
            shortlist = self._shortlist or self.validation.shortlist(maker.scorer)
        else:
            weights, shortlist = self._time_weights(maker, given)
        if given["item_to_item"] == 0:
            scorer = maker.scorer._replace(terms=maker.terms(weights))
            return weights, shortlist.judge(shortlist.scored_by(scorer))
        kinds = [weights]
        if maker.timeline is not None and given["recency"] == 0:  # so nothing has tried the order
            kinds.append(weights._replace(is_sequential=True))
        tried = (self._item_to_item(maker, w, shortlist, given["item_to_item"]) for w in kinds)
        return max(tried, key=lambda result: result[1].merit.mean())

    def choose_terms(self, maker: TermMaker, given: Mapping[str, float | None]) -> TermWeights:
        """The weights that are not `given`."""
        started = working_time()
        self.display.stage("terms")
        weights, scores = self.processes.once(lambda: self._term_weights(maker, given))
        outcome = "chose recency {:g}, item-to-item {:g} and trend {:g}".format(*weights)
        self.display.trial(outcome, scores.means[SCORE], working_time() - started)
        return weights
