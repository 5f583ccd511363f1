"""`ncf-bench tune`, and how the library uses what it keeps."""

import json

import pytest
import torch

from ncf_fast_benchmarks import cli, measure, tune
from ncf_fast_benchmarks.shapes import SHAPES
from ncf_fast_kernels.contract import Batch
from ncf_fast_kernels.gpu import fused, tiling, tuning
from ncf_fast_kernels.gpu.tuning import Tiling
from oracle import Oracle

CPU = torch.device("cpu")
IDS = torch.zeros(2, 2, dtype=torch.int64)


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(tiling, "REAL_TILES", True)
    tuning.winners.cache_clear()
    yield
    tuning.winners.cache_clear()


def tiles_of(name, precision="tf32"):
    return tiling.of_pass(Oracle(SHAPES[name]).as_model(precision=precision), Batch(IDS[0], IDS))


def test_a_winner_serves_its_own_case_and_not_deterministic_mode(request):
    fixed, key = tiles_of("paper"), tuning.key_of("fused", SHAPES["paper"], "tf32")
    tune.keep(key, Tiling(128, 8), CPU)
    assert tiles_of("paper") == Tiling(128, 8) != fixed
    assert tiles_of("mid") == tiles_of("paper", "bf16") == fixed
    assert tuning.triton.__version__ in tuning.cache_file(CPU).name
    tune.keep(key, None, CPU)
    assert tiles_of("paper") == fixed
    tune.keep(key, Tiling(128, 8), CPU)
    request.getfixturevalue("deterministic")
    assert tiles_of("paper") == fixed


def test_a_damaged_cache_is_ignored_aloud():
    path = tuning.cache_file(CPU)
    path.parent.mkdir()
    path.write_text("[1")
    with pytest.warns(UserWarning, match="ignoring the launch settings"):
        assert tiles_of("paper") == tiling.fixed_pass("fused", SHAPES["paper"], "tf32")


@pytest.mark.parametrize(
    ("seconds", "spread", "wins"), [(0.8, 0.0, True), (0.99, 0.0, False), (0.8, 0.3, False)]
)
def test_a_setting_must_win_by_more_than_the_noise(seconds, spread, wins):
    fixed, other = Tiling(64, 4), Tiling(32, 2)
    timed = {fixed: measure.Timing(1.0, 0.0), other: measure.Timing(seconds, spread)}
    assert tune.winner(timed, fixed) == (other if wins else None)


def test_a_setting_that_fails_its_check_is_not_timed(monkeypatch, tmp_path, capsys):
    launch = fused.launch

    def wrong_on_eight_warps(kernel, grid, partials, *arguments, **options):
        launch(kernel, grid, partials, *arguments, **options)
        if options["tiles"].warps == 8:
            partials.layers.mul_(2)

    monkeypatch.setattr(fused, "launch", wrong_on_eight_warps)
    monkeypatch.setattr(tune.first_use, "VERDICTS", {})
    monkeypatch.setattr(measure, "seconds", lambda work, device: 1.0)
    monkeypatch.setitem(tune.CANDIDATES, "fused", [Tiling(128, 8)])
    monkeypatch.setitem(tune.CANDIDATES, "top_k", [])
    assert cli.main(["tune", "--quick", "--json", str(tmp_path / "tune.json")]) == 0
    rows = json.loads((tmp_path / "tune.json").read_text())["results"]
    assert [(row["operation"], "warps=4" in row["setting"]) for row in rows] == [
        ("fused", True),
        ("top_k", True),
    ]
    assert "differs from the reference" in capsys.readouterr().err
