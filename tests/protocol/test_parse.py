import copy
import enum
import json
from types import MappingProxyType

import numpy as np
import pytest

from omnijax.errors import BodyTooLargeError, RequestError, UnknownNameError
from omnijax.limits import Limits
from omnijax.protocol import decode_json, parse_request
from omnijax.protocol.request import Dialect, Question
from omnijax.protocol.values import VALUES_A_MATCH

LIMITS, PROTOCOL = Limits(), Dialect()
NOUL = {"type": "noul", "instructions": "Is it so?"}


def parse(dialect=PROTOCOL, limits=LIMITS, **fields):
    return parse_request({"state": "x", "questions": {"q": NOUL}, **fields}, dialect, limits, model_names=["ours"])


def asking(**question):
    return {"questions": {"q": question}}


def test_questions_keep_their_order_and_get_their_answer_keys():
    request = parse(
        none_check=False,
        questions={
            "z": {"type": "choice", "criteria": {"b": None, "": {"k": 1}}, "allow_none": True},
            "": {"type": "score", "instructions": None, "criteria": ["only"]},
            "a": {"type": "noul", "criteria": {"true": "so"}},
        },
    )

    assert request.extra == {"none_check": False}
    assert request.questions == (
        Question("z", "choice", None, {"b": None, "": {"k": 1}}, {"allow_none": True}),
        Question("", "score", None, {"0": "only"}),
        Question("a", "noul", None, {"false": None, "true": "so"}),
    )
    assert [list(question.options) for question in request.questions] == [["b", ""], ["0"], ["false", "true"]]


@pytest.mark.parametrize(
    ("fields", "error"),
    [
        ({"state": None}, "state: this field is required"),
        ({"state": 3}, "state: expected a string, an object or an array, got a number"),
        ({"state": {"a": [float("nan")]}}, "state.a.0: nan is not a finite number"),
        ({"state": {"a": {1.5}}}, "state.a: expected a JSON value, got set"),
        ({"state": {1: "a", "1": "b"}}, "state: the key '1' appears twice"),
        ({"model": 3}, "model: expected a string"),
        ({"videos": ["data:video/mp4;base64,AAAA"]}, "videos: videos cannot be read"),
        ({"questions": None}, "questions: this field is required"),
        ({"questions": {}}, "questions: ask at least one"),
        ({"questions": [NOUL]}, "questions: expected an object"),
        ({"questions": {"q": "Is it?"}}, "questions.q: expected an object"),
        (asking(instructions="x"), "questions.q.type: this field is required"),
        (asking(type=["noul"]), "questions.q.type: expected one of choice, noul, score"),
        (asking(type="box"), "questions.q.type: this model does not answer box"),
        (asking(type="noul"), "questions.q.noul.instructions: a noul needs"),
        (asking(type="noul", instructions=True), "questions.q.noul.instructions: expected a string"),
        (asking(**NOUL, criteria=["a"]), "questions.q.noul.criteria: expected an object"),
        (asking(**NOUL, criteria={"yes": "a"}), "questions.q.noul.criteria.yes: a noul has only"),
        (asking(type="choice"), "questions.q.choice.criteria: expected an object"),
        (asking(type="choice", criteria={}), "questions.q.choice.criteria: give at least one option"),
        (asking(type="score", criteria=[]), "questions.q.score.criteria: give at least one level"),
        (asking(type="score", criteria={"a": "b"}), "questions.q.score.criteria: expected an array"),
        (asking(type="score", criteria=["a", 5]), "questions.q.score.criteria.1: expected a string"),
    ],
)
def test_a_fault_is_named_with_its_path(fields, error):
    with pytest.raises(RequestError) as refusal:
        parse(**fields)

    assert str(refusal.value).startswith(error)


def test_the_model_may_be_left_out_or_named_by_an_alias():
    assert {parse(model=name).state for name in (None, "ours", "jev-latest", "jev-preview")} == {"x"}
    with pytest.raises(UnknownNameError, match="unknown model 'theirs': use one of ours, jev-latest"):
        parse(model="theirs")


def test_a_dialect_widens_and_narrows_the_protocol():
    def respell(name, fields):
        return {"type": "score", "criteria": fields.pop("levels"), "named": name}

    body = {"questions": {"q": {"levels": [None, 2]}}}
    sent = copy.deepcopy(body)

    request = parse_request(body, Dialect(any_json=True, state_required=False, respell=respell), LIMITS)

    assert request.questions == (Question("q", "score", None, {"0": None, "1": 2}, {"named": "q"}),)
    assert (request.state, body) == (None, sent)
    with pytest.raises(RequestError, match="does not answer noul questions, only choice"):
        parse(Dialect(question_types=("choice",)))


def test_python_values_become_plain_json():
    class Team(str, enum.Enum):  # noqa: UP042
        BILLING = "billing"

    state = MappingProxyType({7: (np.int64(1), np.float32(0.5), np.bool_(True)), "team": Team.BILLING, "v": np.ones(1)})

    request = parse(state=state, **asking(type="noul", criteria={True: "so"}))

    assert repr(request.state) == "{'7': [1, 0.5, True], 'team': 'billing', 'v': [1.0]}"
    assert request.questions[0].options == {"false": None, "true": "so"}


def test_a_value_that_holds_itself_is_too_deep():
    state = []
    state.append(state)

    with pytest.raises(RequestError, match="--max-json-depth"):
        parse(state=state)


@pytest.mark.parametrize(
    ("name", "sized"),
    [
        ("questions", lambda n: {"questions": {str(i): NOUL for i in range(n)}}),
        ("options", lambda n: asking(type="choice", criteria=dict.fromkeys(map(str, range(n))))),
        ("options", lambda n: asking(type="score", criteria=["level"] * n)),
        ("json_depth", lambda n: {"state": json.loads("[" * (n - 1) + "]" * (n - 1))}),
    ],
)
def test_a_limit_admits_its_own_value_and_names_its_flag_past_it(name, sized):
    limits = Limits(**{name: 5})

    assert parse(limits=limits, **sized(5)).questions
    with pytest.raises(RequestError, match=rf"limit of 5 \(--max-{name.replace('_', '-')}\)"):
        parse(limits=limits, **sized(6))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_decoding_keeps_what_a_prompt_would_spell(encoding):
    text = '{"z": [230.0, 230, 12345678901234567890123, 1e-07, -0.0], "a": "é😀", "": {}, "pairs": [["a", 1]]}'

    assert json.dumps(decode_json(text.encode(encoding), LIMITS), ensure_ascii=False) == text


@pytest.mark.parametrize(
    ("data", "error"),
    [
        (b"", "the request is empty"),
        (b'{\n"a": 1,,}', "not valid JSON: .* at line 2, column 8"),
        (b"// a comment\n{}", "at line 1, column 1, near '// a comment {}'"),
        (b'{"a": "caf\xe9"}', "not UTF-8 text: see byte 10"),
        (b'{"a": {"b": 1, "b": 1}}', "^a: the key 'b' appears twice"),
        (b'{"a": NaN}', "^a: nan is not a finite number"),
        (b'{"a": [-Infinity]}', r"^a\.0: -inf is not"),
        (b'{"a": 1e999}', "^a: inf is not"),
        (b'{"a": "\\ud83d"}', r"^a: the text holds a lone surrogate, \\ud83d"),
        (b'{"a": {"\\udc00": 1}}', "^a: the text holds a lone surrogate"),
        pytest.param(b'{"a": "' + b"x" * 100_000 + b'\\udc01"}', r"lone surrogate, \\udc01", id="late surrogate"),
        pytest.param(b"9" * 5000, "too many digits", id="digits"),
        pytest.param(b"[" * 10_000 + b"]" * 10_000, "--max-json-depth", id="deep arrays"),
        pytest.param(b'{"a":' * 10_000, "--max-json-depth|not valid JSON", id="deep objects"),
        pytest.param(b"[" + b"[]," * 600_000 + b"[]]", "--max-json-values", id="many values"),
    ],
)
def test_bad_json_gets_a_named_error(data, error):
    with pytest.raises(RequestError, match=error):
        decode_json(data, LIMITS)


def test_bytes_are_counted_before_decoding():
    assert decode_json(b"[12]", Limits(body_bytes=4)) == [12]
    with pytest.raises(BodyTooLargeError, match="--max-body-bytes"):
        decode_json(b"[123]", Limits(body_bytes=4))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("text", ["a,[{" * 20, '",' * 20, ",,,,\\", '\\",,,,', "Ĭ" * 20])
def test_what_stands_in_a_string_is_not_counted_as_a_value(text, encoding):
    value = {text: [text, 1, text]}
    data = json.dumps(value, ensure_ascii=False).encode(encoding)

    assert decode_json(data, Limits(json_values=4)) == value
    with pytest.raises(RequestError, match="--max-json-values"):
        decode_json(data, Limits(json_values=3))


@pytest.mark.parametrize("count", [VALUES_A_MATCH - 1, VALUES_A_MATCH, 2 * VALUES_A_MATCH + 1])
def test_values_are_counted_exactly_across_matches(count):
    data = json.dumps([","] * count).encode()

    assert decode_json(data, Limits(json_values=count)) == [","] * count
    with pytest.raises(RequestError, match="--max-json-values"):
        decode_json(data, Limits(json_values=count - 1))


def test_a_string_of_commas_that_never_ends_is_invalid_json():
    with pytest.raises(RequestError, match="Unterminated string"):
        decode_json(b'["' + b'\\",' * 100_000, Limits(json_values=10))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_body_that_is_decoded_in_pieces_keeps_its_characters_and_the_place_of_a_fault(monkeypatch, encoding):
    monkeypatch.setattr("omnijax.protocol.values.BYTES_A_PIECE", 5)
    text = "包裹 é 🙂\r" * 3
    data = json.dumps({"state": text}, ensure_ascii=False).encode(encoding)
    cut = data[: data.rindex("🙂".encode("utf-16-le" if encoding == "utf-16" else "utf-8")) + 3]

    assert decode_json(data, Limits()) == {"state": text}
    with pytest.raises(RequestError, match=f"see byte {len(cut) - 3}$"):
        decode_json(cut, Limits())
