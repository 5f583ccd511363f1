"""A sharded model behind the interface of a whole one. Every rank must make every request.

All ranks get the rows and the histories of the users in a request. Each scores its own items, and
all get the merged result.
"""

from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from ncf_fast_kernels.contract import Model, Seen, Table
from ncf_fast_kernels.reference.ranking import best_first, expand_lists

from ..data import Ids
from ..data.lists import Lists
from ..fitted.record import KINDS, Fitted, HoldsFitted, PairValues
from ..fitted.scorer import Query, Scorer
from ..fitted.storage import under
from ..fitted.terms import Terms
from ..nn import module_holding
from ..ops import sharding
from ..ops.sharding import own, sharded, span
from ..options import shape_options_of
from ..recommender import Recommender
from . import checkpoint
from .job import Job

WEIGHTS, SPARSE_TERM = ("user_embedding.", "item_embedding.", "head."), ("neighbours", "affinities")


class ShardedLists(Lists):
    """The offsets are whole, and the items sharded."""

    def _total(self, values: np.ndarray) -> np.ndarray:
        return sharding.total(self.items, torch.from_numpy(values)).numpy()

    def item_counts(self, num_items: int) -> np.ndarray:
        return self._total(np.bincount(own(self.items), minlength=num_items))

    def find(self, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        first, entries = span(self.items).start, own(self.items)
        found = Lists((self.offsets - first).clip(0, len(entries)), entries).find(users, items)
        return self._total((first + found + 1) * (found >= 0)) - 1


class ShardedQuery(Query):
    """Its model has whole rows for its users, and sharded items."""

    def _of_own_items(self) -> tuple[Query, Tensor, slice]:
        table = self.model.item.parts[0]
        trend = None if self.trend is None else self.trend[span(table)]
        model = self.model._replace(item=Table(*map(own, self.model.item)))
        return Query(model, self.backend, self.users, trend, None), table, span(table)

    def scores(self, owners: Tensor, items: Tensor) -> Tensor:
        query, table, rows = self._of_own_items()
        nearest = items.clamp(rows.start, rows.stop - 1)
        scores = query.scores(owners, nearest - rows.start).where(nearest == items, 0)
        scores = sharding.total(table, scores)
        return scores if self.sparse is None else scores + self.sparse.at(owners[:, None], items)

    def dense_top_k(
        self, k: int, seen: Seen | None, candidates: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        query, table, rows = self._of_own_items()
        if seen is not None:
            items = seen.indices[expand_lists(seen.starts, seen.ends)[1]] - rows.start
            ends = (seen.ends - seen.starts).cumsum(0)
            seen = Seen(ends - (seen.ends - seen.starts), ends, items)
        candidates = None if candidates is None else sharding.own_places(table, candidates)
        scores, items = query.dense_top_k(k, seen, candidates)
        scores, items = (sharding.joined(table, part.T).T for part in (scores, items + rows.start))
        return best_first(scores, items, k)


class ShardedScorer(Scorer):
    def query(self, users: np.ndarray) -> Query:
        query = super().query(users)
        if query.sparse is not None:  # whose rounding on a GPU must not part the ranks' ways
            dist.broadcast(query.sparse.values, 0)
        table = Table(*(None if part is None else part[query.users] for part in query.model.user))
        rows = torch.arange(len(users), device=query.users.device)
        return ShardedQuery(*query._replace(model=query.model._replace(user=table), users=rows))


class ShardedFitted(Fitted):
    """Its module has this rank's rows. Its pairs and its item-to-item term are `Sharded`."""

    def scorer(self, model: Model | None = None) -> Scorer:
        scorer = super().scorer(model)
        user, item = (
            Table(*(None if part is None else sharded(part) for part in table))
            for table in (scorer.model.user, scorer.model.item)
        )
        return ShardedScorer(*scorer._replace(model=scorer.model._replace(user=user, item=item)))


class ShardedModel(HoldsFitted):
    """The latest model in a sharded checkpoint, for any number of ranks."""

    def __init__(self, folder: Path, job: Job) -> None:
        with job.failing_together():
            saved = checkpoint.latest(folder)
            tensors = {x: saved.read(x) for x in saved.tensors if not x.startswith("training.")}

        def arrays(prefix: str) -> dict[str, np.ndarray]:
            return {name: x.numpy() for name, x in under(prefix, tensors).items()}

        users, items = (Ids.from_arrays(arrays(f"{kind}_ids"), copy=False) for kind in KINDS)
        job.share_of(len(items), "item")
        settings, seen = saved.description["settings"], arrays("seen")
        state = {name: x.to(job.device) for name, x in tensors.items() if name.startswith(WEIGHTS)}
        module = module_holding(state, copy_tables=False, **shape_options_of(settings)).eval()
        lists = ShardedLists(seen["offsets"], sharded(seen["items"]))
        self._fitted = fitted = ShardedFitted(module, users, items, lists, settings)
        fitted.values = PairValues(**{name: sharded(x) for name, x in arrays("values").items()})
        terms = {name: x.to(job.device) for name, x in under("terms", tensors).items()}
        terms |= {name: sharded(x) for name, x in terms.items() if name in SPARSE_TERM}
        fitted.terms = Terms(**saved.description.get("terms", {}) | terms)


def load_model(path: str, device: str | None, job: Job | None) -> HoldsFitted:
    """A model file, or under torchrun a sharded checkpoint."""
    if not Path(path).is_dir():
        return Recommender.load(path, device=device if job is None else job.device)
    if job is None:
        raise ValueError(f"{path} is a directory; a sharded model needs torchrun, or `consolidate`")
    return ShardedModel(Path(path), job)
