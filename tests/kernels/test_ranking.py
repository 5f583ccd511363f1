"""`top_k` of every back end against a full sort of the float64 model's scores."""

import pytest
import torch

from ncf_fast_benchmarks.shapes import SHAPES
from ncf_fast_kernels.architecture import Architecture
from ncf_fast_kernels.contract import Halves, Seen
from oracle import Oracle, moved

MF = Architecture(1, 0, (), has_output=False)
MODELS = {
    **SHAPES,
    "gmf": Architecture(33, 0, ()),
    "one_layer": Architecture(0, 5, (7,)),
    "odd": Architecture(1, 7, (100, 33, 1, 7)),
    "very_wide": Architecture(3, 4, (70, 300, 20)),
}


@torch.no_grad()
def halves_of(oracle):
    shape = oracle.architecture
    user_mlp = item_mlp = user_gmf = item_gmf = None
    if shape.hidden:
        for_users, for_items = oracle.layers[0].weight.chunk(2, 1)
        user_mlp = (oracle.user_mlp.weight @ for_users.T + oracle.layers[0].bias).float()
        item_mlp = (oracle.item_mlp.weight @ for_items.T).float()
    if shape.factors:
        h = oracle.output.weight[:, -shape.factors :] if shape.has_output else 1
        user_gmf, item_gmf = (oracle.user_gmf.weight * h).float(), oracle.item_gmf.weight.float()
    return Halves(user_mlp, user_gmf), Halves(item_mlp, item_gmf)


def seen_of(lists, first=0):
    ends = torch.tensor([len(each) for each in lists]).cumsum(0)
    indices = torch.tensor([item + first for each in lists for item in each], dtype=torch.int32)
    return Seen(torch.cat([torch.zeros(1).long(), ends[:-1]]), ends, indices, first)


@pytest.fixture
def rank(backend, device):
    def rank(oracle, k, seen=None):
        users, items = (moved(halves, device) for halves in halves_of(oracle))
        seen = None if seen is None else moved(seen, device)
        scores, positions = backend.top_k(oracle.as_model(device), users, items, seen, k)
        assert (scores.dtype, positions.dtype) == (torch.float32, torch.int64)
        return scores.cpu(), positions.cpu()

    return rank


def scoring(values, users=1):
    """A model under which every user gives the items these scores."""
    oracle = Oracle(MF, users, len(values))
    oracle.user_gmf.weight.data.fill_(1)
    oracle.item_gmf.weight.data[:, 0] = torch.as_tensor(values)
    return oracle


@pytest.mark.parametrize("name", MODELS)
def test_best_unseen_items(rank, name):
    oracle = Oracle(MODELS[name], num_users=3, num_items=131)
    expected = oracle(torch.arange(3), torch.arange(131).expand(3, -1)).detach()
    best = expected.argsort(1, descending=True).tolist()
    lists = [best[0][:3], [], best[2][1:90:2]]
    for user, items in enumerate(lists):
        expected[user, items] = -torch.inf
    scores, positions = rank(oracle, 5, seen_of(lists))
    torch.testing.assert_close(scores.double(), expected.topk(5).values, rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(scores.double(), expected.gather(1, positions), rtol=1e-4, atol=1e-5)
    assert all(len(set(row)) == 5 for row in positions.tolist())


@pytest.mark.parametrize("k", [1, 3, 40, 1500])
def test_ties_go_to_the_lower_position(rank, k):
    values = torch.randint(-150, 3, (1500,), generator=torch.Generator().manual_seed(0)).float()
    scores, positions = rank(scoring(values, users=2), k)
    expected = values.sort(descending=True, stable=True)
    assert torch.equal(positions, expected.indices[:k].expand(2, -1))
    assert torch.equal(scores, expected.values[:k].expand(2, -1))


def test_equal_scores_and_both_zeros_stay_in_order(rank):
    assert rank(scoring([-0.0, 0.0] * 300), 4)[1].tolist() == [[0, 1, 2, 3]]


def test_nan_ranks_first_and_large_logits_rank_apart(rank):
    scores, positions = rank(scoring([20, -torch.nan, 30, torch.inf, torch.nan, -5]), 6)
    assert positions.tolist() == [[1, 4, 3, 2, 0, 5]]
    assert scores[0, :2].isnan().all()
    assert scores[0, 2:].tolist() == [torch.inf, 30, 20, -5]


def test_nan_survives_the_tower(rank):
    oracle = Oracle(SHAPES["paper"], num_users=1, num_items=20)
    oracle.item_mlp.weight.data[11] = torch.nan
    scores, positions = rank(oracle, 2)
    assert positions[0, 0] == 11
    assert scores.isnan().tolist() == [[True, False]]


def test_short_lists_are_padded(rank):
    lists = [[3, 0, 3, -2, 4, 900], [0, 1, 2, 3], []]
    scores, positions = rank(scoring([4, 1, 2, 3], users=3), 3, seen_of(lists, first=10))
    assert positions.tolist() == [[2, 1, -1], [-1, -1, -1], [0, 3, 2]]
    assert scores.tolist() == [[2, 1, -torch.inf], [-torch.inf] * 3, [4, 3, 2]]


def test_each_of_many_users_has_their_own_seen_list(rank):
    lists = [list(range(user * 4)) for user in range(70)]
    positions = rank(scoring(-torch.arange(300.0), users=70), 1, seen_of(lists))[1]
    assert positions.flatten().tolist() == list(range(0, 280, 4))
