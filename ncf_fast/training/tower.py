"""A NeuMF in two stages: its GMF part alone, and then its tower on top of that."""

from collections.abc import Iterator
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor

from ncf_fast_kernels.contract import Model
from ncf_fast_kernels.reference.steps import averaged, drawn_objective
from ncf_fast_kernels.traits import optimizer_traits

from ..fitted.record import Fitted
from ..nn import NCF, as_model
from ..ops.allocation import as_contiguous
from ..ops.head import unflatten
from .examples import Examples
from .initial import initialize_rows, new_module
from .settings import TOWER, Settings, seed_for
from .tag_rows import BothTagRows, tag_rows_of
from .trainer import HEAD, ITEM_TABLE, USER_TABLE, Trainer

SHARE_OF_AN_EPOCH = 0.25
FEWEST_POSITIVES = 10_000
FEWEST_STEPS = 64


def zero_tower_output(module: NCF) -> None:
    output = module.head.output
    assert output is not None
    output.weight.detach()[0, : module.head.architecture.hidden[-1]].zero_()


def was_trained_gmf_first(fitted: Fitted) -> bool:
    """If so, whatever learns more later leaves the tower as it is."""
    had_turn = any(record["phase"] == "tower" for record in fitted.history)
    return fitted.settings["model"] == "neumf" and (had_turn or not fitted.scorer().has_tower)


def _view(module: NCF, settings: Settings, columns: slice) -> NCF:
    """A module of the shape of `settings`, whose tables are these columns of `module`'s."""
    view = new_module(settings, 1, 1)
    for name in ("user_embedding", "item_embedding"):
        table = getattr(module, name).weight.detach()[:, columns]
        setattr(view, name, torch.nn.Embedding.from_pretrained(table, freeze=False))
    return view


def gmf_part(fitted: Fitted, settings: Settings) -> tuple[NCF, Settings, BothTagRows]:
    """An MF that shares a NeuMF's memory, with its settings and tags. The weights h stay at one."""
    of_part = replace(settings, model="mf", mlp_dim=0, hidden=())
    columns = slice(settings.mlp_dim, None)
    return _view(fitted.module, of_part, columns), of_part, tag_rows_of(fitted, columns)


def _joined_head(mlp_head: Tensor, whole: Model) -> Tensor:
    """An MLP's flat head lacks only the GMF's output weights, which go before its bias."""
    shape = whole.architecture
    gmf_outputs = whole.head[shape.gmf_output : shape.output_bias]
    return torch.cat([mlp_head[:-1], gmf_outputs, mlp_head[-1:]])


class TowerTrainer(Trainer):
    """Trains an MLP on the MLP parts of a NeuMF's rows, against the whole NeuMF's loss.

    The GMF part is frozen, and the MLP's output starts at zero, so the tower learns only what the
    GMF part gets wrong. Its weights reach the NeuMF's head only through `adopt_tower`.
    """

    is_fused = False

    def __init__(self, fitted: Fitted, examples: Examples, settings: Settings) -> None:
        whole = fitted.module
        seed = seed_for(settings.random_state, TOWER)
        count = max(int(SHARE_OF_AN_EPOCH * examples.count), FEWEST_POSITIVES)
        examples = replace(examples, usable=examples.shuffled(seed)[:count].clone())
        batch_size = min(settings.batch_size, max(1, examples.count // FEWEST_STEPS))
        rate = settings.learning_rate
        if not optimizer_traits(settings.optimizer).rescales_gradients:
            rate *= batch_size / settings.batch_size
        settings = replace(settings, random_state=seed, batch_size=batch_size, learning_rate=rate)
        mlp = _view(whole, settings, slice(settings.mlp_dim))
        zero_tower_output(mlp)
        user_tags, item_tags = (  # copies, since the tower may be discarded
            None if tags is None else tags._replace(weights=tags.weights.clone())
            for tags in tag_rows_of(fitted, slice(settings.mlp_dim))
        )
        super().__init__(mlp, examples, settings, (user_tags, item_tags))
        self.whole = as_model(whole, precision=settings.precision)
        self.loss = self.backend.bind_loss(self.whole, dense=False)

    @property
    def joined(self) -> Model:
        """The NeuMF with the tower as it is now."""
        return self.whole._replace(head=_joined_head(self.model.head, self.whole))

    def step(self, positions: Tensor) -> None:
        batch, shape = self.draw(positions), self.whole.architecture
        objective = drawn_objective(self.learner, self.draws(positions), self.objective)
        objective = averaged(objective, *batch.items.shape)
        loss, _, user, item, head = self.loss(self.joined.head, batch, objective)
        for table, (indices, rows) in ((USER_TABLE, user), (ITEM_TABLE, item)):
            ids = cast(Tensor, indices)[0]
            of_mlp = as_contiguous(rows[:, : shape.mlp_dim], rows.dtype)
            self.update(table, ids, of_mlp)
        self.update(HEAD, None, torch.cat([head[: shape.gmf_output], head[-1:]]))
        self.count_step(loss, len(positions))

    def epoch(self, number: int, done: int = 0) -> Iterator[int]:
        yield from super().epoch(number, done)
        self.publish()  # `joined` reads the finished rows

    def weights(self) -> list[Tensor]:
        """The MLP parts of the users, the items and any tags, and the NeuMF's flat head."""
        of_tags = [tags.weights for tags in self.tags if tags is not None]
        tensors = *_mlp_parts(self.module), *of_tags, self.joined.head
        return [tensor.cpu().contiguous() for tensor in tensors]


def _mlp_parts(module: NCF) -> list[Tensor]:
    model = as_model(module)
    return [cast(Tensor, table.mlp) for table in (model.user, model.item)]


def adopt_tower(fitted: Fitted, weights: list[Tensor]) -> None:
    """Give the NeuMF what `TowerTrainer.weights` returned, perhaps in another process."""
    *parts, head = weights
    of_tags = [tags.weights[:, : fitted.settings["mlp_dim"]] for tags in fitted.tags.values()]
    for part, values in zip(_mlp_parts(fitted.module) + of_tags, parts, strict=True):
        part.copy_(values)
    unflatten(fitted.module.head, head)


def discard_tower(module: NCF, settings: Settings) -> None:
    """Fresh MLP parts, so that every process of a job holds the same, and can train them later."""
    for table, part in enumerate(_mlp_parts(module)):
        initialize_rows(part, seed_for(settings.random_state, TOWER), table)
