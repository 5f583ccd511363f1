"""`ncf-bench rank`: each user's top k unseen items, in (user, item) pairs a second."""

from argparse import Namespace
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ncf_fast.common.limits import checked_count
from ncf_fast.ops.head import Weights, linears
from ncf_fast.training.initial import new_module
from ncf_fast.training.settings import device_of

from . import measure, plain
from .workload import Case, cases

SEEN_PER_USER = 100
Scores = Callable[[Tensor, slice], Tensor]  # of user rows, against a range of items


def _pair_scores(
    user_half: Tensor, item_half: Tensor, layers: list[Weights], h_tower: Tensor, gmf: Tensor
) -> Tensor:
    x = (user_half[:, None] + item_half).relu_()
    for layer in layers:
        x = F.linear(x, layer.weight, layer.bias).relu_()
    return x @ h_tower + gmf


class Ranking:
    """A model, what its users have seen, and the ways to rank for them."""

    def __init__(self, case: Case, k: int, quick: bool) -> None:
        self.case, self.k, device = case, checked_count("k", k, case.num_items), case.device
        self.module = new_module(case.settings(), case.num_users, case.num_items).requires_grad_(
            False
        )
        for table in (self.module.user_embedding, self.module.item_embedding):
            table.weight.mul_(25)  # scores as far apart as a trained model's
        budget = (2e9 if device.type == "cuda" else 5e7) / (4 if quick else 1)
        budget /= max(1, self.module.head.architecture.head_size / 3000)  # a wide tower costs more
        self.users = torch.arange(
            int(np.clip(budget / case.num_items, min(64, case.num_users), case.num_users)),
            device=device,
        )
        seen = case.seen(min(SEEN_PER_USER * case.num_users, 10**7))
        self.seen = [torch.from_numpy(array).to(device) for array in (seen.offsets, seen.items)]
        self.offsets, self.seen_users = seen.offsets, torch.from_numpy(seen.users).to(device).long()

    def ncf_fast(self, count: int) -> Tensor:
        return self.module.top_k(self.users[:count], self.k, seen=(self.seen[0], self.seen[1]))[0]

    def _by_blocks(self, count: int, scores_of: Scores, floats_a_pair: int) -> Tensor:
        """In blocks whose activations stay in the cache on a CPU, and fill a GPU."""
        num_items, best = self.case.num_items, []
        pairs = (1 << 28 if self.users.is_cuda else 1 << 20) // floats_a_pair
        step = max(1, pairs // num_items) if floats_a_pair > 1 else max(64, pairs // num_items)
        for first in range(0, count, step):
            last = min(first + step, count)
            rows = self.module.user_embedding.weight[first:last]
            parts = [scores_of(rows, slice(at, at + pairs)) for at in range(0, num_items, pairs)]
            scores = (parts[0] if len(parts) == 1 else torch.cat(parts, 1)).float()
            entries = slice(self.offsets[first], self.offsets[last])
            scores[self.seen_users[entries] - first, self.seen[1][entries]] = -torch.inf
            best.append(scores.topk(self.k).values)
        return torch.cat(best)

    def torch_naive(self, count: int) -> Tensor:
        """Every pair through the whole model."""
        items, head = self.module.item_embedding.weight, self.module.head

        def scores_of(p: Tensor, chunk: slice) -> Tensor:
            return plain.logits(head, p, items[chunk].expand(len(p), -1, -1))

        return self._by_blocks(count, scores_of, 2 * head.embedding_dim)

    def torch_halves(self, count: int, pair_scores: Callable[..., Tensor] = _pair_scores) -> Tensor:
        """The first layer's item half computed once, and GMF by matmul. For MF, just the matmul."""
        items, head = self.module.item_embedding.weight, self.module.head
        shape, output = head.architecture, head.output
        if output is None:
            return self._by_blocks(count, lambda p, chunk: p @ items[chunk].T, 1)
        split, (first, *layers) = shape.mlp_dim, linears(head)[:-1]
        item_half = items[:, :split] @ first.weight[:, split:].T
        h_tower, h_gmf = output.weight[0].split([shape.hidden[-1], shape.factors])

        def scores_of(p: Tensor, chunk: slice) -> Tensor:
            user_half = F.linear(p[:, :split], first.weight[:, :split], first.bias)
            gmf = torch.addmm(output.bias, p[:, split:] * h_gmf, items[chunk, split:].T)
            return pair_scores(user_half, item_half[chunk], layers, h_tower, gmf)

        return self._by_blocks(count, scores_of, 2 * shape.hidden[0])

    def torch_compile_halves(self, count: int) -> Tensor:
        """The same, with the part that is done for each pair compiled."""
        return self.torch_halves(count, self.compiled)

    @cached_property
    def compiled(self) -> Callable[..., Tensor]:
        return torch.compile(_pair_scores, dynamic=False)


def run_case(ranking: Ranking, quick: bool, only: list[str] | None) -> list[dict[str, Any]]:
    case, shape, everyone = ranking.case, ranking.module.head.architecture, len(ranking.users)
    # PyTorch's rate does not depend on how many users it gets, so the slow ways get fewer.
    counts = {
        "ncf_fast": everyone,
        "torch_halves": max(1, everyone // 4) if shape.hidden else everyone,
    }
    if shape.hidden:
        counts["torch_naive"] = max(1, everyone // 32)
        if only or not quick:  # it compiles for longer than the rest of a quick run takes
            counts["torch_compile_halves"] = counts["torch_halves"]
    if unknown := set(only or ()) - {*counts, "torch_naive", "torch_compile_halves"}:
        raise ValueError(f"no implementation {min(unknown)!r}; there are {', '.join(counts)}")
    calls = {
        name: partial(getattr(ranking, name), n)
        for name, n in counts.items()
        if only is None or name in only
    }
    expected = ranking.torch_naive(1)
    tolerance = {"fp32": 1e-4, "tf32": 2e-2, "bf16": 1e-1}[case.precision]
    first_calls = measure.first_calls(calls, case.device)
    calls = {name: calls[name] for name in first_calls}
    for name, call in calls.items():
        torch.testing.assert_close(
            call()[:1], expected, rtol=tolerance, atol=tolerance, msg=f"{name} is wrong"
        )
    timings = measure.interleaved(
        {name: measure.repeating(call) for name, call in calls.items()}, case.device, quick
    )
    roof = measure.roofline(case.device, case.precision)
    in_tower = sum(layer.inputs * layer.outputs for layer in shape.layers[1:])
    flops = 2 * (in_tower + shape.factors + sum(shape.hidden[-1:]))
    rows = []
    for name, timing in timings.items():
        rate = counts[name] * case.num_items / timing.seconds
        rows.append(
            {"implementation": name, **case.describe(), "k": ranking.k}
            | {"pairs_per_second": rate, "spread": timing.spread}
            | {"first_call_seconds": first_calls[name]}
            | {"gflops": rate * flops / 1e9, "roofline_share": rate * flops / roof.flops}
        )
    measure.add_ratios(rows, "pairs_per_second")
    return rows


def run(arguments: Namespace) -> list[dict[str, Any]]:
    quick, device = arguments.quick, device_of(arguments.device)
    tables = ["10m"] if device.type == "cuda" and not quick else ["ml-1m"]
    rows = []
    for case in cases(arguments, ["paper", "mf"] if quick else ["paper", "mlperf", "mf"], tables):
        measure.note(f"{case.shape}, {case.num_users:,} x {case.num_items:,}")
        with torch.autocast(device.type, torch.bfloat16, enabled=case.precision == "bf16"):
            rows += run_case(Ranking(case, arguments.k, quick), quick, arguments.only)
        torch.compiler.reset()
    return rows
