"""The steps of a sharded fit. This is the only module that imports TorchRec."""

import logging
import warnings
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import torch
import torch.distributed as dist
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torch import Tensor
from torchrec import EmbeddingCollection, EmbeddingConfig, KeyedJaggedTensor
from torchrec.distributed.comm_ops import set_gradient_division
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.sharding_plan import construct_module_sharding_plan, row_wise
from torchrec.distributed.types import ShardingEnv

from ncf_fast_kernels.contract import Batch, SortedPairs, Table
from ncf_fast_kernels.counter import seed_from_row
from ncf_fast_kernels.reference.steps import drawn_batch
from ncf_fast_kernels.traits import look_up, optimizer_traits

from ..ops import sharding
from ..training.examples import permuted_blocks, shuffled
from ..training.settings import Settings
from ..training.trainer import ITEM_TABLE, USER_TABLE
from .job import Job
from .replicated import RankTrainer

NAME, KEY = "item", "embeddings.item.weight"
OPTIMIZERS = {"rowwise_adagrad": EmbOptimType.EXACT_ROWWISE_ADAGRAD, "sgd": EmbOptimType.EXACT_SGD}
WHOLE_ORDER = 1 << 22  # pairs; up to here a rank holds an epoch's order, as one process does
ORDER_BLOCK = 1 << 18  # beyond, it makes this much of the order at a time

# Torch's notices to TorchRec, which every rank would print and no user can act on.
warnings.filterwarnings("ignore", "Please use DTensor instead", FutureWarning)
logging.getLogger("torch.fx._symbolic_trace").setLevel(logging.ERROR)


class ItemTable:
    """Every rank must make each call, with no ids if it has none."""

    def __init__(self, settings: Settings, count: int, job: Job) -> None:
        config = EmbeddingConfig(count, settings.architecture.width, NAME)
        blank = EmbeddingCollection([config], device=torch.device("meta"))
        optimizer = look_up("sharded optimizer", OPTIMIZERS, settings.optimizer)
        eps = optimizer_traits(settings.optimizer).eps
        sharder = EmbeddingCollectionSharder(fused_params={"optimizer": optimizer, "eps": eps})
        how, where = {NAME: row_wise(compute_kernel="fused")}, job.device.type
        plan = construct_module_sharding_plan(blank, how, sharder, job.local_size, job.size, where)
        set_gradient_division(False)  # the loss is already a mean over the global batch
        everyone = ShardingEnv.from_process_group(dist.group.WORLD)
        self.collection = sharder.shard(blank, plan, everyone, job.device)
        # This rank's part of the live table, and of Adagrad's accumulators.
        self.rows = self.collection.state_dict()[KEY].local_tensor().detach()
        state = self.collection.fused_optimizer.state_dict()["state"].get(KEY, {})
        self.square = next((each.local_tensor() for each in state.values()), None)

    def gather(self, items: Tensor, slots: int) -> Tensor:
        """A row for each id. Backward from them steps the optimizer, on the ranks that own them.

        TorchRec wants one batch size on all ranks, so the ids are spread over that many `slots`.
        """
        lengths = (len(items) + torch.arange(slots, device=items.device)) // slots
        ids = KeyedJaggedTensor([NAME], items, lengths=lengths.int(), length_per_key=[len(items)])
        return self.collection(ids).wait()[NAME].values()


class ShardedTrainer(RankTrainer):
    """All ranks go through one order of all pairs, and each takes its own from every batch."""

    def __init__(self, items: ItemTable, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.items, usable = items, self.examples.usable
        if items.square is not None:
            self.learner.states[ITEM_TABLE].square = items.square.zero_()
        self.pairs = sharding.sharded(self.examples.pairs.items)
        self.usable = self.pairs if usable is None else sharding.sharded(usable)
        self.repeats = self.seed.new_empty(0)

    @property
    def count(self) -> int:
        return len(self.usable) + len(self.repeats)

    def repeat(self, positions: Tensor, times: int) -> None:
        self.repeats = positions.repeat(times)

    def scale_learning_rates(self, share: float) -> None:
        super().scale_learning_rates(share)
        optimizer = self.items.collection.fused_optimizer
        for group in optimizer.param_groups:
            group["lr"] = self.settings.learning_rate * share
        optimizer.step()  # a fused optimizer's step only passes the rate on

    def _batches(self, seed: int) -> Iterator[Tensor]:
        order: Iterable[Tensor] = permuted_blocks(self.count, seed, self.device, ORDER_BLOCK)
        rest = self.repeats[:0]
        if self.count <= WHOLE_ORDER:
            order = shuffled(self.count, seed, self.device).split(ORDER_BLOCK)
        for block in order:
            *batches, rest = torch.cat([rest, block]).split(self.settings.batch_size)
            yield from batches
        yield rest

    def calls(self, seed: int, done: int) -> Iterator[Tensor]:
        # A pair's negatives follow from its place among all pairs, whichever rank has it.
        own_seed = seed_from_row(int(self.seed), sharding.span(self.pairs).start)
        self.own_seed = torch.full_like(self.seed, own_seed)
        return islice(self._batches(seed), -(-done // self.settings.batch_size), None)

    def _sample(self, pairs: SortedPairs, positions: Tensor, negatives: int, _: Tensor) -> Batch:
        return self.backend.sample(self.model, pairs, positions, negatives, self.own_seed)

    def _own_positions(self, places: Tensor) -> Tensor:
        """For these places in the list of the usable pairs and then the repeated ones."""
        own = sharding.own_places(self.usable, places)
        own = own if self.examples.usable is None else self.examples.usable[own]
        repeated = self.repeats[places[places >= len(self.usable)] - len(self.usable)]
        return torch.cat([own, sharding.own_places(self.pairs, repeated)])

    def step(self, positions: Tensor) -> None:
        own, count = self._own_positions(positions), len(positions)
        batch = drawn_batch(self._sample, self.learner, self.draws(own))
        ids, pairs = batch.item_ids, batch.items.numel()
        rows = self.items.gather(ids, slots=-(-count // dist.get_world_size()))

        # The gathered rows are this step's item table, and the batch names them by their places.
        model = self.model._replace(item=Table.from_packed(rows.detach(), self.model.architecture))
        # Equal items get one place, or softmax could not tell a positive among shared negatives.
        ordered, order = ids.sort()
        places = order[torch.searchsorted(ordered, ids)]
        shared = None if batch.shared is None else places[pairs:]
        local = Batch(batch.users, places[:pairs].view_as(batch.items), shared)
        objective = self.objective
        if objective.log_probability is not None:
            objective = objective._replace(log_probability=objective.log_probability[ids])

        gradients, loss = self.differentiate(model, local, objective, own, count)
        self.update(USER_TABLE, batch.users, gradients.user_rows)
        rows.backward(gradients.item_rows)
        self.count_step(loss, count)
