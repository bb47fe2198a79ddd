import re
import shutil
from dataclasses import replace
from itertools import repeat
from pathlib import Path

import msgspec
import numpy as np
import pytest
from huggingface_hub import constants

from omnijax.checkpoints.hub import UnavailableError
from omnijax.errors import CheckpointError
from omnijax.families import registry
from omnijax.loading import DEFAULT_MODEL, STARTER
from omnijax.research.scoring.identity import Identity
from omnijax.runner import Runner
from omnijax.settings import Settings
from serving.http.catalogue import Catalogue
from tests.families.asking import NOUL, encode, family_of, load, outcomes, softmax, turn
from tests.tiny import WRITERS, write_llama, write_open_jev
from tests.tiny.files import edit_json, write_json

OPTIONAL = ("preprocessor_config.json", "tokenizer_config.json")
BASE = "owner/base"


@pytest.fixture
def starter(hub, tmp_path):
    hub.publish(STARTER, write_llama(tmp_path / "starter"))


@pytest.fixture
def default(hub, tmp_path):
    """Publish the default model and its base, and give their commits."""
    adapter = write_open_jev(tmp_path / "default", model_id=BASE, revision=None)
    return hub.publish(DEFAULT_MODEL, adapter), hub.publish(BASE, tmp_path / "default/base")


def test_the_default_model_is_open_jev_with_or_without_the_hub(hub, default, starter, caplog):
    assert load(None).name == "ZefanCai/Open-Jev-2B"
    assert not caplog.records

    hub.go_out_of_reach()
    assert load(None).name == "ZefanCai/Open-Jev-2B"


@pytest.mark.parametrize("lacking", [DEFAULT_MODEL, BASE])
def test_without_the_default_model_the_starter_answers_and_says_so(hub, default, starter, caplog, lacking):
    del hub.revisions[lacking]

    model = load(None)

    assert (model.name, model.family.readout) == (STARTER, "text")
    assert "small general chat model" in model.description
    assert len(caplog.records) == 1
    assert DEFAULT_MODEL in caplog.text
    hub.go_out_of_reach()
    assert load(None).name == STARTER


@pytest.mark.costly
def test_the_commits_of_the_model_and_its_base_are_listed_and_recorded(hub, default, tmp_path):
    write_json(tmp_path / "default/base/notes.json", {})
    newer_base = hub.publish(BASE, tmp_path / "default/base")
    each = [Settings(base=f"{BASE}@{default[1]}"), Settings(BASE), Settings(tmp_path / "default/base")]

    runners = Runner.open_several([replace(settings, dtype="float32", cache_mb=16) for settings in each])

    listed = msgspec.to_builtins(Catalogue([runner.decider for runner in runners], {}).listing())["models"]
    commits = [{key: value for key, value in entry.items() if "revision" in key} for entry in listed[:3]]
    assert commits == [{"revision": default[0], "base_revision": default[1]}, {"revision": newer_base}, {}]
    recorded = Identity.of(runners[0])
    assert (recorded.revision, recorded.base_revision) == default


def test_a_busy_hub_does_not_swap_the_default_for_the_starter(hub, default, starter):
    load("starter")
    hub.faults["api"] = repeat(429)

    with pytest.raises(CheckpointError, match=f"{DEFAULT_MODEL} .*HTTP 429"):
        load(None)


def test_once_the_default_is_in_the_cache_the_starter_never_takes_its_place(hub, default, starter):
    load(None), load("starter")
    shutil.rmtree(Path(constants.HF_HUB_CACHE, "models--owner--base"))
    hub.go_out_of_reach()

    with pytest.raises(UnavailableError, match=BASE):
        load(None)


def test_a_model_that_was_named_is_never_replaced(starter, monkeypatch):
    with pytest.raises(UnavailableError):
        load(DEFAULT_MODEL)
    with pytest.raises(UnavailableError):
        load(None, revision="main")

    monkeypatch.setenv("OMNIJAX_MODEL", DEFAULT_MODEL)
    with pytest.raises(UnavailableError):
        load(None)


def test_the_starter_s_readout_is_text_unless_another_is_asked_for(starter):
    models = load("starter"), load("starter", readout="letters"), load(STARTER)

    assert [model.family.readout for model in models] == ["text", "letters", "letters"]


def test_a_base_that_cannot_be_found_can_be_given(hub, tmp_path):
    folder = write_open_jev(tmp_path, model_id=BASE)

    with pytest.raises(CheckpointError, match=r"model\.json names its base .*owner/base.* --base"):
        family_of(folder)
    assert family_of(folder, base=tmp_path / "base").temperature == 1.5


def test_a_flag_that_does_not_apply_is_refused(tiny_folder):
    with pytest.raises(CheckpointError, match="--base does not apply"):
        family_of(tiny_folder("d3"), base=tiny_folder("chat"))
    with pytest.raises(CheckpointError, match="--readout is for chat models"):
        family_of(tiny_folder("d3"), readout="text")
    with pytest.raises(CheckpointError, match="--revision does not apply"):
        load(tiny_folder("d3"), revision="main")


def test_an_empty_folder_is_refused(tmp_path):
    with pytest.raises(CheckpointError, match="no family recognises"):
        load(tmp_path)


def test_a_decision_model_on_an_unknown_architecture_is_refused(tmp_path):
    edit_json(WRITERS["d3"](tmp_path) / "config.json", model_type="qwen3_vl")

    with pytest.raises(CheckpointError, match="qwen3_vl"):
        load(tmp_path)


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.costly
def test_whichever_file_is_damaged_or_missing_the_error_names_it(tmp_path, name):
    folder = WRITERS[name](tmp_path)
    # Fixed prompts need no template; and without its own settings file a whole model is rightly a chat model.
    unread = ("chat_template.jinja",) if name in ("d3", "startlux", "kev", "pplx-decider", "clef") else ()
    files = [file for file in sorted(folder.rglob("*")) if file.is_file() and file.name not in unread]
    for file in files:
        content = file.read_bytes()
        file.write_bytes(content[: len(content) // 2])
        with pytest.raises(CheckpointError, match=re.escape(str(file))):
            load(folder)
        file.unlink()
        if file.name not in (*OPTIONAL, "decision_config.json"):
            with pytest.raises(CheckpointError, match=re.escape(file.name)):
                load(folder)
        file.write_bytes(content)
    assert len(files) >= 4


def test_the_manual_s_example_family_works(tmp_path, monkeypatch):
    page, example = (Path(__file__).parents[1] / "docs/adding-a-family.md").read_text(encoding="utf-8"), {}
    exec(page.partition("```python")[2].partition("```")[0], example)
    monkeypatch.setattr(registry, "RECOGNISERS", (example["recognise"], *registry.RECOGNISERS))
    write_json(write_llama(tmp_path) / "verdict.json", {"temperature": 2})
    family = load(tmp_path).family

    round_ = encode(family, "late", NOUL)

    assert turn(round_.rows[0]) == "late\n\nClaim: Is it late?"
    np.testing.assert_allclose(outcomes(family, round_, lambda row: ([], [0, 4]))[0].probabilities, softmax([0, 2]))
