"""Runs a family without the engine: its rows go through the float64 oracle, or through any stand-in."""

import base64

import jax
import numpy as np
from PIL import Image

from omnijax.checkpoints.checkpoint import Checkpoint
from omnijax.engine.rows import Reads
from omnijax.families.family import Outcome, Round
from omnijax.families.registry import recognise
from omnijax.loading import load_model
from omnijax.protocol import parse_request
from omnijax.settings import Settings
from tests import oracle
from tests.families import clef_oracle
from tests.protocol import pictures
from tests.tiny.tokenizer import decode

NOUL = {"type": "noul", "instructions": "Is it late?"}
CHOICE = {"type": "choice", "instructions": "Which?", "criteria": {"refund": "my order", "other": None}}
SCORE = {"type": "score", "instructions": "How urgent?", "criteria": ["low", "medium", "high"]}
USER = "⟦<|im_start|>⟧user\n"
OPEN_THINKING = "⟦<|im_end|>⟧\n⟦<|im_start|>⟧assistant\n⟦<think>⟧\n"
CLOSED_THINKING = f"{OPEN_THINKING}\n⟦</think>⟧\n\n"


def load(path, **settings):
    return load_model(Settings(model=path, **settings), lambda _: np.float32)


def family_of(path, **settings):
    """Quicker than `load`, for tests of prompts."""
    return recognise(Checkpoint.open(path), Settings(**settings)).family


def encode(family, state, *questions, **fields):
    """The questions are named 0, 1, …."""
    body = {"state": state, "questions": {str(index): question for index, question in enumerate(questions)}, **fields}
    return family.encode(parse_request(body, family.dialect, family.limits))


def spelt(row):
    """A row's text, with `▣` for each picture."""
    text = decode(row.tokens)
    for _, picture in row.pictures:
        text = text.replace(f"⟦<|vision_start|>⟧{'⟦<|image_pad|>⟧' * picture.token_count}⟦<|vision_end|>⟧", "▣", 1)
    return text


def turn(row):
    """The user's turn alone."""
    return spelt(row).partition(USER)[2].partition("⟦<|im_end|>⟧")[0]


def by_oracle(model):
    def read(row):
        decoder, tower = model.decoders[row.adapter], model.towers.get(row.adapter)
        if row.scored:
            return (), (), clef_oracle.scores(model.family.head, decoder, row, tower)
        return oracle.reads(decoder, row, tower)

    return read


def made_up_reads(row, rng):
    shapes = (len(row.reads), 64), len(row.scored)
    hidden, scores = (rng.standard_normal(shape, np.float32) for shape in shapes)
    return Reads(hidden, -rng.random(len(row.picks), np.float32), scores)


def last_hidden(model, row):
    return oracle.hidden(
        model.decoders[row.adapter],
        row.tokens,
        spans=row.spans,
        pictures=row.pictures,
        tower=model.towers.get(row.adapter),
    )[-1]


def outcomes(family, round_, read):
    """Each question's `Outcome`, in order, over all rounds. `read` gives a row's reads."""

    def run_head(*arrays):
        return jax.tree.map(np.asarray, jax.jit(family.head.__call__)(*arrays))

    while isinstance(round_, Round):
        reads = [Reads(*(np.asarray(array, np.float32) for array in read(row))) for row in round_.rows]
        logits = {name: np.asarray(values, np.float64) for name, values in round_.logits(reads, run_head).items()}
        round_ = round_.finish(logits) if round_.finish else {name: Outcome(softmax(x)) for name, x in logits.items()}
    return list(round_.values())


def softmax(logits):
    weights = np.exp(np.asarray(logits, np.float64) - np.max(logits))
    return weights / weights.sum()


def noise(width=64, height=64, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def png(image):
    return pictures.saved(image, "PNG")


def asset(image):
    return {"type": "image", "format": "png", "data_base64": base64.b64encode(png(image)).decode()}


def jpeg_url(image):
    return pictures.data_url(pictures.saved(image, "JPEG"), "image/jpeg")


def data_url(image):
    return pictures.data_url(png(image))
