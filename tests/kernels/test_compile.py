"""The real compiler on the variants that matter most. `ncf-bench kernels` has all the others."""

import pytest

from ncf_fast_benchmarks.kernels import compile_jobs, jobs


def test_fused_kernels_do_not_spill_and_every_kernel_fits():
    pytest.importorskip("triton")
    pinned = [*jobs("bpr", "mf paper mid", "tf32", "sm_90"), *jobs("top_k", "mf", "bf16", "sm_90")]
    rows = compile_jobs([*pinned, *jobs("adam sample", "paper", "fp32", "sm_89")])
    assert [row["shape"] for row in rows if row["kernel"] == "loss_kernel"] == [
        "mf",
        "paper",
        "mid",
    ]
    for row in rows:
        assert row["registers"] > 0, row
        assert row["spill_bytes"] == 0, row
        assert row["shared_bytes"] <= row["shared_limit"], row
