"""A model is checked once for many calls, and no change between two of them may go unseen."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from torch.nn import Linear, Parameter
from torch.nn.utils import parametrize

from ncf_fast import functional, nn
from oracle import assert_matches

pytestmark = pytest.mark.parametrize("backend", ["numba", "reference"], indirect=True)


def replace_data(parameter, how):
    parameter.data = how(parameter.data)


CHANGES = {
    "values": lambda model: [parameter.data.mul_(2) for parameter in model.parameters()],
    "a table's memory": lambda model: replace_data(model.item_embedding.weight, torch.neg),
    "a weight's memory": lambda model: replace_data(model.head.output.weight, torch.neg),
    "a weight's strides": lambda model: replace_data(model.head.layers[0].weight, torch.t),
    "a table": lambda model: setattr(model.user_embedding, "weight", Parameter(torch.randn(40, 8))),
    "a bias": lambda model: setattr(model.head.layers[1], "bias", Parameter(torch.randn(4))),
    "a layer": lambda model: model.head.layers.__setitem__(1, Linear(6, 4)),
    "a parametrization": lambda model: parametrize.register_parametrization(
        model.head.layers[0], "weight", torch.nn.Tanh()
    ),
    "a frozen layer": lambda model: model.head.layers[0].requires_grad_(False),
    "frozen tables": lambda model: [p.requires_grad_(False) for p in [*model.parameters()][:2]],
    "dense gradients": lambda model: setattr(model.user_embedding, "sparse", False),
    "bf16": lambda model: model.bfloat16(),
    "eval mode": lambda model: model.eval(),
}


def loss_and_gradients(model, users, items):
    torch.manual_seed(1)
    model.zero_grad()
    loss = nn.BPRLoss(model)(users, items[:, 0], items[:, 1:])
    loss.backward()
    learned = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return [loss.detach(), *(parameter.grad for parameter in learned)]


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_model_gives_what_a_copy_of_it_does(build, draw, change):
    (model, _), batch = build(sparse=True, dropout=0.2), draw()
    loss_and_gradients(model, *draw(40, 2))
    CHANGES[change](model)
    expected = loss_and_gradients(copy.deepcopy(model), *batch)
    for ours, theirs in zip(loss_and_gradients(model, *batch), expected, strict=True):
        assert ours.layout == theirs.layout
        assert_matches(ours.to_dense().float(), theirs.to_dense().double())


@pytest.mark.parametrize("name", ["item_embedding.weight", "head.layers.1.weight"])
def test_memory_that_is_freed_after_a_call_is_refused(build, draw, name):
    model, _ = build()
    loss_and_gradients(model, *draw())
    model.get_parameter(name).untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="no memory of its own"):
        loss_and_gradients(model, *draw())


def test_a_layer_that_is_added_after_a_call_is_refused(build, draw):
    model, _ = build()
    loss_and_gradients(model, *draw())
    model.head.norms.append(torch.nn.BatchNorm1d(6))
    with pytest.raises(ValueError, match="must have 0 layers, not 1"):
        loss_and_gradients(model, *draw())


def test_one_head_serves_other_tables(build, draw):
    (model, _), (users, items) = build(), draw()
    loss_and_gradients(model, users, items)
    tables = Parameter(torch.randn(23, 8)), Parameter(torch.randn(31, 8))
    batch = users, items[:, 0], items[:, 1:]
    found = functional.bpr_loss(*tables, model.head, *batch, backend=model.backend)
    expected = functional.bpr_loss(*tables, copy.deepcopy(model.head), *batch)
    assert_matches(found.detach(), expected.detach().double())


def test_a_model_that_is_dropped_frees_its_tables(build, draw):
    model, _ = build()
    model.head.output.weight.register_hook(lambda gradient, owner=model: gradient)
    loss_and_gradients(model, *draw())
    table = weakref.ref(model.item_embedding.weight)
    del model
    gc.collect()
    assert table() is None


def test_a_pickle_gains_nothing_from_a_call(build, draw):
    model, _ = build()
    size = len(pickle.dumps(model.head))
    nn.BPRLoss(model)(*draw()[1].T.remainder(23))
    assert len(pickle.dumps(model.head)) == pytest.approx(size, abs=50)  # addresses name storages


def test_a_parametrization_runs_once_in_a_call(build, draw):
    (model, _), tanh, runs = build(), torch.nn.Tanh(), []
    parametrize.register_parametrization(model.head.layers[0], "weight", tanh)
    tanh.register_forward_hook(lambda *_: runs.append(1))
    loss_and_gradients(model, *draw())
    assert len(runs) == 1


def test_a_refused_transform_leaves_the_model_usable(build, draw):
    (model, _), (users, items) = build(), draw()
    expected = loss_and_gradients(copy.deepcopy(model), users, items)
    with pytest.raises(RuntimeError, match="functorch"):
        torch.func.grad(lambda scale: scale * model(users, items).sum())(torch.ones(()))
    assert_matches(loss_and_gradients(model, users, items)[0], expected[0].double())
