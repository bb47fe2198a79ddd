"""Models of one base hold its weights once, and each answers as it does alone."""

from dataclasses import replace

import jax
import numpy as np
import pytest

from omnijax.loading import load_model
from omnijax.research.scoring.identity import weights_digest
from omnijax.research.training.trainable import Trainable
from omnijax.runner import Runner
from omnijax.saving import save_model
from omnijax.settings import Settings
from serving.bench.timing import answer_difference
from tests.engine.models import SMALL_GPU
from tests.families.asking import CHOICE, load
from tests.tiny import write_chat, write_llama


def matrices(*models, arranged=False):
    """Give the size of each distinct matrix that the models' packs and towers would read."""
    trees = [
        (vars(model.decoders.weights(adapter, (0,), arranged=arranged)), model.towers.get(adapter))
        for model in models
        for adapter in model.decoders
    ]
    leaves = [leaf for leaf in jax.tree.leaves(trees) if isinstance(leaf, jax.Array) and leaf.ndim > 1]
    return {leaf.unsafe_buffer_pointer(): leaf.size for leaf in leaves}


def lora_size(model):
    leaves = model.decoders.borrow(lambda own: jax.tree.leaves_with_path([*own.values(), *model.towers.values()]))
    return sum(leaf.size for path, leaf in leaves if "lora" in jax.tree_util.keystr(path))


def one_by_one(*each):
    models = []
    for settings in each:
        models.append(load_model(settings, lambda _: np.float32, beside=models))
    return models


def test_adapters_of_several_families_add_only_their_own_matrices_however_those_are_arranged(tiny_folder, tiny_model):
    """Open-Jev has no tower, Cua-S1 has two adapters, and OmniJev replaces some embeddings."""
    base, families = tiny_folder("chat"), ("open-jev", "cua-s1", "omnijev")
    *adapters, chat = models = one_by_one(*(Settings(tiny_folder(name), base) for name in families), Settings(base))
    own_embeddings = adapters[2].decoders.borrow(lambda decoders: decoders[None].embed_tokens.weight.size)
    expected = sum(matrices(tiny_model("chat")).values()) + sum(map(lora_size, adapters)) + own_embeddings

    for arranged in (False, True, False):
        assert sum(matrices(*models, arranged=arranged).values()) == expected
    assert len(matrices(chat, arranged=True)) < len(matrices(chat))
    for name, model in zip((*families, "chat"), models, strict=True):
        assert weights_digest(model) == weights_digest(tiny_model(name))


def test_a_model_whose_adapter_is_already_merged_gives_its_sibling_the_published_base(tiny_folder, tiny_model):
    first = load(tiny_folder("open-jev"), base=tiny_folder("chat"))
    matrices(first, arranged=True)

    chat = load_model(Settings(tiny_folder("chat")), lambda _: np.float32, beside=[first])

    assert weights_digest(chat) == weights_digest(tiny_model("chat"))


def test_a_trained_adapter_shares_its_base_by_any_path_and_in_the_dtype_that_it_has(tmp_path):
    trainable = Trainable(load(write_llama(tmp_path / "base")))
    save_model(trainable.model(trainable.initial), tmp_path / "adapter", adapter_only=True)
    (tmp_path / "link").symlink_to(tmp_path / "base")
    base = load_model(Settings(tmp_path / "link"), lambda _: jax.numpy.bfloat16)

    adapter = load_model(Settings(tmp_path / "adapter"), lambda _: np.float32, beside=[base])

    assert sum(matrices(base, adapter).values()) == sum(matrices(base).values()) + lora_size(adapter)


def test_another_base_or_commit_of_the_same_shape_shares_nothing(hub, tmp_path):
    commits = [hub.publish("owner/name", write_llama(tmp_path / str(seed), seed=seed)) for seed in (0, 1)]
    sources = (tmp_path / "0", tmp_path / "1", f"owner/name@{commits[0]}", "owner/name")

    *apart, again = one_by_one(*map(Settings, sources), Settings("owner/name", revision=commits[1]))

    assert len(matrices(*apart)) == 4 * len(matrices(again))
    assert matrices(again) == matrices(apart[-1])


@pytest.mark.thorough
def test_under_a_gpu_s_tuning_siblings_take_turns_and_answer_as_they_do_alone(tiny_folder, tmp_path):
    base, body = write_chat(tmp_path), {"state": "My order is late.", "questions": {"q": CHOICE}}
    each = [Settings(tiny_folder(name), base, "float32", cache_mb=16) for name in ("open-jev", "kev")]
    runners = [
        Runner(one.loaded, one.settings, replace(one.hardware, tuning=replace(SMALL_GPU, buckets=(128,))))
        for one in Runner.open_several(each)
    ]
    expected = [Runner.open(settings).decide(body) for settings in each]

    for turn in (0, 1, 0):
        runners[turn].engine.forget()
        assert answer_difference(runners[turn].decide(body), expected[turn]) < 1e-5
    first, second = (matrices(runner.loaded, arranged=True) for runner in runners)
    assert sum(size for place, size in second.items() if place not in first) == lora_size(runners[1].loaded)
