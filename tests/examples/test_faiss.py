"""The manual's example of an ANN index, whose `py` fence keeps it from the docs' test."""

import re
from pathlib import Path

import pytest

from ncf_fast import Recommender

PAGE = Path(__file__).parents[2] / "docs" / "serving.md"


def test_the_index_finds_the_models_own_list(halves):
    pytest.importorskip("faiss")
    model = Recommender(item_to_item=0, recency=1, trend=1, random_state=0).fit(halves[0])
    names = {"model": model}
    exec(re.search(r"^```py\n(.*?)^```", PAGE.read_text(), re.M | re.S)[1], names)
    assert names["items"].tolist() == model.recommend(names["user"], k=5)[0].tolist()
