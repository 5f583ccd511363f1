"""The spectral start and the smoothing, against the same formulas on dense matrices."""

import copy
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from ncf_fast import Interactions, Recommender, evaluate
from ncf_fast.data import planted_interactions
from ncf_fast.data.lists import Lists
from ncf_fast.fitted.record import Move, fitted_of
from ncf_fast.training import neighbours, smoothing
from ncf_fast.training.initial import start_spectrally

pytestmark = [pytest.mark.usefixtures("repeatable"), pytest.mark.any_device]


def matrix_of(data):
    matrix = torch.zeros(data.num_users, data.num_items, dtype=torch.float64)
    matrix[data.user_rows.tolist(), data.item_rows.tolist()] = 1
    return matrix


def gmf_tables(model):
    factors, module = model.settings_["factors"], model.module_
    tables = module.user_embedding.weight, module.item_embedding.weight
    return [table.detach()[:, -factors:].cpu().double() for table in tables]


@pytest.mark.parametrize("block_floats", [5, 35, 1 << 19])
@pytest.mark.parametrize("columns", [slice(3, 8), slice(1, 6), slice(8), slice(6, 8)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_sums_cut_long_lists_and_pass_over_empty_ones(monkeypatch, block_floats, columns, dtype):
    monkeypatch.setattr(neighbours, "CPU_BLOCK_FLOATS", block_floats)
    generator = torch.Generator().manual_seed(0)
    matrix = (torch.rand(40, 30, generator=generator) < 0.3).float()
    matrix[3] = 1
    matrix[[0, 4, 5, 39]] = 0
    matrix[:, 7] = 0
    seen = Lists.of(*matrix.nonzero().T.numpy(), 40)
    tables = [torch.full((rows, 8), torch.nan, dtype=dtype)[:, columns] for rows in matrix.shape]
    for table in tables:
        table.normal_(generator=generator)
    users, items = neighbours.sides_of(*tables, seen)
    for side, other, edges in ((users, items, matrix), (items, users, matrix.T)):
        weights = other.degree_to(-0.5)
        sums = torch.cat([block for _, block in side.sums(other.table, weights)])
        torch.testing.assert_close(sums, edges @ (weights[:, None] * other.table))


@pytest.mark.parametrize("shape", [(120, 200), (200, 120)])
def test_the_start_spans_the_leading_singular_vectors(shape):
    data = planted_interactions(*shape, per_user=25)
    model = Recommender("mf", factors=16, initialization="spectral", epochs=0, random_state=0)
    users, items = gmf_tables(model.fit(data))
    torch.testing.assert_close(users.norm(dim=1), torch.ones(len(users)).double())
    matrix = matrix_of(data)
    normalized = matrix * (matrix.sum(1, keepdim=True) + 10) ** -0.5 * matrix.sum(0) ** -0.3
    # The eight genres are the eight leading directions, so their cosines should be the start's.
    left, values, right = torch.linalg.svd(normalized)
    exact = F.normalize(left[:, :8] * values[:8]) @ F.normalize(right[:8].T * values[:8]).T
    assert np.corrcoef(exact.flatten(), (users @ items.T).flatten())[0, 1] > 0.85


@pytest.mark.parametrize("table_dtype", ["fp32", "bf16"])
def test_the_start_follows_the_seed_and_takes_more_factors_than_the_rank(table_dtype):
    data = Interactions([0, 0, 1, 1, 2], [0, 1, 0, 1, 2])
    first, again, other = (
        gmf_tables(Recommender(epochs=0, table_dtype=table_dtype, random_state=seed).fit(data))[0]
        for seed in (1, 1, 2)
    )
    assert first.isfinite().all()
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


def test_the_start_and_the_smoothing_allocate_nothing_as_large_as_a_table(monkeypatch):
    monkeypatch.setattr(neighbours, "CPU_BLOCK_FLOATS", 1 << 15)
    everyone = np.arange(5000)
    data = Interactions(np.tile(everyone, 2), np.append(everyone, everyone // 50))
    fitted = fitted_of(Recommender(factors=64, epochs=0, smoothing=0, device="cpu").fit(data))
    with torch.profiler.profile(profile_memory=True) as profile:
        start_spectrally(*smoothing.gmf_sides(fitted.module, fitted.seen))
        smoothing.Smoother(fitted, fitted.seen, None).apply(1.0, 0.2)
    largest = max(event.cpu_memory_usage for event in profile.events())
    assert 0 < largest < 5000 * 64 * 4 / 4


@pytest.mark.parametrize(
    ("options", "per_user", "damping"),
    [
        ({"factors": 64}, 20, 0.5),
        ({"factors": 64}, 12, 0),
        ({"factors": 32}, 20, 0),
        ({"factors": 64, "initialization": "random"}, 20, 0),
        ({"factors": 64, "cosine": True}, 20, 0),
        ({"factors": 64, "cosine": False}, 20, 0),
    ],
)
def test_smoothing_is_its_formula_and_can_be_undone(options, per_user, damping, tmp_path):
    data, cosine = planted_interactions(300, 160, per_user), options.get("cosine", True)
    options = options | {"epochs": 2, "random_state": 0}
    users, items = gmf_tables(Recommender(**options, smoothing=0).fit(data))
    model = Recommender(**options, smoothing=0.7, popularity_boost=0.3).fit(data)
    if cosine:
        users, items = F.normalize(users), F.normalize(items)

    def step(matrix, rows, ridge):
        gram = rows.T @ rows
        gram += ridge * gram.diagonal().mean() * torch.eye(len(gram))
        return rows.norm(dim=1).mean() * F.normalize(matrix @ rows @ gram.inverse())

    matrix = matrix_of(data)
    moved_users = users + 0.7 * step(matrix, items, model.settings_["smoothing_ridge"])
    moved_items = items + 0.3 * 0.7 * step(matrix.T, moved_users, 2)
    closeness = moved_users @ F.normalize(moved_items).T / moved_users.norm(dim=1).mean()
    coherence = (matrix * closeness).sum(0) / matrix.sum(0)
    moved_items *= (matrix.sum(0) ** 0.3 / coherence.clamp(min=0.2) ** damping)[:, None]
    torch.testing.assert_close(gmf_tables(model), [moved_users, moved_items], rtol=0, atol=1e-4)
    assert not model.module_.head.architecture.cosine

    model.partial_fit(data, epochs=0).save(tmp_path / "model")
    torch.testing.assert_close(gmf_tables(model), [moved_users, moved_items], rtol=0, atol=1e-4)
    for each in (model, Recommender.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        each.set_params(smoothing=0, popularity_boost=0).partial_fit(data, epochs=0)
        torch.testing.assert_close(gmf_tables(each), [users, items], rtol=0, atol=1e-4)
        assert each.module_.head.architecture.cosine == cosine


def test_damping_lifts_an_unfitting_item_only_so_far_and_one_without_pairs_not_at_all():
    users = torch.tensor([[1.0, 0.0], [1.0, 0.0]])
    items = torch.tensor([[1.0, 0.0], [-1.0, 0.0], [0.0, 1.0]])
    sides = neighbours.sides_of(users, items, Lists.of(np.array([0, 1]), np.array([0, 1]), 2))
    move = Move(share=0.0, power=0.0, ridge=1.0, damping=0.5)
    smoothing._move(*reversed(sides), move, 1.0)
    torch.testing.assert_close(items.norm(dim=1), torch.tensor([1, 0.2**-0.5, 1]))
    smoothing._move(*reversed(sides), move, -1.0)
    torch.testing.assert_close(items.norm(dim=1), torch.ones(3))


@pytest.fixture(scope="module")
def smoothed(halves):
    return Recommender(smoothing=1.5, item_to_item=0, random_state=0).fit(halves[0])


def test_a_smoothed_model_is_an_ordinary_one(smoothed, tmp_path):
    user = smoothed.user_ids_[5]
    items, scores = smoothed.recommend(user, exclude_seen=False)
    np.testing.assert_allclose(smoothed.predict(user, items), scores, rtol=1e-5)
    device = smoothed.module_.user_embedding.weight.device
    rows = torch.tensor([smoothed.item_ids_.tolist().index(item) for item in items], device=device)
    logits = smoothed.module_(torch.full_like(rows, 5), rows)
    np.testing.assert_allclose(logits.detach().cpu(), scores, rtol=1e-4)
    smoothed.save(tmp_path / "model")
    for again in (Recommender.load(tmp_path / "model"), pickle.loads(pickle.dumps(smoothed))):
        assert again.recommend_many().equals(smoothed.recommend_many())
        assert again.settings_ == smoothed.settings_


def test_a_known_users_history_gets_nearly_their_own_list(smoothed, halves):
    pairs, overlaps, ratios = halves[0].to_frame(), [], []
    for user in smoothed.user_ids_[::20]:
        items, scores = smoothed.recommend_from_history(pairs.item[pairs.user == user].tolist())
        own_items, own_scores = smoothed.recommend(user)
        overlaps.append(len(set(items) & set(own_items)))
        ratios.append(scores.mean() / own_scores.mean())
    assert np.mean(overlaps) > 7
    assert 0.7 < np.mean(ratios) < 1.3


def test_partial_fits_do_not_pile_smoothing_on_smoothing(smoothed, halves):
    model = copy.deepcopy(smoothed)
    for _ in range(3):
        model.partial_fit(halves[0].to_frame()[["user", "item"]], epochs=0)
    torch.testing.assert_close(gmf_tables(model), gmf_tables(smoothed), rtol=0, atol=1e-4)

    fans = [user for user in model.user_ids_ if user.startswith("jazz")]
    liked = [f"jazz-{number:04}" for number in range(6)]
    model.partial_fit(Interactions(["newcomer"] * 6 + fans, liked + ["new-track"] * len(fans)))
    items = model.recommend("newcomer", k=5)[0]
    assert "new-track" in items
    assert sum(item.startswith(("jazz", "new")) for item in items) >= 4
    assert not fitted_of(model).scorer().has_tower
    assert evaluate(model, halves[1])["ndcg@10"] > 0.95 * evaluate(smoothed, halves[1])["ndcg@10"]
