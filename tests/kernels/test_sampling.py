"""`sample` of every back end."""

import pytest
import torch
import torch.nn.functional as F

from ncf_fast_kernels import reference
from ncf_fast_kernels.contract import SortedPairs
from oracle import moved


def pairs_of(seen, mass=None):
    """From a boolean [users, items] matrix."""

    def running(values):
        return F.pad(values.cumsum(0), (1, 0))

    users, items = seen.nonzero().T.contiguous()
    pairs = SortedPairs(users.int(), items.int(), running(seen.sum(1)), seen.shape[1])
    if mass is None:
        return pairs
    return pairs._replace(item_mass=running(mass), seen_mass=running(mass[items]))


@pytest.fixture
def draw(backend, device):
    def draw(pairs, positions, negatives, seed=2**35 + 2**31):
        seed = torch.tensor(seed)
        batch = backend.sample(
            moved(pairs, device), positions.to(device), negatives, seed.to(device)
        )
        expected = reference.sample(pairs, positions, negatives, seed)
        assert batch.items.is_contiguous()
        torch.testing.assert_close(batch.users.cpu(), expected.users, rtol=0, atol=0)
        torch.testing.assert_close(batch.items.cpu(), expected.items, rtol=0, atol=0)
        return moved(batch, "cpu")

    return draw


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(("count", "negatives"), [(0, 2), (1, 1), (9, 0), (130, 4), (3, 300)])
def test_positives_come_first_and_negatives_are_unseen(draw, weighted, count, negatives):
    generator = torch.Generator().manual_seed(0)
    seen = torch.rand(20, 64, generator=generator) < torch.linspace(0, 0.9, 20)[:, None]
    mass = torch.randint(1, 2**24, (64,), generator=generator) if weighted else None
    pairs = pairs_of(seen, mass)
    positions = torch.randperm(len(pairs.users), generator=generator)[:count]
    batch = draw(pairs, positions, negatives)
    assert torch.equal(batch.users, pairs.users[positions].long())
    assert torch.equal(batch.items[:, 0], pairs.items[positions].long())
    assert not seen[batch.users[:, None], batch.items[:, 1:]].any()


@pytest.mark.parametrize("weighted", [False, True])
def test_draws_follow_the_mass_of_the_unseen_items(draw, weighted):
    seen = torch.zeros(2, 8, dtype=torch.bool)
    seen[0, 1] = seen[1, [0, 3, 4]] = True
    mass = torch.tensor([5, 1, 2, 9, 1, 4, 1, 8]) if weighted else torch.ones(8).long()
    batch = draw(pairs_of(seen, mass if weighted else None), torch.arange(1, 4), 1000)
    share = mass * ~seen[1] / (mass * ~seen[1]).sum()
    counts = batch.items[:, 1:].flatten().bincount(minlength=8)
    assert ((counts - 3000 * share).abs() <= 4 * (3000 * share * (1 - share)).sqrt()).all()


@pytest.mark.parametrize("unseen", [0, 6173, 9999])
def test_all_but_one_of_ten_thousand_seen(draw, unseen):
    pairs = pairs_of((torch.arange(10_000) != unseen)[None])
    assert (draw(pairs, torch.tensor([0, 9998]), 3).items[:, 1:] == unseen).all()


def test_a_draw_depends_on_seed_and_position_but_not_on_the_batch(draw):
    pairs, positions = pairs_of(torch.eye(10, 500, dtype=torch.bool)), torch.arange(10)
    items = draw(pairs, positions, 4, seed=1).items
    assert torch.equal(draw(pairs, positions[7:], 2, seed=1).items, items[7:, :3])
    assert not torch.equal(draw(pairs, positions, 4, seed=2).items, items)
