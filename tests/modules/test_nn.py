"""The modules: state, BatchNorm, dropout, pre-training and ranking."""

from itertools import accumulate

import pytest
import torch

from ncf_fast import nn
from ncf_fast.ops import ranking
from ncf_fast_kernels.contract import Objective
from ncf_fast_kernels.counter import keeps
from oracle import assert_matches

TABLES = {"user_embedding.weight", "item_embedding.weight"}
OUTPUT = {"head.output.weight", "head.output.bias"}
LAYERS = {f"head.layers.{n}.{name}" for n in (0, 1) for name in ("weight", "bias")}
NORMS = {f"head.norms.{n}.{name}" for n in (0, 1) for name in torch.nn.BatchNorm1d(1).state_dict()}


def all_scores(oracle):
    return oracle(torch.arange(23), torch.arange(31).expand(23, -1)).detach()


def rank_in_chunks_of(floats, monkeypatch):
    monkeypatch.setattr(ranking, "CHUNK_FLOATS", floats)
    monkeypatch.setattr(ranking.CheckedBackend, "chunk_factor", lambda *_: 1)


def randomise_statistics(module, oracle):
    for ours, theirs in zip(module.head.norms, oracle.norms, strict=True):
        theirs.running_mean.normal_()
        theirs.running_var.uniform_(0.5, 2)
        ours.load_state_dict(theirs.state_dict())


@pytest.mark.parametrize(
    ("model", "batch_norm", "keys"),
    [
        ("mf", True, TABLES),
        ("gmf", False, TABLES | OUTPUT),
        ("mlp", False, TABLES | OUTPUT | LAYERS),
        ("neumf", True, TABLES | OUTPUT | LAYERS | NORMS),
    ],
)
def test_state_dict_keys(model, batch_norm, keys):
    module = nn.NCF(3, 4, model, hidden=(6, 4), batch_norm=batch_norm, dropout=0.1)
    assert set(module.state_dict()) == keys
    assert type(module.user_embedding) is type(module.item_embedding) is torch.nn.Embedding


def test_gmf_with_unit_output_weights_is_mf(build, draw):
    (mf, _), (gmf, _), (users, items) = build("mf"), build("gmf"), draw()
    unit = {"head.output.weight": torch.ones(1, 5), "head.output.bias": torch.zeros(1)}
    gmf.load_state_dict({**mf.state_dict(), **unit})
    torch.testing.assert_close(gmf(users, items), mf(users, items))
    for module in (mf, gmf):
        nn.BPRLoss(module)(users, items[:, 0], items[:, 1:]).backward()
    torch.testing.assert_close(gmf.item_embedding.weight.grad, mf.item_embedding.weight.grad)


@pytest.mark.parametrize("backend", ["reference", "triton"])
@pytest.mark.parametrize("momentum", [0.1, None])
def test_batch_norm_trains_as_torchs(build, draw, assert_gradients, momentum):
    module, oracle = build(batch_norm=True)
    for norm in (*module.head.norms, *oracle.norms):
        norm.momentum = momentum
    users, items = draw(24)
    loss = nn.BPRLoss(module)(users, items[:, 0], items[:, 1:])
    expected = oracle.loss(users.cpu(), items.cpu(), Objective("bpr", scale=1 / 48))
    users, items = draw(17)
    scores, expected_scores = module(users, items), oracle(users.cpu(), items.cpu())
    assert_matches(loss, expected)
    assert_matches(scores, expected_scores)
    (loss + scores.sin().mean()).backward()
    assert_gradients(module, oracle, expected + expected_scores.sin().mean())
    module(*draw(0))  # leaves the statistics alone
    for name, buffer in oracle.named_buffers():
        assert_matches(module.head.get_buffer(name), buffer.double(), name)
    with pytest.raises(ValueError, match="more than one pair"):
        module(*draw(1, 1))


@pytest.mark.parametrize("model", ["mlp", "neumf"])
def test_batch_norm_folds_in_eval_mode_and_top_k(build, draw, assert_gradients, model):
    (module, oracle), (users, items) = build(model, batch_norm=True), draw()
    randomise_statistics(module, oracle)
    best = all_scores(oracle.eval())[users.cpu()].topk(4).values
    assert_matches(module.top_k(users, 4)[0], best)
    scores, expected = module.eval()(users, items), oracle(users.cpu(), items.cpu())
    assert_matches(scores, expected)
    scores.sin().sum().backward()
    assert_gradients(module, oracle, expected.sin().sum())
    assert module.head.norms[0].num_batches_tracked == 0


def test_batch_norm_options_that_the_kernels_lack_are_refused():
    module, ids = nn.NCF(4, 4, batch_norm=True, backend="reference"), torch.arange(4)
    module.head.norms[1].eval()
    with pytest.raises(ValueError, match="one mode"):
        module(ids, ids)
    module.train().head.norms[1].eps = 0.1
    with pytest.raises(ValueError, match="eps"):
        module(ids, ids)
    module.head.norms[1] = torch.nn.SyncBatchNorm(16)
    with pytest.raises(ValueError, match="SyncBatchNorm"):
        module(ids, ids)


def test_dropout_uses_one_mask_forward_and_backward(build, draw, device, assert_gradients):
    (module, oracle), (users, items) = build(dropout=0.4), draw()
    torch.manual_seed(1)
    seed = torch.randint(1 << 31, (), device=device).cpu()
    torch.manual_seed(1)
    scores = module(users, items)
    assert not torch.equal(scores, module(users, items))
    expected = oracle(
        users.cpu(), items.cpu(), keeps(seed, torch.arange(27), torch.arange(10), 0.4)
    )
    assert_matches(scores, expected)
    scores.sin().sum().backward()
    assert_gradients(module, oracle, expected.sin().sum())


def test_dropout_is_off_in_eval_mode_and_top_k(build, draw):
    (module, _), (_, oracle), (users, items) = build(dropout=0.4), build(), draw()
    assert_matches(module.top_k(users, 3)[0], all_scores(oracle)[users.cpu()].topk(3).values)
    assert_matches(module.eval()(users, items), oracle(users.cpu(), items.cpu()))


@pytest.mark.parametrize(("product", "options"), [("gmf", {}), ("mf", {"batch_norm": True})])
def test_from_pretrained_mixes_the_logits(build, draw, backend, product, options):
    (gmf, first), (mlp, second) = build(product), build("mlp", seed=1, **options)
    randomise_statistics(mlp, second)
    joined, (users, items) = nn.NCF.from_pretrained(gmf, mlp, alpha=0.3), draw()
    for parameter in (*gmf.parameters(), *mlp.parameters()):
        parameter.data.zero_()
    expected = 0.3 * first(users.cpu(), items.cpu()) + 0.7 * second.eval()(users.cpu(), items.cpu())
    assert_matches(joined.eval()(users, items), expected)
    assert joined.backend == backend
    assert all(parameter.requires_grad for parameter in joined.parameters())


@pytest.mark.parametrize("chunk", [7, 1000])
@pytest.mark.parametrize(
    ("k", "items", "exclude", "seen_rows"),
    [
        (5, None, None, None),
        (40, None, None, "all"),
        (9, [30, 2, 2, 17, 5, 8, 9, 11, 29, 21, 0], [17, 3], "asked"),
        (5, None, list(range(0, 31, 2)), "all"),
        (3, [], None, "all"),
    ],
)
def test_top_k(build, device, monkeypatch, chunk, k, items, exclude, seen_rows):
    rank_in_chunks_of(chunk * 14, monkeypatch)
    (module, oracle), users = build(), [22, 0, 7, 0, 3]
    lists = [torch.randint(31, (user,)).tolist() for user in range(22)] + [list(range(31))]
    scores, seen = all_scores(oracle), None
    if seen_rows:
        for user, listed in enumerate(lists):
            scores[user, listed] = -torch.inf
        rows = lists if seen_rows == "all" else [lists[user] for user in users]
        offsets = list(accumulate(map(len, rows), initial=0))
        seen = torch.tensor(offsets), torch.tensor([item for row in rows for item in row])
    for item in range(31):
        if (items is not None and item not in items) or item in (exclude or []):
            scores[:, item] = -torch.inf
    padded = torch.cat([scores[users], torch.full((5, 40), -torch.inf)], 1)
    expected, best = (x[:, :k] for x in padded.sort(descending=True, stable=True))
    users = torch.tensor(users, device=device)
    values, indices = module.top_k(users, k, items=items, exclude=exclude, seen=seen)
    assert_matches(values, expected)
    assert torch.equal(indices.cpu(), best.masked_fill(expected.isinf(), -1))


def test_top_k_gives_ties_to_the_lower_index_across_chunks(build, monkeypatch):
    rank_in_chunks_of(4 * 5, monkeypatch)
    module, _ = build("mf")
    module.item_embedding.weight.data.zero_()
    assert module.top_k([1], 10)[1].tolist() == [list(range(10))]
    assert [x.shape for x in module.top_k([], 3)] == [(0, 3), (0, 3)]
