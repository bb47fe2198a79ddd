import shutil

import numpy as np
import pytest

from omnijax.errors import CheckpointError, RequestError
from omnijax.families.cua_s1 import SYSTEM
from tests.families.asking import (
    CHOICE,
    NOUL,
    OPEN_THINKING,
    USER,
    by_oracle,
    data_url,
    encode,
    family_of,
    last_hidden,
    noise,
    outcomes,
    softmax,
    spelt,
    turn,
)
from tests.tiny import write_cua_s1
from tests.tiny.tokenizer import decode

TASK = "App: Cua Driver\nTask family: closed-candidate decision\n\n"
OPTIONS = 'Options:\nA. Decision "my order" -> select\nB. Decision "other" -> select\n\nAnswer with a single letter.'


@pytest.fixture
def cua(tiny_model):
    return tiny_model("cua-s1").family


def test_a_text_state_goes_to_the_text_adapter_after_the_goal(cua):
    (row,) = encode(cua, {"b": 1, "a": 2}, CHOICE).rows

    user = f'Goal: Which?\n\n{TASK}Accessibility tree:\n{{"b": 1, "a": 2}}\n\n{OPTIONS}'
    assert spelt(row) == f"⟦<|im_start|>⟧system\n{SYSTEM}⟦<|im_end|>⟧\n{USER}{user}{OPEN_THINKING}"
    assert row.adapter == "text"
    assert decode(row.tokens[: row.keep_at[-1]]).endswith(USER)


def test_a_screenshot_goes_to_the_multimodal_adapter_before_the_goal(cua):
    rows = encode(cua, {"image": data_url(noise())}, CHOICE, CHOICE | {"instructions": ""}).rows

    screen = f"{TASK}The current screenshot is attached.\n\n{OPTIONS}"
    assert [turn(row) for row in rows] == [f"▣Goal: Which?\n\n{screen}", f"▣{screen}"]
    assert {row.adapter for row in rows} == {"multimodal"}
    assert rows[0].pictures[0][1] is rows[1].pictures[0][1]
    assert decode(rows[0].tokens[: rows[0].keep_at[-1]]).endswith("⟦<|vision_end|>⟧")


def test_text_that_comes_with_a_screenshot_is_kept(cua):
    (row,) = encode(cua, "a dialog", CHOICE, images=[noise()]).rows

    assert "Accessibility tree:\na dialog\n\nThe current screenshot is attached." in turn(row)


def test_labels_are_escaped_after_they_are_serialised(cua):
    (row,) = encode(cua, "x", CHOICE | {"criteria": {"a": {"k": "é"}, "b": "", 'say "hi"\n': None}}).rows

    assert r'A. Decision "{\"k\": \"é\"}" -> select' in turn(row)
    assert 'B. Decision "" -> select\n' + r'C. Decision "say \"hi\"\n" -> select' in turn(row)


def test_the_answer_is_the_softmax_of_the_letters_logits(tiny_model):
    model = tiny_model("cua-s1")
    round_ = encode(model.family, None, CHOICE, images=[noise()])

    (answer,) = outcomes(model.family, round_, by_oracle(model))

    letters = np.asarray(model.decoders["multimodal"].output_table)[[ord("A"), ord("B")]]
    np.testing.assert_allclose(answer.probabilities, softmax(letters @ last_hidden(model, round_.rows[0])), atol=1e-6)


@pytest.mark.parametrize(
    ("question", "images", "message"),
    [
        (NOUL, 0, "does not answer noul"),
        (CHOICE | {"criteria": dict.fromkeys(map(str, range(27)))}, 0, r"choice\.criteria: .* at most 26 options"),
        (CHOICE, 2, r"images\.1: .* one screenshot"),
    ],
)
def test_what_it_was_not_trained_for_is_refused(cua, question, images, message):
    with pytest.raises(RequestError, match=message):
        encode(cua, "x", question, images=[noise()] * images)


@pytest.mark.parametrize(
    ("absent", "images", "message"), [("text", 0, "only the multimodal adapter"), ("multimodal", 1, "not see images")]
)
def test_one_adapter_does_not_stand_in_for_the_other(tmp_path, absent, images, message):
    folder = write_cua_s1(tmp_path)
    shutil.rmtree(folder / absent)

    with pytest.raises(RequestError, match=message):
        encode(family_of(folder), "x", CHOICE, images=[noise()] * images)


def test_an_adapter_in_the_other_s_folder_is_refused(tmp_path):
    folder = write_cua_s1(tmp_path)
    shutil.copytree(folder / "multimodal", folder / "text", dirs_exist_ok=True)

    with pytest.raises(CheckpointError, match="not the text adapter"):
        family_of(folder)


def test_one_adapter_s_own_folder_points_to_the_whole_checkpoint(tiny_folder):
    with pytest.raises(CheckpointError, match="holds text/ and multimodal/"):
        family_of(tiny_folder("cua-s1") / "text")
