from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def in_a_scratch_folder(monkeypatch, tmp_path):
    """With the examples importable, as they are when run as scripts."""
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    monkeypatch.chdir(tmp_path)
