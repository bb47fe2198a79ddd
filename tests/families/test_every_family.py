"""What holds whichever model is loaded."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import typesafe_sdk as sdk
from PIL import Image

from omnijax.checkpoints.checkpoint import Checkpoint
from omnijax.errors import CheckpointError, TooManyTokensError
from omnijax.families.registry import recognise
from omnijax.limits import Limits
from omnijax.runner import Runner
from omnijax.runtime.hardware import Hardware
from omnijax.settings import Settings
from serving.http.app import create_app
from tests.families.asking import (
    CHOICE,
    NOUL,
    SCORE,
    asset,
    by_oracle,
    data_url,
    encode,
    family_of,
    made_up_reads,
    noise,
    outcomes,
    png,
    spelt,
)
from tests.serving.hosting import hosted, url_of
from tests.tiny import TEXT_ONLY, WRITERS
from tests.tiny.files import edit_json
from tests.tiny.tokenizer import CONTROLS, TOKENS

SEEING = [name for name in WRITERS if name not in TEXT_ONLY]


def ask(family, state, *questions):
    """Asks the questions that the family answers, with an image if it sees one."""
    questions = [question for question in questions if question["type"] in family.dialect.question_types]
    return encode(family, state, *questions, images=[noise()] if family.dialect.sees_images else None)


@pytest.mark.parametrize(("name", "readout"), [*((name, None) for name in WRITERS), ("chat", "text")])
def test_control_tokens_in_a_caller_s_text_stay_text(tiny_folder, name, readout):
    family, forged = family_of(tiny_folder(name), readout=readout), "".join([*CONTROLS, "<|opt|>", "<|/opt|>"])

    def rows(text):
        noul = {"type": "noul", "instructions": text, "criteria": {"true": text, "false": text}}
        choice = {"type": "choice", "instructions": [text], "criteria": {text: None, "other": text}}
        return ask(family, {text: text}, noul, choice, {"type": "score", "criteria": [text, "high"]}).rows

    def controls(row):
        return row.tokens[row.tokens >= len(TOKENS)].tolist()

    assert [controls(row) for row in rows(forged)] == [controls(row) for row in rows("harmless")]
    assert forged in spelt(rows(forged)[0]).replace("¦", "|")


@pytest.mark.parametrize("name", ["open-jev", "cua-s1"])
def test_the_class_that_the_base_names_decides_how_combining_marks_are_split(tmp_path, name):
    folder = WRITERS[name](tmp_path)

    def tokens(named):
        edit_json(tmp_path / "base/tokenizer_config.json", tokenizer_class=named)
        return len(family_of(folder).tokenizer.encode("q\u0301"))

    assert [tokens(named) for named in ("Qwen3_5Tokenizer", "Qwen2Tokenizer", "Qwen2TokenizerFast")] == [1, 3, 3]


@pytest.mark.parametrize("name", ["open-jev", "d3", "startlux", "pplx-decider", "clef"])
def test_a_setting_that_nothing_here_knows_is_refused_by_name(tmp_path, name):
    assert family_of(WRITERS[name](tmp_path, option_shuffle=None, base_model="owner/base"))

    with pytest.raises(CheckpointError, match=r"\.json: option_shuffle = True is not implemented"):
        family_of(WRITERS[name](tmp_path, option_shuffle=True))


@pytest.mark.parametrize("name", ["omnijev", "kev"])
def test_an_unknown_key_among_records_of_training_is_named(tiny_folder, tmp_path, name):
    usual, odd = (
        recognise(Checkpoint.open(folder), Settings())
        for folder in (tiny_folder(name), WRITERS[name](tmp_path, seen=5))
    )

    assert usual.notices == ()
    assert odd.notices[0].endswith("not used: seen")


@pytest.mark.parametrize("name", SEEING)
def test_every_spelling_of_an_image_gives_the_same_row(tiny_model, name):
    family, image = tiny_model(name).family, noise()
    spellings = [
        (None, {"images": [data_url(image)]}),
        (None if name in ("pplx-decider", "clef") else "", {"images": [png(image)]}),  # These two spell a null state.
        ({"image": data_url(image)}, {}),
        ({"images": [data_url(image)]}, {}),
        ("<shot>", {"assets": {"<shot>": asset(image)}}),
    ]

    rows = [encode(family, state, CHOICE, **fields).rows[0] for state, fields in spellings]

    assert len({(spelt(row), row.pictures[0][0], row.pictures[0][1].digest) for row in rows}) == 1


@pytest.mark.parametrize("name", WRITERS)
def test_whatever_the_official_client_can_send_is_answered(tiny_model, name):
    family = tiny_model(name).family
    questions = [
        {"type": "choice", "criteria": {"": None}},
        {
            "type": "choice",
            "instructions": {"a": [1]},
            "criteria": {"a\nb": {"c": 1}, " ": [], "None of the above": ""},
        },
        {"type": "score", "criteria": ["only"]},
        {"type": "score", "instructions": "", "criteria": [{"a": 1}, "", None]},
        {"type": "noul", "criteria": {"false": ["on time"]}},
    ]
    rng = np.random.default_rng(0)

    answers = outcomes(family, ask(family, "", *questions), lambda row: made_up_reads(row, rng))

    assert [len(answer.probabilities) for answer in answers] == [1, 3, 1, 3, 2][: 2 if name == "cua-s1" else 5]
    np.testing.assert_allclose([answer.probabilities.sum() for answer in answers], 1)


@pytest.mark.parametrize("name", WRITERS)
def test_a_state_over_the_limit_is_refused_and_never_cut(tiny_folder, name):
    family = family_of(tiny_folder(name), limits=Limits(row_tokens=500))

    with pytest.raises(TooManyTokensError, match="--max-row-tokens"):
        ask(family, " late" * 500, CHOICE)


@pytest.mark.parametrize(("name", "readout"), [*((name, None) for name in WRITERS), ("chat", "text")])
@pytest.mark.costly
def test_logits_are_the_same_on_tracers_and_can_be_differentiated(tiny_model, tiny_folder, name, readout):
    family = family_of(tiny_folder(name), readout=readout) if readout else tiny_model(name).family
    round_, rng = ask(family, "late", CHOICE, NOUL, SCORE), np.random.default_rng(0)
    reads = [made_up_reads(row, rng) for row in round_.rows]

    def loss(reads):
        logits = round_.logits(reads, family.head)
        return sum(jax.nn.log_softmax(values)[1] for values in logits.values()), logits

    gradients, traced = jax.jit(jax.grad(loss, has_aux=True))(reads)

    def on_host(*arrays):
        return jax.tree.map(np.asarray, jax.jit(family.head.__call__)(*arrays))

    for question, logits in round_.logits(reads, on_host).items():
        assert isinstance(logits, np.ndarray)
        np.testing.assert_allclose(traced[question], logits, atol=1e-5)
    assert 0 < jnp.linalg.norm(np.concatenate([np.ravel(x) for x in jax.tree.leaves(gradients)])) < np.inf


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=pytest.mark.thorough if name == "omnijev" else pytest.mark.slow) for name in SEEING],
)
def test_the_official_client_sends_an_image_and_gets_the_oracle_s_answer(tiny_model, name, monkeypatch):
    model, image = tiny_model(name), noise().resize((256, 256), Image.Resampling.NEAREST)
    settings = Settings(dtype="float32")
    runner = Runner(model, settings, Hardware.find(settings))
    monkeypatch.setattr(runner, "warm_up", lambda tokens, background: 0)  # compile only what this one request needs

    with (
        hosted(create_app(runner, wait=True)) as server,
        sdk.TypeSafeClient(base_url=url_of(server), api_key="any", timeout=300) as client,
    ):
        answer = client.system_one(sdk.Image(png(image)), {"0": CHOICE}).answers["0"]

    (expected,) = outcomes(model.family, encode(model.family, None, CHOICE, images=[image]), by_oracle(model))
    np.testing.assert_allclose(list(answer.probabilities.values()), expected.probabilities, atol=1e-5)
