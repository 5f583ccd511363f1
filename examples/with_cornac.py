"""NeuMF in a Cornac Experiment, beside Cornac's own and a popularity baseline."""

from contextlib import chdir
from tempfile import TemporaryDirectory
from typing import Self

import cornac
import numpy as np
import torch
from cornac.exception import ScoreException

from ncf_fast import nn
from ncf_fast.data import planted_interactions

SETTINGS = {
    "num_factors": 8,
    "layers": (16, 16, 8),  # Cornac's first width is that of the user's and item's rows together
    "num_epochs": 6,
    "batch_size": 128,
    "num_neg": 4,
    "lr": 0.005,
    "seed": 0,
}


class FusedNeuMF(cornac.models.Recommender):
    def __init__(
        self,
        num_factors: int,
        layers: tuple[int, ...],
        num_epochs: int,
        batch_size: int,
        num_neg: int,
        lr: float,
        seed: int,
    ) -> None:
        super().__init__(name="FusedNeuMF")
        # `clone` looks each argument up under its own name.
        self.num_factors, self.layers, self.num_epochs = num_factors, layers, num_epochs
        self.batch_size, self.num_neg, self.lr, self.seed = batch_size, num_neg, lr, seed

    def new_model(self) -> nn.NCF:
        torch.manual_seed(self.seed)
        tower = {"mlp_dim": self.layers[0] // 2, "hidden": self.layers[1:]}
        return nn.NCF(self.num_users, self.num_items, factors=self.num_factors, **tower)

    def fit(self, train_set: cornac.data.Dataset, val_set: object = None) -> Self:
        super().fit(train_set, val_set)
        if not self.trainable:  # loaded from a file
            return self
        self.model = self.new_model()
        criterion = nn.BCEWithLogitsLoss(self.model)
        optimizer = torch.optim.Adam(self.model.parameters(), self.lr)
        sampling = {"shuffle": True, "binary": True, "num_zeros": self.num_neg}
        for _ in range(self.num_epochs):
            for batch in train_set.uir_iter(self.batch_size, **sampling):
                optimizer.zero_grad()
                criterion(*map(torch.from_numpy, batch)).backward()
                optimizer.step()
        return self

    @torch.no_grad()
    def score(self, user_idx: int, item_idx: int | None = None) -> np.ndarray | float:
        if not self.knows_user(user_idx) or not (item_idx is None or self.knows_item(item_idx)):
            raise ScoreException(f"training never saw user {user_idx} or item {item_idx}")
        user = torch.tensor([user_idx])
        if item_idx is None:
            return self.model(user, torch.arange(self.num_items)[None])[0].numpy()
        return self.model(user, torch.tensor([item_idx])).item()


def run(models: list[cornac.models.Recommender]) -> dict[str, dict[str, float]]:
    """Each model's test metrics. Cornac writes a log to the working directory."""
    pairs = planted_interactions(800, 320, 20).to_frame()
    feedback = [(user, item, 1.0) for user, item in zip(pairs["user"], pairs["item"], strict=True)]
    split = cornac.eval_methods.RatioSplit(feedback, test_size=0.2, seed=0)
    metrics = [cornac.metrics.Recall(10), cornac.metrics.NDCG(10)]
    experiment = cornac.Experiment(split, models, metrics)
    experiment.run()
    return {result.model_name: result.metric_avg_results for result in experiment.result}


if __name__ == "__main__":
    own = cornac.models.NeuMF(backend="pytorch", verbose=False, **SETTINGS)
    with TemporaryDirectory() as folder, chdir(folder):
        run([cornac.models.MostPop(), own, FusedNeuMF(**SETTINGS)])
