"""The loop examples, against plain PyTorch from the same weights on the same batches."""

import copy
import runpy

import pytest
import torch
import torch.nn.functional as F

# With 3,200 held-out pairs. Ranking by popularity gives 0.11, and by chance 0.03.
TRAINED_RECALL, ROUNDING = 0.4, 0.01


def plain_neumf(model, users, items):
    p = model.user_embedding(users)[:, None].expand(-1, items.shape[1], -1)
    q = model.item_embedding(items)
    x = torch.cat([p[..., :8], q[..., :8]], -1)
    for layer in model.head.layers:
        x = layer(x).relu()
    scores = model.head.output(torch.cat([x, p[..., 8:] * q[..., 8:]], -1))[..., 0]
    return scores, p.square().sum(-1), q.square().sum(-1)


def plain_recall():
    from plain_loop import new_model
    from planted import Planted

    data = Planted()
    model = new_model(data)  # only as a holder of torch's own layers
    tables = [model.user_embedding.weight, model.item_embedding.weight]
    head = list(model.head.parameters())[:-1]  # the last bias cancels
    optimizers = torch.optim.SparseAdam(tables, 0.01), torch.optim.Adam(head, 0.01)
    for _ in range(5):
        for users, positives, negatives in data:
            scores, p, q = plain_neumf(model, users, torch.cat([positives[:, None], negatives], 1))
            penalty = p[:, 1:] + q[:, :1] + q[:, 1:]
            model.zero_grad()
            (F.softplus(scores[:, 1:] - scores[:, :1]) + 1e-3 * penalty).mean().backward()
            for optimizer in optimizers:
                optimizer.step()
    everything = torch.arange(data.num_items).expand(data.num_users, -1)
    with torch.no_grad():
        return data.recall_of_scores(
            plain_neumf(model, torch.arange(data.num_users), everything)[0]
        )


def printed_recall(script, capsys):
    runpy.run_module(script, run_name="__main__")
    return float(capsys.readouterr().out.split()[-1])


def assert_alike(fused, plain):
    print(f"recall@10: fused {fused:.4f}, plain PyTorch {plain:.4f}")
    assert fused > TRAINED_RECALL
    assert fused == pytest.approx(plain, abs=ROUNDING)


def test_plain_loop(capsys):
    assert_alike(printed_recall("plain_loop", capsys), plain_recall())


def test_lightgcn(capsys):
    from lightgcn import LightGCN, Planted, recall, train

    class PlainLightGCN(LightGCN):
        def forward(self, users, positives, negatives):
            p, q = self.tables()
            gaps = (p[users, None] * (q[negatives] - q[positives, None])).sum(-1)
            return F.softplus(gaps).mean()

    torch.manual_seed(0)
    data = Planted()
    model = PlainLightGCN(data)
    train(model, data)
    assert_alike(printed_recall("lightgcn", capsys), recall(model, data))


@pytest.fixture
def example():
    pytest.importorskip("lightning", reason="Lightning is absent; .ci/examples installs it")
    import with_lightning

    return with_lightning


def test_lightning(example, capsys):
    assert_alike(printed_recall("with_lightning", capsys), plain_recall())


def test_lightning_resumes_with_mixed_precision_and_accumulation(example):
    options = {"precision": "bf16-mixed", "accumulate_grad_batches": 2, "accelerator": "cpu"}
    data = example.Planted()
    # Two epochs of five fixed passes, at half the steps, train as long as the example does.
    passes = [batch for _ in range(5) for batch in data]
    batches = torch.utils.data.DataLoader(passes, batch_size=None)
    whole, halves = (example.LightningNCF(example.new_model(data)) for _ in range(2))
    example.new_trainer(2, **options).fit(whole, batches)
    resumed, trainer = copy.deepcopy(halves), example.new_trainer(1, **options)
    trainer.fit(halves, batches)
    trainer.save_checkpoint("half.ckpt")
    example.new_trainer(2, **options).fit(resumed, batches, ckpt_path="half.ckpt")
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict())
    assert example.recall(resumed.criterion.model, data) > TRAINED_RECALL


def test_lightning_counts_fused_steps_and_resumes_them(example):
    data = example.Planted()
    batches = torch.utils.data.DataLoader(list(data)[:3], batch_size=None)
    whole, half, resumed = (example.FusedLightningNCF(example.new_model(data)) for _ in range(3))
    example.new_trainer(2, accelerator="cpu").fit(whole, batches)
    trainer = example.new_trainer(1, accelerator="cpu")
    trainer.fit(half, batches)
    assert trainer.global_step == 3
    trainer.save_checkpoint("half.ckpt")
    example.new_trainer(2, accelerator="cpu").fit(resumed, batches, ckpt_path="half.ckpt")
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict())
