"""`--quantize int8`: the product, and the model through loading, serving, saving and sharing."""

import json
import logging
import weakref
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import omnijax
from omnijax import research
from omnijax.calibration import Calibration
from omnijax.checkpoints import weights
from omnijax.errors import OmnijaxError
from omnijax.loading import load_model
from omnijax.model.eight_bits import EightBits, quantized
from omnijax.model.numerics import FLOAT32, Numerics, kernel_products
from omnijax.research.scoring.identity import weights_digest
from omnijax.research.training.trainable import Trainable
from omnijax.runner import Runner
from omnijax.saving import fingerprint, save_model
from omnijax.settings import Settings
from serving.cli.main import main
from tests.engine.models import SMALL_GPU
from tests.families.asking import load
from tests.research.samples import in_default_run, labels_for, probabilities, request_for
from tests.test_siblings import lora_size, matrices, one_by_one
from tests.tiny import WRITERS
from tests.tiny.backbone import LAYERS, linears, write_mixture

MOST_DRIFT = 0.05


def eight_bits(weight):
    matrix = EightBits(*weight.shape)
    for parameter, array in zip((matrix.values, matrix.scales), quantized(weight), strict=True):
        parameter.set_value(array)
    return lambda x, numerics=FLOAT32: kernel_products(jnp.asarray(x), [matrix.operand()], numerics, jnp.float32)[0]


def operands(inputs, lines=9):
    rng = np.random.default_rng(0)
    return rng.standard_normal((lines, inputs), np.float32), rng.standard_normal((inputs, 200), np.float32)


def errors(actual, expected, axis):
    return np.linalg.norm(actual - expected, axis=axis) / np.linalg.norm(expected, axis=axis)


@pytest.mark.parametrize("numerics", [FLOAT32, Numerics("bfloat16")], ids=["float32", "bfloat16"])
@pytest.mark.parametrize("inputs", [7, 24, 64, 96, 960])
def test_the_product_is_within_its_steps_whatever_the_size_of_a_token_or_an_output(inputs, numerics):
    x, weight = operands(inputs, lines=40)
    lines, columns = np.logspace(-6, 6, 40, dtype=np.float32)[:, None], np.logspace(-6, 6, 200, dtype=np.float32)

    actual = eight_bits(weight * columns)(x * lines, numerics) / lines / columns

    for axis in (0, 1):
        assert errors(actual, x.astype(np.float64) @ weight, axis).max() < 0.02


def test_one_large_channel_does_not_drown_the_others():
    x, weight = operands(512)
    x[:, 5], weight[5] = 100, 0
    step = 100 / 127

    actual = eight_bits(weight)(x)

    plainly_rounded = (np.round(x / step) * step) @ weight
    assert errors(actual, x @ weight, None) < errors(plainly_rounded, x @ weight, None) / 4


def test_zeros_give_zeros_and_a_fault_shows_in_its_own_line_alone():
    x, weight = operands(64)
    weight[:, 3] = 0
    matrix, faulty = eight_bits(weight), x.copy()
    faulty[0], faulty[1, 7], faulty[2, 9] = 0, np.nan, np.inf

    clean, actual = (np.asarray(matrix(one)) for one in (x, faulty))

    assert not actual[0].any()
    assert not clean[:, 3].any()
    assert not np.isfinite(actual[1:3]).any()
    np.testing.assert_array_equal(actual[3:], clean[3:])


def test_gradients_pass_through_the_rounding():
    x, weight = operands(96)
    matrix = eight_bits(weight)

    gradient = jax.grad(lambda x: matrix(x)[:, 4].sum())(jnp.asarray(x))

    assert errors(gradient, np.broadcast_to(weight[:, 4], x.shape), 1).max() < 0.02


def test_the_inner_layers_take_a_byte_a_weight_and_never_lie_on_the_device_in_full(tiny_folder, monkeypatch):
    sources = []

    def rounding(matrix):
        assert not any(source() is not None for source in sources)
        sources.append(weakref.ref(matrix))
        return quantized(matrix)

    monkeypatch.setattr(weights, "quantized", rounding)
    monkeypatch.setattr(weights, "READERS", 1)

    model = load(tiny_folder("chat"), quantize="int8")

    inner = [
        shape
        for layer in range(1, LAYERS - 1)
        for name, shape in linears(layer).items()
        if name[-2:] not in ("_a", "_b")
    ]
    narrow = [leaf.shape for leaf in jax.tree.leaves(model.decoders[None]) if leaf.dtype == np.int8]
    assert sorted(narrow) == sorted(inner)
    assert len(sources) == len(inner)


@pytest.mark.parametrize("family", in_default_run(WRITERS, "open-jev"))
@pytest.mark.costly
def test_every_family_answers_nearly_as_it_does_in_float32(tiny_folder, family):
    usual, narrow = (
        probabilities(*omnijax.load(tiny_folder(family), quantize=quantize).decide_many([request_for(family)]))
        for quantize in (None, "int8")
    )

    assert 1e-6 < np.abs(narrow - usual).max() < MOST_DRIFT


@pytest.mark.slow
def test_a_gpu_s_arrangement_merges_only_into_the_wide_layers_and_can_be_undone(tiny_folder):
    usual = Runner.open(Settings(tiny_folder("open-jev"), quantize="int8"))
    model = load(tiny_folder("open-jev"), quantize="int8")
    arranged = Runner(model, usual.settings, replace(usual.hardware, tuning=SMALL_GPU))

    answers = [probabilities(runner.decide(request_for("open-jev"))) for runner in (usual, arranged)]

    np.testing.assert_allclose(*answers, atol=MOST_DRIFT)
    assert len(matrices(model, arranged=True)) < len(matrices(model))
    assert weights_digest(model) == weights_digest(usual.loaded)


@pytest.mark.thorough
def test_exact_mode_keeps_its_promise(tiny_folder):
    request = request_for("open-jev") | {"state": "The parcel is late. " * 30}
    shared, alone = (
        omnijax.load(tiny_folder("open-jev"), quantize="int8", exact=True, reuse=reuse) for reuse in (True, False)
    )

    cold, _ = shared.decide_many([request, request_for("open-jev")])
    [cached], [whole] = shared.decide_many([request]), alone.decide_many([request])

    assert cached["usage"]["computed_tokens"] < cold["usage"]["computed_tokens"] < whole["usage"]["computed_tokens"]
    assert cold["answers"] == cached["answers"] == whole["answers"]


@pytest.mark.costly
def test_a_converted_model_stays_in_8_bits_with_or_without_the_flag(tiny_folder, tmp_path):
    with pytest.raises(SystemExit) as ended:
        main(["convert", "--model", str(tiny_folder("cua-s1")), "--quantize", "int8", "-o", str(tmp_path / "saved")])

    manifest = json.loads((tmp_path / "saved" / "omnijax.json").read_text())
    assert (ended.value.code or 0, manifest["version"], manifest["quantize"]) == (0, 2, "int8")
    expected = weights_digest(load(tiny_folder("cua-s1"), quantize="int8"))
    for quantize in (None, "int8"):
        assert weights_digest(load(tmp_path / "saved", quantize=quantize)) == expected


@pytest.mark.costly
def test_a_trained_adapter_loads_on_a_base_that_is_rounded_now_or_was_saved_so(tiny_folder, tmp_path):
    trainable = Trainable(load(tiny_folder("chat")))
    trained = trainable.model(trainable.initial + 0.01)
    save_model(trained, tmp_path / "whole")
    save_model(trained, tmp_path / "adapter", adapter_only=True)
    save_model(load(tiny_folder("chat"), quantize="int8"), tmp_path / "base")

    models = [load(tmp_path / name, quantize="int8") for name in ("whole", "adapter")]
    models.append(load(tmp_path / "adapter", base=tmp_path / "base"))

    assert [model.decoders.quantize for model in models] == ["int8"] * 3
    assert len(set(map(weights_digest, models))) == 1


def test_siblings_share_their_8_bit_base(tiny_folder):
    base = tiny_folder("chat")
    chat, adapter = one_by_one(
        Settings(base, quantize="int8"), Settings(tiny_folder("open-jev"), base, quantize="int8")
    )

    assert sum(matrices(chat, adapter).values()) == sum(matrices(chat).values()) + lora_size(adapter)
    assert weights_digest(adapter) == weights_digest(load(tiny_folder("open-jev"), quantize="int8"))


def test_a_calibration_knows_whether_it_was_fitted_in_8_bits(tiny_folder, tiny_model, caplog):
    settings = Settings(tiny_folder("chat"), quantize="int8")
    narrow = [fingerprint(load_model(settings, lambda _, own=own: own), settings) for own in (np.float32, jnp.bfloat16)]
    usual = fingerprint(tiny_model("chat"), settings)

    with caplog.at_level(logging.WARNING):
        Calibration(model="chat", fingerprint=usual).check_model("chat", lambda: narrow[0])

    assert narrow[0] == narrow[1]
    assert "runs with --quantize int8" in caplog.text
    assert narrow[0].difference(usual) == "runs without --quantize"


def test_what_cannot_be_done_in_8_bits_is_refused_by_name(tiny_folder, tmp_path):
    lines = [{"request": request_for("chat"), "labels": labels_for(request_for("chat"))}]

    with pytest.raises(ValueError, match="quantize is 'fp8'; choose one of 'int8'"):
        Settings(quantize="fp8")
    with pytest.raises(OmnijaxError, match="mixture of experts"):
        load(write_mixture(tmp_path / "mixture"), quantize="int8")
    with pytest.raises(OmnijaxError, match="is in 8 bits, and cannot be trained"):
        research.train(omnijax.load(tiny_folder("chat"), quantize="int8"), lines, tmp_path / "trained")
    with pytest.raises(SystemExit, match="--quantize is not for training"):
        main(["train", "lines.jsonl", "--quantize", "int8", "-o", str(tmp_path / "trained")])
