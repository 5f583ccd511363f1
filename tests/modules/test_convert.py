"""The four-table layouts. tests/examples checks them against RecBole itself, and ONNX."""

import pytest
import torch
import torch.nn.functional as F

from ncf_fast import convert, nn

NAMES = {
    "nvidia": ("mf_{}_embed", "mlp_{}_embed", ("mlp.0", "mlp.1"), "final"),
    "recbole": (
        "{}_mf_embedding",
        "{}_mlp_embedding",
        ("mlp_layers.mlp_layers.1", "mlp_layers.mlp_layers.4"),
        "predict_layer",
    ),
}
USERS, ITEMS = torch.arange(20), torch.arange(10, 30)


def random_state(layout):
    gmf, mlp, layers, output = NAMES[layout]
    state = {}
    for side, rows in (("user", 23), ("item", 31)):
        state[gmf.format(side) + ".weight"] = torch.randn(rows, 5)
        state[mlp.format(side) + ".weight"] = torch.randn(rows, 3)
    for name, shape in zip((*layers, output), [(7, 6), (4, 7), (1, 9)], strict=True):
        state[name + ".weight"], state[name + ".bias"] = torch.randn(shape), torch.randn(shape[0])
    return state


def four_table_scores(state, layout):
    gmf, mlp, layers, output = NAMES[layout]

    def rows(name):
        sides = (("user", USERS), ("item", ITEMS))
        return [state[name.format(side) + ".weight"][ids] for side, ids in sides]

    x = torch.cat(rows(mlp), 1)
    for name in layers:
        x = F.linear(x, state[name + ".weight"], state[name + ".bias"]).relu()
    x = torch.cat([torch.mul(*rows(gmf)), x], 1)
    return F.linear(x, state[output + ".weight"], state[output + ".bias"])[:, 0]


@pytest.mark.parametrize("layout", NAMES)
@pytest.mark.parametrize("prefix", ["", "module."])
def test_weights_come_in_and_go_out_unchanged(layout, prefix):
    state = random_state(layout)
    given = {prefix + name: value.clone() for name, value in state.items()}
    model = convert.from_four_tables(given, sparse=True, backend="reference")
    for value in (*given.values(), *convert.to_four_tables(model, layout).values()):
        value.zero_()  # neither shares the model's memory
    assert model.user_embedding.sparse
    torch.testing.assert_close(model(USERS, ITEMS), four_table_scores(state, layout))
    torch.testing.assert_close(convert.to_four_tables(model, layout), state, rtol=0, atol=0)


def test_batch_norm_and_cosine_are_folded_on_the_way_out():
    sizes = {"factors": 5, "mlp_dim": 3, "hidden": (7, 4)}
    model = nn.NCF(23, 31, **sizes, batch_norm=True, cosine=True, backend="reference")
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    model(USERS, ITEMS)  # moves the running statistics
    scores = four_table_scores(convert.to_four_tables(model, "nvidia"), "nvidia")
    torch.testing.assert_close(scores, model.eval()(USERS, ITEMS))


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("mf_user_embed.weight", None, "expected a state dict with"),
        ("mlp.0.weight", None, "lacks mlp.0.weight"),
        ("mlp_item_embed.weight", torch.ones(30, 3), r"mlp_item_embed.weight must be \[31, 3\]"),
        ("final.weight", torch.ones(1, 5), r"final.weight must be \[1, 9\]"),
        ("mlp.5.weight", torch.ones(4, 4), "a NeuMF lacks: mlp.5.weight"),
    ],
)
def test_another_model_is_refused(name, value, message):
    state = {**random_state("nvidia"), name: value}
    with pytest.raises(ValueError, match=message):
        convert.from_four_tables({name: x for name, x in state.items() if x is not None})


def test_bad_arguments(monkeypatch, tmp_path):
    with pytest.raises(TypeError, match="not cosine"):
        convert.from_four_tables(random_state("nvidia"), cosine=True)
    with pytest.raises(ValueError, match="not a 'gmf'"):
        convert.to_four_tables(nn.NCF(2, 2, "gmf"), "nvidia")
    with pytest.raises(ValueError, match="layout must be"):
        convert.to_four_tables(nn.NCF(2, 2), "cornac")
    with pytest.raises(TypeError, match="must be an NCF"):
        convert.to_four_tables(nn.Head(), "nvidia")
    monkeypatch.setattr(convert, "find_spec", lambda name: None)
    with pytest.raises(ImportError, match="extra"):
        convert.to_onnx(nn.NCF(2, 2), tmp_path / "model.onnx")
