"""On a GPU, each kernel variant must match the reference once before it sees real data.

The interpreter shows neither races nor miscompiles. A trial runs on random scratch tensors laid out
like the caller's, so that it compiles the very variant that the caller is about to launch. The
reference runs on the CPU.
"""

from collections.abc import Callable, Hashable
from functools import wraps
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from .. import reference
from ..contract import (
    Batch,
    Halves,
    KernelError,
    Model,
    Objective,
    Pairs,
    RowState,
    Rule,
    Seen,
    Table,
    terms_per_user,
)
from ..reference.ranking import all_scores
from . import operations, ranking
from .launch import INTERPRETED, is_abstract

CHECKED_DEVICES = set() if INTERPRETED else {"cuda"}
VERDICTS: dict[Hashable, str | None] = {}  # for each variant, what is wrong with it

# Of an output's norm. Rounding flips ReLUs that are near zero, which moves a gradient by far more
# than the rounding itself; for the same reason a variant fails only if every draw does.
TOLERANCE = {"fp32": 1e-3, "tf32": 0.1, "bf16": 0.1}
DRAWS = 3
ROWS, USERS, COLUMNS, SHARED = 50, 139, 3, 71  # several tiles, the last one ragged

Trial = tuple[Any, Any, float]  # what the kernels gave, what the reference gave, the tolerance


def variant(argument: Any) -> Hashable:
    """As much of an argument as a kernel can be specialised on."""
    if isinstance(argument, Tensor):
        return argument.dtype, argument.data_ptr() % 16 == 0
    if isinstance(argument, Table):
        return tuple(part if part is None else (variant(part), part.stride(0)) for part in argument)
    if isinstance(argument, RowState):
        return variant((argument.mean, argument.square))
    if isinstance(argument, Objective):
        return variant(argument[:3]), bool(argument.l2)
    if isinstance(argument, Rule):
        return variant(argument[:3])
    if isinstance(argument, Pairs):
        return variant(argument._replace(num_items=0)[:])
    return tuple(map(variant, argument)) if isinstance(argument, tuple) else argument


def mismatch(actual: Any, expected: Any, tolerance: float) -> str | None:
    for ours, theirs in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        if theirs is not None:
            error = (ours.cpu().double() - theirs.double()).norm()
            if not error <= tolerance * (theirs.double().norm() + 1e-3):
                return f"differs from the reference by {error / theirs.double().norm():.2g}"
    return None


def judge(trial: Callable[..., Trial], arguments: tuple[Any, ...]) -> str | None:
    for seed in range(DRAWS):
        try:
            with torch.device("cpu"), torch.inference_mode(False), torch.no_grad():  # noqa: SIM117
                with torch.autocast("cpu", enabled=False):
                    verdict = mismatch(*trial(torch.Generator().manual_seed(seed), *arguments))
        except (torch.OutOfMemoryError, IndexError):
            raise  # neither says anything about this variant
        except Exception as error:
            return f"could not be compiled or run ({type(error).__name__}: {error})"
        if verdict is None:
            break
    return verdict


def once_per_variant(
    name: str, anchor: Callable[..., Tensor], extra: Callable[..., Hashable] = lambda *_: None
) -> Callable[[Callable[..., Trial]], Callable[..., None]]:
    """Turn a trial into a check of an operation's arguments. `anchor` picks a tensor among them."""

    def decorate(trial: Callable[..., Trial]) -> Callable[..., None]:
        @wraps(trial)
        def check(*arguments: Any) -> None:
            tensor = anchor(*arguments)
            if tensor.device.type not in CHECKED_DEVICES or is_abstract(tensor):
                return
            key = name, tensor.device, variant(arguments), extra(*arguments)
            if key not in VERDICTS:
                if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
                    return  # a trial reads results back, which a graph cannot hold
                VERDICTS[key] = judge(trial, arguments)
            if VERDICTS[key] is not None:
                raise KernelError(
                    f"the Triton kernel for {name} on {tensor.device} {VERDICTS[key]}"
                )

        return check

    return decorate


def noise(generator: torch.Generator, *shape: int, scale: float = 1.0) -> Tensor:
    """Values that bf16 and tf32 hold exactly."""
    return (torch.randn(shape, generator=generator) * scale).bfloat16().float()


def placed(values: Any, like: Any) -> Any:
    """`values` with the device, dtype and alignment of `like`, through named tuples."""
    if isinstance(like, Table):
        return Table(*map(placed_rows, values, like))
    if hasattr(like, "_fields"):
        return values._make(map(placed, values, like))
    return placed_rows(values, like, keep_stride=False) if isinstance(like, Tensor) else values


def placed_rows(values: Any, like: Tensor | None, keep_stride: bool = True) -> Any:
    if like is None:
        return None
    skew = int(like.data_ptr() % 16 != 0)
    if not keep_stride or like.dim() < 2:
        return like.new_empty(skew + values.numel())[skew:].view(values.shape).copy_(values)
    rows, width = values.shape
    memory = like.new_zeros(skew + rows * like.stride(0) + width)
    table = memory.as_strided((rows, width), (like.stride(0), 1), skew)
    writable = rows if like.stride(0) else 1  # the rows of an expanded table are all one
    table[:writable] = values[:writable]
    return table


def on_host(arguments: Any) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.to("cpu", copy=True), arguments)


def scratch_head(generator: torch.Generator, model: Model) -> Tensor:
    shape = model.architecture
    head = noise(generator, shape.head_size, scale=0.25)
    for layer in shape.layers:
        layer.weight_of(head).mul_(2.0 ** (2 - layer.inputs.bit_length() // 2))
        layer.bias_of(head).abs_()  # so that a narrow layer is not dead
    return placed(head, model.head)


def scratch_inputs(generator: torch.Generator, model: Model, batch: Batch) -> tuple[Model, Batch]:
    shape = model.architecture
    user, item = (Table.from_packed(rows, shape) for rows in noise(generator, 2, ROWS, shape.width))
    shared = batch.shared is not None
    indices = Batch(
        torch.randint(ROWS, (USERS,), generator=generator),
        torch.randint(ROWS, (USERS, 1 if shared else COLUMNS), generator=generator),
        torch.randint(ROWS, (SHARED,), generator=generator) if shared else None,
        None if batch.seed is None else torch.tensor(7),
    )
    tables = placed(user, model.user), placed(item, model.item)
    scratch = Model(shape, *tables, scratch_head(generator, model), model.precision)
    return scratch, placed(indices, batch)


@once_per_variant("scores", lambda model, *_: model.head)
def check_score(generator: torch.Generator, model: Model, batch: Batch) -> Trial:
    inputs = scratch_inputs(generator, model, batch)
    return operations.score(*inputs), reference.score(*on_host(inputs)), TOLERANCE[model.precision]


@once_per_variant("the loss", lambda model, *_: model.head)
def check_loss(
    generator: torch.Generator, model: Model, batch: Batch, objective: Objective, gradients: bool
) -> Trial:
    model, batch = scratch_inputs(generator, model, batch)
    terms = terms_per_user(objective.kind, batch.items.shape[1])
    target, weight = noise(generator, 2, USERS, terms).sigmoid()
    scratch = Objective(
        objective.kind,
        placed_rows(target, objective.target, keep_stride=False),
        placed_rows(weight, objective.weight, keep_stride=False),
        l2=1e-3 if objective.l2 else 0.0,
        temperature=2.0,
    )
    inputs = model, batch, scratch, gradients
    return operations.loss(*inputs), reference.loss(*on_host(inputs)), TOLERANCE[model.precision]


@once_per_variant("top-k", lambda model, *_: model.head)
def check_top_k(generator: torch.Generator, model: Model, users: Halves, items: Halves) -> Trial:
    def scratch(rows: int, halves: Halves) -> Halves:
        parts = (part if part is None else noise(generator, rows, part.shape[1]) for part in halves)
        return placed(Halves(*parts), halves)

    unread = Table(None, None)
    model = model._replace(user=unread, item=unread, head=scratch_head(generator, model))
    inputs = model, scratch(19, users), scratch(300, items)
    scores = all_scores(*on_host(inputs))
    best = scores.argmax(1)
    scores.scatter_(1, best[:, None], -torch.inf)
    offsets = torch.arange(20, device=model.head.device)
    seen = Seen(offsets[:-1], offsets[1:], best.to(offsets.device, torch.int32))
    values, positions = ranking.top_k(*inputs, seen, 2)
    # Near-ties may swap, so positions are judged by their scores.
    actual = values, scores.gather(1, positions.cpu())
    tolerance = max(
        TOLERANCE[model.precision], 1e-2
    )  # torch's own setting may put the GEMM in tf32
    return actual, (scores.topk(2).values,) * 2, tolerance


def update_variant(table: Tensor, *_: Any) -> Hashable:
    return table.shape[1:], table.stride(0), torch.are_deterministic_algorithms_enabled()


@once_per_variant("row updates", lambda table, *_: table, update_variant)
def check_update(
    generator: torch.Generator,
    table: Tensor,
    state: RowState,
    ids: Tensor | None,
    gradients: Tensor,
    rule: Rule,
) -> Trial:
    def scratch(rows: int, like: Tensor | None) -> Any:
        return like if like is None else placed(noise(generator, rows, *like.shape[1:]).abs(), like)

    table = placed_rows(noise(generator, ROWS, *table.shape[1:]), table)
    actual = table, scratch(ROWS, state.mean), scratch(ROWS, state.square)
    expected, state = on_host(actual), RowState(*actual[1:])
    rule = placed(Rule(rule.kind, torch.tensor(3), torch.tensor(4.0), weight_decay=0.1), rule)
    for size in (ROWS,) if ids is None else (ROWS // 2, 3 * USERS):  # the kernel walks either way
        hot = (torch.rand(size, generator=generator) ** 4 * (ROWS - 5)).long()
        inputs = placed_rows(hot, ids), scratch(size, gradients), rule
        reference.update_rows(expected[0], RowState(*expected[1:]), *on_host(inputs))
        operations.update_rows(table, state, *inputs)
    return actual, expected, 1e-4 if table.dtype == torch.float32 else 1e-2


@once_per_variant("sampling", lambda _, positions, seed: positions)
def check_sample(
    generator: torch.Generator, pairs: Pairs, positions: Tensor, seed: Tensor
) -> Trial:
    def running(values: Tensor) -> Tensor:
        return F.pad(values.cumsum(0), (1, 0))

    seen = noise(generator, 20, ROWS) > 0
    users, items = seen.nonzero().T
    scratch = Pairs(users, items, running(seen.sum(1)), ROWS)
    if pairs.item_mass is not None:
        mass = torch.randint(1, 1000, (ROWS,), generator=generator)
        scratch = scratch._replace(item_mass=running(mass), seen_mass=running(mass[items]))
    positions = placed(torch.arange(len(users)), positions)
    inputs = placed(scratch, pairs), positions, COLUMNS, placed(torch.tensor(7), seed)
    return operations.sample(*inputs), reference.sample(*on_host(inputs)), 0.0
