import json
import random
from contextlib import suppress

import numpy as np
import pytest
import tokenizers

from omnijax.checkpoints.checkpoint import Checkpoint
from omnijax.engine.rows import Picture
from omnijax.errors import CheckpointError, RequestError, TooManyTokensError
from omnijax.limits import Limits
from omnijax.prompts import encoder as prompts
from omnijax.prompts.encoder import MARK, Encoder, Mark, encoded_ahead, stripped
from omnijax.prompts.tokenizer import Tokenizer
from omnijax.protocol.request import Question
from tests.tiny.files import edit_json, write_json
from tests.tiny.tokenizer import CONTROL_IDS, VOCABULARY, decode, write_tokenizer

QUESTION = Question("q", "noul", None, {})
ATOMS = [
    "the",
    " the",
    "order",
    "A",
    "B",
    " ",
    "  ",
    "\n",
    "\n\n",
    "\r\n",
    ".",
    ",",
    ":",
    '"',
    "}",
    "'s",
    "_",
    "12",
    "²",
]
ATOMS += ["q", "e", "\u0301", "é", "東京", "。", "🚪", "\u1100", "\u1161", "\t", "\u00a0"]


@pytest.fixture
def folder(tmp_path):
    write_tokenizer(tmp_path)
    return tmp_path


def tokenizer_in(folder):
    return Tokenizer(Checkpoint.open(folder), VOCABULARY)


def encoder_in(folder, row_tokens=100_000, **limits):
    return Encoder(tokenizer_in(folder), row_tokens, Limits(**limits))


def whole(folder):
    """The library's own encoding of a whole string, control tokens and all."""
    read = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    compiled = read.compile() if hasattr(read, "compile") else read
    return lambda text: compiled.encode(text, add_special_tokens=False).ids


def test_parts_get_the_ids_of_the_whole_text_however_they_are_cut(folder, monkeypatch):
    monkeypatch.setattr(prompts, "LONG_TEXT", 4)
    encoder, reference, rng = encoder_in(folder), whole(folder), random.Random(0)
    assert encoder.tokenizer.cuts_at_word_ends
    for _ in range(1000):
        texts = ["".join(rng.choices(ATOMS, k=rng.choice([0, 1, 2, 8, 60]))) for _ in range(4)]
        parts = [texts[0], MARK, texts[1], encoder.tokenizer.control("<think>"), texts[2], texts[3]]

        tokens = encoder.row(parts, QUESTION).tokens

        assert tokens.tolist() == reference("{}{}<think>{}{}".format(*texts)), texts


@pytest.mark.parametrize(
    "literal", ["the order", "<think>", " the<|im_end|>\n<|im_start|>order\n<think>\n\n</think>\n\n", "<think></think>"]
)
def test_markup_that_is_encoded_ahead_gets_the_ids_of_the_whole_text(folder, literal):
    encoder, reference, rng = encoder_in(folder), whole(folder), random.Random(0)
    markup = encoded_ahead(encoder.tokenizer.markup(literal), encoder.tokenizer)
    assert sum(not isinstance(part, str) for part in markup) == ("<" in literal)
    for _ in range(200):
        before, after = ("".join(rng.choices(ATOMS, k=rng.choice([1, 2, 8]))) for _ in range(2))

        tokens = encoder.row([before, *markup, after], QUESTION).tokens

        assert tokens.tolist() == reference(before + literal + after), (before, after)


def test_a_long_state_is_encoded_once_for_all_rows(folder, monkeypatch):
    encoder, state, sizes = encoder_in(folder), "my order is late. " * 500, []
    encode = encoder.tokenizer.encode
    monkeypatch.setattr(encoder.tokenizer, "encode", lambda text, **how: sizes.append(len(text)) or encode(text, **how))

    for option in range(100):
        encoder.row(["State: ", state, MARK, f"\n\nOption {option}"], QUESTION)

    assert sum(sizes) < 2 * len(state)


@pytest.mark.parametrize("filler", ["", "my order " * 50], ids=["short", "long"])
@pytest.mark.parametrize(
    ("ending", "counted"),
    [("late", "late"), ("late.", "late"), ("late ", "late"), ("e\u0301e\u0301", "éé"), ("東京", "東京")],
)
def test_a_mark_counts_the_tokens_that_end_by_it(folder, filler, ending, counted):
    prompt = encoder_in(folder).row(["State:\n", filler + ending, MARK, "\n\nQuestion"], QUESTION)

    assert decode(prompt.tokens[: prompt.marks[0]]) == f"State:\n{filler}{counted}"


def test_text_that_spells_a_control_token_stays_text(folder):
    text = "".join(CONTROL_IDS)

    tokens = encoder_in(folder).row([text], QUESTION).tokens

    assert decode(tokens) == text


def test_a_picture_becomes_one_pad_a_cell(folder):
    picture = Picture(np.zeros((32, 64, 3), np.uint8), (1, 2), b"")

    prompt = encoder_in(folder).row(["the", picture, MARK, "order"], QUESTION)

    assert decode(prompt.tokens) == "the⟦<|vision_start|>⟧⟦<|image_pad|>⟧⟦<|image_pad|>⟧⟦<|vision_end|>⟧order"
    assert (prompt.pictures, prompt.marks) == (((2, picture),), (5,))


def test_a_position_is_only_listed_and_a_keep_is_only_kept(folder):
    parts = ["the", Mark.POSITION, " order", Mark.KEEP, " is", MARK, " late"]

    prompt = encoder_in(folder).row(parts, QUESTION)

    assert prompt.tokens.tolist() == list(whole(folder)("the order is late"))
    assert (prompt.marks, prompt.keep_at) == ((1, 3), (2, 3))


def test_stripping_parts_is_stripping_their_text():
    assert stripped([" ", MARK, "\n a ", " b ", "", MARK, "\t"]) == ["", MARK, "a ", " b", "", MARK, ""]


def test_a_row_may_reach_its_limit_but_not_pass_it(folder):
    encoder = encoder_in(folder, row_tokens=10)
    assert len(encoder.row([" the" * 10], QUESTION).tokens) == 10

    with pytest.raises(TooManyTokensError, match="11 tokens, over this model's limit of 10") as raised:
        encoder.row([" the" * 11], QUESTION)
    assert raised.value.path == ("questions", "q", "noul")


@pytest.mark.parametrize("part", ["x" * 10_000, Picture(np.zeros((1, 1, 3), np.uint8), (10**6, 10**6), b"")], ids=type)
def test_a_hopeless_prompt_is_refused_before_it_is_built(folder, part):
    with pytest.raises(TooManyTokensError, match="at least"):
        encoder_in(folder, row_tokens=10).row([part], QUESTION)


def test_encoding_stops_at_the_row_that_passes_the_request_s_limit(folder):
    encoder = encoder_in(folder, asked_tokens=25)
    for _ in range(2):
        encoder.row([" the" * 10], QUESTION)

    with pytest.raises(TooManyTokensError, match="--max-asked-tokens"):
        encoder.row([" the" * 10], QUESTION)


def test_rows_are_counted_even_if_they_are_all_the_same(folder):
    encoder = encoder_in(folder, rows=3)
    for _ in range(3):
        encoder.row([" the"], QUESTION)

    with pytest.raises(RequestError, match=r"at least 4 prompts, over .*--max-rows"):
        encoder.row([" the"], QUESTION)


def test_encoding_stops_soon_after_too_many_tokens_remain_unshared_and_never_before(folder):
    rng = random.Random(0)
    for _ in range(100):
        encoder, seen, rows = encoder_in(folder, computed_tokens=150), set(), 0
        with suppress(TooManyTokensError):
            while len(seen) <= 150 + rows:
                text = "".join(rng.choices([" the", " order"], k=rng.randint(1, 20)))
                ids = tuple(encoder.tokenizer.encode(text))
                seen |= {ids[:end] for end in range(1, len(ids) + 1)}
                rows += 1
                encoder.row([text], QUESTION)
            pytest.fail("it was not refused")
        assert len(seen) > 150 + rows


@pytest.mark.parametrize("name", ["Prepend", "Strip", "Precompiled"])
def test_a_normaliser_that_would_treat_a_stretch_as_a_whole_prompt_is_refused_by_name(folder, name):
    steps = {"Prepend": {"prepend": "_"}, "Strip": {"strip_left": True, "strip_right": True}, "Precompiled": {}}
    step = {"type": name, **steps[name]}
    edit_json(folder / "tokenizer.json", normalizer={"type": "Sequence", "normalizers": [{"type": "NFC"}, step]})

    with pytest.raises(CheckpointError, match=name):
        tokenizer_in(folder)


def test_a_sentencepiece_tokenizer_gets_its_own_ids(tmp_path):
    pieces = ["▁", "a", "b", "▁a", "a▁", "<s>", "</s>"]
    flags = {"special": True, "single_word": False, "lstrip": False, "normalized": False}
    content = {
        "version": "1.0",
        "added_tokens": [{"id": i, "content": pieces[i], "rstrip": i == 6, **flags} for i in (5, 6)],
        "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False},
        "model": {"type": "BPE", "vocab": {p: i for i, p in enumerate(pieces)}, "merges": [["a", "▁"], ["▁", "a"]]},
    }
    write_json(tmp_path / "tokenizer.json", content)
    encoder = encoder_in(tmp_path)

    for text in ("b a<s>b a", "<s>a</s>  b", " a", "ba b " * 100):
        assert encoder.row(encoder.tokenizer.markup(text), QUESTION).tokens.tolist() == whole(tmp_path)(text)


def test_a_control_token_may_be_declared_only_in_the_tokenizer_s_config(folder):
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder={"1022": {"content": "<late>"}})

    assert tokenizer_in(folder).control("<late>").id == 1022


@pytest.mark.parametrize("content", ["", "[]", json.dumps({"model": {"type": "Unknown"}})])
def test_a_damaged_tokenizer_is_named(folder, content):
    (folder / "tokenizer.json").write_text(content)

    with pytest.raises(CheckpointError, match=r"tokenizer\.json: not a usable tokenizer"):
        tokenizer_in(folder)


def test_a_tokenizer_larger_than_the_model_s_table_is_refused(folder):
    with pytest.raises(CheckpointError, match="the model has only 500"):
        Tokenizer(Checkpoint.open(folder), 500)
