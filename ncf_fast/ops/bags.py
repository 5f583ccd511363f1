"""What `checks` does for the contract's records, for `pooling.Bags`."""

import torch

from ncf_fast_kernels.contract import Learner
from ncf_fast_kernels.pooling import BothBags, finished_model

from .checks import check_contiguous, check_model


def check_bags(learner: Learner, bags: BothBags) -> None:
    """The values of `offsets` and `tags` are their maker's to check, as those of `Pairs` are."""
    check_model(finished_model(learner, bags))
    for own, table in zip(bags, learner.parameters, strict=False):
        if own is None:
            continue
        ids, device = len(own.finished), table.device
        if ids >= len(table) or own.finished.dtype != table.dtype:
            raise ValueError("the finished rows do not fit the table that they are pooled from")
        check_contiguous("the bags' offsets", own.offsets, (ids + 1,), torch.int64, device)
        check_contiguous("the bags' tags", own.tags, (own.tags.numel(),), torch.int32, device)
