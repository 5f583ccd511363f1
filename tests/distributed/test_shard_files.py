"""Damaged and foreign sharded checkpoints are refused. None of this needs TorchRec."""

import os
import pickle
import shutil
from pathlib import Path
from socket import if_nameindex

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

from ncf_fast.distributed import checkpoint, shards
from ncf_fast.distributed.job import Job

FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "format-2-release" / "sharded"


def tensors_in(folder):
    saved = checkpoint.load(folder)
    tensors = {
        name: torch.empty(stored.shape, dtype=stored.torch_dtype)
        for name, stored in saved.tensors.items()
    }
    for name, tensor in tensors.items():
        shards.read_into(tensor, 0, saved.tensors[name], saved.shards)
    return tensors


@pytest.fixture
def old(tmp_path):
    return shutil.copytree(FORMAT_1, tmp_path / "old")


@pytest.fixture
def alone(monkeypatch):
    """A job of one rank."""
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "1")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", next(n for _, n in if_nameindex() if n[:2] == "lo"))
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield Job(torch.device("cpu"))
    dist.destroy_process_group()


@pytest.fixture
def new(tmp_path, monkeypatch, alone):
    monkeypatch.setattr(shards, "PIECE_ELEMENTS", 50)
    description = checkpoint.load(FORMAT_1).description
    checkpoint.save(tmp_path / "new", description, tensors_in(FORMAT_1), alone)
    return tmp_path / "new"


def test_both_formats_give_one_model(old, new, tmp_path):
    for folder in (old, new):
        checkpoint.consolidate(folder, folder / "model")
    torch.testing.assert_close(load_file(old / "model"), load_file(new / "model"), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["old", "new"])
def test_a_changed_weight_is_refused(name, request, tmp_path):
    folder = request.getfixturevalue(name)
    row = tensors_in(folder)["item_embedding.weight"][0].numpy().tobytes()
    for shard in folder.glob("shards-*/*"):
        shard.write_bytes(shard.read_bytes().replace(row, bytes([row[0] ^ 1]) + row[1:]))
    with pytest.raises(ValueError, match="fails its checksum"):
        checkpoint.consolidate(folder, tmp_path / "model")
    assert not (tmp_path / "model").exists()


def test_a_changed_setting_is_refused(new):
    index = new / "checkpoint.json"
    index.write_text(index.read_text().replace('"cosine": false', '"cosine": true'))
    with pytest.raises(ValueError, match=r"checkpoint\.json fails its checksum"):
        checkpoint.load(new)


@pytest.mark.parametrize("file", [".metadata", "__1_0.distcp"])
def test_a_truncated_file_of_format_1_is_refused(old, file):
    os.truncate(next(old.glob(f"*/{file}")), 100)
    with pytest.raises(ValueError, match=file):
        tensors_in(old)


class Calls:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize("through", ["os", "torch"])
def test_a_foreign_pickle_is_refused_and_not_run(old, tmp_path, through):
    mark = str(tmp_path / "ran")
    call = Calls(os.mkdir, mark) if through == "os" else Calls(torch.save, 1, mark)
    next(old.glob("*/.metadata")).write_bytes(pickle.dumps(call))
    with pytest.raises(ValueError, match=r"\.metadata is damaged"):
        checkpoint.consolidate(old, tmp_path / "model")
    assert not os.path.exists(mark)
