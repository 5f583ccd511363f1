"""A default fit on three ranks is that of one process, and so are its lists."""

import json
import os
import shutil
from io import StringIO

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

from ncf_fast import Recommender
from ncf_fast.data import planted_interactions
from ncf_fast.fitted.record import fitted_of
from ncf_fast.training import examples, terms

PARTS = 4
COMMON = "--factors 32 --random-state 1 --batch-size 1024"
TERMS = "--recency 1 --item-to-item 1 --trend 0.5"
# The data, the flags and the probe of each fit.
FITS = {
    "random": ("parts", "--no-timestamp --item-to-item 1", "rows_read"),
    "period": ("parts", f"--weight-column strength {TERMS}", "rows_read"),
    "last": ("events.csv", "--no-timestamp --ordered", None),
    "validated": ("parts", "--validation test.csv --patience 1 --epochs 4", None),
    "large": (
        "parts",
        f"--shared-negatives --negative-sampling popularity {TERMS}",
        "small_blocks",
    ),
    "damped": ("long.csv", "--factors 64", None),
    "filtered": ("parts", "--epochs 1 --min-item-count 15", None),
    "mixed-ids": ("mixed", "--epochs 1", None),
    "saturated": ("saturated.csv", "--epochs 2 --patience 1 --item-to-item 0", None),
    "neumf": ("parts", "--model neumf --mlp-dim 8 --hidden 8 --epochs 1", None),
}
REQUESTS = {
    "all": "--all",
    "few": "--user jazz-fan-0001 rock-fan-0040 nobody --unknown popular -k 300",
    "stock": "--all --items jazz-0001 jazz-0002 rock-0003 --no-exclude-seen",
    "denied": "--all --exclude-by-user test.csv --groups genres.csv --max-per-group 2",
}
EVALUATIONS = {
    "full": "-k 5,20",
    "sampled": "--negatives 20 --random-state 1",
    "against": "--against random",
}
SERVED = [("period", name) for name in REQUESTS] + [("random", "all"), ("neumf", "all")]


def write_parts(frame, folder):
    folder.mkdir()
    for number, rows in enumerate(np.array_split(np.arange(len(frame)), PARTS)):
        frame.iloc[rows].to_parquet(folder / f"part-{number}.parquet", index=False)


def write_data(folder):
    rng = np.random.default_rng(0)
    frame = planted_interactions(400, 200, 14).to_frame().sample(frac=0.85, random_state=0)
    frame = frame.assign(strength=rng.uniform(0.5, 2, len(frame))).sort_values("timestamp")
    frame, test = frame[:-400], frame[-400:]
    test[["user", "item"]].to_csv(folder / "test.csv", index=False)
    frame = pd.concat([frame, frame[:50].assign(timestamp=frame.timestamp[:50] + 10**4)])
    write_parts(frame, folder / "parts")
    frame.sort_values("user", kind="stable").to_csv(folder / "events.csv", index=False)
    items = pd.Series(frame.item.unique())
    genres = pd.DataFrame({"item": items, "genre": items.str.split("-").str[0]})
    genres.to_csv(folder / "genres.csv", index=False)
    everything = pd.DataFrame({"user": "omnivore", "item": items})
    pd.concat([frame[["user", "item"]], everything]).to_csv(folder / "saturated.csv", index=False)
    planted_interactions(400, 200, 20).to_frame().to_csv(folder / "long.csv", index=False)
    numbers = pd.Series(frame.user.factorize()[0], frame.index).astype(str)
    write_parts(frame.assign(user=numbers.replace("7", "seven")), folder / "mixed")
    os.truncate(shutil.copytree(folder / "parts", folder / "damaged") / "part-2.parquet", 500)
    return len(frame)


def fit(name, data, flags):
    return f"fit {data} -o {name} --history {name}.json --device cpu {COMMON} {flags}".split()


def sharded(name, data, flags, probe=None):
    return fit(name, data, f"--shard-tables --checkpoint {name}-state {flags}"), probe


def command(kind, model, flags):
    return f"{kind} {model} {'test.csv --json' * (kind == 'evaluate')} {flags}".split()


@pytest.fixture(scope="module")
def rows(work):
    return write_data(work.folder)


@pytest.fixture(scope="module")
def seen(work, rows):
    work.need_torchrec()
    cases = {name: sharded(name, *case) for name, case in FITS.items()}
    for model, name in SERVED:
        cases[f"{model} {name}"] = command("recommend", f"{model}-state", REQUESTS[name]), None
    for name, flags in EVALUATIONS.items():
        cases[name] = command("evaluate", "period-state", flags), None
    cases["stopped"] = sharded("resumed", *FITS["period"][:2], "terminated")
    cases["unfinished"] = command("recommend", "resumed-state", "--all -k 1"), None
    cases["resumed"] = sharded("resumed", "parts", FITS["period"][1] + " --resume")
    cases["stopped damped"] = sharded("redamped", *FITS["damped"][:2], "terminated")
    cases["resumed damped"] = sharded("redamped", "long.csv", FITS["damped"][1] + " --resume")
    cases["kept"] = fit("kept", "parts", "--shard-tables --checkpoint kept --epochs 1"), None
    cases["again"] = fit("kept", "parts", "--shard-tables --checkpoint kept --epochs 2"), None
    cases["damaged part"] = sharded("broken", "damaged", "")
    cases["damaged shard"] = command("recommend", "kept", "--all"), "last_shard_lost"
    cases["visitor"] = command("recommend", "period-state", "--from-history jazz-0001"), None
    return work.run_cases(3, cases)


@pytest.mark.parametrize("name", FITS)
def test_three_ranks_give_the_model_of_one_process(work, seen, name, monkeypatch):
    data, flags, probe = FITS[name]
    assert not any(rank["error"] for rank in seen[name])
    if probe == "small_blocks":
        monkeypatch.setattr(examples, "shuffled", examples.permutation)
        monkeypatch.setattr(terms, "MOST_OCCURRENCES", 20)
    assert work.alone(fit("alone", data, f"--model mf --optimizer rowwise_adagrad {flags}")) == 0
    actual, expected = (load_file(work.folder / model) for model in (name, "alone"))
    affinities = [tensors.pop("terms.affinities", torch.ones(1)) for tensors in (actual, expected)]
    torch.testing.assert_close(*affinities)  # to bf16's rounding
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    models = [Recommender.load(work.folder / model) for model in (name, "alone")]
    assert models[0].settings_ == models[1].settings_


def test_the_fits_reach_every_stage(work, seen):
    for name in ("random", "period", "last", "large"):
        model = Recommender.load(work.folder / name)
        assert model.history_[-1]["phase"] == "final"
        assert model.settings_["initialization"] == "spectral"
        assert "chose smoothing" in seen[name][0]["printed"]
    assert "chose recency" in seen["last"][0]["printed"]


def test_only_rank_zero_prints(seen):
    assert not any(x["printed"] or x["output"] for ranks in seen.values() for x in ranks[1:])


@pytest.mark.parametrize("name", ["random", "period"])
def test_a_rank_keeps_only_its_users_rows_of_parquet_parts(seen, rows, name):
    held = [rank["rows"] for rank in seen[name]]
    assert sum(held) == rows
    assert max(held) < 0.4 * rows


def printed_alone(work, capsys, *arguments):
    capsys.readouterr()
    work.alone(command(*arguments))
    return capsys.readouterr().out


@pytest.mark.parametrize(("model", "name"), SERVED)
def test_sharded_lists_equal_those_of_the_consolidated_model(work, seen, capsys, model, name):
    expected = printed_alone(work, capsys, "recommend", model, REQUESTS[name])
    frames = [pd.read_csv(StringIO(x)) for x in (seen[f"{model} {name}"][0]["output"], expected)]
    assert len(frames[0]) > 400
    pd.testing.assert_frame_equal(*frames, atol=1e-5)


@pytest.mark.parametrize("name", EVALUATIONS)
def test_sharded_metrics_equal_those_of_the_consolidated_model(work, seen, capsys, name):
    expected = printed_alone(work, capsys, "evaluate", "period", EVALUATIONS[name])
    assert json.loads(seen[name][0]["output"]) == json.loads(expected)


def test_a_stopped_fit_can_be_served_and_resumes_to_the_same_model(work, seen):
    assert all(rank["error"] for rank in seen["stopped"])
    assert seen["unfinished"][0]["output"].count("\n") == 1 + 400
    assert "epoch 1 " not in seen["resumed"][0]["printed"]
    work.assert_same_tensors("resumed", "period")


def test_a_resumed_fit_damps_its_items_as_an_unbroken_one_does(work, seen):
    assert all(rank["error"] for rank in seen["stopped damped"])
    work.assert_same_tensors("redamped", "damped")
    assert fitted_of(Recommender.load(work.folder / "redamped")).item_move.damping


def test_an_output_that_is_the_checkpoint_stays_sharded_and_outlives_the_next_fit(work, seen):
    assert "saved kept" in seen["kept"][0]["printed"]
    first, second = (
        work.read(f"kept/{x}/checkpoint.json") for x in ("finished-before", "finished")
    )
    assert (len(first["history"]), len(second["history"])) == (1, 2)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("damaged part", "part-2.parquet: not a whole Parquet file"),
        ("damaged shard", "rank-2.bin fails its checksum"),
        ("visitor", "--from-history needs a model file"),
    ],
)
def test_every_rank_ends_with_the_same_error(seen, name, cause):
    (error,) = {rank["error"] for rank in seen[name]}
    assert cause in error
