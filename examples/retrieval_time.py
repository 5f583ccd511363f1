"""The time and memory of `functional.retrieval_loss` on a CPU, against plain PyTorch in one run.

sampled   the loss, its backward pass and the table's Adam step, with shared or in-batch negatives
sasrec    the whole step of the twins in sasrec.py
catalog   forward and backward against every item, each way in a process of its own
"""

import argparse
import itertools
import json
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import sasrec
import torch
import torch.nn.functional as F
from torch import Tensor

from ncf_fast import functional, optim
from ncf_fast_benchmarks import measure, report
from ncf_fast_benchmarks.workload import zipf

Row = dict[str, Any]
CPU, FACTORS, BATCHES, SEQUENCE_LENGTH = torch.device("cpu"), 64, 64, 9


def popular_items(items: int, *shape: int, seed: int = 0) -> Tensor:
    return torch.from_numpy(zipf(items, np.prod(shape), np.random.default_rng(seed))).view(shape)


def log_shares(items: int) -> Tensor:
    counts = popular_items(items, 4 * items, seed=1).bincount(minlength=items) + 1
    return (counts / counts.sum()).log()


def timed(case: str, steps: dict[str, Callable[[], Any]]) -> list[Row]:
    runs = {name: measure.repeating(step) for name, step in steps.items()}
    return [
        {"case": case, "implementation": name, "seconds": timing.seconds, "spread": timing.spread}
        for name, timing in measure.interleaved(runs, CPU, quick=False).items()
    ]


def with_speedups(rows: list[Row]) -> list[Row]:
    best = min(row["seconds"] for row in rows if row["implementation"] != "ncf_fast")
    return [row | {"speedup": best / row["seconds"]} for row in rows]


def plain_loss(queries: Tensor, rows: Tensor, ids: Tensor, offsets: Tensor) -> Tensor:
    """`rows`, `ids` and `offsets` are the positives', and then those of any shared negatives."""
    size = len(queries)
    if len(ids) == size:
        logits = torch.addmm(-offsets, queries, rows.T)
        is_repeat = (ids[:, None] == ids) & ~torch.eye(size, dtype=torch.bool)
        return F.cross_entropy(logits.masked_fill(is_repeat, -torch.inf), torch.arange(size))
    own = (queries * rows[:size]).sum(1) - offsets[:size]
    logits = torch.addmm(-offsets[size:], queries, rows[size:].T)
    logits = logits.masked_fill(ids[:size, None] == ids[size:], -torch.inf)
    return (torch.logaddexp(own, logits.logsumexp(1)) - own).mean()


def sampled(items: int, size: int, shared: int) -> list[Row]:
    """With no `shared` negatives, they are the batch's. All ways train one table in turn."""
    table = torch.nn.Parameter(torch.randn(items, FACTORS) / 8)
    queries = torch.randn(size, FACTORS, requires_grad=True)
    batches, log_probability = popular_items(items, BATCHES, size + shared), log_shares(items)

    def fused(ids: Tensor) -> Tensor:
        batch = queries, table, ids[:size], ids[None, size:] if shared else "batch"
        return functional.retrieval_loss(*batch, log_probability=log_probability, sparse=True)

    def plain(loss: Callable[..., Tensor], sparse: bool, ids: Tensor) -> Tensor:
        """Lookups stay outside the compiled part, which cannot give sparse gradients."""
        return loss(queries, F.embedding(ids, table, sparse=sparse), ids, log_probability[ids])

    def stepping(loss: Callable[[Tensor], Tensor], optimizer: Any) -> Callable[[], None]:
        torch.testing.assert_close(loss(batches[0]), fused(batches[0]))
        upcoming = itertools.cycle(batches)

        def step() -> None:
            loss(next(upcoming)).backward()
            optimizer.step()
            table.grad = queries.grad = None

        return step

    torch.compiler.reset()
    compiled = torch.compile(plain_loss, dynamic=False)
    sparse_adam, adam = torch.optim.SparseAdam([table]), torch.optim.Adam([table], fused=True)
    steps = {
        "ncf_fast": stepping(fused, optim.LazyAdam([table])),
        "torch_sparse": stepping(partial(plain, plain_loss, True), sparse_adam),
        "torch_compile_sparse": stepping(partial(plain, compiled, True), sparse_adam),
        "torch_compile_dense": stepping(partial(plain, compiled, False), adam),
    }
    negatives = f"{shared:,} shared" if shared else "in-batch"
    return with_speedups(timed(f"{size:,} queries, {negatives}, {items:,} items", steps))


class CompiledLoss(sasrec.Plain):
    compiled = staticmethod(torch.compile(plain_loss, dynamic=False))

    def loss(self, queries: Tensor, positives: Tensor) -> Tensor:
        rows, offsets = self.items(positives), self.log_probability[positives]
        return self.compiled(queries, rows, positives, offsets)


def whole_step(items: int) -> list[Row]:
    batches = popular_items(items, BATCHES, sasrec.SEQUENCES_PER_BATCH, SEQUENCE_LENGTH)

    def stepping(kind: type[sasrec.Plain]) -> Callable[[], None]:
        model, upcoming = kind(log_shares(items)), itertools.cycle(batches)
        optimizers = model.optimizers()
        return lambda: sasrec.step(model, optimizers, next(upcoming).unbind())

    kinds = {"ncf_fast": sasrec.Fused, "torch": sasrec.Plain, "torch_compiled_loss": CompiledLoss}
    steps = {name: stepping(kind) for name, kind in kinds.items()}
    return with_speedups(timed(f"SASRec's whole step, {items:,} items", steps))


@torch.no_grad()
def by_queries(queries: Tensor, table: Tensor, positives: Tensor) -> Tensor:
    """Three matmuls, on the logits of 256 queries at a time. The gradients are written by hand."""
    queries.grad, table.grad, loss = torch.empty_like(queries), torch.zeros_like(table), 0
    logits = table.new_empty(256, len(table))
    for rows in torch.arange(len(queries)).split(len(logits)):
        block = torch.mm(queries[rows], table.T, out=logits[: len(rows)])
        own = torch.arange(len(rows)), positives[rows]
        torch.softmax(block, 1, out=block)
        loss -= block[own].log().sum()
        block[own] -= 1
        queries.grad[rows] = block @ table / len(queries)
        table.grad.addmm_(block.T, queries[rows] / len(queries))
    return loss / len(queries)


@torch.no_grad()
def by_items(queries: Tensor, table: Tensor, positives: Tensor) -> Tensor:
    """Four matmuls, on the logits of 256 items at a time, which stay in the cache."""
    total, size = torch.full_like(queries[:, 0], -torch.inf), len(queries)
    logits = queries.new_empty(size * 256)

    def logits_of(rows: Tensor) -> Tensor:
        return torch.mm(queries, rows.T, out=logits[: size * len(rows)].view(size, -1))

    for rows in table.split(256):
        top = (block := logits_of(rows)).amax(1, keepdim=True)
        total = total.logaddexp(block.sub_(top).exp_().sum(1).log() + top[:, 0])
    queries.grad, table.grad, scaled = (
        -table[positives] / size,
        torch.empty_like(table),
        queries / size,
    )
    for rows, gradient in zip(table.split(256), table.grad.split(256), strict=True):
        block = logits_of(rows).sub_(total[:, None]).exp_()
        queries.grad.addmm_(block, rows, alpha=1 / size)
        torch.mm(block.T, scaled, out=gradient)
    table.grad.index_add_(0, positives, scaled, alpha=-1)
    return (total - (queries * table[positives]).sum(1)).mean()


def fused_catalog(queries: Tensor, table: Tensor, positives: Tensor) -> Tensor:
    loss = functional.retrieval_loss(queries, table, positives)
    loss.backward()
    return loss.detach()


WAYS = {"ncf_fast": fused_catalog, "torch_by_queries": by_queries, "torch_by_items": by_items}


def catalog_way(name: str, items: int, size: int) -> tuple[Row, list[float]]:
    """Memory is the rise of the process's peak, so it includes the table and its gradient."""

    def batch(items: int, size: int) -> tuple[Tensor, Tensor, Tensor]:
        torch.manual_seed(0)
        queries, table = torch.randn(size, FACTORS), torch.randn(items, FACTORS).div_(8)
        return queries.requires_grad_(), table.requires_grad_(), popular_items(items, size)

    WAYS[name](*batch(300, 8))  # compiles
    before = measure.resident_bytes()
    queries, table, positives = batch(items, size)
    start, cpu_start = time.perf_counter(), time.process_time()
    loss = WAYS[name](queries, table, positives)
    row = {"implementation": name, "seconds": time.perf_counter() - start}
    row["cpu_seconds"] = time.process_time() - cpu_start
    if before is not None:
        taken = measure.resident_bytes() - before
        row |= {"megabytes": taken / 1e6, "over_table_and_gradient": taken / (2 * table.nbytes)}
    return row, [float(loss), float(queries.grad.norm()), float(table.grad.norm(dim=1).sum())]


def catalog(items: int, size: int) -> list[Row]:
    rows, results = [], []
    for name in WAYS:
        with measure.fresh_process() as process:
            row, result = process.submit(catalog_way, name, items, size).result()
        rows.append({"case": f"{size:,} queries, all {items:,} items"} | row)
        results.append(result)
        np.testing.assert_allclose(result, results[0], rtol=1e-3)
    return with_speedups(rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parts = "sampled", "sasrec", "catalog"
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--items", type=int, default=500_000, help="for sampled and sasrec")
    parser.add_argument("--batch-size", type=int, nargs="+", default=[256, 1024, 4096])
    parser.add_argument("--shared", type=int, default=1024, help="negatives in a shared set")
    parser.add_argument(
        "--catalog", type=int, nargs=2, default=[1_000_000, 4096], metavar=("N", "B")
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results")
    options = parser.parse_args()
    if min(options.items, options.shared, *options.batch_size, *options.catalog) < 1:
        parser.error("every size must be at least 1")
    torch.manual_seed(0)
    torch.set_flush_denormal(True)  # our kernels do, so the baselines should
    rows = []
    if "sampled" in options.only:
        for size, shared in itertools.product(options.batch_size, (options.shared, 0)):
            rows += sampled(options.items, size, shared)
    if "sasrec" in options.only:
        rows += whole_step(options.items)
    if "catalog" in options.only:
        rows += catalog(*options.catalog)
    print(report.table(rows, list(dict.fromkeys(column for row in rows for column in row))))
    if options.json:
        environment = measure.environment(argparse.Namespace(command="retrieval", words=None))
        environment["command"] = environment["command"].replace(
            "ncf-bench", f"python examples/{parser.prog}"
        )
        options.json.write_text(
            json.dumps({"environment": environment, "results": rows}, indent=1) + "\n"
        )
