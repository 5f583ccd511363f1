import copy
import gzip
import multiprocessing
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import torch

from ncf_fast import Interactions, Recommender, UnknownIdError, evaluate
from ncf_fast.fitted import serving
from ncf_fast.ops import backends, ranking
from ncf_fast.training.loop import Run
from ncf_fast_kernels.contract import KernelError


@pytest.fixture
def user(trained):
    return next(user for user in trained.user_ids_ if user.startswith("jazz"))


def share_of(genre, items):
    return np.mean([item.startswith(genre) for item in items])


def test_recommend_is_the_best_unseen_predictions(trained, halves, user):
    seen = halves[0].to_frame().query("user == @user")["item"]
    scores = pd.Series(trained.predict(user, trained.item_ids_), trained.item_ids_)
    for exclude_seen, expected in ((True, scores.drop(seen)), (False, scores)):
        items, values = trained.recommend(user, k=7, exclude_seen=exclude_seen)
        assert items.tolist() == expected.nlargest(7).index.tolist()
        np.testing.assert_allclose(values, expected.nlargest(7), rtol=1e-4)


def test_allow_and_deny_lists_give_short_lists_with_no_filler(trained, user):
    best = trained.recommend(user, k=5)[0].tolist()
    assert trained.recommend(user, k=3, exclude=set(best[:2]))[0].tolist() == best[2:]
    assert trained.recommend(user, items=best[::-1] * 2, exclude=best[0])[0].tolist() == best[1:]
    assert trained.recommend(user, items=[])[0].tolist() == []
    assert len(trained.recommend_many(items=[])) == len(trained.recommend_many([])) == 0


def test_many_lists_are_the_single_ones_whatever_the_blocks(trained, tmp_path, monkeypatch, user):
    whole = trained.recommend_many(k=3)
    assert whole.query("user == @user")["item"].tolist() == trained.recommend(user, 3)[0].tolist()
    monkeypatch.setattr(serving, "BLOCK_ROWS", 100)
    monkeypatch.setattr(ranking, "CHUNK_FLOATS", 2000)
    for name, read in (
        ("a.csv", pd.read_csv),
        ("a.tsv.gz", pd.read_table),
        ("a.parquet", pd.read_parquet),
        ("a.parquet.gz", lambda path: pd.read_parquet(gzip.open(path))),  # noqa: SIM115
    ):
        trained.recommend_many(k=3, output=tmp_path / name)
        pd.testing.assert_frame_equal(read(tmp_path / name), whole, check_dtype=False, rtol=1e-4)


def test_unknown_ids_and_absurd_k(trained, user):
    for call in (
        lambda: trained.recommend("nobody"),
        lambda: trained.recommend_many([user, "nobody"]),
        lambda: trained.recommend(user, items=["nobody"]),
        lambda: trained.predict([user], ["nobody"]),
        lambda: trained.similar_items("nobody"),
        lambda: trained.recommend_from_history(iter(["nobody"])),
    ):
        with pytest.raises(UnknownIdError, match="nobody"):
            call()
    for k in (0, 10**12, 2.5):
        with pytest.raises(ValueError, match="1,000,000"):
            trained.recommend(user, k)
    with pytest.raises(RuntimeError, match="not fitted"):
        Recommender().recommend(user)


def test_similar_items_share_a_genre_and_leave_out_the_item(trained):
    items, scores = trained.similar_items("jazz-0000", k=5)
    assert "jazz-0000" not in items
    assert share_of("jazz", items) == 1
    assert 0 < scores[-1] <= scores[0] <= 1


def test_a_newcomer_is_served_from_their_history_and_no_row_changes(trained):
    before = copy.deepcopy(trained.module_.state_dict())
    history = ["jazz-0000", "jazz-0002", "jazz-0005"]
    items, _ = trained.recommend_from_history([*history, "never-seen"], k=5)
    assert share_of("jazz", items) >= 0.8
    assert not set(items) & set(history)
    torch.testing.assert_close(trained.module_.state_dict(), before, rtol=0, atol=0)


def test_partial_fit_learns_new_users_and_items_and_keeps_the_old(trained, halves):
    fans = [user for user in trained.user_ids_ if user.startswith("jazz")][:20]
    liked = [f"jazz-{number:04}" for number in range(6)]
    new = Interactions(["newcomer"] * 6 + fans, liked + ["new-track"] * 20)
    model = copy.deepcopy(trained).partial_fit(new)
    assert model.user_ids_.tolist() == [*trained.user_ids_, "newcomer"]
    items = model.recommend("newcomer", k=5)[0]
    assert "new-track" in items
    assert share_of(("jazz", "new"), items) >= 0.8
    assert not set(items) & set(liked)
    assert evaluate(model, halves[1])["ndcg@10"] > 0.9 * evaluate(trained, halves[1])["ndcg@10"]


@pytest.mark.parametrize("optimizer", ["lazy_adam", "rowwise_adagrad", "sgd"])
def test_a_few_new_pairs_do_not_spoil_a_model(halves, optimizer):
    model = Recommender("mf", optimizer=optimizer, epochs=10, batch_size=256, random_state=0).fit(
        halves[0]
    )
    before = evaluate(model, halves[1])["ndcg@10"]
    model.partial_fit(Interactions(["newcomer"] * 3, ["jazz-0000", "jazz-0001", "jazz-0002"]))
    assert evaluate(model, halves[1])["ndcg@10"] > 0.9 * before > 0.2


@pytest.mark.parametrize(("epochs", "share"), [(1, 0.5), (6, 0.2)])
def test_partial_fit_goes_on_from_a_decayed_rate(halves, monkeypatch, epochs, share):
    model = Recommender("mf", epochs=epochs, learning_rate=0.01, learning_rate_decay=0.5)
    model.fit(halves[0])
    rates = []
    monkeypatch.setattr(Run, "run", lambda run: rates.append(run.trainer.settings.learning_rate))
    model.partial_fit(halves[1])
    assert rates == [pytest.approx(0.01 * share)]


@pytest.mark.parametrize("change", [{"model": "mf"}, {"factors": 4}, {"optimizer": "sgd"}], ids=str)
def test_partial_fit_refuses_another_kind_of_model(trained, halves, change):
    with pytest.raises(ValueError, match=f"cannot change {next(iter(change))}"):
        copy.deepcopy(trained).set_params(**change).partial_fit(halves[1])


def test_parameters_follow_scikit_learn(trained, user):
    assert Recommender(**trained.get_params()).get_params() == trained.get_params()
    mf = Recommender("mf", epochs=0).fit(Interactions([1, 2], [1, 2]))
    assert Recommender(**mf.settings_).factors == 64
    assert mf.predict(torch.tensor(1), [1, 2]).shape == (2,)
    with pytest.raises(ValueError, match="colour"):
        Recommender().set_params(colour=1)
    assert pickle.loads(pickle.dumps(trained)).recommend_many().equals(trained.recommend_many())


def test_python_threads_share_a_model(trained, two_threads):
    expected = trained.recommend_many()
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda _: trained.recommend_many(), range(12)))
    assert all(result.equals(expected) for result in results)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_worker_trains_and_recommends_after_its_parent_used_threads(halves, two_threads):
    def work():
        options = {"hidden": (256, 128), "batch_size": 2048, "device": "cpu", "random_state": 0}
        return len(Recommender(**options, epochs=1).fit(halves[0]).recommend_many())

    context, rows = multiprocessing.get_context("fork"), work()
    child = context.Process(target=lambda: exit(work() != rows), daemon=True)
    child.start()
    child.join(120)
    assert child.exitcode == 0


def test_a_history_gives_way_to_the_reference_when_a_kernel_fails_its_check(trained, monkeypatch):
    def fail(*arguments):
        raise KernelError("the sampler draws other items")

    history = trained.item_ids_[:3]
    expected = trained.recommend_from_history(history)
    backend = backends.choose("auto", trained.module_.user_embedding.weight)
    monkeypatch.setattr(backend, "sample", fail)
    with pytest.warns(RuntimeWarning, match="other items"):
        items, _ = trained.recommend_from_history(history)
    assert items.tolist() == expected[0].tolist()


def test_writing_to_the_data_changes_no_fitted_model_and_stops_a_new_fit():
    data = Interactions([0, 0, 1, 2], [0, 1, 2, 3])
    model = Recommender("mf", epochs=1).fit(data)
    before = model.recommend_many()
    data.item_rows[:] = 10**6
    assert model.recommend_many().equals(before)
    with pytest.raises(ValueError, match="overwritten"):
        model.fit(data)
