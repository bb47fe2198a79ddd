"""Small random models, and ways to run rows on them."""

from dataclasses import replace
from functools import cache, partial

import jax
import numpy as np
from flax import nnx

from omnijax.engine.engine import Engine
from omnijax.engine.execution.weights import Decoders
from omnijax.engine.rows import Picture, Row
from omnijax.engine.tuning import GPU
from omnijax.model.config import DecoderConfig, DeltaConfig, VisionConfig
from omnijax.model.decoder import Decoder
from omnijax.model.layers import Linear, Lora
from omnijax.model.vision import VisionTower
from omnijax.runtime.hardware import Hardware
from omnijax.settings import Settings
from tests import oracle

CACHE = 2**20
HYBRID = DecoderConfig(
    vocabulary=2100,
    width=32,
    mlp_width=48,
    layer_types=("linear_attention", "linear_attention", "full_attention") * 2,
    heads=4,
    kv_heads=2,
    head_size=16,
    rotary_size=12,
    rope_theta=1e4,
    mrope_section=(2, 2, 2),
    norm_eps=1e-6,
    context=4096,
    tied=False,
    delta=DeltaConfig(key_heads=2, value_heads=4, key_size=16, value_size=16, conv_width=4),
)
LLAMA = replace(
    HYBRID,
    layer_types=("full_attention",) * 5,
    rotary_size=16,
    mrope_section=None,
    tied=True,
    delta=None,
    output_gate=False,
    query_key_norm=False,
    norm_offset=0.0,
)
SHORT = replace(HYBRID, layer_types=("linear_attention", "full_attention"))
"""It has one layer of each kind, for tests that compile programs of their own."""
VISION = VisionConfig(depth=2, width=32, mlp_width=48, heads=2, out_width=32, position_side=5, patch_size=4)


def randomised(build, seed):
    """Every parameter matters, and none is so small that a wrong mask could hide behind it."""
    rng = np.random.default_rng(seed)

    def fill(leaf):
        scale = 0.3 if len(leaf.shape) == 1 else min(leaf.shape) ** -0.5
        return jax.device_put((rng.standard_normal(leaf.shape) * scale).astype(leaf.dtype))

    return jax.tree.map(fill, nnx.eval_shape(build))


@cache
def decoder(config=HYBRID):
    return randomised(lambda: Decoder(config, rngs=nnx.Rngs(0)), seed=0)


@cache
def tower():
    return randomised(lambda: VisionTower(VISION, rngs=nnx.Rngs(0)), seed=1)


def adapted(base, seed):
    rng, model = np.random.default_rng(seed), nnx.clone(base)
    for _, module in nnx.iter_modules(model):
        if isinstance(module, Linear):
            inputs, outputs = module.weight.shape
            down, up = (rng.standard_normal(shape, np.float32) / 8 for shape in ((inputs, 2), (2, outputs)))
            module.lora = Lora(jax.device_put(down), jax.device_put(up), scale=2.0)
    return model


SMALL_GPU = replace(GPU, buckets=(64, 128), first_buckets=(128,), pass_cost=24, cuts=(0.5,), normaliser_lines=16)
"""A GPU's way of running, on whichever device there is. A model of two blocks needs a later cut to get two calls."""


def engine(
    config=HYBRID,
    *,
    reuse=True,
    cache_bytes=0,
    usual=None,
    decoders=None,
    seeing=None,
    tuning=None,
    row_head=None,
    **settings,
):
    """With two small buckets, so that modest trees span packs, and one store size, so that programs are shared."""
    hardware = Hardware.find(Settings(**{"dtype": "float32"} | settings))
    tuning = tuning or replace(hardware.tuning, pass_cost=24, chunk_size=32)
    tuning = replace(tuning, buckets=usual or ((128, 192) if hardware.numerics.exact else (64, 128)))
    decoders = Decoders({key: nnx.clone(one) for key, one in (decoders or {None: decoder(config)}).items()})
    towers = dict.fromkeys(decoders, seeing or tower())
    build = partial(
        Engine, decoders, towers, hardware.numerics, tuning, row_tokens=1024, reuse=reuse, row_head=row_head
    )
    running = build(cache_bytes=cache_bytes)
    if not cache_bytes:
        running.use(build(cache_bytes=CACHE).executor)
    return running


def gpu_engine(config=HYBRID, **options):
    return engine(config, **{"tuning": SMALL_GPU, "cache_bytes": CACHE} | options)


def finish(engine):
    ended = []
    while engine.busy:
        ended += engine.step()
        engine.trim()
    return ended


def start(engine, rows, tenant=""):
    job = engine.job(rows, tenant)
    engine.add(job)
    return job


def run(engine, rows, tenant=""):
    job = start(engine, rows, tenant)
    finish(engine)
    assert job.error is None
    return job


def text(length, seed):
    """Texts of different seeds differ from their first token on."""
    return np.r_[seed + 1, np.random.default_rng(seed).integers(1, HYBRID.vocabulary, length)][:length]


POISON = 2000
"""This token's embedding is NaN in the `poisoned` decoder."""


def poisoned():
    model = nnx.clone(decoder())
    model.embed_tokens.weight[...] = model.embed_tokens.weight[...].at[POISON].set(np.nan)
    return model


def healthy_text(length, seed):
    return text(length, seed) % POISON


def row(*parts, **fields):
    tokens = np.concatenate(parts)
    return Row(tokens, **{"reads": (len(tokens) - 1,)} | fields)


def picture(cells, seed):
    pixels = np.random.default_rng(seed).integers(0, 256, (cells[0] * 8, cells[1] * 8, 3), np.uint8)
    return Picture(pixels, cells, np.random.default_rng([seed, *cells]).bytes(32))


def assert_right(job, model=None):
    for task in job.tasks:
        hidden, picks = oracle.reads(model or decoder(), task.row, tower())
        np.testing.assert_allclose(task.reads.hidden, hidden, atol=1e-4)
        np.testing.assert_allclose(task.reads.picks, picks, atol=1e-4)


def distinct_tokens(rows):
    return len({row.tokens[: end + 1].tobytes() for row in rows for end in range(len(row.tokens))})
