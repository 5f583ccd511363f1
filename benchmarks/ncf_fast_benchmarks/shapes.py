"""The model shapes that benchmarks and tests name."""

from ncf_fast_kernels.architecture import Architecture

SHAPES = {
    "mf": Architecture(factors=64, mlp_dim=0, hidden=(), has_output=False),
    "paper": Architecture(factors=8, mlp_dim=32, hidden=(32, 16, 8)),
    "mid": Architecture(factors=32, mlp_dim=64, hidden=(64, 32)),
    "mlperf": Architecture(factors=64, mlp_dim=128, hidden=(256, 128, 64)),
}
