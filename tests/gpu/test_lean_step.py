"""What the Triton back end's lean step promises beyond the contract."""

from dataclasses import replace

import pytest
import torch

from ncf_fast.ops.allocation import new_state
from ncf_fast_benchmarks.shapes import SHAPES
from ncf_fast_kernels import gpu, reference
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
from ncf_fast_kernels.gpu import first_use, steps, tiling
from oracle import Oracle, moved

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
COSINE = Architecture(20, 0, (), cosine=True)
ROWS = 90
pytestmark = pytest.mark.any_device


def learner_of(shape, device, kind="adam", precision="fp32", dtype=torch.float32, margin=0):
    """With a margin, the tables are views of wider ones, as in the first stage of a default fit."""
    model = Oracle(shape, ROWS, ROWS).as_model(device, dtype=dtype)
    tables = [torch.nn.functional.pad(torch.cat(x.parts, 1), (margin, 0)) for x in model[1:3]]
    parameters = *(table[:, margin:] for table in tables), model.head
    rule = moved(
        Rule(kind, torch.tensor(2), torch.tensor(0.1), eps=1e-2, weight_decay=0.01), device
    )
    states = tuple(new_state(kind, parameter) for parameter in parameters)
    return Learner(shape, parameters, states, rule, rule, torch.zeros((), device=device), precision)


def draws_of(device, shared=False):
    generator = torch.Generator().manual_seed(0)
    users, items = (torch.rand(ROWS, ROWS, generator=generator) < 0.05).nonzero().T.contiguous()
    pairs = SortedPairs(
        users.int(), items.int(), torch.searchsorted(users, torch.arange(ROWS + 1)), ROWS
    )
    positions = torch.randperm(len(users), generator=generator)[:70]
    return moved(Draws(moved(pairs, device), positions, 2, torch.tensor(5), shared), device)


def everything_in(learner):
    moments = [(state.mean, state.square) for state in learner.states]
    return learner.parameters, moments, learner.rule.step, learner.loss_sum


@pytest.mark.parametrize(
    ("shape", "kind", "shared", "margin"),
    [
        (SHAPES["paper"], "adam", False, 0),
        (SHAPES["paper"], "adam", False, 3),
        (replace(SHAPES["paper"], cosine=True), "adagrad", False, 0),
        (Architecture(0, 5, (7,)), "adam", True, 0),
        (Architecture(70, 9, (130,)), "adam", False, 0),
        (COSINE, "adam", True, 32),
        (COSINE, "adagrad", False, 32),
        (Architecture(600, 0, ()), "adagrad", False, 0),
    ],
)
def test_rows_that_occur_once_or_often_follow_the_reference(
    monkeypatch, shape, kind, shared, margin
):
    monkeypatch.setattr(tiling, "REAL_TILES", True)
    results = []
    for backend, device in ((gpu, DEVICE), (reference, "cpu")):
        learner = learner_of(shape, device, kind, margin=margin)
        objective = Objective("softmax", l2=0.01, scale=70.0)
        backend.bind_steps(learner)(draws_of(device, shared), objective, 70)
        results.append(everything_in(learner))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4, check_device=False)


@pytest.mark.parametrize("name", ["mf", "paper"])
def test_a_bad_index_is_reported_and_reaches_no_row(name):
    learner = learner_of(SHAPES[name], DEVICE, "sgd", margin=4)
    before = [table.clone() for table in learner.parameters[:2]]
    batch = Batch(torch.tensor([1, 2, -1]), torch.tensor([[3, 4], [5, ROWS], [6, 7]]))
    with pytest.raises(IndexError):  # noqa: PT012
        gpu.bind_steps(learner)(moved(batch, DEVICE), Objective("bpr"), 3)
        gpu.raise_pending_index_error(DEVICE)
    assert learner.loss_sum.isnan()
    assert all(parameter.isfinite().all() for parameter in learner.parameters)
    changed = [
        (new != old).any(1).nonzero() for new, old in zip(learner.parameters, before, strict=False)
    ]
    assert set(changed[0].flatten().tolist()) == {1, 2}
    assert set(changed[1].flatten().tolist()) <= {3, 4, 5, 6, 7}


@pytest.mark.usefixtures("deterministic")
def test_deterministic_mode_takes_no_lean_step(monkeypatch):
    monkeypatch.delattr(steps, "step")
    learners = [learner_of(SHAPES["paper"], DEVICE) for _ in range(2)]
    for learner in learners:
        gpu.bind_steps(learner)(draws_of(DEVICE), Objective("bpr"), 70)
    torch.testing.assert_close(*map(everything_in, learners), rtol=0, atol=0)


@pytest.fixture
def checks_on(monkeypatch):
    monkeypatch.setattr(first_use, "CHECKED_DEVICES", {DEVICE.type})
    monkeypatch.setattr(first_use, "VERDICTS", {})


@pytest.mark.usefixtures("checks_on")
@pytest.mark.parametrize(
    ("shape", "kind", "precision", "dtype", "loss"),
    [
        (SHAPES["paper"], "adam", "tf32", torch.float32, "bpr"),
        (SHAPES["paper"], "adagrad", "bf16", torch.bfloat16, "bce"),
        (SHAPES["mlperf"], "adam", "bf16", torch.float32, "bpr"),
        (SHAPES["mf"], "sgd", "fp32", torch.bfloat16, "bpr"),
        (COSINE, "adam", "bf16", torch.float32, "softmax"),
        (
            Architecture(3, 16, (16, 8), batch_norm=True, dropout=0.1),
            "adam",
            "tf32",
            torch.float32,
            "bpr",
        ),
    ],
)
def test_sound_steps_pass_their_first_use(shape, kind, precision, dtype, loss):
    learner = learner_of(shape, DEVICE, kind, precision, dtype)
    first_use.check_step(learner, draws_of(DEVICE, loss == "softmax"), Objective(loss))
    assert list(first_use.VERDICTS.values()) == [None]


@pytest.mark.usefixtures("checks_on")
@pytest.mark.parametrize("fault", ["no merge", "no rebuilding", "gradients too large"])
def test_a_wrong_step_is_refused_before_anything_changes(monkeypatch, fault):
    launch, averaged, occurrences_of = steps.launch, steps.averaged, steps.occurrences_of

    def with_cleared_gradients(*arguments):
        """Memory that the reference has just freed could hold the very rows that a fault omits."""
        occurrences = occurrences_of(*arguments)
        occurrences.gradients.zero_()
        return occurrences

    def without_the_merge(kernel, *arguments, **options):
        if kernel is not steps.step_merge_kernel:
            launch(kernel, *arguments, **options)

    if fault == "no merge":
        monkeypatch.setattr(steps, "launch", without_the_merge)
    elif fault == "no rebuilding":
        monkeypatch.setattr(steps, "rebuilds", lambda *_: False)
        monkeypatch.setattr(steps, "occurrences_of", with_cleared_gradients)
    else:
        monkeypatch.setattr(
            steps, "averaged", lambda o, *a: averaged(o._replace(scale=1.05 * o.scale), *a)
        )
    learner, untouched = (learner_of(SHAPES["paper"], DEVICE, precision="tf32") for _ in range(2))
    with pytest.raises(KernelError, match=r"a step .* differs from the reference in the"):
        gpu.bind_steps(learner)(draws_of(DEVICE), Objective("bpr"), 70)
    torch.testing.assert_close(everything_in(learner), everything_in(untouched), rtol=0, atol=0)
