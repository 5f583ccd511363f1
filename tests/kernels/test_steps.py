"""The bound steps of every back end against the float64 model under torch's own SGD."""

from dataclasses import replace

import pytest
import torch

from ncf_fast.ops.allocation import new_state
from ncf_fast.ops.backends import why_not
from ncf_fast_kernels import counter, cpu, reference
from ncf_fast_kernels.architecture import Architecture
from ncf_fast_kernels.contract import (
    Batch,
    Draws,
    KernelError,
    Learner,
    Objective,
    Rule,
    SortedPairs,
)
from ncf_fast_kernels.cpu.steps import Division
from ncf_fast_kernels.reference.steps import Operations, loop_over_steps
from ncf_fast_kernels.traits import LOSSES, OPTIMIZERS, terms_per_user
from oracle import Oracle, assert_matches, flatten, moved

NEUMF, MF = Architecture(5, 7, (9, 4)), Architecture(7, 0, (), has_output=False)
POSITIVES, BATCH_SIZE, NEGATIVES, FIRST_STEP = 21, 8, 2, 3  # so the third step is short
RATE, HEAD_RATE = 0.2, 0.05


def learner_of(oracle, device="cpu", optimizer="sgd"):
    model, traits = oracle.as_model(device), OPTIMIZERS[optimizer]
    parameters = torch.cat(model.user.parts, 1), torch.cat(model.item.parts, 1), model.head
    step, rate, head_rate = (torch.tensor(x, device=device) for x in (FIRST_STEP, RATE, HEAD_RATE))
    rule = Rule(traits.rule, step, rate, eps=1e-3)
    return Learner(
        oracle.architecture,
        parameters,
        tuple(new_state(rule.kind, parameter) for parameter in parameters),
        rule,
        rule._replace(lr=head_rate),
        torch.zeros((), dtype=torch.float64, device=device),
        is_dense=traits.is_dense,
    )


def draws_on(device, shared=False):
    generator = torch.Generator().manual_seed(0)
    seen = torch.rand(23, 31, generator=generator) < 0.2
    users, items = seen.nonzero().T.int().contiguous()
    offsets = torch.nn.functional.pad(seen.sum(1).cumsum(0), (1, 0))
    pairs = moved(SortedPairs(users, items, offsets, 31), device)
    positions = torch.randperm(len(users), generator=generator)[:POSITIVES]
    weights = 0.5 + torch.rand(len(users), generator=generator)
    return moved(Draws(pairs, positions, NEGATIVES, torch.tensor(11), shared, weights), device)


def oracle_steps(oracle, draws, kind):
    """Trains the oracle. Gives its sum of loss x positives, and the steps' batches as one."""
    shape, loss_sum, steps = oracle.architecture, 0.0, []
    tables = [p for name, p in oracle.named_parameters() if name.startswith(("user", "item"))]
    groups = [{"params": tables}, {"params": list(oracle.head_parameters()), "lr": HEAD_RATE}]
    optimizer = torch.optim.SGD(groups, lr=RATE)
    for step, positions in enumerate(draws.positions.split(BATCH_SIZE), FIRST_STEP):
        users, items, *_ = reference.sample(draws.pairs, positions, NEGATIVES, draws.seed)
        if draws.shared:
            items[:, 1:] = reference.sampling.sample_shared(
                draws.pairs, NEGATIVES, draws.seed + step
            )
        labels = (torch.arange(1 + NEGATIVES) == 0).float().expand(items.shape)
        weight = draws.weights[positions, None].expand(-1, terms_per_user(kind, 1 + NEGATIVES))
        objective = Objective(kind, labels, weight, 0.01, 0.7, 1 / weight.numel())
        objective = objective._replace(masks_columns=draws.shared)
        pairs, units = torch.arange(items.numel()), torch.arange(sum(shape.hidden))
        keep = counter.keeps(draws.seed + step, pairs, units, shape.dropout)
        loss = oracle.loss(users, items, objective, keep)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        loss_sum += len(users) * loss.detach()
        steps.append((users, items, labels, weight))
    return loss_sum, [torch.cat(parts) for parts in zip(*steps, strict=True)]


@pytest.mark.parametrize(
    ("shape", "kind", "source"),
    [
        (replace(NEUMF, dropout=0.3), "bpr", "draws"),
        (NEUMF, "bce", "draws"),
        (NEUMF, "bce", "batch"),
        (MF, "softmax", "draws"),
        (MF, "softmax", "shared"),
        (NEUMF, "softmax", "shared"),
        (replace(NEUMF, batch_norm=True), "bpr", "batch"),
    ],
)
def test_steps_follow_the_float64_model(backend, device, shape, kind, source):
    oracle = Oracle(shape)
    learner = learner_of(oracle, device)
    if reason := why_not(backend.NAME, learner.model):
        pytest.skip(f"{backend.NAME} declines: {reason}")
    shared = source == "shared"
    loss_sum, (users, items, labels, weight) = oracle_steps(oracle, draws_on("cpu", shared), kind)
    examples, objective = draws_on(device, shared), Objective(kind, l2=0.01, temperature=0.7)
    if source == "batch":
        examples = moved(Batch(users, items), device)
        target = labels if LOSSES[kind].needs_target else None
        objective = moved(objective._replace(target=target, weight=weight), device)

    statistics = backend.bind_steps(learner)(examples, objective, BATCH_SIZE).statistics

    user, item, head = learner.parameters
    assert_matches(user, torch.cat([oracle.user_mlp.weight, oracle.user_gmf.weight], 1).detach())
    assert_matches(item, torch.cat([oracle.item_mlp.weight, oracle.item_gmf.weight], 1).detach())
    assert_matches(head, flatten(oracle.head_parameters()).detach())
    assert_matches(learner.loss_sum, loss_sum)
    assert learner.rule.step == FIRST_STEP + 3
    if shape.batch_norm:
        assert len(statistics) == 3
        assert_matches(statistics[-1], oracle.statistics(POSITIVES % BATCH_SIZE * items.shape[1]))
    else:
        assert statistics is None


@pytest.mark.parametrize("shared", [False, True], ids=["own", "shared"])
def test_steps_take_log_probabilities_as_the_reference_does(backend, device, shared):
    objective = Objective("softmax", temperature=0.7, log_probability=-torch.arange(31) / 7)
    learner, expected = learner_of(Oracle(MF), device), learner_of(Oracle(MF), "cpu")
    backend.bind_steps(learner)(draws_on(device, shared), moved(objective, device), BATCH_SIZE)
    reference.bind_steps(expected)(draws_on("cpu", shared), objective, BATCH_SIZE)
    assert_matches(learner.parameters[1], expected.parameters[1].double())
    assert_matches(learner.loss_sum, expected.loss_sum)


@pytest.mark.parametrize("shared", [False, True], ids=["own", "shared"])
def test_steps_draw_by_the_items_masses_as_the_reference_does(backend, device, shared):
    draws, mass = draws_on("cpu", shared), 1 + torch.arange(31) ** 3
    pairs = draws.pairs._replace(
        item_mass=torch.nn.functional.pad(mass.cumsum(0), (1, 0)),
        seen_mass=torch.nn.functional.pad(mass[draws.pairs.items].cumsum(0), (1, 0)),
    )
    draws = draws._replace(pairs=pairs)
    learner, expected = learner_of(Oracle(MF), device), learner_of(Oracle(MF), "cpu")
    backend.bind_steps(learner)(moved(draws, device), Objective("softmax"), BATCH_SIZE)
    reference.bind_steps(expected)(draws, Objective("softmax"), BATCH_SIZE)
    assert_matches(learner.parameters[1], expected.parameters[1].double())


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_every_optimizer_leaves_the_references_weights_and_state(backend, device, optimizer):
    if backend is reference:
        pytest.skip("it is the definition")
    results = []
    for module, place in ((backend, device), (reference, "cpu")):
        learner = learner_of(Oracle(NEUMF), place, optimizer)
        module.bind_steps(learner)(draws_on(place), Objective("bpr"), BATCH_SIZE)
        results.append([learner.parameters, [(s.mean, s.square) for s in learner.states]])
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-5, check_device=False)


GMF = Architecture(37, 0, ())
DIVISIONS = [Division(2, 6), Division(1, 1, by_user=True), Division(2, 6, by_user=True)]


def divide_as(monkeypatch, division):
    """Sizes this small are never divided. The last step has fewer positives than six shares."""
    monkeypatch.setattr(cpu.steps, "division_of", lambda *_: division)


@pytest.mark.usefixtures("two_threads")
@pytest.mark.parametrize(
    ("shape", "kind", "source", "division"),
    [
        *(
            (shape, kind, "draws", division)
            for shape in (MF, GMF, replace(GMF, cosine=True))
            for kind in ("bpr", "bce", "softmax")
            for division in DIVISIONS
        ),
        (replace(NEUMF, dropout=0.3), "bpr", "draws", Division(2, 6)),
        (NEUMF, "bce", "batch", Division(2, 6)),
        (MF, "softmax", "shared", Division(3, 6)),
        (NEUMF, "bce", "draws", Division(2, 6, by_user=True)),
        (MF, "softmax", "shared", Division(3, 6, by_user=True)),
    ],
)
def test_every_division_of_a_cpu_step_follows_the_float64_model(
    monkeypatch, shape, kind, source, division
):
    divide_as(monkeypatch, division)
    test_steps_follow_the_float64_model(cpu, "cpu", shape, kind, source)


@pytest.mark.usefixtures("two_threads")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("optimizer", ["lazy_adam", "rowwise_adagrad"])
@pytest.mark.parametrize("division", DIVISIONS)
def test_a_divided_step_leaves_the_weights_and_state_that_a_whole_one_does(
    monkeypatch, division, optimizer, dtype
):
    objective = Objective("softmax", l2=0.01, log_probability=-torch.arange(31) / 7)
    results = []
    for each in (division, Division(1, 1)):
        divide_as(monkeypatch, each)
        learner = learner_of(Oracle(replace(GMF, cosine=True)), optimizer=optimizer)
        user, item, head = learner.parameters
        learner = learner._replace(parameters=(user.to(dtype), item.to(dtype), head))
        cpu.bind_steps(learner)(draws_on("cpu"), objective, BATCH_SIZE)
        results.append([learner.parameters, [(s.mean, s.square) for s in learner.states]])
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize(
    ("shape", "division"),
    [
        (GMF, Division(3, 6)),
        (GMF, Division(3, 6, by_user=True)),
        (NEUMF, Division(3, 6)),
        (NEUMF, Division(3, 6, by_user=True)),
    ],
)
def test_a_cpu_step_gives_the_same_bits_whichever_thread_takes_its_shares(
    monkeypatch, shape, division
):
    divide_as(monkeypatch, division)
    results = []
    for worker in range(division.threads):
        monkeypatch.setattr(cpu.steps, "run_tasks", lambda task, _, alone=worker: task(alone))
        learner = learner_of(Oracle(shape), optimizer="lazy_adam")
        cpu.bind_steps(learner)(draws_on("cpu"), Objective("softmax"), BATCH_SIZE)
        results.append([learner.parameters, learner.loss_sum])
    assert not results[0][0][1].equal(learner_of(Oracle(shape)).parameters[1])
    torch.testing.assert_close(results[:-1], results[1:], rtol=0, atol=0)


@pytest.mark.usefixtures("two_threads")
def test_a_user_whose_pairs_span_several_shares_is_updated_once(monkeypatch):
    divide_as(monkeypatch, Division(2, 6, by_user=True))
    draws = draws_on("cpu")
    draws = draws._replace(positions=draws.positions % draws.pairs.offsets[2])
    given = draws.positions.clone()
    results = []
    for module in (cpu, reference):
        learner = learner_of(Oracle(GMF), optimizer="lazy_adam")
        module.bind_steps(learner)(draws, Objective("softmax"), BATCH_SIZE)
        results.append([learner.parameters, [(s.mean, s.square) for s in learner.states]])
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-5)
    assert draws.positions.equal(given)


def test_an_update_that_fails_its_check_leaves_the_whole_step_untaken():
    def refuse_the_head(table, *_):
        if table.dim() == 1:
            raise KernelError("wrong sums")

    learner = learner_of(Oracle(NEUMF))
    operations = Operations(
        reference.sample, reference.loss, reference.update_rows, refuse_the_head
    )
    with pytest.raises(KernelError):
        loop_over_steps(operations, learner, draws_on("cpu"), Objective("bpr"), BATCH_SIZE)
    torch.testing.assert_close(learner.parameters, learner_of(Oracle(NEUMF)).parameters)


@pytest.mark.parametrize("backend", ["reference", "numba"], indirect=True)
def test_an_unknown_loss_or_rule_is_an_error(backend):
    learner = learner_of(Oracle(MF))
    batch = Batch(torch.tensor([1]), torch.tensor([[2, 3]]))
    with pytest.raises(ValueError, match="unknown loss 'hinge'"):
        backend.loss(learner.model, batch, Objective("hinge"), True)
    table, rule = learner.parameters[0], learner.rule._replace(kind="lion")
    with pytest.raises(ValueError, match="unknown update rule 'lion'"):
        backend.update_rows(table, learner.states[0], None, torch.ones_like(table), rule)
