"""Other libraries' training steps at the same widths, where they are installed and apply.

Each trains its own weights in its own way, so its rate is comparable but its loss is not. A
triple is one negative with its positive.
"""

import copy
from collections.abc import Callable
from importlib.util import find_spec

import numpy as np
import torch
from torch import Tensor

from . import plain
from .steppers import Stepper, looping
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
_BY_PACKAGE = {"fbgemm_gpu": fbgemm, "implicit": implicit}
LIBRARIES = {make.__name__: make for package, make in _BY_PACKAGE.items() if find_spec(package)}
