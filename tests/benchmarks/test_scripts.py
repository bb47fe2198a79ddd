"""Each benchmark runs through on the tiny shape. Nothing here is a claim about speed."""

import json
import math
import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

from benchmarks.eight_bits import Answer, compared
from benchmarks.experts import active_matrices
from benchmarks.random_checkpoint import random_checkpoint
from omnijax.limits import Limits
from omnijax.loading import load_model
from omnijax.settings import Settings
from omnijax.synthetic.models import abstract_backbone, random_model
from serving.bench.requests import request


def results_of(folder, script, *flags):
    command = [sys.executable, "-m", f"benchmarks.{script}", *map(str, flags), "-o", folder / "results.jsonl"]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True)
    return [json.loads(line) for line in (folder / "results.jsonl").read_text().splitlines()]


def test_a_random_checkpoint_holds_the_random_model(tmp_path):
    loaded = load_model(Settings(random_checkpoint("tiny", tmp_path)), lambda _: np.float32)
    made = random_model("tiny", lambda _: np.float32, Limits())

    assert loaded.decoders[None].config == made.decoders[None].config
    for own, other in zip(*(jax.tree.leaves((dict(one.decoders), one.towers)) for one in (loaded, made)), strict=True):
        np.testing.assert_array_equal(own, other)


def test_the_bare_products_of_a_mixture_have_the_weights_that_one_token_meets():
    layers = active_matrices(abstract_backbone("35b-a3b", np.float32)[0])

    delta = 2048 * (8192 + 4096 + 2 * 32) + 4096 * 2048
    attention = 2048 * (2 * 4096 + 2 * 512) + 4096 * 2048
    mlp = 2048 * (256 + 1) + (8 + 1) * 3 * 2048 * 512
    assert sum(math.prod(shape) for layer in layers for shape in layer) == 30 * delta + 10 * attention + 40 * mlp


def test_changed_decisions_are_counted_apart_from_those_that_were_near_ties():
    reference = [Answer(np.array(row), True) for row in ([0.52, 0.48], [0.9, 0.1], [0.1, 0.3, 0.6])]
    answers = [Answer(np.array(row), row[0] > 0.5) for row in ([0.49, 0.51], [0.9, 0.1], [0.1, 0.6, 0.3])]

    assert compared(answers, reference) == (
        "2 of 3 decisions changed, and 1 of 2 clear ones; drift 0.1100 on average, 0.300 at most; 1 right"
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "flags", "verdicts"),
    [
        ("targets", ("--model", "tiny", "--rounds", 1), 5),
        ("scaling", ("--shape", "tiny", "--rounds", 1), 6),
        ("screenshots", ("--shape", "tiny", "--rounds", 1), 4),
        ("screenshot_memory", ("--shape", "tiny"), 1),
        ("experts", ("--shape", "tiny", "--rounds", 1, "--tokens", 64), 1),
        ("training", ("--shape", "tiny", "--rounds", 1, "--state", 20), 1),
        ("ready", ("--model", "tiny"), 2),
        ("fairness", ("--cases", "stalled", "text"), 3),
    ],
)
def test_each_target_gets_a_verdict(tmp_path, script, flags, verdicts):
    assert sum(result["met"] is not None for result in results_of(tmp_path, script, *flags)) == verdicts


@pytest.mark.slow
def test_the_passes_benchmark_times_every_mode_on_rows_and_on_a_file_of_lengths(tmp_path):
    (tmp_path / "lengths").write_text("70 90")
    flags = ("--shape", "tiny", "--rounds", 2, "--lengths", 100, "--lengths-file", tmp_path / "lengths")

    results = results_of(tmp_path, "passes", *flags)

    assert {one["case"]: [*map(len, one["seconds"].values())] for one in results} == {
        "row-100": [2] * 3,
        "traffic": [2] * 3,
    }


@pytest.mark.slow
def test_the_served_benchmark_sends_rows_of_the_lengths_that_it_reports(tmp_path):
    flags = ("--model", "tiny", "--work", tmp_path, "--rounds", 1, "--cases", "rows", "--lengths", 64, 100)

    first, *rows, second = results_of(tmp_path, "served", *flags)

    assert (first["case"], second["case"]) == ("first-start", "second-start")
    assert [row["summary"].split(", ")[1] for row in rows] == ["64 tokens computed", "100 tokens computed"]


@pytest.mark.slow
def test_padding_is_what_a_lone_row_leaves_of_its_bucket(tmp_path):
    body = request(np.random.default_rng(0), state=10, questions=1)
    (tmp_path / "requests.jsonl").write_text(json.dumps({"request": body}) + "\n")

    (result,) = results_of(
        tmp_path, "padding", tmp_path / "requests.jsonl", "--prompts", random_checkpoint("tiny", tmp_path)
    )

    tokens = result["counters"]["computed_tokens"]
    assert result["ratio"] == pytest.approx(1 - tokens / (tokens + -tokens % 32))


@pytest.mark.slow
@pytest.mark.skipif(not {"TORCH_ENV", "LLAMA_ENV"} <= set(os.environ), reason="needs TORCH_ENV and LLAMA_ENV")
def test_the_peers_logits_agree_with_ours(tmp_path):
    peers = ("--torch-env", os.environ["TORCH_ENV"], "--llama-env", os.environ["LLAMA_ENV"], "--work", tmp_path)

    results = results_of(tmp_path, "peers", *peers, "--models", "tiny", "--rounds", 1, "--tune", "never")

    assert [result["difference"] < 1e-3 for result in results if "difference" in result] == [True] * 13
