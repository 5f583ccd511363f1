import json

import pytest

from ncf_fast_benchmarks.cli import main


def test_features_has_a_row_for_each_model_and_for_the_step(tmp_path):
    assert main(["features", "--quick", "--json", str(tmp_path / "result.json")]) == 0
    rows = json.loads((tmp_path / "result.json").read_text())["results"]
    values = {row["name"].removeprefix("generated/"): row["value"] for row in rows}
    assert min(values["cold/default"], values["cold/tf-idf"]) > 2 * values["cold/chance"]
    assert rows[-1]["value"] == pytest.approx(rows[-2]["value"] / rows[-3]["value"])
