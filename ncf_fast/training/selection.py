"""The choices that validation makes once the GMF part is trained: the smoothing, and the tower.

The catalog is ranked for a shortlist of each validation user's best items. A boost or a tower then
only has to order that shortlist.
"""

from typing import Any, NamedTuple

from torch import Tensor

from ncf_fast_kernels.compiling import working_time

from ..fitted.record import Fitted
from ..fitted.scorer import Scorer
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
from .validation import SCORE, Scores, Shortlist, Validation, affordable_users

BOOSTS = (0.0, 0.05, 0.1, 0.15, 0.2, 0.25, 0.3, 0.4, 0.6, 0.8, 1.1)
# A boost this far from the shortlist's own would lift items that it lacks, and needs a new one.
FAR_BOOST = 0.25
MOST_SHORTLISTS = 3
FEWEST_IN_A_FIRST_LOOK = 500  # users
# A small validation set is noisy, so it overrules the usual choice only by a clear margin.
STANDARD_ERRORS = 1
TOWER_ERRORS = 2  # a tower also makes ranking several times slower
KEPT = "kept the tower, which raised the validation score"
DROPPED = "left the tower out, since it gave no clear rise in the validation score"


class Candidate(NamedTuple):
    smoothing: float
    boost: float
    scores: Scores


class TowerTurn(NamedTuple):
    record: dict[str, Any]
    backend: str
    weights: list[Tensor] | None  # if it is kept


class Trials:
    """Works on a model that was trained on `validation.seen`, and leaves it as it is served."""

    def __init__(
        self, fitted: Fitted, validation: Validation, processes: OneProcess, display: Display
    ) -> None:
        self.fitted = fitted
        self.validation = validation
        self.processes = processes
        self.display = display
        self._shortlist: Shortlist | None = None

    def _best_boost(self, validation: Validation, boosts: tuple[float, ...]) -> Candidate:
        """The boost that the tables hold, unless one of these does better."""
        self._shortlist = shortlist = validation.shortlist(self.fitted.scorer())
        settings = self.fitted.settings
        held = settings["popularity_boost"]
        counts = validation.seen.item_counts(len(self.fitted.item_ids))
        log_degrees = counts[shortlist.items].clamp(min=1).log()
        scores = {
            boost: shortlist.judge(shortlist.scores * (log_degrees * (boost - held)).exp())
            for boost in dict.fromkeys((held, *boosts))
        }
        best = max(scores, key=lambda boost: scores[boost].merit.mean())
        best = best if scores[best].beat(scores[held], STANDARD_ERRORS) else held
        return Candidate(settings["smoothing"], best, scores[best])

    def _try(
        self, smoother: Smoother, smoothing: float, given_boost: float | None, step: int = 1
    ) -> Candidate:
        """Smooth the trained rows this much, and give them the best boost unless it is given.

        One validation user in `step` is ranked.
        """
        validation = self.validation.of_every(step)
        boost = given_boost
        if boost is None:
            boost = usual_boost(smoothing, self.fitted.settings)
        smoother.apply(smoothing, boost)
        # A tower adds to the score what the boost does not multiply.
        boosts = BOOSTS if given_boost is None and not self.fitted.scorer().has_tower else ()
        for _ in range(MOST_SHORTLISTS):
            best = self.processes.once(lambda: self._best_boost(validation, boosts))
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
        margin = STANDARD_ERRORS if step == 1 else 0
        if not without.scores.beat(best.scores.of_every(step), margin):
            return best
        if step > 1:
            smoother.undo()
            without = self._try(smoother, 0.0, boost)
        best = without if without.scores.beat(best.scores, STANDARD_ERRORS) else best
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
        self.fitted.history.append(turn.record)
        self.display.finish(turn.record, turn.backend)
        self.display.say(KEPT if turn.record["kept"] else DROPPED)
        return turn.record
