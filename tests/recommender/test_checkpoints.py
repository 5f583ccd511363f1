import os
import signal

import pytest
import torch

from ncf_fast import Recommender
from ncf_fast.training.trainer import Trainer

pytestmark = pytest.mark.usefixtures("repeatable")
OPTIONS = {
    "factors": 8,
    "mlp_dim": 8,
    "hidden": (8,),
    "dropout": 0.1,
    "learning_rate": 0.05,
    "device": "cpu",
}
RECIPE = {"factors": None, "mlp_dim": None, "hidden": None, "dropout": 0.0, "learning_rate": None}


class CrashError(Exception):
    pass


def assert_same_run(first, second):
    torch.testing.assert_close(
        first.module_.state_dict(), second.module_.state_dict(), rtol=0, atol=0
    )
    losses = ([record["loss"] for record in model.history_] for model in (first, second))
    assert next(losses) == pytest.approx(next(losses))


@pytest.mark.filterwarnings("ignore:ncf_fast is using plain PyTorch")
@pytest.mark.parametrize(
    "extra",
    [{}, {"optimizer": "rowwise_adagrad", "table_dtype": "bf16"}, {"batch_norm": True}, RECIPE],
    ids=str,
)
def test_two_and_two_resumed_epochs_equal_four(halves, tmp_path, extra):
    path, options = tmp_path / "run", OPTIONS | extra
    seed = (
        Recommender(**options, epochs=2).fit(halves[0], checkpoint=path).settings_["random_state"]
    )
    resumed = Recommender(**options, epochs=4).fit(halves[0], checkpoint=path, resume=True)
    assert_same_run(resumed, Recommender(**options, epochs=4, random_state=seed).fit(halves[0]))


@pytest.mark.parametrize(
    ("options", "phase", "validates"),
    [
        (OPTIONS, "train", False),
        (OPTIONS, "final", False),
        (OPTIONS, "train", True),
        ({}, "train", False),
        ({}, "tower", False),
        ({}, "final", False),
        ({"shared_negatives": True}, "train", True),
        ({"loss": "bpr"}, "tower", True),
    ],
)
def test_a_fit_resumes_in_any_phase(halves, tmp_path, options, phase, validates):
    model, validation = Recommender(**options, random_state=0), halves[1] if validates else None
    whole = Recommender(**options, random_state=0).fit(halves[0], validation=validation)
    epoch = [record["epoch"] for record in whole.history_ if record["phase"] == phase][-2:][0]

    def crash(record):
        if (record["phase"], record["epoch"]) == (phase, epoch):
            raise CrashError

    with pytest.raises(CrashError):
        model.fit(halves[0], validation=validation, checkpoint=tmp_path / "run", callback=crash)
    assert_same_run(
        model.fit(halves[0], validation=validation, checkpoint=tmp_path / "run", resume=True), whole
    )


@pytest.mark.parametrize(
    ("number", "ending"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]
)
def test_a_signal_within_an_epoch_leaves_a_usable_checkpoint(
    halves, tmp_path, monkeypatch, number, ending
):
    model = Recommender(**OPTIONS, epochs=3, random_state=0)
    path = tmp_path / "run"
    step = Trainer.step

    def interrupted(trainer, positions):
        if trainer.learner.rule.step == 7:
            os.kill(os.getpid(), number)
        step(trainer, positions)

    handler = signal.getsignal(number)
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "steps_per_call", 1)
        patch.setattr(Trainer, "step", interrupted)
        with pytest.raises(ending):
            model.fit(halves[0], checkpoint=path)
    assert signal.getsignal(number) == handler
    assert len(Recommender.load(path).recommend(halves[0].user_ids.values[0])[0]) == 10
    whole = Recommender(**model.get_params()).fit(halves[0])
    assert_same_run(model.fit(halves[0], checkpoint=path, resume=True), whole)


def test_resuming_something_else_is_refused(halves, tmp_path):
    path = tmp_path / "run"
    model = Recommender(**OPTIONS, epochs=1).fit(halves[0], checkpoint=path)
    with pytest.raises(ValueError, match="other data"):
        model.fit(halves[1], checkpoint=path, resume=True)
    with pytest.raises(ValueError, match="factors=8, not 4"):
        Recommender(**OPTIONS | {"factors": 4}).fit(halves[0], checkpoint=path, resume=True)
    model.fit(halves[0], validation=halves[1], checkpoint=path)
    with pytest.raises(ValueError, match="without the validation set"):
        Recommender(**OPTIONS).fit(halves[0], checkpoint=path, resume=True)
    Recommender(**OPTIONS).fit(halves[0], checkpoint=path, patience=1)
    with pytest.raises(ValueError, match="a hold-out of its own"):
        model.fit(halves[0], checkpoint=path, resume=True)
    model.save(path)
    with pytest.raises(ValueError, match="not a checkpoint"):
        model.fit(halves[0], checkpoint=path, resume=True)
    with pytest.raises(OSError, match="cannot write"):
        model.fit(halves[0], checkpoint=tmp_path / "missing" / "run", callback=pytest.fail)


@pytest.mark.parametrize("epochs", [20, None])
def test_a_new_run_replaces_only_a_finished_checkpoint(halves, tmp_path, epochs):
    path, model = tmp_path / "run", Recommender(**OPTIONS, epochs=epochs)
    path.touch()

    def crash(record):
        if record["epoch"] == 2:
            raise CrashError

    with pytest.raises(CrashError):
        model.fit(halves[0], checkpoint=path, callback=crash)
    unfinished = path.read_bytes()
    with pytest.raises(ValueError, match="unfinished run, after 2 epochs; pass resume=True"):
        model.fit(halves[0], checkpoint=path)
    assert path.read_bytes() == unfinished

    model.fit(halves[0], checkpoint=path, resume=True)
    model.set_params(epochs=1).fit(halves[0], checkpoint=path)
    assert len(Recommender.load(path).history_) == 1

    model.save(path)
    (tmp_path / "pairs.csv").write_text("user,item")
    for other in (path, tmp_path / "pairs.csv"):
        with pytest.raises(ValueError, match="is no checkpoint"):
            model.fit(halves[0], checkpoint=other)


def test_a_run_resumes_only_with_the_validation_set_that_it_had(halves, tmp_path):
    train, validation = halves
    other = validation.select(validation.user_rows > 0)
    run = {"checkpoint": tmp_path / "run", "resume": True}
    Recommender(**OPTIONS, epochs=1).fit(train, validation=validation, **run)
    Recommender(**OPTIONS, epochs=2).fit(train, **run)  # which keeps the best score so far
    with pytest.raises(ValueError, match="cannot resume with another validation set"):
        Recommender(**OPTIONS, epochs=3).fit(train, validation=other, **run)
    assert (
        len(Recommender(**OPTIONS, epochs=3).fit(train, validation=validation, **run).history_) == 3
    )
