"""Bad input is refused by name, before a kernel sees it."""

import pytest
import torch

from ncf_fast import functional, nn, optim

IDS = torch.arange(3)


def bpr(**changes):
    arguments = {
        "user_table": torch.ones(4, 5),
        "item_table": torch.ones(4, 5),
        "head": nn.Head(factors=2, mlp_dim=3, hidden=(4,)),
        "users": IDS,
        "positives": IDS,
        "negatives": IDS,
    }
    return functional.bpr_loss(**{**arguments, **changes}, backend="reference")


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"user_table": torch.ones(4, 6)}, ValueError, r"user_table must be \[rows, 5\]"),
        ({"user_table": torch.ones(4, 5).long()}, TypeError, "user_table .* floating-point"),
        ({"user_table": torch.nn.Embedding(4, 5)}, TypeError, "user_table .* not Embedding"),
        ({"item_table": (torch.ones(4, 2), torch.ones(4, 3))}, ValueError, "MLP part"),
        ({"item_table": (torch.ones(4, 3), None)}, TypeError, "GMF part"),
        ({"item_table": (torch.ones(4, 3), torch.ones(5, 2))}, ValueError, "number of rows"),
        ({"item_table": [torch.ones(4, 5)]}, TypeError, "pair of tensors"),
        ({"item_table": torch.ones(4, 5, device="meta")}, ValueError, "share a device"),
        ({"head": None}, TypeError, "head must be"),
        ({"users": [0, 1, 2]}, TypeError, "users must be a tensor"),
        ({"users": IDS.float()}, TypeError, "users must hold integer"),
        ({"users": IDS[:, None]}, ValueError, "users must have 1 dim"),
        ({"positives": [0, 1, 2]}, TypeError, "positives must be a tensor"),
        ({"positives": IDS[:2]}, ValueError, "positives has 2 rows"),
        ({"negatives": IDS[:1]}, ValueError, "negatives has 1 rows"),
        ({"negatives": IDS > 0}, TypeError, "negatives must hold integer"),
        ({"negatives": torch.zeros(3, 0).long()}, ValueError, "at least one item"),
        ({"negatives": IDS.to("meta")}, ValueError, "share a device"),
        ({"weight": torch.ones(3, 2)}, ValueError, "weight must be"),
        ({"weight": 2.0}, TypeError, "weight must be a tensor"),
        ({"weight": torch.ones(3, device="meta"), "reduction": "none"}, ValueError, "device"),
        ({"l2": -1}, ValueError, "l2 must be"),
        ({"l2": float("nan")}, ValueError, "l2 must be"),
        ({"reduction": "max"}, ValueError, "reduction must be"),
    ],
)
def test_bad_arguments_of_a_loss(changes, error, message):
    with pytest.raises(error, match=message):
        bpr(**changes)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda m: nn.BCEWithLogitsLoss(m)(IDS, IDS, IDS[:2]), ValueError, "labels is"),
        (lambda m: nn.BCEWithLogitsLoss(m)(IDS, IDS, [0, 1, 0]), TypeError, "labels must be"),
        (lambda m: nn.SoftmaxLoss(m, temperature=0)(IDS, IDS, IDS), ValueError, "temperature"),
        (lambda m: nn.BPRLoss(m.head), TypeError, "must be an NCF"),
        (lambda m: m.top_k(IDS, 0), ValueError, "k must be"),
        (lambda m: m.top_k(IDS + 2, 1), IndexError, "users index 4"),
        (lambda m: m.top_k(IDS, 1, items=[9]), IndexError, "items index 9"),
        (lambda m: m.top_k(IDS, 1, exclude=[-1]), IndexError, "exclude index -1"),
        (lambda m: m.top_k(IDS, 1, seen=([0, 1], [2])), ValueError, "offsets"),
        (lambda m: m.top_k(IDS, 1, seen=([0, 1, 0, 1], [2])), ValueError, "offsets"),
        (lambda m: m.top_k(IDS, 1, seen=([0, 1, 1, 2], [2])), IndexError, "offsets"),
        (lambda m: m.top_k(IDS, 1, seen=([0, 1, 1, 1], [2.5])), TypeError, "integer"),
        (lambda m: nn.NCF(0, 4), ValueError, "num_users"),
        (lambda m: nn.NCF(4, 4, "svd"), ValueError, "model must be"),
        (lambda m: nn.NCF(4, 4, hidden=()), ValueError, "hidden"),
        (lambda m: nn.NCF(4, 4, dropout=1), ValueError, "dropout"),
        (lambda m: nn.NCF(4, 4, backend="cuda"), ValueError, "backend"),
        (lambda m: nn.NCF(4, 4, dtype=torch.int64), ValueError, "dtype"),
        (lambda m: nn.NCF.from_pretrained(m, m), ValueError, "'gmf' and an 'mlp'"),
        (lambda m: nn.NCF.from_pretrained(m, nn.NCF(4, 6, "mlp")), ValueError, "numbers of"),
        (lambda m: optim.LazyAdam(m.parameters(), -1), ValueError, "lr"),
        (lambda m: optim.LazyAdam(m.parameters(), betas=(0.9, 1)), ValueError, "betas"),
        (lambda m: optim.LazyAdam(m.parameters(), betas=(0.9,)), ValueError, "betas"),
    ],
)
def test_bad_arguments_of_modules(call, error, message):
    with pytest.raises(error, match=message):
        call(nn.NCF(4, 5, "gmf", backend="reference"))


@pytest.mark.parametrize(("column", "index"), [(0, -1), (0, 23), (1, 31), (2, -1)])
def test_an_index_outside_its_table(build, draw, device, column, index):
    (module, _), (users, items) = build(), draw(columns=2)
    batch = [users, *items.T]
    batch[column][4] = index

    def step():
        nn.BPRLoss(module)(*batch).backward()
        functional.check_indices(device)

    with pytest.raises(IndexError, match="out of range"):
        step()
    functional.check_indices()


def test_check_indices_reports_what_a_kernel_flagged_once():
    launch = pytest.importorskip("ncf_fast_kernels.gpu.launch")
    like = torch.zeros(1, device="cuda" if torch.cuda.is_available() else "cpu")
    with launch.watching_indices(like, lambda: None) as flag:
        pass
    flag.fill_(1)
    with pytest.raises(IndexError, match="earlier call"):
        functional.check_indices()
    functional.check_indices()
