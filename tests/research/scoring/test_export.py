import csv

import pyarrow.parquet as pq
import pytest

from omnijax.errors import OmnijaxError
from tests.research.scoring.fakes import answer, score, write_lines
from tests.serving.hosting import body


def read_table(path):
    if path.suffix == ".parquet":
        return pq.read_table(path).to_pylist()
    with path.open(newline="") as file:
        return list(csv.DictReader(file, delimiter="\t" if path.suffix == ".tsv" else ","))


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".parquet"])
def test_a_table_holds_every_number_unrounded_and_a_column_for_a_late_question(tmp_path, suffix):
    late = {"state": "two", "questions": {"spam": {"type": "noul", "instructions": "Spam?"}}}
    output = tmp_path / f"out{suffix}"

    score(write_lines(tmp_path / "in.jsonl", [body("one", id="a"), "oops", late]), output)

    first, bad, last = read_table(output)
    answers = answer(body("one"))["answers"]
    assert (first["id"], first["team.choice"]) == ("a", answers["team"]["choice"])
    assert float(first["refund.noul"]) == answers["refund"]["noul"]
    assert float(first["anger.score"]) == answers["anger"]["score"]
    assert float(first["team.probabilities.other"]) == answers["team"]["probabilities"]["other"]
    assert bad["error"].startswith("line 2: the request is not valid JSON")
    assert float(last["spam.noul"]) == answer(late)["answers"]["spam"]["noul"]
    assert not any([first["error"], first["spam.noul"], bad["refund.noul"], last["team.choice"]])
    assert {path.name for path in tmp_path.iterdir()} == {"in.jsonl", output.name, f"{output.name}.run"}


@pytest.mark.parametrize("name", ["out.csv", "out.tsv"])
@pytest.mark.parametrize(
    "text", ["=1+1", "a,=1+1", "+1", "-1", "@SUM(A1)", "\t=1", "\r=1", "  =1", "＝1", "a;=1", "a\n=1"]
)
def test_no_text_in_a_csv_or_tsv_can_become_a_formula(tmp_path, text, name):
    request = {"id": text, "state": "x", "questions": {text: {"type": "choice", "criteria": {text: None}}}}
    path = write_lines(tmp_path / "in.jsonl", [request, body(id=-5)])

    score(path, tmp_path / name)
    score(path, tmp_path / "out.parquet")

    for separator in ",;\t":
        with (tmp_path / name).open(newline="") as file:
            cells = [cell for row in csv.reader(file, delimiter=separator) for cell in row]
        assert not [cell for cell in cells if cell.lstrip().startswith(tuple("=+-@＝"))]
    assert read_table(tmp_path / name)[0]["id"].replace("'", "") == text
    assert read_table(tmp_path / "out.parquet")[0]["id"] == text


def test_parquet_keeps_integer_ids_and_names_its_version(tmp_path):
    score(write_lines(tmp_path / "in.jsonl", [body(), body(id=-5)]), tmp_path / "out.parquet")

    assert [row["id"] for row in read_table(tmp_path / "out.parquet")] == [1, -5]
    assert pq.read_schema(tmp_path / "out.parquet").metadata[b"omnijax.version"] == b"1"


def test_paths_that_read_alike_keep_columns_of_their_own(tmp_path):
    questions = {
        "a": {"type": "choice", "criteria": {"noul": None}},
        "a.probabilities": {"type": "noul", "instructions": "?"},
    }
    request = {"state": "x", "questions": questions}

    score(write_lines(tmp_path / "in.jsonl", [request]), tmp_path / "out.parquet")

    (row,) = read_table(tmp_path / "out.parquet")
    assert row["a.probabilities.noul"] == pytest.approx(1)
    assert row["a.probabilities.noul_"] == answer(request)["answers"]["a.probabilities"]["noul"]


def test_a_format_that_cannot_be_written_is_refused(tmp_path):
    with pytest.raises(OmnijaxError, match=r"ends in \.jsonl"):
        score(write_lines(tmp_path / "in.jsonl", [body()]), tmp_path / "out.xlsx")
