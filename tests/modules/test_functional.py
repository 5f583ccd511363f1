"""Values and gradients of the public functions, against the float64 model."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from ncf_fast import functional, nn
from ncf_fast_kernels.contract import Objective, terms_per_user
from oracle import assert_matches

KINDS = ["bpr", "bce", "softmax"]


def loss_of(kind, module, users, items, labels=None, tables=None, **options):
    tables = tables or (module.user_embedding.weight, module.item_embedding.weight)
    first = (*tables, module.head, users)
    options = {"backend": module.backend, "sparse": module.user_embedding.sparse, **options}
    if kind == "bce":
        return functional.bce_with_logits_loss(*first, items, labels, **options)
    if kind == "bpr":
        return functional.bpr_loss(*first, items[:, 0], items[:, 1:], **options)
    return functional.softmax_loss(*first, items[:, 0], items[:, 1:], temperature=0.5, **options)


def expected_loss(kind, oracle, users, items, labels=None, weight=None, l2=0.0, mean=True, **more):
    labels, weight = (x if x is None else x.cpu().double() for x in (labels, weight))
    scale = 1 / (len(users) * terms_per_user(kind, items.shape[1])) if mean else 1.0
    objective = Objective(kind, labels, weight, l2, 0.5, scale, **more)
    return oracle.loss(users.cpu(), items.cpu(), objective)


def labels_for(items):
    return torch.rand(items.shape).to(items.device)


@pytest.mark.parametrize("model", ["mf", "gmf", "mlp", "neumf"])
def test_scores_are_differentiable_under_any_loss(build, draw, assert_gradients, model):
    (module, oracle), (users, items) = build(model), draw()
    scores, expected = module(users, items), oracle(users.cpu(), items.cpu())
    assert_matches(scores, expected)
    scores.sin().sum().backward()
    assert_gradients(module, oracle, expected.sin().sum())
    assert_matches(module(users, items[:, 1]), expected[:, 1])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("sparse", "reduction"), [(False, "mean"), (True, "sum")])
def test_losses(build, draw, assert_gradients, kind, sparse, reduction):
    (module, oracle), (users, items) = build(sparse=sparse), draw()
    labels, weight = labels_for(items), labels_for(items)[:, : terms_per_user(kind, 3)]
    loss = loss_of(kind, module, users, items, labels, weight=weight, l2=0.1, reduction=reduction)
    expected = expected_loss(kind, oracle, users, items, labels, weight, 0.1, reduction == "mean")
    assert_matches(loss, expected)
    (-2.5 * loss).backward()
    assert_gradients(module, oracle, -2.5 * expected)
    assert module.item_embedding.weight.grad.is_sparse == sparse


@pytest.mark.parametrize("kind", KINDS)
def test_unreduced_terms(build, draw, assert_gradients, kind):
    (module, oracle), (users, items) = build(sparse=True), draw()
    labels, weight = labels_for(items), labels_for(users)
    terms = loss_of(kind, module, users, items, labels, weight=weight, l2=0.1, reduction="none")
    assert terms.shape == {"bpr": (9, 2), "bce": (9, 3), "softmax": (9,)}[kind]
    probe = labels_for(terms).view(9, -1)
    loss = (terms.view(9, -1) * probe).sum()
    both = weight[:, None] * probe
    expected = expected_loss(kind, oracle, users, items, labels, both, 0.1, mean=False)
    assert_matches(loss, expected)
    loss.backward()
    assert_gradients(module, oracle, expected)


def test_one_column_may_come_as_a_vector(build, draw):
    (module, oracle), (users, items) = build(), draw(columns=2)
    scores = oracle(users.cpu(), items.cpu())
    terms = nn.BPRLoss(module, reduction="none")(users, items[:, 0], items[:, 1])
    assert_matches(terms, F.softplus(scores[:, 1] - scores[:, 0]))
    terms = nn.BCEWithLogitsLoss(module, reduction="none")(users, items[:, 0], users > -1)
    assert_matches(terms, F.softplus(-scores[:, 0]))


def test_learned_weights_and_labels_get_gradients(build, draw):
    (module, oracle), (users, items) = build(), draw()
    labels, weight = labels_for(items).requires_grad_(), labels_for(items).requires_grad_()
    loss = loss_of("bce", module, users, items, labels, weight=weight)
    expected = expected_loss("bce", oracle, users, items, labels, weight)
    assert_matches(loss, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(x, (labels, weight)) for x in (loss, expected))
    )


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("model", ["gmf", "mlp", "neumf"])
def test_separate_tables(build, draw, model, sparse):
    (module, oracle), (users, items) = build(model, sparse=sparse), draw()
    widths = [module.head.architecture.mlp_dim, module.head.architecture.factors]
    tables = [
        [
            part.clone().requires_grad_() if part.numel() else None
            for part in packed.split(widths, 1)
        ]
        for packed in (module.user_embedding.weight.data, module.item_embedding.weight.data)
    ]
    loss_of("bpr", module, users, items, tables=tables, l2=0.1).backward()
    expected = oracle.gradients(expected_loss("bpr", oracle, users, items, l2=0.1))
    for parts, gradient in zip(tables, expected, strict=False):
        found = [part.grad for part in parts if part is not None]
        assert all(part.is_sparse == sparse for part in found)
        assert_matches(torch.cat([part.to_dense() for part in found], 1), gradient)


@pytest.mark.parametrize("rows", [2, 40])
def test_sparse_gradients_share_their_indices_with_nothing(build, draw, rows):
    (module, _), (users, items) = build(sparse=True), draw(rows)
    tables = [
        [part.clone().requires_grad_() for part in packed.data.split([3, 5], 1)]
        for packed in (module.user_embedding.weight, module.item_embedding.weight)
    ]
    functional.bce_with_logits_loss(
        *tables, module.head, users, items, items > 9, sparse=True, backend=module.backend
    ).backward()
    ids = [users, items, *(part.grad._indices() for parts in tables for part in parts)]
    assert len({each.untyped_storage().data_ptr() for each in ids}) == len(ids)


@pytest.mark.parametrize(
    ("loss", "model", "options"),
    [
        (nn.SoftmaxLoss, "mf", {"cosine": True}),
        (nn.SoftmaxLoss, "gmf", {"sparse": True}),
        (nn.SoftmaxLoss, "neumf", {}),
        (partial(nn.SoftmaxLoss, reduction="none"), "mf", {}),
        (nn.BPRLoss, "neumf", {}),
    ],
)
def test_negatives_shared_by_the_batch(build, draw, assert_gradients, loss, model, options):
    (module, oracle), (users, items) = build(model, **options), draw(columns=5)
    items[:, 1:] = items[0, 1:].clone()
    items[:3, 0] = items[0, 1:4].clone()  # positives that are among the negatives
    kind, extra = ("bpr", {}) if loss is nn.BPRLoss else ("softmax", {"temperature": 0.5})
    weight = labels_for(users)
    value = loss(module, l2=0.1, **extra)(users, items[:, 0], items[:1, 1:].int(), weight=weight)
    terms = None, weight[:, None], 0.1
    expected = expected_loss(kind, oracle, users, items, *terms, masks_columns=True)
    assert_matches(value.mean(), expected)
    value.mean().backward()
    assert_gradients(module, oracle, expected)


def test_a_batch_of_one_leaves_out_its_positive_too(build, draw):
    (module, _), (users, items) = build("mf"), draw(1, 1)
    assert nn.SoftmaxLoss(module)(users, items[:, 0], items.repeat(1, 3)) == 0


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_table_that_is_no_leaf_gets_a_dense_gradient(build, draw, assert_gradients, reduction):
    (module, oracle), (users, items) = build(sparse=True), draw()
    user_table, item_table = module.user_embedding.weight, module.item_embedding.weight
    tables = user_table, item_table.sinh().asinh().split([3, 5], 1)
    loss = loss_of("bpr", module, users, items, tables=tables, l2=0.1, reduction=reduction)
    loss.mean().backward()
    assert_gradients(module, oracle, expected_loss("bpr", oracle, users, items, l2=0.1))
    assert (user_table.grad.is_sparse, item_table.grad.is_sparse) == (True, False)


@pytest.mark.parametrize(
    "use",
    [
        lambda scores: scores.sum(),
        lambda scores: scores[::2, 1:].square().sum(),
        lambda scores: scores.T.contiguous().cumsum(1).square().mean(),
        lambda scores: scores.mul_(3).sigmoid_().sum(),
    ],
    ids=["broadcast", "sliced", "transposed", "in-place"],
)
def test_incoming_gradients_of_scores(build, draw, assert_gradients, use):
    (module, oracle), (users, items) = build(), draw()
    use(module(users, items)).backward()
    assert_gradients(module, oracle, use(oracle(users.cpu(), items.cpu())))


def test_a_loss_can_be_divided_in_place_and_differentiated_twice(build, draw, assert_gradients):
    (module, oracle), (users, items) = build(sparse=True), draw()
    loss = loss_of("bpr", module, users, items)
    loss /= 4
    loss.backward(retain_graph=True)
    loss.backward()
    assert_gradients(module, oracle, expected_loss("bpr", oracle, users, items) / 2)


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("kind", ["bpr", "softmax"])
def test_the_output_bias_cancels_exactly(build, draw, kind, reduction):
    module, _ = build()
    loss_of(kind, module, *draw(64, 7), reduction=reduction).sum().backward()
    assert module.head.output.bias.grad.item() == 0


def test_strided_and_narrow_indices(build, draw, assert_gradients):
    (module, oracle), (users, items) = build(), draw(18, 6)
    users, items = users[::2], items.T.contiguous().T[::2, ::2]
    expected = expected_loss("bpr", oracle, users, items)
    assert_matches(loss_of("bpr", module, users.to(torch.uint8), items.int()), expected)
    assert_matches(module(users, items), oracle(users.cpu(), items.cpu()))
    loss_of("bpr", module, users, items).backward()
    assert_gradients(module, oracle, expected)


@pytest.mark.parametrize("sparse", [False, True])
def test_empty_batches_give_zero_loss_and_gradients(build, draw, sparse):
    (module, _), (users, items) = build(sparse=sparse), draw(0)
    losses = [loss_of(kind, module, users, items, labels_for(items)) for kind in KINDS]
    losses.append(loss_of("bpr", module, users, items, weight=labels_for(users).requires_grad_()))
    losses.append(nn.SoftmaxLoss(build("gmf")[0])(users, items[:, 0], draw(1)[1]))
    for users, items in (draw(0), draw(4, 0)):
        scores = module(users, items)
        assert scores.shape == items.shape
        losses += [scores.sum(), loss_of("bce", module, users, items, labels_for(items), l2=0.1)]
    assert [loss.item() for loss in losses] == [0] * len(losses)
    sum(losses).backward()
    assert not any(parameter.grad.to_dense().any() for parameter in module.parameters())


def test_bf16_tables_compute_in_fp32(build, draw):
    (module, oracle), (users, items) = build(dtype=torch.bfloat16), draw()
    oracle.as_model(dtype=torch.bfloat16)  # rounds its tables
    expected = expected_loss("bpr", oracle, users, items, l2=0.1)
    assert_matches(loss_of("bpr", module, users, items, l2=0.1, reduction="none").mean(), expected)
    loss = loss_of("bpr", module, users, items, l2=0.1)
    assert_matches(loss, expected)
    loss.backward()
    gradient = module.user_embedding.weight.grad.cpu()
    torch.testing.assert_close(gradient, oracle.gradients(expected)[0].bfloat16())


def test_weight_decay_follows_the_textbook_bpr_objective(build, draw):
    (module, oracle), beta = build(), 0.05
    ours = torch.optim.Adam(module.parameters(), 0.01, weight_decay=2 * beta)
    textbook = torch.optim.Adam(oracle.parameters(), 0.01)
    for users, items in [draw(columns=2) for _ in range(4)]:
        loss_of("bpr", module, users, items, reduction="sum").backward()
        positive, negative = oracle(users.cpu(), items.cpu()).T
        penalty = sum(parameter.square().sum() for parameter in oracle.parameters())
        (beta * penalty - (positive - negative).sigmoid().log().sum()).backward()
        for optimizer in (ours, textbook):
            optimizer.step()
            optimizer.zero_grad()
    expected = torch.cat([oracle.user_mlp.weight, oracle.user_gmf.weight], 1)
    assert_matches(module.user_embedding.weight, expected)
    assert_matches(module.head.layers[0].weight, oracle.layers[0].weight)
    assert_matches(module.head.output.bias, oracle.output.bias)
