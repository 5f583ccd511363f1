"""NeuMF under Lightning's Trainer. One optimizer takes the sparse tables and the dense head."""

from typing import Any

import lightning
import torch
from plain_loop import new_model, recall
from planted import Planted
from torch import Tensor

from ncf_fast import nn, optim


class LightningNCF(lightning.LightningModule):
    def __init__(self, model: nn.NCF) -> None:
        super().__init__()
        self.criterion = nn.BPRLoss(model, l2=1e-3)

    def training_step(self, batch: tuple[Tensor, Tensor, Tensor]) -> Tensor:
        return self.criterion(*batch)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return optim.LazyAdam(self.parameters(), lr=0.01)


class FusedLightningNCF(LightningNCF):
    """Faster, but without gradients there is nothing for Lightning to accumulate or clip."""

    def __init__(self, model: nn.NCF) -> None:
        super().__init__(model)
        self.automatic_optimization = False

    def on_train_start(self) -> None:
        self.fused_step = optim.FusedStep(self.criterion, self.trainer.optimizers[0])

    def training_step(self, batch: tuple[Tensor, Tensor, Tensor]) -> Tensor:
        loss = self.fused_step(*batch)
        optimizer: Any = self.optimizers()
        optimizer.step()  # finds no gradients, but advances the `global_step` of checkpoints
        return loss


def new_trainer(epochs: int = 5, **options: Any) -> lightning.Trainer:
    return lightning.Trainer(
        max_epochs=epochs, devices=1, logger=False, enable_checkpointing=False, **options
    )


if __name__ == "__main__":
    data = Planted()
    model = new_model(data)
    new_trainer().fit(FusedLightningNCF(model), data)
    print(f"recall@10 on generated data: {recall(model, data):.4f}")
