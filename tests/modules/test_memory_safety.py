"""Whatever is done to tables, heads and optimizer state gives the right result or an error.

A kernel that followed a wrong address would end the whole test run, or give other numbers.
"""

import copy
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import Dropout, Linear, Parameter, Sequential
from torch.testing._internal.two_tensor import TwoTensor

from ncf_fast import evaluate, nn, optim

pytestmark = pytest.mark.filterwarnings("ignore:ncf_fast is using plain PyTorch")
REFUSALS = (ValueError, TypeError, IndexError, RuntimeError, AttributeError)
SIZES = {"factors": 5, "mlp_dim": 3, "hidden": (6, 4)}

CHANGES = {
    "more rows": lambda x: torch.cat([x, x.repeat(50, *[1] * (x.dim() - 1))]),
    "fewer rows": lambda x: x[: len(x) // 2].clone(),
    "wider": lambda x: torch.cat([x, x], -1),
    "narrower": lambda x: x[..., :-1].clone(),
    "transposed": lambda x: x.t().contiguous(),
    "flat": lambda x: x.flatten(),
    "float64": lambda x: x.double(),
    "float16": lambda x: x.half(),
    "bfloat16": lambda x: x.bfloat16(),
    "column-major": lambda x: x.t().contiguous().t(),
    "every other column": lambda x: x.repeat_interleave(2, -1)[..., ::2],
    "window": lambda x: F.pad(x, (1, 2), value=torch.nan)[..., 1:-2],
    "broadcast": lambda x: x[:1].expand_as(x),
    "copied": lambda x: x.clone(),
}


class Doubled(Linear):
    def forward(self, inputs):
        return 2 * super().forward(inputs)


REPLACEMENTS = {
    "wrapped": lambda layer: Sequential(Dropout(0.0), layer),
    "removed": lambda layer: None,
    "wider": lambda layer: Linear(layer.in_features, 40 * layer.out_features),
    "narrower": lambda layer: Linear(1, layer.out_features),
    "without bias": lambda layer: Linear(layer.in_features, layer.out_features, bias=False),
    "subclass": lambda layer: Doubled(layer.in_features, layer.out_features),
    "new": lambda layer: Linear(layer.in_features, layer.out_features),
    "parametrized": torch.nn.utils.parametrizations.weight_norm,
}


class Loop:
    """A module and its optimizer, after one step."""

    def __init__(self, backend="auto", model="neumf", optimizer=optim.LazyAdam, **options):
        torch.manual_seed(0)
        self.module = nn.NCF(9, 12, model, **SIZES, backend=backend, **options)
        for parameter in self.module.parameters():
            parameter.data.normal_(std=0.5)
        self.optimizer = optimizer(self.module.parameters(), 0.1, eps=1e-3, backend=backend)
        self.step()

    def batch(self):
        """It takes in the last row of each table, however many there are now."""
        users, items = (
            torch.arange(-1, 5) % n for n in (self.module.num_users, self.module.num_items)
        )
        return users, torch.stack([items, items.roll(1)], 1)

    def step(self):
        users, items = self.batch()
        self.module.zero_grad()
        nn.BPRLoss(self.module)(users, items[:, 0], items[:, 1]).backward()
        self.optimizer.step()
        self.module.zero_grad()
        return [parameter.detach().float() for parameter in self.module.parameters()]

    def abuse(self, part, index, how):
        parameters = self.optimizer.param_groups[0]["params"]
        parameter = parameters[index % len(parameters)]
        state, head = self.optimizer.state[parameter], self.module.head
        if part in ("parameter", "parameter and state"):
            parameter.data = CHANGES[how](parameter.data)
        if part in ("state", "parameter and state"):
            state.update({name: CHANGES[how](x) for name, x in state.items() if name != "step"})
        if part == "layer" and isinstance(head.output, Linear):
            torch.manual_seed(1)
            if index % 2:
                head.output = REPLACEMENTS[how](head.output)
            elif head.layers and isinstance(head.layers[-1], Linear):
                head.layers[-1] = REPLACEMENTS[how](head.layers[-1])


def plain_scores(module, users, items):
    """What the module's own layers compute, when each is really called."""
    head, split = copy.deepcopy(module.head).float(), module.head.architecture.mlp_dim
    q = module.item_embedding.weight[items].float()
    p = module.user_embedding.weight[users, None].float().expand(*items.shape, -1)
    tower, product = torch.cat([p[..., :split], q[..., :split]], -1), (p * q)[..., split:]
    for layer in head.layers:
        tower = layer(tower).relu()
    if head.model == "mf":
        return product.sum(-1)
    return head.output(torch.cat([tower, product], -1))[..., 0]


def abuses(part, changes):
    # Low indices are the tables, and they come up more often.
    return st.tuples(
        st.just(part), st.integers(0, 1) | st.integers(0, 7), st.sampled_from(list(changes))
    )


ABUSES = st.one_of(
    *(abuses(part, CHANGES) for part in ("parameter", "state", "parameter and state")),
    abuses("layer", REPLACEMENTS),
)


def test_abuse_gives_the_references_result_or_an_error():
    outcomes = Counter()

    def check(name, ours, expected, tolerance):
        try:
            result = ours()
        except REFUSALS:
            outcomes[name, "refused"] += 1
            return
        outcomes[name, "served"] += 1
        torch.testing.assert_close(
            result, expected(), rtol=tolerance, atol=tolerance, check_dtype=False
        )

    @settings(max_examples=300, derandomize=True, database=None, deadline=None)
    @given(
        model=st.sampled_from(["neumf", "gmf", "mf"]),
        optimizer=st.sampled_from([optim.LazyAdam, optim.RowWiseAdagrad]),
        sparse=st.booleans(),
        abuses=st.lists(ABUSES, min_size=1, max_size=2),
    )
    def run(model, optimizer, sparse, abuses):
        ours, theirs = (
            Loop(name, model, optimizer, sparse=sparse) for name in ("auto", "reference")
        )
        for abuse in abuses:
            ours.abuse(*abuse)
            theirs.abuse(*abuse)
        is_rounded = any(how in ("float16", "bfloat16") for *_, how in abuses)
        tolerance, module = 0.05 if is_rounded else 1e-4, ours.module

        def best_scores():
            users = ours.batch()[0]
            items = torch.arange(module.num_items).expand(len(users), -1)
            return plain_scores(module, users, items).amax(1, keepdim=True)

        with torch.no_grad():
            check(
                "scores",
                lambda: module(*ours.batch()),
                lambda: plain_scores(module, *ours.batch()),
                tolerance,
            )
            check("top_k", lambda: module.top_k(ours.batch()[0], 1)[0], best_scores, tolerance)
        check("step", ours.step, theirs.step, tolerance)

    run()
    assert len(outcomes) == 6
    assert min(outcomes.values()) >= 30, outcomes


@pytest.mark.parametrize(
    ("abuse", "cause"),
    [
        (("parameter", 1, "more rows"), r"state does not fit.*\[612, 8\], not \[12, 8\]"),
        (("state", 0, "float64"), "state does not fit.*float32, not torch.float64"),
        (("state", 2, "column-major"), "state does not fit.*contiguous"),
        (("layer", 1, "wrapped"), "head.output must be a plain Linear.*not Sequential"),
        (("layer", 1, "removed"), "head.output must be a plain Linear.*not NoneType"),
        (("layer", 0, "wider"), r"head.layers\[1\].weight must be \[4, 6\]"),
        (("layer", 0, "subclass"), "not Doubled"),
    ],
    ids=str,
)
@pytest.mark.parametrize("sparse", [False, True])
def test_a_refused_step_names_the_cause_and_is_not_counted(abuse, cause, sparse):
    loop = Loop(sparse=sparse)
    loop.abuse(*abuse)
    with pytest.raises(ValueError, match=cause):
        loop.step()
    parameter = loop.optimizer.param_groups[0]["params"][abuse[1]]
    assert loop.optimizer.state[parameter]["step"] == 1


@pytest.mark.parametrize(
    "abuse",
    [
        ("parameter and state", 1, "more rows"),
        ("parameter", 0, "column-major"),
        ("parameter", 1, "window"),
        ("layer", 0, "new"),
        ("layer", 1, "parametrized"),
    ],
    ids=str,
)
def test_harmless_habits_are_served(abuse):
    loops = [Loop(backend, sparse=True) for backend in ("numba", "reference")]
    for loop in loops:
        loop.abuse(*abuse)
    torch.testing.assert_close(*(loop.step() for loop in loops), rtol=1e-4, atol=1e-4)


def test_a_step_in_float64_and_then_one_in_float32_is_refused():
    loop = Loop(sparse=True, dtype=torch.float64)
    loop.module.float()
    with pytest.raises(ValueError, match="make a new optimizer"):
        loop.step()
    loop.optimizer.load_state_dict(loop.optimizer.state_dict())  # which recasts it
    assert all(parameter.isfinite().all() for parameter in loop.step())


def test_memory_that_is_freed_or_only_wrapped_is_refused():
    loop = Loop(model="mf", sparse=True)
    table = loop.module.item_embedding.weight
    loop.optimizer.state[table]["exp_avg"].untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="no memory of its own"):
        loop.step()
    loop.module.item_embedding.weight = Parameter(TwoTensor(table.data, table.data.clone()))
    with pytest.raises(ValueError, match="no memory of its own"):
        loop.module(*loop.batch())
    loop.module.item_embedding.weight = table
    table.untyped_storage().resize_(16)
    for call in (loop.step, lambda: loop.module.top_k(torch.tensor([0]), 1)):
        with pytest.raises(ValueError, match="no memory of its own"):
            call()


def test_a_head_whose_memory_was_freed_is_refused():
    loop = Loop()
    loop.module.head.output.weight.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=r"head\.output has no memory of its own"):
        loop.step()


@pytest.mark.parametrize("how", ["wider", "narrower"])
def test_top_k_refuses_a_table_as_forward_does(how):
    loop = Loop()
    loop.abuse("parameter", 1, how)
    for call in (lambda: loop.module(*loop.batch()), lambda: loop.module.top_k(torch.arange(2), 1)):
        with pytest.raises(ValueError, match=r"item_table must be \[rows, 8\]"):
            call()


def test_a_seen_index_beyond_32_bits_is_an_error():
    with pytest.raises(IndexError, match="32 bits"):
        Loop().module.top_k(torch.tensor([0]), 3, seen=([0, 1], [2**32 + 1]))


def test_a_recommender_with_column_major_tables_gives_the_same_scores(trained, halves):
    model = copy.deepcopy(trained)
    for table in (model.module_.user_embedding.weight, model.module_.item_embedding.weight):
        table.data = CHANGES["column-major"](table.data)

    def results(model):
        user, items = model.user_ids_[0], model.item_ids_
        sampled = evaluate(model, halves[1], negatives=20, random_state=0)
        folded_in = model.recommend_from_history(items[:3])[1]
        return model.predict(user, items), model.recommend(user)[1], folded_in, sampled

    torch.testing.assert_close(results(model), results(trained), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    "other",
    [
        torch.optim.AdamW,
        lambda parameters: torch.optim.Adam(parameters, maximize=True),
        lambda parameters: torch.optim.Adam(parameters, amsgrad=True),
        torch.optim.NAdam,
        optim.RowWiseAdagrad,
        lambda parameters: torch.optim.Adam([Parameter(torch.ones(5, 7))]),
    ],
    ids=["AdamW", "maximize", "amsgrad", "NAdam", "Adagrad", "transposed"],
)
def test_state_that_would_be_misread_is_refused(other):
    table = Parameter(torch.ones(7, 5))
    saved, ours = other([table]), optim.LazyAdam([table])
    (stepped,) = saved.param_groups[0]["params"]
    stepped.grad = torch.ones_like(stepped)
    saved.step()
    with pytest.raises(ValueError, match=r"cannot follow|does not fit"):
        ours.load_state_dict(saved.state_dict())
    assert ours.state_dict() == optim.LazyAdam([table]).state_dict()
