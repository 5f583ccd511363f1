"""The spectral start: rows from the leading singular vectors of the pairs' matrix.

With A the matrix of pairs and D the degrees, N = D_users^-0.5 A D_items^-0.3. Subspace iteration
turns the random rows that the tables hold towards N's leading subspace. It does not go on to the
singular vectors themselves: a rotation changes no score, and would make the rows depend on how
rounding splits near-equal singular values.
"""

import torch
import torch.nn.functional as F

from .neighbours import Side, blocks_of, gram

ITERATIONS = 2
USER_POWER = -0.5
# At -0.5, every small island of the graph has a singular value of 1 and takes up a factor.
ITEM_POWER = -0.3
RIDGE = 1e-5  # of the trace: a table may have more factors than the matrix has rank


def _orthonormalize(table: torch.Tensor) -> None:
    """Cholesky QR, in place."""
    products = gram(table)
    products.diagonal().add_(RIDGE * products.trace())
    inverse = torch.linalg.cholesky(products, upper=True).inverse().float().to(table.device)
    for rows in blocks_of(table):
        table[rows] = table[rows].float() @ inverse


def _multiply(target: Side, target_power: float, source: Side, source_power: float) -> None:
    """Overwrite the target's table with N, or its transpose, times the source's."""
    scales = target.degree_to(target_power)
    for rows, sums in target.sums(source.table, source.degree_to(source_power)):
        target.table[rows] = sums.mul_(scales[rows, None])


def start_spectrally(users: Side, items: Side) -> None:
    """Replace both tables' random rows by unit rows that lie close if they share neighbours."""
    # Only the shorter table is orthonormalized, which is most of the arithmetic.
    short, long = sorted([(users, USER_POWER), (items, ITEM_POWER)], key=lambda s: len(s[0].table))
    with torch.autocast(users.table.device.type, enabled=False):
        for iteration in range(ITERATIONS + 1):
            _multiply(*long, *short)
            _multiply(*short, *long)
            if iteration < ITERATIONS:
                _orthonormalize(short[0].table)
    for table in (users.table, items.table):
        for rows in blocks_of(table):
            block = table[rows].float()
            # A row without pairs has come out as zero, where cosine has no gradient.
            table[rows] = F.normalize(block + (block == 0).all(1, keepdim=True))
