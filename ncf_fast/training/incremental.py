"""`partial_fit`: new interactions, users and items, at a cost that follows their number."""

from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..data import Interactions
from ..data.interactions import check_is_interactions, rows_of
from ..data.lists import Lists
from ..fitted.record import Fitted
from ..nn import INITIAL_STD, NCF, module_holding
from ..ops import allocation
from . import memory
from .examples import Examples, examples_of
from .loop import Position, Run
from .progress import Display
from .seeds import seed_for
from .settings import Settings
from .trainer import Trainer

EPOCHS = 10
ADAGRAD_SHARE = 0.25
LEAST_DECAYED_SHARE = 0.2  # new rows must still be able to move
FEWEST_REPLAYED = 64
FEWEST_STEPS = 16  # an epoch: a new row moves only about one learning rate a step


@dataclass(frozen=True)
class WithReplay(Examples):
    """An epoch is the new pairs, and a fresh sample of all pairs so that none is forgotten."""

    new: Tensor  # positions
    replayed: int

    @property
    def count(self) -> int:
        return len(self.new) + self.replayed

    def shuffled(self, seed: int, by_randperm: bool = False) -> Tensor:
        generator = torch.Generator().manual_seed(seed)
        old = torch.randint(super().count, (self.replayed,), generator=generator).to(self.new)
        positions = torch.cat([self.new, old if self.usable is None else self.usable[old]])
        return positions[torch.randperm(self.count, generator=generator).to(self.new)]


def _grown(fitted: Fitted, settings: Settings, num_users: int, num_items: int) -> NCF:
    state = fitted.module.state_dict()
    generator = torch.Generator().manual_seed(seed_for(settings.random_state, num_users, num_items))
    for name, rows in (("user_embedding.weight", num_users), ("item_embedding.weight", num_items)):
        old = state[name]
        state[name] = allocation.zeros((rows, old.shape[1]), old.dtype, old.device)
        state[name][: len(old)] = old
        state[name][len(old) :] = INITIAL_STD * torch.randn(
            rows - len(old), old.shape[1], generator=generator
        )
    options: dict[str, Any] = settings.shape_options | {"backend": settings.backend}
    return module_holding(state, device=torch.device(settings.device), **options).eval()


def continued(
    fitted: Fitted, settings: Settings, data: Interactions, epochs: int | None, shown: bool | None
) -> Fitted:
    """A copy that has learned `data` too."""
    check_is_interactions(data)
    user_ids = fitted.user_ids.extended(data.user_ids)
    item_ids = fitted.item_ids.extended(data.item_ids)
    users, items = rows_of(data, user_ids, item_ids)
    seen = fitted.seen.union(Lists.of(users, items, len(user_ids)))
    memory.check_fits(settings, len(user_ids), len(item_ids), len(seen.items))
    entries, weights = seen.find(users, items), None
    if data.weights is not None:  # old pairs' weights are not saved
        weights = np.full(len(seen.items), data.weights.mean(), np.float32)
        weights[entries] = data.weights
    # A new stream of negatives for each call.
    seed = seed_for(settings.random_state, len(fitted.history), len(seen.items))
    everything = examples_of(seen, len(item_ids), settings, weights)
    new = torch.from_numpy(entries[seen.counts[users] < len(item_ids)]).to(settings.device)
    examples = WithReplay(**vars(everything), new=new, replayed=max(len(new), FEWEST_REPLAYED))
    batch_size = min(settings.batch_size, examples.count // FEWEST_STEPS)

    module = _grown(fitted, settings, len(user_ids), len(item_ids))
    result = Fitted(module, user_ids, item_ids, seen, asdict(settings), list(fitted.history))
    # SGD's rate goes with its batch. Adagrad's accumulators start empty, so its steps start large.
    share = {"sgd": batch_size / settings.batch_size, "rowwise_adagrad": ADAGRAD_SHARE}.get(
        settings.optimizer, 1
    )
    # Going back to the top of a decayed schedule would shake the old rows loose.
    trained = sum(record["phase"] == "train" for record in fitted.history)
    share *= max(LEAST_DECAYED_SHARE, (1 - settings.learning_rate_decay) ** trained)
    now = replace(
        settings,
        batch_size=batch_size,
        random_state=seed,
        learning_rate=share * settings.learning_rate,
        head_learning_rate=share * settings.head_learning_rate,
    )
    trainer = Trainer(module, examples, now)
    with Display(shown) as display:
        Run(
            result, trainer, Position("partial", EPOCHS if epochs is None else epochs), display
        ).run()
    return result
