"""Recency, the item-to-item term and the trend: their values, and every way of scoring by them."""

import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

from ncf_fast import Features, Interactions, Recommender, evaluate, split
from ncf_fast.cli import main
from ncf_fast.data.lists import Lists, seen_in
from ncf_fast.fitted import cache, scorer
from ncf_fast.fitted.record import fitted_of
from ncf_fast.training import device_lists, terms, timeline

TERMS = {"recency": 1.0, "item_to_item": 4.0, "trend": 1.0}
OFF = dict.fromkeys(TERMS, 0)


def walks(users=60, items=90, length=9, seed=0):
    """Each user goes on from item to item along one hidden chain, with a jump now and then."""
    rng = np.random.default_rng(seed)
    steps = np.where(
        rng.random((users, length)) < 0.2, rng.integers(items, size=(users, length)), 1
    )
    places = (rng.integers(items, size=(users, 1)) + steps.cumsum(1)) % items
    times = rng.uniform(0, 100, (users, 1)) + 10 * np.arange(length)
    names = rng.permutation(items)[places]
    columns = {
        "user": np.arange(users).repeat(length),
        "item": names.ravel(),
        "time": times.ravel(),
    }
    return pd.DataFrame(columns).drop_duplicates(["user", "item"])


def timed(frame):
    return Interactions(frame.user, frame.item, timestamps=frame.time)


def fit(frame, **options):
    options = {"factors": 32, "epochs": 2, "random_state": 0} | TERMS | options
    return Recommender(**options).fit(timed(frame))


@pytest.fixture(scope="module")
def frame():
    return walks()


@pytest.fixture(scope="module")
def model(frame):
    return fit(frame)


def all_scores(model):
    users, items = model.user_ids_, model.item_ids_
    return model.predict(users.repeat(len(items)), np.tile(items, len(users))).reshape(
        len(users), -1
    )


def weights_by_age(model, frame):
    weights = np.zeros((len(model.user_ids_), len(model.item_ids_)))
    ages = frame.groupby("user").time.rank(ascending=False) - 1
    weights[frame.user, np.searchsorted(model.item_ids_, frame.item)] = terms.DECAY**ages
    return weights


def matrix_of(neighbours, affinities):
    matrix = torch.zeros(len(neighbours), len(neighbours))
    return matrix.scatter_add(1, neighbours.long(), affinities.float()).numpy()


def unit(rows):
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


def test_scores_are_the_documented_formula(frame):
    model, plain = fit(frame), fit(frame, **OFF)
    own, weights = fitted_of(model).terms, weights_by_age(model, frame)
    p, q = plain.user_vectors(), plain.item_vectors()
    gram = unit(q).T @ unit(q)
    ridge = terms.RIDGE * gram.diagonal().mean() * np.eye(32)
    towards = unit(weights @ unit(q) @ np.linalg.inv(gram + ridge))
    dense = (p + np.linalg.norm(p, axis=1, keepdims=True) * towards) / 2 @ q.T

    later = (frame.time.rank(ascending=False) - 1) / len(frame)
    faded = (1 + (2 ** (2 / 3) - 1) * later / 0.06) ** -1.5
    votes = faded / np.sqrt(faded.groupby(frame.user).transform("sum") + 10)
    recent = votes.groupby(frame.item).sum() * faded.sum() / votes.sum()
    expected = frame.groupby("item").size() * faded.mean()
    ages = later.groupby(frame.item).max()
    lifts = 1.4 * np.log(recent + 0.5) - np.log(expected + 0.5) - 0.6 * np.log(ages + 0.05)
    dense += (p @ q.T).std(1).mean() * (lifts - lifts.mean()).to_numpy()
    np.testing.assert_allclose(model.user_vectors() @ model.item_vectors().T, dense, atol=1e-4)
    sparse = weights @ matrix_of(own.neighbours, own.affinities)
    assert sparse.max(1).mean() == pytest.approx(4 * (p @ q.T).std(1).mean(), rel=0.02)
    np.testing.assert_allclose(all_scores(model) - dense, sparse, rtol=0.005, atol=1e-4)
    assert torch.equal(model.module_.item_embedding.weight, plain.module_.item_embedding.weight)


@pytest.mark.parametrize("in_order", [False, True])
@pytest.mark.parametrize("block", [7, 10_000])
def test_neighbours_are_the_largest_of_the_counted_pairs(monkeypatch, in_order, block):
    monkeypatch.setattr(terms, "CPU_OCCURRENCES", block)
    monkeypatch.setattr(terms, "NEIGHBOURS", 6)
    frame = walks(40, 50, 14).sort_values(["user", "item"])
    ages = (frame.groupby("user").time.rank(ascending=False) - 1).to_numpy(np.int32)
    users, items, expected = frame.user.to_numpy(), frame.item.to_numpy(), np.zeros((51, 51))
    for a, b in zip(*np.nonzero(users[:, None] == users), strict=True):
        gap = ages[a] - ages[b]
        if in_order and 0 < abs(gap) <= terms.WINDOW:
            expected[items[a], items[b]] += (1 if gap > 0 else 0.5) / abs(gap)
        elif gap and not in_order:
            expected[items[a], items[b]] += np.count_nonzero(users == users[a]) ** -0.35
    degrees = np.bincount(items, minlength=51).clip(1)
    if in_order:
        expected *= degrees[:, None] ** -0.6 * degrees**-0.3
    else:
        expected = expected**1.5 / (degrees[:, None] + 10) ** 1.1 / (degrees + 10) ** 0.35
    pairs = device_lists.on_device(Lists.of(users, items, 40), "cpu")
    neighbours, values = terms.item_neighbours(pairs, 51, torch.tensor(ages) if in_order else None)
    np.testing.assert_allclose(values.float(), -np.sort(-expected)[:, :6], rtol=0.01)
    found = matrix_of(neighbours, values)
    np.testing.assert_allclose(found[found > 0], expected[found > 0], rtol=0.01)


def test_the_longest_user_and_the_commonest_item_cost_by_their_pairs(monkeypatch):
    sizes, summing = [], terms.SparseRows.summing

    def recording(rows, items, values):
        sizes.append(items.numel())
        return summing(rows, items, values)

    monkeypatch.setattr(terms.SparseRows, "summing", recording)
    others = np.arange(1, 20_000)
    users, items = np.r_[0 * others, others, others], np.r_[others, 0 * others, others]
    data = Interactions(users, items)
    model = Recommender("mf", factors=4, epochs=0, item_to_item=1).fit(data)
    assert len(model.recommend(0, exclude_seen=False)[0]) == 10
    assert sum(sizes) < 40 * len(data)
    assert max(sizes) < 300_000


@pytest.mark.parametrize(
    ("backend", "options"),
    [
        ("numba", {}),
        ("numba", {"model": "mf", "cosine": True, "table_dtype": "bf16"}),
        ("numba", {"factors": 8, "hidden": (8,)}),
        ("numba", {"model": "mlp", "recency": 0, "trend": 0}),
        ("reference", {}),
        ("triton", {}),
    ],
    ids=str,
)
@pytest.mark.parametrize("limited", [False, True])
def test_lists_are_the_best_by_predict(frame, monkeypatch, backend, options, limited):
    monkeypatch.setattr(cache, "MIN_SCREENED", 0)
    monkeypatch.setattr(scorer, "SPARE_ITEMS", 1)
    monkeypatch.setattr(scorer, "CPU_QUERY_USERS", 9)
    model = fit(frame, **options)
    scores, ids, users = all_scores(model), model.item_ids_, model.user_ids_[:12]
    fitted_of(model).module.backend = backend
    np.testing.assert_allclose(model.predict(0, ids), scores[0], atol=1e-4)
    scores[weights_by_age(model, frame) > 0] = -np.inf
    limits = {"items": ids[5:], "exclude": ids[::3]} if limited else {}
    if limited:
        scores[:, :5] = scores[:, ::3] = -np.inf
    many = model.recommend_many(users, k=7, **limits)
    best = np.argsort(-scores[:12], kind="stable")[:, :7]
    assert many.item.tolist() == ids[best].ravel().tolist()
    np.testing.assert_allclose(
        many.score, np.take_along_axis(scores[:12], best, 1).ravel(), atol=1e-4
    )
    for user in users[:2] if backend == "triton" else users:
        assert model.recommend(user, k=7, **limits)[0].tolist() == ids[best[user]].tolist()
    everything, values = model.recommend(3, k=1000, **limits)
    assert len(set(everything)) == len(values) == np.isfinite(scores[3]).sum()


def test_evaluate_measures_the_lists_that_are_served(frame):
    train, test = split(timed(frame), test_size=1)
    model = Recommender(factors=32, epochs=2, random_state=0, **TERMS).fit(train)
    expected = evaluate(model.recommend_many(), test)
    metrics = evaluate(model, test, baseline=True)
    assert {name: metrics[name] for name in expected} == pytest.approx(expected)
    assert metrics["ndcg@10"] > 2 * metrics["recent_popularity_ndcg@10"]
    sampled = evaluate(model, test, negatives=1000, random_state=0)
    assert sampled["sampled_ndcg@10"] == pytest.approx(metrics["ndcg@10"])


@pytest.mark.parametrize("mmap", [False, True])
def test_a_copy_keeps_the_terms_weights_and_times(frame, tmp_path, mmap):
    data = Interactions(frame.user, frame.item, weights=frame.item + 1, timestamps=frame.time)
    model = Recommender(factors=32, epochs=1, **TERMS).fit(data)
    model.save(tmp_path / "model")
    for copy in (
        Recommender.load(tmp_path / "model", mmap=mmap),
        pickle.loads(pickle.dumps(model)),
    ):
        assert copy.recommend_many().equals(model.recommend_many())
        np.testing.assert_array_equal(fitted_of(copy).values.weights, data.weights)
        np.testing.assert_array_equal(fitted_of(copy).values.times, data.timestamps)
        assert copy.settings_ == model.settings_


@pytest.mark.parametrize("damage", ["neighbours", "affinities", "trend", "whitening", "ages"])
def test_a_file_whose_terms_do_not_fit_is_refused(model, tmp_path, damage):
    record, broken = fitted_of(model), Recommender()
    own = record.terms
    wrong = {
        "neighbours": own.neighbours + 1,
        "affinities": -own.affinities,
        "trend": own.trend[1:],
    }
    if damage == "ages":
        broken._fitted = replace(record, values=record.values._replace(ages=record.values.ages[1:]))
    else:
        broken._fitted = replace(record, terms=own._replace(**{damage: wrong.get(damage)}))
    broken.save(tmp_path / "model")
    with pytest.raises(ValueError, match="do not fit its tables"):
        Recommender.load(tmp_path / "model")


def test_cold_ids_leave_the_others_scores_alone(frame):
    tags = Features(range(-5, 90), np.arange(95) % 4)
    model = Recommender(factors=32, epochs=1, **TERMS).fit(timed(frame), item_features=tags)
    items = model.item_ids_
    before = model.predict(3, items)
    model.add_items(Features([-9, 500], [0, 1]))
    np.testing.assert_allclose(model.predict(3, items), before, atol=1e-5)
    model.partial_fit(Interactions([3], [500], timestamps=[999]), epochs=0)
    assert latest_of(model, 3) == 500


def latest_of(model, user):
    record = fitted_of(model)
    entries = (record.seen.users == record.user_ids.find([user])) & (record.values.ages == 0)
    return record.item_ids.take(record.seen.items[entries]).item()


def test_an_update_gives_the_terms_that_all_the_events_would(frame):
    is_old = frame.time < 150
    updated = fit(frame[is_old]).partial_fit(timed(frame[~is_old]))
    own, whole = fitted_of(updated).terms, fitted_of(fit(frame)).terms
    rows = np.argsort(updated.item_ids_)
    np.testing.assert_allclose(own.popularity[rows], whole.popularity, rtol=1e-4)
    found = matrix_of(own.neighbours, own.affinities)[rows][:, rows]
    expected = matrix_of(whole.neighbours, whole.affinities)
    np.testing.assert_allclose(found / found.max(), expected / expected.max(), atol=0.02)
    assert {name: updated.settings_[name] for name in TERMS} == TERMS


@pytest.mark.parametrize("ordered", [False, True])
def test_an_update_whose_times_do_not_compare_comes_last(frame, ordered):
    data = Interactions(frame.user, frame.item, ordered=True)
    model = Recommender(factors=32, epochs=1, **TERMS).fit(data)
    first = frame.item.iloc[0]
    model.partial_fit(Interactions([0, 1, 1], [first, 900, 800], ordered=ordered), epochs=1)
    assert latest_of(model, 0) == first
    assert latest_of(model, 1) == (800 if ordered else 900)


@pytest.mark.parametrize("options", [{}, {"factors": 8, "hidden": (8,)}], ids=str)
def test_recent_items_are_seen_and_lead_to_what_follows_them(frame, options):
    model = fit(frame, **options)
    before = model.recommend_many()
    paths = frame.groupby("user").item.agg(list)[1:]
    hits = [path[3] in model.recommend(0, k=5, recent=path[:3])[0] for path in paths]
    assert np.mean(hits) > 0.5 > 3 * np.isin([path[3] for path in paths], before.item[:5]).mean()
    path = paths[7]
    items, _ = model.recommend(0, k=50, recent=["unknown", *path[:3]])
    assert not {*path[:3], *frame[frame.user == 0].item} & set(items)
    for nothing in ([], ["unknown"]):
        np.testing.assert_array_equal(model.recommend(0, recent=nothing), model.recommend(0))
    guest = model.recommend("guest", recent=path[:3], unknown="skip")
    np.testing.assert_array_equal(guest, model.recommend_from_history(path[:3]))
    assert model.recommend_many().equals(before)


def test_a_historys_order_counts_and_a_repeat_takes_its_latest_place(model):
    a, b, c = model.item_ids_[[3, 40, 70]]
    scores = model.recommend_from_history([b, c, a])[1]
    np.testing.assert_allclose(model.recommend_from_history([a, b, c, a])[1], scores)
    assert not np.allclose(model.recommend_from_history([a, b, c])[1], scores)
    unordered = {a: 2, b: 2, c: 2}, {c: 1, b: 1, a: 1}, {a, b, c}
    assert len({tuple(model.recommend_from_history(each)[0]) for each in unordered}) == 1


@pytest.mark.parametrize("options", [{}, {"factors": 8, "hidden": (8,)}], ids=str)
def test_many_histories_get_the_lists_that_each_gets_alone(frame, options):
    model = fit(frame, **options)
    histories = {f"v{u}": frame[frame.user == u].item.tolist() for u in range(10, 0, -1)}
    histories |= {"weighted": {frame.item.iloc[0]: 3, frame.item.iloc[20]: 1}, "none": [-1]}
    denied = {"v3": model.recommend_from_history(histories["v3"])[0][:2]}
    lists = model.recommend_from_histories(histories, 4, exclude=denied, unknown="popular")
    assert lists.user.unique().tolist() == list(histories)
    for name, own in lists.groupby("user"):
        options = {"exclude": denied.get(name), "unknown": "popular"}
        items, scores = model.recommend_from_history(histories[name], 4, **options)
        assert own.item.tolist() == items.tolist()
        np.testing.assert_allclose(own.score, scores, atol=1e-4)
    assert model.recommend_from_histories({}).empty
    with pytest.raises(KeyError, match="unknown item -1"):
        model.recommend_from_histories(histories)
    with pytest.raises(TypeError, match="must be a mapping"):
        model.recommend_from_histories([[1, 2]])


def test_the_command_line_takes_recent_items_and_histories(model, frame, tmp_path):
    paths = {name: str(tmp_path / name) for name in ("model", "visits.csv", "out.csv")}
    model.save(paths["model"])
    visits = frame[frame.user < 3]
    visits[["user", "item"]].to_csv(paths["visits.csv"], index=False)

    def items_of(*flags):
        assert main(["recommend", paths["model"], "-o", paths["out.csv"], *flags]) == 0
        return pd.read_csv(paths["out.csv"]).item.tolist()

    expected = model.recommend_from_histories(visits.groupby("user").item.agg(list))
    assert items_of("--from-histories", paths["visits.csv"]) == expected.item.tolist()
    expected = model.recommend(4, recent=[9, 2])[0].tolist()
    assert items_of("--user", "4", "--recent", "9", "2") == expected


def test_unknown_users_get_what_is_popular_now():
    items = ["old"] * 30 + ["new"] * 10
    for times, expected in ((np.arange(40), "new"), (np.zeros(40), "old")):
        model = Recommender(epochs=0).fit(Interactions(range(40), items, timestamps=times))
        assert model.recommend("guest", unknown="popular")[0][0] == expected


def test_a_few_users_sprees_do_not_outvote_many_users():
    sprees = [(user, item) for item in range(1, 2000) for user in (-1, -2, -3)]
    users, items = zip(*sprees, (1, 0), (2, 0), strict=True)
    model = Recommender(epochs=0).fit(Interactions(users, items, timestamps=np.arange(len(users))))
    assert model.recommend("guest", unknown="popular")[0][0] == 0


def test_the_trend_that_validation_judges_knows_nothing_of_its_period(frame):
    def trend(frame, now):
        data = timed(frame)
        pairs = device_lists.on_device(seen_in(data), "cpu")
        line, _ = timeline.timed(pairs, None, timeline.times_of(data))
        lifts = terms.trend_of(pairs, data.num_items, line._replace(now=now), 0.06).lifts
        return pd.Series(lifts.numpy(), np.unique(frame.item))

    past = frame.nsmallest(100, "time")
    judged, alone = trend(frame, 100), trend(past, 100)
    np.testing.assert_allclose((judged - alone).dropna().diff()[1:], 0, atol=1e-5)
    assert judged.drop(alone.index).max() < judged[alone.index].median()


def test_a_default_fit_learns_what_comes_next():
    train, test = split(timed(walks(600, 300)), test_size=1)
    model, plain = (Recommender(random_state=0, **each).fit(train) for each in ({}, OFF))
    assert model.settings_["recency"] > 0
    assert model.settings_["trend"] == 0
    assert model.score(test) > 1.5 * plain.score(test)


def test_a_default_fit_follows_a_fashion():
    rng = np.random.default_rng(0)
    times = np.sort(rng.random(9000))
    items = (250 * times + rng.normal(0, 8, 9000)).astype(int) % 300
    data = Interactions(rng.integers(600, size=9000), items, timestamps=times)
    train, test = split(data, method="time", test_size=0.03)
    model, plain = (Recommender(random_state=0, **each).fit(train) for each in ({}, OFF))
    assert model.settings_["trend"] > 0
    assert model.score(test) > 3 * plain.score(test)


@pytest.mark.parametrize("times", ["equal", "rows", "rows by item", "ordered", "randomly split"])
def test_times_that_say_nothing_change_nothing(halves, times):
    pairs = halves[0].to_frame()[["user", "item"]]
    pairs = pairs.sort_values("item", kind="stable") if times == "rows by item" else pairs
    numbers = None if times == "ordered" else np.arange(len(pairs)) * (times != "equal")
    data = Interactions(pairs.user, pairs.item, timestamps=numbers, ordered=times == "ordered")
    data = halves[0] if times == "randomly split" else data
    model, plain = (Recommender(random_state=0).fit(each) for each in (data, pairs))
    assert model.recommend_many().equals(plain.recommend_many())


@pytest.mark.parametrize("name", ["recency", "trend"])
def test_a_time_term_needs_times_and_a_gmf_part(frame, name):
    with pytest.raises(ValueError, match=f"{name}.* needs timestamps that differ"):
        Recommender(**{name: 1}).fit(frame[["user", "item"]])
    with pytest.raises(ValueError, match=f"{name} works on the GMF part"):
        Recommender("mlp", **{name: 1}).fit(timed(frame))


def test_a_fit_resumes_to_the_same_terms_but_not_with_other_times(tmp_path):
    frame, path = walks(400, 200), tmp_path / "state"

    def stop(record):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        Recommender(random_state=0).fit(timed(frame), checkpoint=path, callback=stop)
    with pytest.raises(ValueError, match="cut by other timestamps"):
        Recommender().fit(timed(frame.assign(time=-frame.time)), checkpoint=path, resume=True)
    resumed = Recommender().fit(timed(frame), checkpoint=path, resume=True)
    whole = Recommender(random_state=0).fit(timed(frame))
    assert resumed.recommend_many().equals(whole.recommend_many())
