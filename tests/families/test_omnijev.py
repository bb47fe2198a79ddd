import math

import numpy as np
import pytest
from PIL import Image

from omnijax.checkpoints.checkpoint import Checkpoint
from omnijax.checkpoints.pickled import BARE, list_pickled
from omnijax.errors import CheckpointError, RequestError
from omnijax.families.omnijev_head import level_logits
from tests import oracle
from tests.families.asking import (
    CHOICE,
    CLOSED_THINKING,
    NOUL,
    OPEN_THINKING,
    SCORE,
    USER,
    encode,
    family_of,
    load,
    noise,
    outcomes,
    softmax,
    spelt,
    turn,
)
from tests.tiny import write_omnijev
from tests.tiny.tokenizer import TEMPLATE, VOCABULARY

OPEN, CLOSE = VOCABULARY - 2, VOCABULARY - 1


@pytest.fixture
def omnijev(tiny_model):
    return tiny_model("omnijev").family


def ask(family, *questions, state=None):
    return encode(family, state, *questions, images=[noise()])


def option_texts(round_):
    return [spelt(row).partition("⟦<|opt|>⟧")[2].removesuffix("⟦<|/opt|>⟧") for row in round_.rows]


def tensors(folder, file):
    return {name: stored.read() for name, stored in list_pickled(Checkpoint.open(folder), file).items()}


def test_each_option_has_a_row_that_shows_no_other(omnijev):
    rows = ask(omnijev, CHOICE | {"instructions": " Which? \n"}).rows

    assert [spelt(row) for row in rows] == [
        f"{USER}▣ Which?{OPEN_THINKING}⟦<|opt|>⟧{text}⟦<|/opt|>⟧" for text in ("refund: my order", "other")
    ]


def test_the_prompt_ends_as_the_checkpoint_s_template_does_by_default(tmp_path):
    folder = write_omnijev(tmp_path)
    (folder / "chat_template.jinja").write_text(TEMPLATE.replace("is false", "is not true"))

    assert spelt(ask(family_of(folder), NOUL).rows[0]).endswith(f"{CLOSED_THINKING}⟦<|opt|>⟧⟦<|/opt|>⟧")


@pytest.mark.parametrize(
    ("state", "shown"),
    [("a form", "a form\n"), ({"text": "a form"}, "a form\n"), ({"step": 2}, '{"step": 2}\n'), ("", "")],
)
def test_the_state_s_text_goes_before_the_instructions(omnijev, state, shown):
    assert turn(ask(omnijev, NOUL, state=state).rows[0]) == f"▣{shown}Is it late?"


def test_a_noul_without_instructions_judges_its_described_outcome(omnijev):
    assert turn(ask(omnijev, {"type": "noul", "criteria": {"true": "It is late."}}).rows[0]) == "▣It is late."


@pytest.mark.parametrize(
    ("question", "texts"),
    [
        (NOUL | {"region": {"box": [0.5, 1.5, 2.5, 999.6]}}, ["region [0,2,2,1000]"]),
        (CHOICE | {"criteria": {"k": "é" * 300, "empty": ""}}, ["k: " + "é" * 197, "empty"]),
        (
            CHOICE | {"options": [{"key": "k", "text": "t"}, {"abstain": True}, {"region": {"box": [1, 2, 3, 4]}}, {}]},
            ["t", "region [1,2,3,4]", ""],
        ),
        (SCORE | {"levels": ["a", "b"]}, ["a", "b"]),
        (SCORE | {"criteria": {"a": "ignored", "b": None}}, ["a", "b"]),
    ],
)
def test_its_own_spellings_of_options(omnijev, question, texts):
    assert option_texts(ask(omnijev, question)) == texts


@pytest.mark.parametrize(
    ("question", "path"),
    [
        (NOUL | {"region": {"box": [1, 2, 3]}}, ("noul", "region")),
        (NOUL | {"region": {"box": [1, 2, 3, 10**400]}}, ("noul", "region")),
        (CHOICE | {"options": "a"}, ("choice", "options")),
        (CHOICE | {"options": ["a"]}, ("choice", "options", 0)),
        (CHOICE | {"options": [{"key": []}]}, ("choice", "options", 0, "key")),
        (CHOICE | {"options": [{"text": "a"}, {"key": "a"}]}, ("choice", "options", 1)),
        (SCORE | {"levels": 3}, ("score", "levels")),
    ],
)
def test_a_malformed_option_is_refused_with_its_path(omnijev, question, path):
    with pytest.raises(RequestError) as raised:
        ask(omnijev, question)
    assert raised.value.path == ("questions", "0", *path)


def test_an_answer_names_the_options_that_were_cut_short(omnijev):
    round_ = ask(
        omnijev, CHOICE | {"criteria": {"a": "x" * 197, "b": "x" * 198}}, SCORE | {"criteria": ["x" * 201]}, SCORE
    )

    answers = outcomes(omnijev, round_, lambda row: (np.zeros((2, 64)), np.zeros(len(row.picks))))

    assert [answer.extra.get("truncated") for answer in answers] == [["b"], ["0"], None]


def test_a_request_needs_a_picture_and_no_video(omnijev):
    with pytest.raises(RequestError, match="about a picture"):
        encode(omnijev, "x", NOUL)
    with pytest.raises(RequestError, match=r"state\.video"):
        ask(omnijev, NOUL, state={"video": {"n_frames": 4}})


def test_input_tokens_count_what_all_questions_share_once(omnijev):
    one, two = ask(omnijev, CHOICE), ask(omnijev, CHOICE, NOUL)

    picture_end = one.rows[0].keep_at[0]
    assert one.input_tokens == sum(len(row.tokens) for row in one.rows) - (one.rows[0].tokens.tolist().index(OPEN) - 1)
    assert two.input_tokens == sum(len(row.tokens) for row in two.rows) - 2 * picture_end


def test_several_stills_become_one_numbered_panel(omnijev):
    colours = [(200, 0, 0), (0, 200, 0), (0, 0, 200)]
    stills = [Image.new("RGB", (896, 390), colour) for colour in colours]  # each shrinks to 448 × 195

    ((_, panel),) = encode(omnijev, None, NOUL, images=stills).rows[0].pictures

    assert panel.pixels.shape == (448, 928, 3)  # from 452 × 914
    for (y, x), colour in zip(np.ndindex(2, 2), [*colours, (32, 32, 32)], strict=True):
        np.testing.assert_allclose(panel.pixels[120 + 224 * y, 232 + 464 * x], colour, atol=4)
    assert panel.pixels[6:26, 6:20].min(axis=2).max() > 128  # the numeral


def test_the_table_is_cut_after_the_markers_whose_rows_are_replaced(tmp_path):
    folder = write_omnijev(tmp_path, vocabulary=VOCABULARY + 40)

    decoder = load(folder).decoders[None]

    base = load(tmp_path / "base").decoders[None].output_table
    assert decoder.output_table.shape == (VOCABULARY, 64)
    np.testing.assert_array_equal(decoder.output_table[:OPEN], base[:OPEN])
    np.testing.assert_array_equal(decoder.output_table[OPEN:], tensors(folder, "new_tok_emb.pt")[BARE])


def test_the_answers_are_those_of_the_heads_written_out_in_float64(tiny_model, tiny_folder):
    model, folder = tiny_model("omnijev"), tiny_folder("omnijev")
    decoder, weights = model.decoders[None], tensors(folder, "head.pt") | tensors(folder, "ord.pt")
    round_ = ask(model.family, NOUL, CHOICE, SCORE)

    def linear(name, x):
        return weights[f"{name}.weight"] @ x + weights[f"{name}.bias"]

    def mlp(name, x):
        return linear(f"{name}.2", np.array([v * (1 + math.erf(v / 2**0.5)) / 2 for v in linear(f"{name}.0", x)]))

    def sigmoid(x):
        return 1 / (1 + np.exp(-x))

    states, facts = {}, []
    for row in round_.rows:
        hidden = states[row] = oracle.hidden(decoder, row.tokens, pictures=row.pictures, tower=model.towers[None])
        at = row.tokens.tolist().index(OPEN)
        words = row.tokens[at + 1 : -1]
        logs = np.log([softmax(np.asarray(decoder.output_table) @ state) for state in hidden[at - 1 :]])
        total = sum(logs[place, word] for place, word in enumerate(words, 1))
        facts.append((hidden[at - 1], hidden[-1], total, len(words), logs[0, words[0]] if len(words) else 0))

    def score(question, option, features):
        mixed = mlp("opt", option) * np.tanh(mlp("que", question)) + linear("feat", features)
        return (linear("score", mixed) + linear("feat_lin", features))[0]

    def read(row):
        logs = [np.log(softmax(np.asarray(decoder.output_table) @ states[row][at])[token]) for at, token in row.picks]
        return states[row][list(row.reads)], logs

    noul, choice, levels = outcomes(model.family, round_, read)

    tau = np.exp(weights["log_tau"])
    assert noul.probabilities[1] == pytest.approx(
        sigmoid((score(*facts[0][:2], np.zeros(6)) / tau[0] + 0.3) / 1.4), abs=1e-5
    )

    shares = np.log(softmax([fact[2] for fact in facts[1:3]]))
    logits = [
        score(question, option, np.array([total / 10, total / count, count / 10, share, first, 1]))
        for (question, option, total, count, first), share in zip(facts[1:3], shares, strict=True)
    ]
    expected = softmax(np.r_[logits, linear("abstain", np.tanh(mlp("que", facts[1][0])))] / tau[1] / 1.2)
    np.testing.assert_allclose(choice.probabilities, expected[:2] / expected[:2].sum(), atol=1e-5)
    assert choice.extra == {"abstain": pytest.approx(expected[2], abs=1e-5)}

    first, second = (mlp("cut", fact[1])[0] for fact in facts[3:5])
    below = sigmoid(np.array([first, first + np.log1p(np.exp(second))]) - mlp("z", facts[3][0]))
    np.testing.assert_allclose(levels.probabilities, softmax(np.log(np.diff(np.r_[0, below, 1])) / 0.8), atol=1e-5)


@pytest.mark.parametrize(
    ("cuts", "shares"),
    [([3.0], [1]), ([0.0, 9.0], [0.5, 0.5]), ([0, -200, 0], [0.5, 1e-8, 0.5]), ([-200, 0], [1e-8, 1])],
)
def test_no_level_s_share_falls_below_the_floor(cuts, shares):
    np.testing.assert_allclose(np.exp(level_logits(np.float32(0), np.float32(cuts))), shares, rtol=1e-5)


@pytest.mark.parametrize("meta", [{"norm": "sigmoid"}, {"ordinal": False}, {"biases": {"choice": 1}}])
def test_heads_of_another_release_are_refused(tmp_path, meta):
    with pytest.raises(CheckpointError, match=rf"head_meta\.json: .*{next(iter(meta))}"):
        family_of(write_omnijev(tmp_path, **meta))
