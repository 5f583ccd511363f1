"""`FusedStep` against `zero_grad`, `backward` and `step`, from the same weights."""

import copy
import pickle

import pytest
import torch
from torch.nn import Linear, Parameter

from ncf_fast import nn
from ncf_fast.optim import FusedStep, LazyAdam, RowWiseAdagrad

on_numba = pytest.mark.parametrize("backend", ["numba"])


def ordinary(criterion, optimizer):
    def step(*batch, **named):
        optimizer.zero_grad()
        loss = criterion(*batch, **named)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


class Twins:
    """Two copies of a criterion, each with an optimizer. The first is stepped by `FusedStep`."""

    def __init__(self, criterion, kind=LazyAdam, **options):
        self.criteria = [criterion, copy.deepcopy(criterion)]
        # With a smaller eps, Adam would turn the rounding of a zero gradient into a whole step.
        options = {"lr": 0.01, "eps": 1e-3, "backend": criterion.model.backend, **options}
        self.optimizers = [kind(each.parameters(), **options) for each in self.criteria]
        self.fused = FusedStep(criterion, self.optimizers[0])

    def step(self, *batch, fused=True, **named):
        first, second = map(ordinary, self.criteria, self.optimizers)
        seed, losses = int(torch.randint(1000, ())), []
        for step in (self.fused if fused else first, second):
            torch.manual_seed(seed)
            losses.append(step(*batch, **named))
        weights = [each.state_dict() for each in self.criteria]
        states = [each.state_dict()["state"] for each in self.optimizers]
        for ours, theirs in (losses, weights, states):
            torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=1e-5)


def triples(users, items):
    return users, items[:, 0], items[:, 1:]


def labelled(users, items):
    return users, items, items > 9


def shared(users, items):
    return users, items[:, 0], items[:1]


CASES = {
    "bpr": (nn.BPRLoss, triples, {}),
    "bce_with_dropout": (nn.BCEWithLogitsLoss, labelled, {"dropout": 0.3}),
    "shared": (nn.SoftmaxLoss, shared, {"model": "mf", "cosine": True}),
    "shared_with_a_tower": (nn.SoftmaxLoss, shared, {}),
    "batch_norm": (nn.BCEWithLogitsLoss, labelled, {"batch_norm": True}),
    "dense": (nn.BPRLoss, triples, {"model": "gmf", "sparse": False}),
}


@pytest.mark.parametrize("name", CASES)
def test_it_equals_the_autograd_path(build, draw, name):
    loss, batch_of, options = CASES[name]
    module, _ = build(**{"sparse": True} | options)
    start = module.item_embedding.weight.clone()
    twins = Twins(loss(module, l2=0.01), weight_decay=0.01)
    for rows in (9, 5):
        twins.step(*batch_of(*draw(rows)))
    assert (module.item_embedding.weight - start).abs().max() > 1e-3
    assert all(parameter.grad is None for parameter in module.parameters())


@on_numba
@pytest.mark.parametrize("model", ["mf", "neumf"])
def test_row_wise_adagrad(build, draw, model):
    twins = Twins(nn.BPRLoss(build(model, sparse=True)[0]), RowWiseAdagrad)
    for _ in range(2):
        twins.step(*triples(*draw()))


@on_numba
def test_sums_weights_keywords_and_an_empty_batch(build, draw):
    twins = Twins(nn.SoftmaxLoss(build(sparse=True)[0], temperature=0.5, reduction="sum"))
    for rows in (9, 0, 1):
        users, positives, negatives = triples(*draw(rows))
        twins.step(users.int(), positives, negatives=negatives, weight=torch.rand(rows).double())


# Each gives positional and named arguments. Some are square, where a transposed copy would fit.
FORMS = {
    "negatives": (nn.BPRLoss, lambda u, i: ((u, i[:, 0], i[:, 1:]), {})),
    "one_negative": (nn.BPRLoss, lambda u, i: ((u.int(), i[:, 0], i[:, 1]), {})),
    "shared": (nn.SoftmaxLoss, lambda u, i: ((u, i[:, 0], i[:1, 1:]), {})),
    "repeated": (nn.BPRLoss, lambda u, i: ((u, i[:, 0], i[:1, 1:]), {})),
    "named": (nn.BPRLoss, lambda u, i: ((u,), {"negatives": i[:, 1], "positives": i[:, 0]})),
    "user_weights": (nn.BPRLoss, lambda u, i: (triples(u, i), {"weight": torch.rand(4)})),
    "term_weights": (nn.BPRLoss, lambda u, i: (triples(u, i), {"weight": torch.rand(4, 4)})),
    "labels": (nn.BCEWithLogitsLoss, lambda u, i: (labelled(u, i[:, 1:]), {})),
    "one_label": (nn.BCEWithLogitsLoss, lambda u, i: (labelled(u, i[:, 0]), {})),
}


@on_numba
@pytest.mark.parametrize("options", [{"model": "mf"}, {"dropout": 0.3}], ids=["mf", "dropout"])
@pytest.mark.parametrize("form", FORMS)
def test_batches_like_the_last_are_read_afresh_and_left_unchanged(build, draw, form, options):
    loss, arguments_of = FORMS[form]
    twins = Twins(loss(build(sparse=True, **options)[0]))
    calls = [arguments_of(*draw(4, 5)) for _ in range(3)]
    before = copy.deepcopy(calls)
    for batch, named in calls:
        twins.step(*batch, **named)
    torch.testing.assert_close(calls, before, rtol=0, atol=0)


@on_numba
@pytest.mark.parametrize("shape", [(7, 3), (2, 6), (1, 2)], ids=str)
def test_ids_of_one_shape_may_come_with_any_strides(build, draw, shape):
    twins = Twins(nn.BPRLoss(build(sparse=True)[0]))
    layouts = (
        lambda ids: ids,
        lambda ids: ids.contiguous(),
        lambda ids: ids.t().contiguous().t(),
        lambda ids: torch.stack([ids + 99, ids], -1)[..., 1],
        lambda ids: ids[:1].expand_as(ids),
    )
    for layout in layouts:
        twins.step(*map(layout, triples(*draw(*shape))))


@on_numba
def test_every_loss_is_a_tensor_of_its_own(build, draw):
    twins = Twins(nn.BPRLoss(build(sparse=True)[0]))
    batches = [triples(*draw()) for _ in range(70)]
    losses = [twins.fused(*batch).detach_() for batch in batches]
    step = ordinary(twins.criteria[1], twins.optimizers[1])
    torch.testing.assert_close(losses, [step(*batch) for batch in batches], rtol=1e-4, atol=1e-4)


@on_numba
def test_inference_mode_does_not_reach_later_losses(build, draw):
    fused, batch = Twins(nn.BPRLoss(build(sparse=True)[0])).fused, triples(*draw())
    fused(*batch)
    with torch.inference_mode():
        for _ in range(40):
            fused(*batch)
    assert not fused(*batch).is_inference()


@on_numba
@pytest.mark.filterwarnings("error")
def test_schedulers_groups_and_ordinary_steps_in_between(build, draw):
    def in_groups(parameters, **options):
        user, item, *head = parameters
        return LazyAdam([{"params": [user, item]}, {"params": head, "eps": 0.1}], **options)

    twins = Twins(nn.BPRLoss(build(sparse=True)[0]), in_groups, backend="auto")
    one_cycle = torch.optim.lr_scheduler.OneCycleLR  # which changes the betas too
    schedulers = [one_cycle(each, [0.1, 0.02], total_steps=8) for each in twins.optimizers]
    for fused in (True, True, False, True, False, False, True):
        twins.step(*triples(*draw()), fused=fused)
        for scheduler in schedulers:
            scheduler.step()


def load_saved_state(criterion, optimizer):
    saved = copy.deepcopy(optimizer.state_dict())
    for state in saved["state"].values():
        state["step"] += 5
        state["exp_avg"] *= -1
    optimizer.load_state_dict(saved)


def replace_a_tables_memory(criterion, optimizer):
    table = criterion.model.item_embedding.weight
    table.data = table.data.flip(0)


def replace_a_layer(criterion, optimizer):
    torch.manual_seed(1)
    criterion.model.head.output = Linear(9, 1)
    optimizer.add_param_group({"params": criterion.model.head.output.parameters()})
    optimizer.state.clear()


CHANGES = {
    "state": load_saved_state,
    "memory": replace_a_tables_memory,
    "layer": replace_a_layer,
    "values": lambda criterion, _: criterion.model.head.output.weight.data.mul_(2),
    "l2": lambda criterion, _: setattr(criterion, "l2", 0.5),
    "mode": lambda criterion, _: criterion.eval(),
    "rate": lambda _, optimizer: optimizer.param_groups[0].update(lr=torch.tensor(0.1)),
}


@on_numba
@pytest.mark.parametrize("change", CHANGES)
def test_it_follows_a_change_between_steps(build, draw, change):
    twins = Twins(nn.BPRLoss(build(sparse=True, dropout=0.2)[0]))
    twins.step(*triples(*draw()))
    for pair in zip(twins.criteria, twins.optimizers, strict=True):
        CHANGES[change](*pair)
    twins.step(*triples(*draw()))


@on_numba
def test_a_pickled_step_trains_its_own_copy(build, draw):
    twins = Twins(nn.BPRLoss(build(sparse=True)[0]))
    twins.step(*triples(*draw()))
    twins.fused = pickle.loads(pickle.dumps(twins.fused))
    twins.criteria[0], twins.optimizers[0] = twins.fused.criterion, twins.fused.optimizer
    twins.step(*triples(*draw()))


def step_one_table(module, optimizer):
    module.user_embedding.weight.grad = torch.zeros(23, 8)
    optimizer.step()


def split_the_tables(module, optimizer):
    table = optimizer.param_groups[0]["params"].pop(0)
    optimizer.add_param_group({"params": [table], "lr": 0.5})


def grow_a_table(module, optimizer):
    module.item_embedding.weight.data = torch.ones(40, 8)


def free_a_moment(module, optimizer):
    optimizer.state[module.item_embedding.weight]["exp_avg"].untyped_storage().resize_(0)


REFUSED = {
    "frozen parameter, head.output.bias": lambda m, _: m.head.output.bias.requires_grad_(False),
    "lacks head.output.bias": lambda m, _: setattr(m.head.output, "bias", Parameter(torch.ones(1))),
    "parametrized": lambda m, _: torch.nn.utils.parametrizations.weight_norm(m.head.output),
    "BatchNorm in eval mode": lambda m, _: m.eval(),
    "step hooks": lambda _, o: o.register_step_pre_hook(print),
    "maximize": lambda _, o: o.param_groups[0].update(maximize=True),
    "different numbers of steps": step_one_table,
    "the two tables different options": split_the_tables,
    "state does not fit": grow_a_table,
    "no memory of its own": free_a_moment,
}


@on_numba
@pytest.mark.parametrize("cause", REFUSED)
def test_what_it_cannot_do_is_refused_by_name_and_changes_nothing(build, draw, cause):
    module, _ = build(sparse=True, batch_norm=cause.startswith("BatchNorm"))
    optimizer = LazyAdam(module.parameters())
    step = FusedStep(nn.BPRLoss(module), optimizer)
    step(*triples(*draw()))
    REFUSED[cause](module, optimizer)
    before = copy.deepcopy(module.state_dict())
    with pytest.raises(ValueError, match=cause):
        step(*triples(*draw()))
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)


@on_numba
def test_other_criteria_optimizers_and_batches_are_refused(build, draw):
    class Doubled(nn.BPRLoss):
        def forward(self, *batch):
            return 2 * super().forward(*batch)

    twins = Twins(nn.BPRLoss(build(sparse=True)[0]))
    module, optimizer = twins.criteria[0].model, twins.optimizers[0]
    with pytest.raises(TypeError, match="not Doubled"):
        FusedStep(Doubled(module), optimizer)
    with pytest.raises(TypeError, match="not SGD"):
        FusedStep(nn.BPRLoss(module), torch.optim.SGD(module.parameters()))
    with pytest.raises(ValueError, match="reduction 'none'"):
        FusedStep(nn.BPRLoss(module, reduction="none"), optimizer)
    users, positives, negatives = triples(*draw())
    with pytest.raises(ValueError, match="require a gradient"):
        twins.fused(users, positives, negatives, weight=torch.ones(9, requires_grad=True))
    with pytest.raises(IndexError, match="item index 31"):
        twins.fused(users, positives, torch.full_like(negatives, 31))
    twins.step(users, positives, negatives)  # so neither was counted as a step
    with pytest.raises(IndexError, match="user index -1"):
        twins.fused(torch.full_like(users, -1), positives, negatives)
    twins.step(users, positives, negatives)
