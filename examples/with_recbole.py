"""NeuMF under RecBole's Trainer, beside RecBole's own, with the same configuration."""

from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from recbole.config import Config
from recbole.data import create_dataset, data_preparation
from recbole.data.dataset import Dataset
from recbole.data.interaction import Interaction
from recbole.model.abstract_recommender import GeneralRecommender
from recbole.model.general_recommender.neumf import NeuMF
from recbole.trainer import Trainer
from recbole.utils import InputType, init_seed
from torch import Tensor

from ncf_fast import Interactions, nn
from ncf_fast.data import planted_interactions

# RecBole's Config reads these names, which NumPy 2 lacks.
np.float_, np.complex_, np.unicode_ = np.float64, np.complex128, np.str_

SETTINGS = {
    "mf_embedding_size": 8,
    "mlp_embedding_size": 8,
    "mlp_hidden_size": [16, 8],
    "dropout_prob": 0.0,
    "epochs": 6,
    "learning_rate": 0.005,
    "train_batch_size": 1024,
    "train_neg_sample_args": {"distribution": "uniform", "sample_num": 4},
    "metrics": ["Recall", "NDCG"],
    "valid_metric": "NDCG@10",
    "eval_batch_size": 100_000,
}


class FusedNeuMF(GeneralRecommender):
    input_type = InputType.POINTWISE

    def __init__(self, config: Config, dataset: Dataset) -> None:
        super().__init__(config, dataset)
        self.LABEL = config["LABEL_FIELD"]
        model = nn.NCF(
            self.n_users,
            self.n_items,
            factors=config["mf_embedding_size"],
            mlp_dim=config["mlp_embedding_size"],
            hidden=config["mlp_hidden_size"],
            dropout=config["dropout_prob"],
            sparse=bool(config["sparse"]),  # then set `trainer.optimizer` to one of ncf_fast.optim
        )
        self.criterion = nn.BCEWithLogitsLoss(model)

    def calculate_loss(self, batch: Interaction) -> Tensor:
        return self.criterion(batch[self.USER_ID], batch[self.ITEM_ID], batch[self.LABEL])

    def predict(self, batch: Interaction) -> Tensor:
        return self.criterion.model(batch[self.USER_ID], batch[self.ITEM_ID])

    def full_sort_predict(self, batch: Interaction) -> Tensor:
        users = batch[self.USER_ID]
        items = torch.arange(self.n_items, device=users.device).expand(len(users), -1)
        return self.criterion.model(users, items).flatten()


def prepare(model_class: type, data: Interactions, **settings: Any) -> tuple[Trainer, Any]:
    """A trainer and its three loaders. RecBole writes to the working directory."""
    Path("dataset/pairs").mkdir(parents=True, exist_ok=True)
    header = ["user_id:token", "item_id:token"]
    frame = data.to_frame()[["user", "item"]]
    frame.to_csv("dataset/pairs/pairs.inter", sep="\t", header=header, index=False)
    config = Config(model=model_class, dataset="pairs", config_dict={**SETTINGS, **settings})
    init_seed(config["seed"], config["reproducibility"])
    loaders = data_preparation(config, create_dataset(config))
    return Trainer(config, model_class(config, loaders[0].dataset).to(config["device"])), loaders


def fit_and_evaluate(trainer: Trainer, loaders: Any) -> dict[str, float]:
    """The test metrics of the epoch that did best on validation."""
    train, validation, test = loaders
    trainer.fit(train, validation)
    # The checkpoint holds a pickled Config, which RecBole's own call to torch.load refuses.
    trainer.model.load_state_dict(
        torch.load(trainer.saved_model_file, weights_only=False)["state_dict"]
    )
    return {name: float(x) for name, x in trainer.evaluate(test, load_best_model=False).items()}


if __name__ == "__main__":
    data = planted_interactions(800, 320, 20)
    with TemporaryDirectory() as folder, chdir(folder):
        for model_class in (NeuMF, FusedNeuMF):
            print(model_class.__name__, fit_and_evaluate(*prepare(model_class, data)))
