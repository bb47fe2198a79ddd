import sys
from datetime import UTC, datetime
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest

from omnijax.checkpoints.checkpoint import Checkpoint
from omnijax.checkpoints.hub import UnavailableError
from omnijax.errors import CheckpointError
from tests.tiny.files import write_json


def test_a_folder_lists_its_files_and_opens_its_subfolders(tmp_path):
    write_json(tmp_path / "package/checkpoint/adapter/a.json", {"r": 8})
    write_json(tmp_path / ".git/objects/b.json", {})

    checkpoint = Checkpoint.open(tmp_path)

    assert checkpoint.name == tmp_path.name
    assert checkpoint.files == {"package/checkpoint/adapter/a.json"}
    assert checkpoint.inside("package/checkpoint").inside("adapter").json("a.json") == {"r": 8}


@pytest.mark.parametrize("source", ["", "no-owner", "./not/here", "/not/here", "a/b/c", Path("owner/name")])
def test_what_cannot_be_a_hub_id_is_refused_without_asking_the_hub(source, monkeypatch):
    monkeypatch.setattr(huggingface_hub, "model_info", lambda *_, **__: sys.exit("the hub was asked"))

    with pytest.raises(CheckpointError, match="neither a folder nor a hub id"):
        Checkpoint.open(source)


def test_a_file_is_not_a_model(tmp_path):
    (tmp_path / "model.gguf").touch()

    with pytest.raises(CheckpointError, match="name the folder"):
        Checkpoint.open(tmp_path / "model.gguf")


@pytest.mark.parametrize("content", [b"{", b"[]", b"\xff\xfe", b"[" * 100_000], ids=["cut", "list", "binary", "deep"])
def test_a_damaged_settings_file_is_named(tmp_path, content):
    (tmp_path / "config.json").write_bytes(content)

    with pytest.raises(CheckpointError, match=r"config\.json: "):
        Checkpoint.open(tmp_path).json("config.json")


def test_a_path_outside_the_checkpoint_is_not_one_of_its_files(tmp_path):
    write_json(tmp_path / "outside.json", {})
    (tmp_path / "model").mkdir()

    with pytest.raises(CheckpointError, match="missing"):
        Checkpoint.open(tmp_path / "model").path("../outside.json")


def test_only_the_files_that_are_read_are_downloaded(tmp_path, monkeypatch):
    write_json(tmp_path / "config.json", {"a": 1})
    files = [SimpleNamespace(rfilename=name) for name in ("config.json", "huge.gguf")]
    info, downloads = SimpleNamespace(siblings=files, last_modified=datetime(2026, 3, 4, tzinfo=UTC)), []

    def download(hub_id, file, revision):
        downloads.append((hub_id, file, revision))
        return tmp_path / file

    monkeypatch.setattr(huggingface_hub, "model_info", lambda *_, **__: info)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)

    checkpoint = Checkpoint.open("owner/name", "abc")

    assert checkpoint.has("huge.gguf")
    assert checkpoint.json("config.json") == {"a": 1}
    assert downloads == [("owner/name", "config.json", "abc")]
    assert checkpoint.modified.isoformat() == "2026-03-04"


@pytest.fixture
def unreachable_hub(tmp_path, monkeypatch):
    def fail(*_, **__):
        raise ConnectionError("no route")

    monkeypatch.setattr(huggingface_hub, "model_info", fail)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))


@pytest.mark.parametrize("revision", [None, "abc"])
def test_a_model_that_was_downloaded_loads_without_the_hub(tmp_path, unreachable_hub, revision):
    write_json(tmp_path / "models--owner--name/snapshots/abc/config.json", {"a": 1})
    (tmp_path / "models--owner--name/refs").mkdir()
    (tmp_path / "models--owner--name/refs/main").write_text("abc")

    checkpoint = Checkpoint.open("owner/name", revision)

    assert (checkpoint.name, checkpoint.json("config.json")) == ("owner/name", {"a": 1})


def test_an_unreachable_hub_is_reported_with_its_cause(unreachable_hub):
    with pytest.raises(UnavailableError, match=r"owner/name .* no route"):
        Checkpoint.open("owner/name")
