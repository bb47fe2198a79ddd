import re

import numpy as np
import pytest

from omnijax.errors import CheckpointError, RequestError
from omnijax.families.startlux import SYSTEM
from tests.families.asking import (
    CHOICE,
    CLOSED_THINKING,
    NOUL,
    SCORE,
    USER,
    asset,
    by_oracle,
    encode,
    family_of,
    last_hidden,
    load,
    noise,
    outcomes,
    softmax,
    spelt,
    turn,
)
from tests.tiny import write_startlux
from tests.tiny.tokenizer import decode

NONE = "None of the above"


@pytest.fixture
def startlux(tiny_model):
    return tiny_model("startlux").family


def options(row):
    return re.findall(r"^[A-Z]\) (.*)$", turn(row), re.MULTILINE)


def evidence(row):
    return turn(row).removeprefix("Evidence:\n").partition("\n\nQuestion: ")[0]


def liking(scores, seen=None):
    """Stands in for a model whose choice logits, after the temperature, are `scores` by option."""

    def read(row):
        if seen is not None:
            seen.append(options(row))
        return [], [0.7 * scores.get(option, 0) for option in options(row)]

    return read


def test_the_prompt_adds_none_of_the_above_and_is_one_bidirectional_span(startlux):
    (row,) = encode(startlux, " late ", CHOICE | {"instructions": " Which? "}).rows

    user = f"Evidence:\n late \n\nQuestion: Which?\nOptions:\nA) refund: my order\nB) other\nC) {NONE}"
    assert spelt(row) == f"⟦<|im_start|>⟧system\n{SYSTEM}⟦<|im_end|>⟧\n{USER}{user}{CLOSED_THINKING}"
    assert (row.spans, row.keep_at) == ((len(row.tokens),), ())


def test_a_causal_checkpoint_hints_at_the_system_turn_and_the_state(tmp_path):
    (row,) = encode(family_of(write_startlux(tmp_path, attention="causal")), "late", NOUL).rows

    assert not row.spans
    assert [decode(row.tokens[:end])[-5:] for end in row.keep_at] == ["user\n", "\nlate"]


@pytest.mark.parametrize(
    ("question", "lines"),
    [
        ({"criteria": {"a": " x ", "(2)": "y", "Option_3": "z"}}, ["x", "y", "z"]),
        ({"criteria": {"a": "x", "b": None}}, ["a: x", "b"]),
        ({"criteria": {"late_order": "Late  order", "b": {"k": 1}}}, ["late_order", 'b: {"k": 1}']),
        ({"options": ["a", 2, "a"], "question": "Which?"}, ["a", "2"]),
        ({"type": "bool", "criteria": "ignored"}, ["yes", "no"]),
        ({"type": "noul", "criteria": {"false": "on time", "true": "YES"}}, ["yes", "no: on time"]),
        ({"type": "score", "criteria": {"10": "high", "9": "low"}}, ["0: low", "1: high"]),
        ({"type": "score", "criteria": {"z": "low", "1": None}}, ["0: low", "1"]),
    ],
)
def test_option_lines_and_its_own_spellings(startlux, question, lines):
    assert options(encode(startlux, "x", question, none_check=False).rows[0]) == lines


@pytest.mark.parametrize(
    ("state", "shown"),
    [
        (None, "(none)"),
        ({}, "(none)"),
        (" \n", "(none)"),
        (0, "0"),
        ([1] * 7, "[1, 1, 1, 1, 1, 1, 1]"),
        ({"a": [{"k": 1, "_index": 9}, *[1] * 7]}, '{"a": [{"_index": 9, "k": 1}, {"_index": 1, "value": 1}, '),
        ("<image>", "<image>"),
    ],
)
def test_how_a_state_is_shown(startlux, state, shown):
    assert evidence(encode(startlux, state, NOUL).rows[0]).startswith(shown)


@pytest.mark.parametrize(
    ("state", "count", "shown"),
    [(" ", 1, "▣"), ("x", 2, "Image 1: ▣\nImage 2: ▣\n\nx"), (["<image>", "a <image>"], 2, '["▣", "a ▣"]')],
)
def test_images_go_to_their_marks_or_first(startlux, state, count, shown):
    assert evidence(encode(startlux, state, NOUL, images=[noise()] * count).rows[0]) == shown


def test_an_asset_stands_at_its_placeholder_in_the_state(startlux):
    question = NOUL | {"instructions": "Is <b> late?"}

    (row,) = encode(startlux, "see <a>", question, assets={name: asset(noise()) for name in ("<a>", "<b>")}).rows

    assert turn(row).startswith("Evidence:\n▣\n\nsee ▣\n\nQuestion: Is  late?")


def test_letters_are_read_from_an_untied_output_matrix_with_their_bias(tmp_path):
    bias = np.linspace(1, -9, 26)
    model = load(write_startlux(tmp_path, tied=False, letter_bias=bias.tolist()))
    round_ = encode(model.family, "late", NOUL)

    (answer,) = outcomes(model.family, round_, by_oracle(model))

    letters = np.asarray(model.decoders[None].lm_head.weight[...])[[ord("A"), ord("B")]]
    yes, no = softmax((letters @ last_hidden(model, round_.rows[0]) + bias[:2]) / 1.4)
    np.testing.assert_allclose(answer.probabilities, [no, yes], atol=1e-6)


@pytest.mark.parametrize(
    ("controls", "own", "none_score", "null"),
    [
        ({}, None, 2, False),
        ({"allow_none": True}, None, 2, True),
        ({"allow_none": True}, False, 2, False),
        ({}, True, 1, False),
    ],
)
def test_none_of_the_above_is_divided_out_and_wins_only_if_allowed(startlux, controls, own, none_score, null):
    round_ = encode(startlux, "x", {"criteria": ["a", "b"], "allow_none": own}, **controls)

    (answer,) = outcomes(startlux, round_, liking({"a": 1, NONE: none_score}))

    np.testing.assert_allclose(answer.probabilities, softmax([1, 0]), atol=1e-6)
    assert answer.extra == {"none_probability": pytest.approx(softmax([1, 0, none_score])[2])} | (
        {"choice": None} if null else {}
    )


def test_a_caller_s_own_none_of_the_above_is_not_shown_twice(startlux):
    round_ = encode(startlux, "x", {"criteria": ["none_of_the_above", "a"]})

    (answer,) = outcomes(startlux, round_, liking({"a": 1}))

    assert options(round_.rows[0]) == ["none_of_the_above", "a"]
    assert answer.extra == {"none_probability": pytest.approx(answer.probabilities[0])}


def test_a_lone_option_needs_no_row(startlux):
    round_ = encode(startlux, "x", {"criteria": ["a"]}, none_check=False)

    assert (round_.rows, round_.input_tokens) == ([], 0)
    assert outcomes(startlux, round_, None)[0].probabilities.tolist() == [1]


def test_a_wide_choice_is_a_knockout_whose_losers_share_the_residual(startlux):
    keys, seen = [f"k{number}" for number in range(27)], []
    scores = {"k5": 1, "k9": 2, "k26": 3}

    wide, narrow = outcomes(startlux, encode(startlux, "x", {"criteria": keys}, NOUL), liking(scores, seen))

    finalists = [9, 5, 0, 26, 14, 15]
    assert seen == [keys[:14], keys[14:], ["yes", "no"], [*(keys[place] for place in finalists), NONE]]
    logits = np.array([scores.get(key, 0) for key in keys])
    expected = np.r_[softmax(logits[:14]), softmax(logits[14:])]
    expected[finalists] = 0
    expected *= 0.001 / expected.sum()
    expected[finalists] = 0.999 * softmax(logits[finalists])
    np.testing.assert_allclose(wide.probabilities, expected, rtol=1e-5)
    assert wide.extra == {"none_probability": pytest.approx(softmax([*logits[finalists], 0])[-1])}
    assert narrow.probabilities.tolist() == [0.5, 0.5]


@pytest.mark.parametrize(("count", "check", "sizes"), [(25, True, [26]), (26, False, [26]), (26, True, [13, 13, 7])])
def test_the_knockout_starts_when_the_letters_run_out(startlux, count, check, sizes):
    seen = []

    outcomes(startlux, encode(startlux, "x", {"criteria": list(range(count))}, none_check=check), liking({}, seen))

    assert [len(shown) for shown in seen] == sizes


def test_too_many_finalists_are_cut_to_the_best(startlux):
    seen = []

    outcomes(startlux, encode(startlux, "x", {"criteria": list(range(250))}), liking({"249": 2, "100": 1}, seen))

    assert (len(seen), len(seen[-1]), seen[-1][:2]) == (11, 26, ["249", "100"])


@pytest.mark.parametrize(
    ("question", "fields", "path"),
    [
        (NOUL, {"think_mode": "auto"}, ("think_mode",)),
        (NOUL, {"return_thought": True}, ("return_thought",)),
        (NOUL, {"none_check": "yes"}, ("none_check",)),
        (NOUL, {"images": [noise()] * 2}, ("state",)),
        (CHOICE | {"allow_none": 1}, {}, ("questions", "0", "choice", "allow_none")),
        (SCORE | {"criteria": list(range(27))}, {}, ("questions", "0", "score", "criteria")),
    ],
)
def test_what_it_cannot_do_is_refused_with_its_path(startlux, question, fields, path):
    with pytest.raises(RequestError) as raised:
        encode(startlux, "<image>", question, **fields)
    assert raised.value.path == path


def test_loading_says_the_licence_and_that_nothing_thinks(tmp_path, caplog):
    load(write_startlux(tmp_path, attention="causal", auto_think={"gate": 0.6}))

    assert "CC BY-NC 4.0" in caplog.text
    assert "published scores do not apply" in caplog.text


@pytest.mark.parametrize(
    ("setting", "named"),
    [
        ({"attention": "sliding"}, "jev_prompt_attention"),
        ({"prompt_attention": "causal"}, "prompt_attention"),
        ({"auto_think": {}}, "auto_think"),
        ({"letter_token_ids": list(range(26))}, "letter_token_ids"),
        ({"letter_bias": [0]}, "letter_bias"),
        ({"max_options_per_pass": 20}, "max_options_per_pass"),
        ({"wide_choice": {"group": 2}}, "keep"),
        ({"temperature_by_type": {"box": 1}}, "temperature_by_type"),
    ],
)
def test_a_setting_that_it_cannot_honour_is_named(tmp_path, setting, named):
    with pytest.raises(CheckpointError, match=rf"config\.json: .*{named}"):
        family_of(write_startlux(tmp_path, **setting))
