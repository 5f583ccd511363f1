"""The fused NeuMF under RecBole's Trainer, against RecBole's own."""

import pytest
import torch

from ncf_fast import convert, nn
from ncf_fast.data import planted_interactions

pytest.importorskip("recbole", reason="RecBole is absent; .ci/examples installs it")
pytestmark = pytest.mark.filterwarnings("ignore:::recbole")


@pytest.fixture
def example():
    import with_recbole

    return with_recbole


def test_metrics_match_recboles_neumf(example):
    data = planted_interactions(800, 320, 20)
    trainer, loaders = example.prepare(example.NeuMF, data)
    start = convert.from_four_tables(trainer.model.state_dict()).state_dict()
    torch.manual_seed(0)
    own = example.fit_and_evaluate(trainer, loaders)

    trainer, loaders = example.prepare(example.FusedNeuMF, data)
    trainer.model.criterion.model.load_state_dict(start)
    torch.manual_seed(0)
    same_start = example.fit_and_evaluate(trainer, loaders)
    fused = example.fit_and_evaluate(*example.prepare(example.FusedNeuMF, data))
    print(f"RecBole's {own}\nfused, from RecBole's initial weights {same_start}\nfused {fused}")
    assert fused["recall@10"] > 0.4
    assert same_start == pytest.approx(own, abs=0.01)
    assert fused == pytest.approx(own, abs=0.025)  # two standard errors of 1,600 held-out pairs


def test_weights_go_to_recboles_neumf_and_back(example):
    theirs = example.prepare(example.NeuMF, planted_interactions(30, 20, 10))[0].model.cpu().eval()
    sizes = {"factors": 8, "mlp_dim": 8, "hidden": (16, 8)}
    ours = nn.NCF(theirs.n_users, theirs.n_items, **sizes, batch_norm=True, cosine=True).eval()
    for parameter in ours.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    theirs.load_state_dict(convert.to_four_tables(ours, "recbole"))
    users, items = torch.randint(20, (2, 50))
    torch.testing.assert_close(theirs(users, items), ours(users, items))
    back = convert.from_four_tables(theirs.state_dict())
    torch.testing.assert_close(back(users, items), ours(users, items))


def test_the_step_time_script_reports_every_contender(capsys):
    from recbole_step_time import CONTENDERS, compare

    compare(planted_interactions(30, 40, 10), "paper", batch_size=100, steps=2, rounds=1)
    rows = [line.rsplit(maxsplit=2) for line in capsys.readouterr().out.splitlines()[-3:]]
    assert [name for name, _, _ in rows] == list(CONTENDERS)
    assert all(float(time) > 0 for row in rows for time in row[1:])
