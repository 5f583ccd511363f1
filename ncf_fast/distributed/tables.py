"""Both tables, sharded by row. This is the only module that imports TorchRec."""

import logging
import warnings
from collections.abc import Sequence

import torch
import torch.distributed as dist
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torch import Tensor
from torchrec import EmbeddingCollection, EmbeddingConfig, KeyedJaggedTensor
from torchrec.distributed.comm_ops import set_gradient_division
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.sharding_plan import construct_module_sharding_plan, row_wise
from torchrec.distributed.types import ShardingEnv

from ncf_fast_kernels.traits import look_up

from ..training.initial import initialize_rows
from ..training.settings import Settings
from .job import Job

NAMES = ("user", "item")
OPTIMIZERS = {"rowwise_adagrad": EmbOptimType.EXACT_ROWWISE_ADAGRAD, "sgd": EmbOptimType.EXACT_SGD}

# Torch's notices to TorchRec, which every rank would print and no user can act on.
warnings.filterwarnings("ignore", "Please use DTensor instead", FutureWarning)
logging.getLogger("torch.fx._symbolic_trace").setLevel(logging.ERROR)


class ShardedTables:
    """Every rank must make each call, with no ids if it has none."""

    def __init__(self, settings: Settings, counts: Sequence[int], eps: float, job: Job) -> None:
        width = settings.architecture.width
        configs = [
            EmbeddingConfig(num_embeddings=rows, embedding_dim=width, name=name)
            for name, rows in zip(NAMES, counts, strict=True)
        ]
        blank = EmbeddingCollection(configs, device=torch.device("meta"))
        optimizer = look_up("sharded optimizer", OPTIMIZERS, settings.optimizer)
        sharder = EmbeddingCollectionSharder(fused_params={"optimizer": optimizer, "eps": eps})
        plan = construct_module_sharding_plan(
            blank,
            {name: row_wise(compute_kernel="fused") for name in NAMES},
            sharder,
            local_size=job.local_size,
            world_size=job.size,
            device_type=job.device.type,
        )
        set_gradient_division(False)  # the loss is already a mean over the global batch
        everyone = ShardingEnv.from_process_group(dist.group.WORLD)
        self.collection = sharder.shard(blank, plan, everyone, job.device)
        weights = self.collection.state_dict()
        self.weights = {name: weights[f"embeddings.{name}.weight"] for name in NAMES}
        for table, name in enumerate(NAMES):
            for shard in self.weights[name].local_shards():
                first = shard.metadata.shard_offsets[0]
                initialize_rows(shard.tensor.detach(), settings.random_state, table, first)

    def gather(self, users: Tensor, items: Tensor, slots: int) -> list[Tensor]:
        """A row for each id. Backward from them steps the optimizer, on the ranks that own them.

        TorchRec wants one batch size on all ranks, so the ids are spread over that many `slots`.
        """
        slot = torch.arange(slots, device=users.device)
        lengths = torch.cat([(len(ids) + slot) // slots for ids in (users, items)])
        features = KeyedJaggedTensor(
            list(NAMES),
            torch.cat([users, items]),
            lengths=lengths.int(),
            length_per_key=[len(users), len(items)],
        )
        rows = self.collection(features).wait()
        return [rows[name].values() for name in NAMES]

    def set_learning_rate(self, rate: float) -> None:
        optimizer = self.collection.fused_optimizer
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.step()  # a fused optimizer's step only passes the rate on

    def state_dict(self) -> dict[str, Tensor]:
        """The live tables and accumulators, under the names that they have in a model file."""
        tensors = {f"{name}_embedding.weight": self.weights[name] for name in NAMES}
        states = self.collection.fused_optimizer.state_dict()["state"]
        for name in NAMES:
            for accumulator in states.get(f"embeddings.{name}.weight", {}).values():
                tensors[f"training.{name}.square"] = accumulator
        return tensors
