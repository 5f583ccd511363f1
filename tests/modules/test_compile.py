"""torch.compile takes every call whole, through one custom op."""

import copy

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from ncf_fast import nn
from ncf_fast.ops import autograd


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def bpr(module, users, items):
    return nn.BPRLoss(module, l2=0.1)(users, items[:, 0], items[:, 1:])


def assert_compiles(criterion, batches, compiler="aot_eager"):
    """Values, gradients and buffers follow eager mode's. Gives the number of graphs."""
    twin, counter = copy.deepcopy(criterion), CompileCounterWithBackend(compiler)
    compiled = torch.compile(criterion, fullgraph=True, backend=counter)
    for seed, batch in enumerate(batches):
        values = []
        for module in (compiled, twin):
            torch.manual_seed(seed)
            module.zero_grad()
            values.append(module(*batch))
            values[-1].sin().sum().backward()
        torch.testing.assert_close(*values)
        for ours, theirs in zip(criterion.parameters(), twin.parameters(), strict=True):
            assert ours.grad.layout == theirs.grad.layout
            torch.testing.assert_close(ours.grad.to_dense(), theirs.grad.to_dense())
    torch.testing.assert_close(criterion.state_dict(), twin.state_dict())
    return counter.frame_count


def triples(users, items):
    return users, items[:, 0].clone(), items[:, 1:].clone()


@pytest.mark.parametrize("sparse", [False, True])
def test_changing_batch_sizes_compile_twice(build, draw, sparse):
    criterion = nn.BPRLoss(build(sparse=sparse)[0], l2=0.1)
    assert assert_compiles(criterion, [triples(*draw(rows)) for rows in (9, 12, 17, 40)]) == 2


def test_scores_with_dropout(build, draw):
    assert_compiles(build(sparse=True, dropout=0.4)[0], [draw(), draw()])


@pytest.mark.parametrize("backend", ["reference"])
class TestOtherGraphs:
    """The graph is the same on every back end."""

    def test_batch_norm_with_changing_batch_sizes(self, build, draw):
        criterion = nn.BCEWithLogitsLoss(build(batch_norm=True, hidden=(4,))[0])
        batches = [(users, items, items > 9) for users, items in map(draw, (9, 12, 17))]
        assert assert_compiles(criterion, batches) == 2

    def test_folded_batch_norm(self, build, draw):
        assert_compiles(build(batch_norm=True)[0].eval(), [draw()])

    def test_shared_negatives(self, build, draw):
        users, items = draw()
        criterion = nn.SoftmaxLoss(build("mf", cosine=True, sparse=True)[0], temperature=0.5)
        assert_compiles(criterion, [(users, items[:, 0], items[:1])])

    @pytest.mark.parametrize("sparse", [False, True])
    def test_unreduced_terms(self, build, draw, sparse):
        criterion = nn.BPRLoss(build("gmf", sparse=sparse)[0], l2=0.1, reduction="none")
        assert_compiles(criterion, [triples(*draw())])

    def test_inference_under_autocast(self, build, draw):
        (module, _), batch = build(), draw()
        with torch.inference_mode(), torch.autocast("cpu"):
            scores = torch.compile(module, fullgraph=True, backend="aot_eager")(*batch)
            assert torch.equal(scores, module(*batch))
        assert not torch.equal(scores, module(*batch))


@pytest.mark.parametrize("backend", ["triton" if torch.cuda.is_available() else "numba"])
def test_inductor(build, draw):
    assert_compiles(nn.BPRLoss(build(sparse=True)[0]), [triples(*draw())], "inductor")


@pytest.mark.parametrize("call", [bpr, torch.nn.Module.__call__], ids=["loss", "scores"])
def test_opcheck(build, draw, monkeypatch, call):
    apply, recorded = autograd.apply, []
    monkeypatch.setattr(autograd, "apply", lambda *given: recorded.append(given) or apply(*given))
    call(build()[0], *draw())
    tensors, options, _ = recorded[0]
    tensors = tensors._replace(head=tensors.head.detach().requires_grad_())
    leaves = [x if x is None else x.detach().requires_grad_(x.requires_grad) for x in tensors]
    torch.library.opcheck(autograd.fused_op, tuple(leaves), options._asdict())
