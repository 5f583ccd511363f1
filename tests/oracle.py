"""The models in float64 on four separate tables, sharing no arithmetic with any back end."""

import torch
import torch.nn.functional as F
from torch import nn

from ncf_fast import functional
from ncf_fast_kernels.contract import Model, Table

NEGATIVES = ["catalog", "batch", "shared", "own"]


class Oracle(nn.Module):
    """Random weights, scaled so that logits are of order one at any width."""

    def __init__(self, architecture, num_users=23, num_items=31, seed=0):
        super().__init__()
        self.architecture = shape = architecture
        generator = torch.Generator().manual_seed(seed)
        with torch.random.fork_rng(devices=[]):
            self.user_mlp = nn.Embedding(num_users, shape.mlp_dim)
            self.item_mlp = nn.Embedding(num_items, shape.mlp_dim)
            self.user_gmf = nn.Embedding(num_users, shape.factors)
            self.item_gmf = nn.Embedding(num_items, shape.factors)
            widths = [2 * shape.mlp_dim, *shape.hidden]
            self.layers = nn.ModuleList(map(nn.Linear, widths, shape.hidden))
            self.norms = nn.ModuleList(map(nn.BatchNorm1d, shape.hidden * shape.batch_norm))
            self.output = nn.Linear(widths[-1] + shape.factors, 1) if shape.has_output else None
        for name, parameter in self.named_parameters():
            values = torch.randn(parameter.shape, generator=generator)
            if name.startswith("norms"):
                values = values / 4 + name.endswith("weight") / 2
            elif name.endswith("bias"):
                values = values / 4
            elif name.startswith(("layers", "output")):
                values = values / parameter.shape[1] ** 0.5
            elif not shape.has_output:
                values = values / max(shape.factors, 1) ** 0.25
            parameter.data = values
        for norm in self.norms:
            norm.momentum = 1.0  # the running statistics are then the last batch's
        self.double()

    def forward(self, users, items, keep=None):
        """Logits [B, C]. `keep` is the dropout mask, [B * C, sum(hidden)]."""
        shape = self.architecture
        users, pairs = users.repeat_interleave(items.shape[1]), items.flatten()
        p, q = self.user_gmf(users), self.item_gmf(pairs)
        if shape.cosine:
            p, q = (x / x.norm(dim=1, keepdim=True).clamp(min=1e-12) for x in (p, q))
        if self.output is None:
            return (p * q).sum(1).view(items.shape)
        x = torch.cat([self.user_mlp(users), self.item_mlp(pairs)], 1)
        for index, layer in enumerate(self.layers):
            x = layer(x).relu()
            if shape.batch_norm:
                x = self.norms[index](x)
            if shape.dropout:
                x = x * keep.split(shape.hidden, 1)[index] / (1 - shape.dropout)
        return self.output(torch.cat([x, p * q], 1)).view(items.shape)

    def loss(self, users, items, objective, keep=None):
        scores = self(users, items, keep)
        p = torch.cat([self.user_mlp(users), self.user_gmf(users)], -1).square().sum(-1)[:, None]
        q = torch.cat([self.item_mlp(items), self.item_gmf(items)], -1).square().sum(-1)
        if objective.kind == "bpr":
            terms = F.softplus(scores[:, 1:] - scores[:, :1], threshold=500)
            norms = p + q[:, :1] + q[:, 1:]
        elif objective.kind == "softmax":
            first = torch.zeros_like(users)
            logits = scores / objective.temperature
            if objective.log_probability is not None:
                logits = logits - objective.log_probability.double()[items]
            if objective.masks_columns:
                for row, (positive, *negatives) in enumerate(items.tolist()):
                    repeats = [1 + at for at, item in enumerate(negatives) if item == positive]
                    logits[row, repeats] = -torch.inf
            terms = F.cross_entropy(logits, first, reduction="none")[:, None]
            norms = p + q.sum(1, keepdim=True)
        elif objective.kind == "bce":
            labels = objective.target.double()
            terms = F.binary_cross_entropy_with_logits(scores, labels, reduction="none")
            norms = p + q
        else:
            terms, norms = objective.target * scores, p + q
        weight = 1 if objective.weight is None else objective.weight
        return objective.scale * (weight * (terms + objective.l2 * norms)).sum()

    def head_parameters(self):
        """In the order of the flat head."""
        for index, layer in enumerate(self.layers):
            yield from layer.parameters()
            if self.norms:
                yield from self.norms[index].parameters()
        if self.output is not None:
            yield from self.output.parameters()

    def gradients(self, loss):
        """Dense gradients of the packed user table, the packed item table and the flat head."""
        tables = (self.user_mlp, self.user_gmf, self.item_mlp, self.item_gmf)
        parameters = [*(table.weight for table in tables), *self.head_parameters()]
        grads = torch.autograd.grad(loss, parameters, materialize_grads=True)
        return torch.cat(grads[:2], 1), torch.cat(grads[2:4], 1), flatten(grads[4:])

    def statistics(self, pairs):
        """[2, sum(hidden)]: the last batch's means and biased variances."""
        means = torch.cat([norm.running_mean for norm in self.norms])
        variances = torch.cat([norm.running_var for norm in self.norms])
        return torch.stack([means, variances * (pairs - 1) / pairs])

    def as_model(self, device="cpu", layout="packed", dtype=torch.float32, precision="fp32"):
        """The same weights for a back end. Tables are rounded to `dtype`, here too."""

        def table(mlp, gmf):
            for part in (mlp, gmf):
                part.weight.data = part.weight.data.to(dtype).double()
            packed = torch.cat([mlp.weight, gmf.weight], 1).detach().to(device, dtype)
            if layout == "strided":  # unaligned rows, with NaN all round them
                packed = F.pad(packed, (1, 2, 1, 1), value=torch.nan)[1:-1, 1:-2]
            parts = Table.from_packed(packed, self.architecture)
            if layout == "separate":
                return Table(*(None if part is None else part.contiguous() for part in parts))
            return parts

        user, item = table(self.user_mlp, self.user_gmf), table(self.item_mlp, self.item_gmf)
        head = flatten(self.head_parameters()).detach().to(device, torch.float32)
        return Model(self.architecture, user, item, head, precision)


def flatten(tensors):
    return torch.cat([torch.zeros(0).double(), *(tensor.flatten() for tensor in tensors)])


def moved(record, device):
    """A named tuple with its tensors on `device`."""
    return type(record)(*(x.to(device) if torch.is_tensor(x) else x for x in record))


def assert_matches(actual, expected, name="values"):
    torch.testing.assert_close(
        actual.cpu().double(), expected, rtol=1e-4, atol=1e-6, msg=lambda text: f"{name}: {text}"
    )


def retrieval_terms(queries, items, positives, negatives, temperature=1.0, log_probability=0.0):
    """Query by query, from a list of the negatives that count."""
    logits = queries.double() @ items.double().T / temperature - log_probability
    if not torch.is_tensor(negatives):
        negatives = positives if negatives == "batch" else torch.arange(len(items))
    lists = negatives.expand(len(queries), -1).tolist()
    terms = [
        row[[positive, *(item for item in others if item != positive)]].logsumexp(0) - row[positive]
        for row, positive, others in zip(logits, positives.tolist(), lists, strict=True)
    ]
    return torch.stack(terms)


def retrieval_batch(kind, rows=9, count=31, factors=7, device="cpu"):
    """Queries, items, positives and negatives. Positives repeat, and are among the negatives."""
    queries, items = (torch.randn(size, factors) / factors**0.25 for size in (rows, count))
    positives, drawn = torch.randint(count, (rows,)), torch.randint(count, (rows, 19))
    positives[-1] = drawn[0, 2] = drawn[0, -1] = positives[0].clone()
    negatives = {"catalog": None, "batch": "batch"}.get(kind, drawn[:1].to(device))
    if kind == "own":
        negatives = drawn[:, :3].to(device)
    leaves = (table.to(device).requires_grad_() for table in (queries, items))
    return *leaves, positives.to(device), negatives


def check_retrieval(kind, backend, *sizes, loss=functional.retrieval_loss, device="cpu", **options):
    """The loss and both gradients, with every option, under an uneven incoming gradient."""
    batch = queries, items, positives, _ = retrieval_batch(kind, *sizes, device=device)
    weight, probe = torch.rand(2, len(queries)) + 0.5
    constants = {"temperature": 0.7, "log_probability": torch.randn(len(items)).log_softmax(0)}
    given = {"weight": weight, **constants}
    given = {name: x.to(device) if torch.is_tensor(x) else x for name, x in given.items()}
    value = loss(*batch, **given, backend=backend, **options)
    on_host = (x.cpu() if torch.is_tensor(x) else x for x in batch)
    expected = weight * retrieval_terms(*on_host, **constants)
    if (reduction := options.get("reduction", "mean")) != "none":
        expected, probe = getattr(expected, reduction)(), probe[0]
    assert_matches(value, expected.detach(), "loss")
    probe = probe / (1 if reduction == "mean" else len(positives))
    found = torch.autograd.grad(value, (queries, items), probe.to(device))
    exact = torch.autograd.grad(expected, (queries, items), probe.double())
    assert [each.is_sparse for each in found] == [False, options.get("sparse", False)]
    for name, ours, theirs in zip(("queries", "items"), found, exact, strict=True):
        assert_matches(ours.to_dense(), theirs.cpu().double(), name)
