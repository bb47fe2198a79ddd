"""Requests that every family takes, and a way to compare what comes back."""

import numpy as np
import pytest
from PIL import Image

STATE = "The parcel came three weeks late, and the café’s box was open."
TEAM = {"type": "choice", "instructions": "Which team?", "criteria": {"billing": None, "delivery": "Parcels"}}
LATE = {"type": "noul", "instructions": "Is it late?"}
URGENT = {"type": "score", "instructions": "How urgent?", "criteria": ["low", "mid", "high"]}


def picture(seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (64, 64, 3), np.uint8))


def request_for(family):
    questions = {"team": TEAM, "late": LATE, "urgent": URGENT}
    if family == "cua-s1":
        questions = {"team": TEAM, "other": TEAM | {"instructions": "Which next?"}}
    return {"state": STATE, "questions": questions, "images": [picture()] if family == "omnijev" else None}


def labels_for(request):
    answers = {"choice": "delivery", "noul": "true", "score": "2"}
    return {name: answers[question["type"]] for name, question in request["questions"].items()}


def probabilities(response):
    return np.array([row["probability"] for row in response.table()])


def log_loss(response, labels):
    rows = response.table()
    return -np.mean([np.log(row["probability"]) for row in rows if labels.get(row["question"]) == row["option"]])


def in_default_run(names, *quick):
    return [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in names]
