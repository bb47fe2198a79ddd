"""Measure how far bfloat16 and `--quantize int8` move a real model's answers from those of float32.

    python -m benchmarks.eight_bits HuggingFaceTB/SmolLM2-360M-Instruct LABELLED.jsonl ... --questions 320

The files are those of `omnijax eval`. A decision is clear if float32 puts its answer at least 0.1 ahead of the next.
"""

import json
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import cyclopts
import jax
import numpy as np

import omnijax
from omnijax.api import runner_of

PRECISIONS: dict[str, dict[str, Any]] = {
    "float32": {"dtype": "float32"},
    "bfloat16": {"dtype": "bfloat16"},
    "int8": {"dtype": "bfloat16", "quantize": "int8"},
}
CLEAR_LEAD = 0.1


class Answer(NamedTuple):
    probabilities: np.ndarray
    right: bool


def main(model: str, *files: Path, questions: int = 320) -> None:
    """Each file gives its first lines, until they hold so many `questions`."""
    lines = {file: list(_first_lines(file, questions)) for file in files}
    reference: dict[Path, list[Answer]] = {}
    for name, settings in PRECISIONS.items():
        loaded = omnijax.load(model, **settings)
        arrays = runner_of(loaded).loaded.decoders.borrow(
            lambda decoders: {id(array): array.nbytes for array in jax.tree.leaves(list(decoders.values()))}
        )
        print(f"{name}: {sum(arrays.values()) / 1e9:.2f} GB of weights")
        for file, own in lines.items():
            answers = list(_answers(loaded, own))
            print(f"  {file.name}: {compared(answers, reference.setdefault(file, answers))}", flush=True)


def _first_lines(file: Path, questions: int) -> Iterator[dict]:
    for line in map(json.loads, file.read_text("utf-8-sig").splitlines()):
        if questions > 0:
            yield line
        questions -= len(line["labels"])


def _answers(model: omnijax.Model, lines: list[dict]) -> Iterator[Answer]:
    for line, response in zip(lines, model.decide_many(line["request"] for line in lines), strict=True):
        for question, rows in groupby(response.table(), lambda row: row["question"]):
            options = {row["option"]: row["probability"] for row in rows}
            right = max(options, key=options.__getitem__) == line["labels"].get(question)
            yield Answer(np.array(list(options.values())), right)


def compared(answers: list[Answer], reference: list[Answer]) -> str:
    pairs = [(own.probabilities, usual.probabilities) for own, usual in zip(answers, reference, strict=True)]
    changed = np.array([own.argmax() != usual.argmax() for own, usual in pairs])
    clear = np.array([np.ptp(np.sort(usual)[-2:]) >= CLEAR_LEAD for _, usual in pairs])
    drift = np.array([np.abs(own - usual).max() for own, usual in pairs])
    return (
        f"{changed.sum()} of {len(pairs)} decisions changed, and {changed[clear].sum()} of {clear.sum()} clear ones; "
        f"drift {drift.mean():.4f} on average, {drift.max():.3f} at most; {sum(own.right for own in answers)} right"
    )


if __name__ == "__main__":
    cyclopts.run(main)
