"""A module that was trained elsewhere gets ids, saving, metrics and serving."""

import numpy as np
import pytest
import torch

from ncf_fast import Interactions, Recommender, evaluate, nn


@pytest.fixture(scope="module")
def data():
    pairs = [
        (f"u{user}", f"i{(user + step * step) % 9}") for user in range(6) for step in (0, 1, 2)
    ]
    return Interactions(*zip(*pairs, strict=True))


def module_for(data, model="neumf", **options):
    torch.manual_seed(0)
    sizes = {"factors": 40, "mlp_dim": 3, "hidden": (5,)}
    module = nn.NCF(data.num_users, data.num_items, model, **sizes, **options)
    for tensor in module.state_dict().values():
        if tensor.is_floating_point():
            tensor.uniform_(0.1, 1)
    return module


@pytest.mark.parametrize(
    "options",
    [
        {"batch_norm": True, "dropout": 0.2, "sparse": True},
        {"model": "mf", "cosine": True, "dtype": torch.bfloat16},
        {"model": "mlp", "dtype": torch.float64, "backend": "reference"},
    ],
    ids=str,
)
def test_it_scores_as_the_module_did_and_keeps_a_copy(data, tmp_path, options):
    module = module_for(data, **options)
    model = Recommender.from_module(module, data)
    assert module.training
    with torch.no_grad():
        expected = module.eval()(torch.tensor([2]), torch.arange(data.num_items)[None])[0]
        module.user_embedding.weight.zero_()
    model.save(tmp_path / "model.safetensors")
    for each in (model, Recommender.load(tmp_path / "model.safetensors")):
        np.testing.assert_allclose(each.predict("u2", each.item_ids_), expected, rtol=1e-5)
        assert set(each.recommend("u2", 20)[0]) == set(each.item_ids_) - {"i2", "i3", "i6"}


def test_a_fitted_models_module_gives_its_metrics_and_can_learn_more(trained, halves):
    train, test = halves
    model = Recommender.from_module(trained.module_, train)
    assert evaluate(model, test) == evaluate(trained, test)
    assert len(model.recommend_from_history(model.item_ids_[:3], 4)[0]) == 4
    model.partial_fit(Interactions([10**6], model.item_ids_[:1]), epochs=1)
    assert len(model.user_ids_) == train.num_users + 1


def test_a_parametrized_layer_is_taken_at_its_value(data):
    module = module_for(data)
    torch.nn.utils.parametrizations.weight_norm(module.head.output)
    adopted = Recommender.from_module(module, data).module_
    torch.testing.assert_close(adopted.head.output.weight, module.head.output.weight)


def test_what_does_not_fit_is_refused(data):
    with pytest.raises(TypeError, match="not BPRLoss"):
        Recommender.from_module(nn.BPRLoss(module_for(data)), data)
    with pytest.raises(ValueError, match="has 7 users and 9 items, but the data has 6 and 9"):
        Recommender.from_module(nn.NCF(7, 9), data)
    diverged = module_for(data)
    diverged.item_embedding.weight.data[3, 1] = torch.nan
    with pytest.raises(ValueError, match=r"item_embedding\.weight is not finite"):
        Recommender.from_module(diverged, data)
