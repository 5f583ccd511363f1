"""Other libraries' training steps at the same widths, where they are installed and apply.

Each trains its own weights in its own way, so its rate is comparable but its loss is not. A
triple is one negative with its positive.
"""

import copy
from collections.abc import Callable
from importlib.util import find_spec
from types import SimpleNamespace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ncf_fast_kernels.contract import Batch

from . import plain
from .steppers import MOST_DENSE_ROWS, Stepper, looping
from .workload import LEARNING_RATE, Workload


def fbgemm(work: Workload) -> Stepper | None:
    """TorchRec's engine: tables that update themselves in backward, under a PyTorch tower."""
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as tbe

    case, head = work.case, copy.deepcopy(work.module.head)
    width, on_gpu = head.embedding_dim, case.device.type == "cuda"
    if width % 4:
        return None
    location = tbe.EmbeddingLocation.DEVICE if on_gpu else tbe.EmbeddingLocation.HOST
    compute = tbe.ComputeDevice.CUDA if on_gpu else tbe.ComputeDevice.CPU

    def table(rows: int) -> Callable[[Tensor], Tensor]:
        module = tbe.SplitTableBatchedEmbeddingBagsCodegen(
            [(rows, width, location, compute)],
            optimizer=tbe.OptimType.EXACT_ROWWISE_ADAGRAD,  # it has no Adam on the CPU
            device=case.device,
        )
        module.init_embedding_weights_uniform(-0.02, 0.02)
        offsets = torch.arange(work.batch_size * (1 + work.negatives) + 1, device=case.device)
        return lambda ids: module(ids.flatten(), offsets[: ids.numel() + 1]).view(*ids.shape, width)

    user, item, dense = table(case.num_users), table(case.num_items), list(head.parameters())
    adam = [torch.optim.Adam(dense, lr=LEARNING_RATE, fused=True)] if dense else []
    return looping(
        work, "row-wise adagrad", lambda b: plain.bpr(head, user(b.users), item(b.items)), [*adam]
    )._replace(step=None)


def _pointwise(work: Workload, model: torch.nn.Module, loss: Callable[..., Tensor]) -> Stepper:
    model.to(work.case.device)
    labels = torch.zeros(work.batch_size, 1 + work.negatives, device=work.case.device)
    labels[:, 0] = 1

    def loss_of(batch: Batch) -> Tensor:
        users = batch.users.repeat_interleave(1 + work.negatives)
        return loss(users, batch.items.flatten(), labels.flatten())

    adam = torch.optim.Adam(model.parameters(), lr=LEARNING_RATE)
    return looping(work, "dense adam", loss_of, [adam])._replace(step=None)


def _has_small_neumf(work: Workload) -> bool:
    return (
        work.settings.model == "neumf"
        and work.case.num_users + work.case.num_items <= MOST_DENSE_ROWS
    )


def recbole(work: Workload) -> Stepper | None:
    if not _has_small_neumf(work):
        return None
    from recbole.model.general_recommender.neumf import NeuMF

    shape = work.settings.architecture
    sizes = {"user": work.case.num_users, "item": work.case.num_items}
    config = {
        **{f"{name.upper()}_ID_FIELD": name for name in sizes},
        **dict.fromkeys(
            ("use_pretrain", "mf_pretrain_path", "mlp_pretrain_path", "dropout_prob"), 0
        ),
        **{"LABEL_FIELD": "label", "NEG_PREFIX": "neg_", "device": work.case.device},
        **{"mf_train": True, "mf_embedding_size": shape.factors},
        **{
            "mlp_train": True,
            "mlp_embedding_size": shape.mlp_dim,
            "mlp_hidden_size": [*shape.hidden],
        },
    }
    model = NeuMF(config, SimpleNamespace(num=sizes.get))
    return _pointwise(
        work, model, lambda u, i, y: model.calculate_loss({"user": u, "item": i, "label": y})
    )


def cornac(work: Workload) -> Stepper | None:
    shape, case = work.settings.architecture, work.case
    if not _has_small_neumf(work) or shape.hidden[-1] != shape.factors:  # it insists on that
        return None
    from cornac.models.ncf.backend_pt import NeuMF

    layers = [2 * shape.mlp_dim, *shape.hidden]
    model = NeuMF(case.num_users, case.num_items, shape.factors, layers, "relu")
    return _pointwise(
        work, model, lambda u, i, y: F.binary_cross_entropy(model(u, i).view(-1).float(), y)
    )


def implicit(work: Workload) -> Stepper | None:
    """Its BPR has no batches: plain SGD on one triple at a time, which it also draws."""
    if work.settings.model != "mf" or work.case.device.type != "cpu":
        return None
    from implicit.cpu.bpr import BayesianPersonalizedRanking
    from scipy.sparse import csr_matrix

    seen, case = work.seen, work.case
    entries = (np.ones(len(seen.items), np.float32), seen.items, seen.offsets.astype(np.int32))
    matrix = csr_matrix(entries, (case.num_users, case.num_items))
    model = BayesianPersonalizedRanking(work.settings.factors, num_threads=torch.get_num_threads())

    def run(epochs: int) -> None:
        model.iterations = EPOCHS_A_CALL * epochs
        model.fit(matrix, show_progress=False)

    return Stepper("sgd", run, triples=EPOCHS_A_CALL * matrix.nnz)


EPOCHS_A_CALL = 3  # over which its set-up is spread
_BY_PACKAGE = {"fbgemm_gpu": fbgemm, "recbole": recbole, "cornac": cornac, "implicit": implicit}
LIBRARIES = {make.__name__: make for package, make in _BY_PACKAGE.items() if find_spec(package)}
