"""Exported models, run by onnxruntime."""

import numpy as np
import pytest
import torch

from ncf_fast import Recommender, convert, nn

REASON = "the ONNX packages are absent; .ci/examples installs them"
pytest.importorskip("onnxscript", reason=REASON)
onnxruntime = pytest.importorskip("onnxruntime", reason=REASON)


def exported(folder, model, **options):
    torch.manual_seed(0)
    module = nn.NCF(23, 31, model, factors=5, mlp_dim=3, hidden=(6, 4), **options)
    for name, value in module.state_dict().items():
        if value.is_floating_point():
            value.uniform_(0.5 if name.endswith("running_var") else -1, 1)
    convert.to_onnx(module, folder / "model.onnx")
    assert module.training
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    return module.eval(), lambda users, items: session.run(
        ["logits"], {"users": np.asarray(users), "items": np.asarray(items)}
    )[0]


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("mf", {"dtype": torch.bfloat16}),
        ("gmf", {"cosine": True}),
        ("mlp", {"dropout": 0.5}),
        ("neumf", {"cosine": True, "batch_norm": True}),
    ],
)
def test_scores_match_at_any_batch_size(tmp_path, model, options):
    module, run = exported(tmp_path, model, **options)
    assert [path.name for path in tmp_path.iterdir()] == ["model.onnx"]
    for rows in (1, 2, 77):
        users, items = torch.randint(23, (rows,)), torch.randint(31, (rows,))
        torch.testing.assert_close(torch.from_numpy(run(users, items)), module(users, items))
    for users, items in (([-1], [0]), ([0], [31])):
        with pytest.raises(onnxruntime.capi.onnxruntime_pybind11_state.InvalidArgument):
            run(users, items)


def test_a_fit_without_terms_exports_what_it_serves(tmp_path, halves):
    model = Recommender(device="cpu", item_to_item=0, random_state=0).fit(halves[0])
    convert.to_onnx(model.module_, tmp_path / "model.onnx")
    rows = np.arange(50)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    (logits,) = session.run(["logits"], {"users": rows, "items": rows})
    expected = model.predict(model.user_ids_[rows], model.item_ids_[rows])
    np.testing.assert_allclose(logits, expected, atol=1e-5)


def test_large_weights_go_to_a_second_file(tmp_path, monkeypatch):
    monkeypatch.setattr(convert, "ONNX_FILE_BYTES", 100)
    (module, run), ids = exported(tmp_path, "neumf"), torch.arange(20)
    assert (tmp_path / "model.onnx.data").stat().st_size > 0
    torch.testing.assert_close(torch.from_numpy(run(ids, ids)), module(ids, ids))


def test_the_file_names_no_path_of_the_machine_that_wrote_it(tmp_path):
    exported(tmp_path, "neumf", cosine=True, batch_norm=True)
    written = (tmp_path / "model.onnx").read_bytes()
    assert b".py" not in written
    assert bytes(tmp_path) not in written


def test_the_documented_size_decides_the_split_before_torchs_own_does():
    from torch.onnx._internal.exporter._onnx_program import _LARGE_MODEL_THRESHOLD

    assert convert.ONNX_FILE_BYTES < _LARGE_MODEL_THRESHOLD
    assert f"over {convert.ONNX_FILE_BYTES / 1e9:g} GB" in convert.to_onnx.__doc__


def test_a_failed_export_leaves_the_old_file(tmp_path, monkeypatch):
    def fill_the_disk(program, path, **options):
        path.write_bytes(b"half")
        raise OSError("no space left")

    (tmp_path / "model.onnx").write_bytes(b"old")
    monkeypatch.setattr(torch.onnx.ONNXProgram, "save", fill_the_disk)
    with pytest.raises(OSError, match="no space"):
        exported(tmp_path, "mf")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]
