import json
import subprocess

import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image

import omnijax
from omnijax.calibration import Calibration
from omnijax.research.data.records import Record
from omnijax.research.evaluation.fitting import calibrate
from omnijax.research.evaluation.report import evaluate
from omnijax.research.scoring.scorer import LocalScorer
from omnijax.settings import Settings
from serving.cli.main import main
from tests.research.forecasts import sample
from tests.research.scoring.fakes import read_lines, score, write_lines, write_requests
from tests.serving.hosting import OMNIJAX, QUESTIONS, body, wait_until
from tests.tiny import write_chat, write_llama, write_omnijev


def run(*arguments):
    """The exit status, or the message of an error."""
    with pytest.raises(SystemExit) as exit:
        main(list(map(str, arguments)))
    return exit.value.code


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def stored(tmp_path):
    """A labelled file and its results, the latter in another order."""
    _, _, responses, labels = sample("noul", 60, bias=-1)
    request = {"state": "x", "questions": {"noul": QUESTIONS["refund"]}}
    lines = [{"id": n, "request": request, "labels": given} for n, given in enumerate(labels)]
    results = [{"id": n, "response": response} for n, response in enumerate(responses)]
    files = write_lines(tmp_path / "in.jsonl", lines), "--results", write_lines(tmp_path / "out.jsonl", results[::-1])
    return files, responses, labels


def test_stored_results_are_calibrated_and_evaluated_without_a_model(stored, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("OMNIJAX_MODEL", str(tmp_path / "absent"))
    files, responses, labels = stored
    fitted, report, plot = tmp_path / "fit.json", tmp_path / "report.json", tmp_path / "plot.svg"

    assert not run("calibrate", *files, "-o", fitted)
    assert not run("eval", *files, "--calibration", fitted, "-o", report, "--plot", plot, "--coverage", 0.5)

    calibration = calibrate(responses, labels)
    expected = evaluate(map(calibration.apply, responses), labels, coverage=0.5)
    assert Calibration.load(fitted) == calibration
    assert json.loads(report.read_text()) == expected.to_json() | {"model": "m", "lines_left_out": 0}
    assert repr(expected) in capsys.readouterr().out
    assert "Reliability" in plot.read_text()


def test_lines_that_cannot_be_used_are_named_and_the_status_says_so(stored, capsys):
    (path, *flags), _, _ = stored
    lines = read_lines(path)
    lines[0]["labels"], lines[1]["labels"], lines[2]["labels"], lines[3] = {"noul": "maybe"}, {"nool": True}, {}, "oops"

    assert run("eval", write_lines(path, lines), *flags) == 3

    printed = capsys.readouterr()
    assert "noul, 56 labelled" in printed.out
    for cause in ("3 lines were left out", "line 1: labels.noul: 'maybe'", "line 2: labels.nool", "line 4: "):
        assert cause in printed.err


def test_results_that_do_not_fit_are_refused(stored):
    (path, flag, results), _, _ = stored
    lines = read_lines(results)

    assert "no result with the id 59" in run("eval", path, flag, write_lines(results, lines[1:]))
    assert "line 1: this is not a result" in run("eval", path, flag, path)
    assert "not a result" in run("eval", path, flag, write_lines(results, [{"id": 0, "response": {"answers": 1}}]))
    assert "has version 2" in run("eval", path, flag, write_lines(results, [lines[0] | {"version": 2}]))
    assert "also an input" in run("calibrate", path, flag, results, "-o", results)


@pytest.mark.parametrize("has_ids", [False, True])
@pytest.mark.parametrize("suffix", [".jsonl", ".csv"])
def test_line_numbers_do_not_match_the_results_of_another_file(tmp_path, suffix, has_ids):
    (questions := tmp_path / "questions.json").write_text(json.dumps(QUESTIONS))
    flags = ("--questions", questions) if suffix == ".csv" else ()
    given = {"id": 1} if has_ids else {}

    def write(name, state):
        row = f"id,state,refund\n{given.get('id', '')},{state},yes"
        return write_lines(tmp_path / f"{name}{suffix}", [row if flags else body(state, labels={"refund": 1}, **given)])

    scored, other, results = write("scored", "Late."), write("other", "Broken."), tmp_path / "out.jsonl"
    score(scored, results, questions=questions if flags else None)

    assert not run("eval", scored, *flags, "--results", results)
    for command in ("eval", "calibrate"):
        outcome = run(command, other, *flags, "--results", results, "-o", tmp_path / "out.json")
        assert not outcome if has_ids else f"was not made from {other}" in outcome


@pytest.mark.parametrize("command", ["eval", "calibrate"])
@pytest.mark.parametrize("flag", ["--model=other", "--dtype=bfloat16", "--no-reuse"])
def test_a_models_flags_are_refused_beside_stored_results(stored, tmp_path, command, flag):
    assert f"{flag.partition('=')[0]} has no effect" in run(command, *stored[0], "-o", tmp_path / "out.json", flag)


@pytest.mark.parametrize(
    ("question", "cause"),
    [({"type": "nuol"}, "unknown question type 'nuol'"), ({"type": "choice", "criteria": {}}, "at least one option")],
)
def test_a_typo_in_the_questions_is_found_before_anything_is_loaded_or_written(tmp_path, question, cause):
    table = write_lines(tmp_path / "in.csv", ["state", "It broke."])
    questions = write_lines(tmp_path / "questions.json", [QUESTIONS | {"late": question}])

    refusal = run("score", table, "--questions", questions, "-o", tmp_path / "o.jsonl", "--model", tmp_path / "absent")

    assert refusal.startswith(f"error: {questions}: questions.late.")
    assert cause in refusal
    assert set(tmp_path.iterdir()) == {table, questions}


def test_mistakes_are_found_before_the_model_is_loaded(tmp_path):
    path, absent = write_requests(tmp_path / "in.jsonl", 1), ("--model", tmp_path / "absent")

    assert "has no labels" in run("eval", path, *absent)
    assert "no folder" in run("score", path, "-o", tmp_path / "a" / "out.jsonl", *absent)
    assert "cannot read the calibration" in run("score", path, "-o", tmp_path / "o", "--calibration", "none", *absent)
    assert "--questions" in run("score", path.rename(tmp_path / "in.csv"), "-o", tmp_path / "o", *absent)
    assert "neither a folder" in run("score", write_requests(path, 1), "-o", tmp_path / "o", *absent)
    assert {file.name for file in tmp_path.iterdir()} == {"in.csv", "in.jsonl"}


@pytest.mark.costly
def test_a_table_is_scored_as_the_calibrated_model_answers_and_evaluates_alike_both_ways(model, tmp_path):
    (table := tmp_path / "in.csv").write_text("Text;Refund;team\nIt broke.;yes;other\n;no;\nAll fine.;no;\n")
    (questions := tmp_path / "questions.json").write_text(json.dumps(QUESTIONS))
    calibration = Calibration(temperature={"noul": 2.0, "choice": 0.5}, noul_bias=-1.0)
    calibration.save(fitted := tmp_path / "fit.json")
    source = table, "--questions", questions, "--state-column", "text"
    flags = *source, "--model", model
    calibrated, results = (*flags, "--calibration", fitted), tmp_path / "out.jsonl"

    assert run("score", *calibrated, "-o", results) == 3
    assert run("eval", *calibrated, "-o", tmp_path / "fresh.json") == 3
    assert run("eval", *source, "--calibration", fitted, "-o", tmp_path / "stored.json", "--results", results) == 3

    first, bad, _ = read_lines(results)
    expected = calibration.apply(omnijax.load(model).decide("It broke.", QUESTIONS))["answers"]
    assert first["response"]["answers"]["refund"] == pytest.approx(expected["refund"], abs=1e-5)
    assert first["response"]["answers"]["team"]["confidence"] == pytest.approx(expected["team"]["confidence"], abs=1e-5)
    assert bad["error"]["line"] == 3
    fresh, stored = (json.loads((tmp_path / name).read_text())["types"] for name in ("fresh.json", "stored.json"))
    assert (fresh["noul"]["questions"], fresh["choice"]["questions"]) == (2, 1)
    assert fresh["noul"]["log_loss"] == pytest.approx(stored["noul"]["log_loss"], abs=1e-5)
    assert "without --calibration" in run("calibrate", *source, "--results", results, "-o", tmp_path / "twice.json")
    assert "calibration is not the same" in run("score", *flags, "-o", results)


def test_every_command_reads_its_input_in_the_named_encoding(model, tmp_path, capsys):
    questions = {"café": QUESTIONS["refund"]}
    line = json.dumps({"state": "5 € l’an", "questions": questions, "labels": {"café": True}}, ensure_ascii=False)
    (path := tmp_path / "in.jsonl").write_text(line, encoding="cp1252")
    named, results = (path, "--encoding", "windows-1252"), tmp_path / "out.jsonl"

    assert not run("score", *named, "-o", results, "--model", model)
    assert not run("decide", *named, "--model", model)

    expected = pytest.approx(omnijax.load(model).decide("5 € l’an", questions)["answers"]["café"], abs=1e-5)
    assert read_lines(results)[0]["response"]["answers"]["café"] == expected
    assert json.loads(capsys.readouterr().out)["answers"]["café"] == expected
    assert not run("eval", *named, "--results", results)
    assert not run("calibrate", *named, "--results", results, "-o", tmp_path / "fit.json")
    assert "one state" in run("train", *named, "-o", tmp_path / "tuned", "--model", model)
    assert f"{path} is not UTF-8 text at byte 13: name its encoding, as in --encoding" in run("decide", path)
    for command in ("eval", "calibrate", "train"):
        assert "in.jsonl is not UTF-8 text at line 1, column 14" in run(command, path, "-o", tmp_path / "other")


@pytest.mark.parametrize("write", [write_llama, pytest.param(write_chat, marks=pytest.mark.slow)])
@pytest.mark.costly
def test_the_cache_does_not_grow_with_the_file_and_emptying_it_changes_no_answer(write, tmp_path, monkeypatch):
    monkeypatch.setattr("omnijax.research.scoring.scorer.CACHE_RECORDS", 3)
    scorer, bodies = LocalScorer(Settings(write(tmp_path))), [body(f"{n} parcels are late.") for n in range(24)]
    found, sizes = [], []

    for result in scorer.score(Record(n, n, request) for n, request in enumerate(bodies)):
        found.append(result["response"]["answers"]["refund"]["noul"])
        sizes.append(scorer.runner.counters()["cache_bytes"])

    expected = [response["answers"]["refund"]["noul"] for response in scorer.runner.stream(bodies)]
    np.testing.assert_allclose(found, expected, atol=1e-5)
    assert max(sizes) < scorer.runner.counters()["cache_bytes"] / 2


def test_a_calibration_for_another_model_draws_a_warning(model, tmp_path, caplog):
    Calibration(model="other/model").save(tmp_path / "fit.json")
    omnijax.load(model, calibration=tmp_path / "fit.json")
    assert "fitted to other/model" in caplog.text


@pytest.mark.slow
def test_a_change_to_a_models_own_settings_makes_it_another_model(tmp_path):
    model = write_llama(tmp_path)
    before = LocalScorer(Settings(model)).identity()
    assert LocalScorer(Settings(model, cache_mb=0)).identity().difference(before) is None

    (model / "decision.json").write_text('{"temperature": {"choice": 3}}')

    assert "answers differently" in LocalScorer(Settings(model)).identity().difference(before)


@pytest.mark.slow
def test_other_weights_under_the_same_name_are_another_model(tmp_path):
    first, second = (LocalScorer(Settings(write_chat(tmp_path / f"{seed}/m", seed=seed))).identity() for seed in (0, 1))
    assert "weights" in second.difference(first)


@pytest.mark.slow
def test_a_table_of_images_is_answered_as_decide_answers_it(tmp_path):
    model = write_omnijev(tmp_path / "model")
    for colour in ("red", "blue"):
        Image.new("RGB", (64, 64), colour).save(tmp_path / f"{colour}.png")
    (table := tmp_path / "in.tsv").write_text("state\tshot\nA page.\tred.png\nA page.\tblue.png\n")
    (questions := tmp_path / "questions.json").write_text(json.dumps(QUESTIONS))
    output = tmp_path / "out.parquet"

    assert not run("score", table, "--questions", questions, "--image-column", "shot", "-o", output, "--model", model)

    decide = omnijax.load(model).decide
    expected = [decide("A page.", QUESTIONS, images=[tmp_path / name])["answers"] for name in ("red.png", "blue.png")]
    found = pq.read_table(output).to_pydict()
    assert found["refund.noul"] == pytest.approx([answers["refund"]["noul"] for answers in expected], abs=1e-5)
    assert found["team.abstain"] == pytest.approx([answers["team"]["abstain"] for answers in expected], abs=1e-5)


@pytest.mark.slow
def test_a_killed_run_resumes_with_no_row_lost_or_doubled(model, tmp_path):
    path, output = write_requests(tmp_path / "in.jsonl", 300), tmp_path / "out.jsonl"
    arguments = ["score", path, "-o", output, "--model", model]
    with subprocess.Popen([*OMNIJAX, *arguments]) as process:
        try:
            wait_until(lambda: output.exists() and output.stat().st_size, 300)
        finally:
            process.kill()
    assert 0 < output.read_text().count("\n") < 300

    assert not run(*arguments)

    results = read_lines(output)
    expected = omnijax.load(model).decide_many(body(f"Parcel {n} is late.") for n in range(300))
    assert [result["id"] for result in results] == [f"r{n}" for n in range(300)]
    found = [result["response"]["answers"]["refund"]["noul"] for result in results]
    np.testing.assert_allclose(found, [response["answers"]["refund"]["noul"] for response in expected], atol=1e-5)
