"""The file of tuned tiles, the search that fills it, and `omnijax bench kernels --tune`."""

import json
import sys
from functools import partial
from pathlib import Path

import jax
import pytest

from pallas_kernels import benchmark, gated_delta_rule, masked_attention, tuned
from pallas_kernels.check import gpus, trial
from pallas_kernels.check import verdict as check
from pallas_kernels.check.cases import Case
from pallas_kernels.check.gpus import Gpu
from pallas_kernels.check.samples import Tree, attention_operands, delta_operands
from pallas_kernels.tiles import (
    AttentionTiles,
    DeltaTiles,
    MosaicAttentionTiles,
    MosaicScanTiles,
    MosaicSolveTiles,
    ScanTiles,
    SolveTiles,
    attention_tiles,
    on_mosaic,
    target_device,
)
from pallas_kernels.tuned import Choice, store_choices, timed_tiles
from pallas_kernels.tuning import search, timing
from pallas_kernels.tuning.candidates import TUNED_CASES, attention_candidates
from pallas_kernels.tuning.timing import HEADS, Timed
from serving.cli.main import main
from tests.pallas_kernels.test_gpu_hazards import steps

VERSION_1 = Path(__file__).parents[1] / "formats" / "tiles-1.json"
SMALL, LARGE = AttentionTiles(16, 16, 4, 2), AttentionTiles(32, 64, 4, 2)
MOSAIC = MosaicAttentionTiles(2, 64, 2, take_turns=True)
DELTA, ATTENTION = TUNED_CASES[:2]


@pytest.fixture(autouse=True)
def file(tmp_path, monkeypatch):
    """The built-in tiles are Triton's here, whichever jax is installed."""
    monkeypatch.setattr("pallas_kernels.tiles.MOSAIC_JAX", (99,))
    monkeypatch.setenv("OMNIJAX_TILES", str(tmp_path / "tiles.json"))
    return tmp_path / "tiles.json"


@pytest.fixture
def h200(monkeypatch):
    monkeypatch.setattr(gpus, "visible_gpus", lambda: [Gpu("NVIDIA H200", (9, 0), 13000)])
    monkeypatch.setattr(check, "compiler_versions", lambda: {"jax-cuda13-plugin": "1"})


def attention_choice(lines, tiles, size=24):
    return Choice("attention", (size,), "bfloat16", lines, tiles)


def grids(operation, *operands):
    """List the grid of each kernel that the operation launches."""
    program = jax.make_jaxpr(operation)(*operands)
    return [step.params["grid_mapping"].grid for step in steps(program.jaxpr, "pallas_call")]


def take(monkeypatch, share):
    """Let each candidate take `share(tiles, tokens)` of the built-in tiles' time, or fail if that is None."""

    def timed(case, counts, kernels):
        shares = {tokens: share(case.tiles, tokens) for tokens in counts}
        return Timed(problem="it hung") if None in shares.values() else Timed({t: (s, 1) for t, s in shares.items()})

    monkeypatch.setattr(search, "_time_in_child", timed)


def test_a_file_of_version_1_opens_whole():
    assert tuned.read_choices(VERSION_1) == {
        "NVIDIA H200": [
            Choice("attention", (256,), "bfloat16", 2048, AttentionTiles(64, 64, 4, 2)),
            Choice("attention", (256,), "bfloat16", 65536, MOSAIC),
            Choice("delta rule", (128, 128), "float16", 0, DeltaTiles(MosaicSolveTiles(256), ScanTiles(64, 4, 2))),
            Choice("delta rule", (64, 64), "float16", 0, DeltaTiles(SolveTiles(4), MosaicScanTiles(128, 2))),
        ]
    }


def test_a_kernel_gets_the_tiles_of_its_own_device_and_size_that_were_timed_nearest_by_ratio():
    store_choices(target_device(), [attention_choice(100, SMALL), attention_choice(10_000, LARGE)])
    store_choices("NVIDIA H200", [attention_choice(900, MOSAIC), attention_choice(900, MOSAIC, size=64)])

    assert [timed_tiles("attention", (24,), "bfloat16", lines) for lines in (1, 900, 1100)] == [SMALL, SMALL, LARGE]
    assert timed_tiles("attention", (64,), "bfloat16", 900) is None
    assert timed_tiles("attention", (24,), "float16", 900) is None


def test_tuning_again_replaces_only_what_was_timed_again(file):
    other = attention_choice(100, SMALL, size=64)
    store_choices("one", [attention_choice(100, SMALL), attention_choice(200, SMALL), other])
    store_choices("two", [other])

    store_choices("one", [attention_choice(300, LARGE)])

    assert tuned.read_choices(file) == {"one": [other, attention_choice(300, LARGE)], "two": [other]}


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"", "truncated"), (b"\xff\xfe{", "utf-8"), (b'{"format": "omnijax-tiles", "version": 2}', "$.version")],
)
def test_an_unreadable_file_is_named_ignored_and_never_overwritten(file, h200, caplog, content, cause):
    file.write_bytes(content)

    assert timed_tiles("attention", (24,), "bfloat16") is None
    with pytest.raises(SystemExit, match="name another file in OMNIJAX_TILES"):
        main(["bench", "kernels", "--tune"])

    assert str(file) in caplog.text
    assert cause in caplog.text
    assert file.read_bytes() == content


def test_a_file_that_is_named_and_missing_is_reported(file, caplog):
    assert timed_tiles("attention", (24,), "bfloat16") is None
    assert f"{file}, which does not exist" in caplog.text


def test_tuned_tiles_reach_attention_except_in_exact_mode():
    store_choices(target_device(), [attention_choice(100, SMALL)])
    operands = attention_operands(Tree(128), (1, 1), 24, "bfloat16")

    [usual] = grids(lambda *x: masked_attention(*x, kernels="interpret"), *operands)
    [exact] = grids(lambda *x: masked_attention(*x, kernels="interpret", exact=True), *operands)

    assert (max(usual), max(exact)) == (128 // SMALL.queries, 2)


def test_tuned_tiles_reach_the_delta_rule():
    tiles = DeltaTiles(SolveTiles(4), ScanTiles(16, 4, 2))
    store_choices(target_device(), [Choice("delta rule", (112, 112), "float16", 0, tiles)])
    operands = delta_operands(Tree(128), (1, 1), 112, "float16", 64)

    _, scan = grids(lambda *x: gated_delta_rule(*x, kernels="interpret"), *operands)

    assert scan[0] == 112 // 16


@pytest.mark.parametrize(
    ("device", "case", "options", "expected"),
    [
        ("NVIDIA H200", ATTENTION, {}, True),
        ("NVIDIA H100 80GB HBM3", DELTA, {}, True),
        ("NVIDIA H200", ATTENTION, {"mosaic": False}, False),
        ("NVIDIA H200", DELTA, {"interpret": True}, False),
        ("NVIDIA H200", DELTA._replace(dtype="bfloat16"), {}, False),
        ("NVIDIA H200", ATTENTION._replace(dtype="float32"), {}, False),
        ("NVIDIA H200", ATTENTION._replace(sizes=(72,)), {}, False),
        ("NVIDIA A100", ATTENTION, {}, False),
    ],
)
def test_mosaic_is_built_in_wherever_it_can_run(monkeypatch, device, case, options, expected):
    monkeypatch.setattr("pallas_kernels.tiles.MOSAIC_JAX", (0,))
    monkeypatch.setattr("pallas_kernels.tiles.target_device", lambda: device)

    tiles = tuned.chosen_tiles(*case[:3], tokens=512, heads=16, **{"mosaic": True, "interpret": False} | options)

    assert on_mosaic(tiles) == expected


def test_tuned_tiles_of_mosaic_are_passed_over_when_only_triton_is_wanted():
    store_choices(target_device(), [attention_choice(100, MOSAIC, size=256)])

    chosen = partial(tuned.chosen_tiles, *ATTENTION[:3], tokens=64, heads=2, interpret=False)

    assert (chosen(mosaic=True), on_mosaic(chosen(mosaic=False))) == (MOSAIC, False)


def test_the_start_up_check_tries_every_tuned_tile_and_forgets_a_pass_when_they_change():
    case, exact = Case("attention", (24,), "bfloat16"), Case("attention", (24,), "bfloat16", exact=True)
    before = check._record_path([], {}, [case])

    store_choices(target_device(), [attention_choice(100, SMALL), attention_choice(10_000, LARGE)])

    assert trial.with_tuned([case, exact]) == [case, exact, case._replace(tiles=SMALL), case._replace(tiles=LARGE)]
    assert check._record_path([], {}, [case]) != before


def test_each_length_gets_its_fastest_attention_unless_the_gain_is_within_the_noise(monkeypatch):
    quick = attention_candidates(ATTENTION, "hopper")[0]
    take(
        monkeypatch,
        lambda tiles, tokens: {(quick, 128): 0.98, (quick, 1024): 0.9, (MOSAIC, 4096): 0.6}.get((tiles, tokens), 1),
    )

    choices = search.fastest_tiles(ATTENTION, "hopper", [128, 1024, 4096], lambda *_: None)

    assert [(choice.lines // HEADS, choice.tiles) for choice in choices] == [
        (128, attention_tiles("hopper", 2, 256)),
        (1024, quick),
        (4096, MOSAIC),
    ]


def test_the_delta_rule_gets_one_choice_for_all_lengths_and_may_mix_the_back_ends(monkeypatch):
    def share(tiles, tokens):
        if isinstance(tiles.scan, MosaicScanTiles):
            return None
        solve = {128: 1.1, 4096: 0.5}[tokens] if tiles.solve == MosaicSolveTiles(256) else 1
        return solve * (0.9 if tiles.scan == ScanTiles(32, 4, 2) else 1)

    take(monkeypatch, share)

    [choice] = search.fastest_tiles(DELTA, "hopper", [128, 4096], lambda *_: None)

    assert (choice.lines, choice.tiles) == (0, DeltaTiles(MosaicSolveTiles(256), ScanTiles(32, 4, 2)))


@pytest.mark.parametrize(("generation", "case"), [("ada", ATTENTION), ("hopper", Case("attention", (72,), "float16"))])
def test_mosaic_is_a_candidate_only_where_it_can_run(generation, case):
    assert {type(tiles) for tiles in attention_candidates(case, generation)} == {AttentionTiles}


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("""print('noise'); print('{"seconds":{"64":[1,2]}}'); print('more')""", Timed({64: (1, 2)})),
        ("import sys; sys.exit('ptxas died')", Timed(problem="its process exited with 1: ptxas died")),
        ("pass", Timed(problem="its process ended early")),
    ],
)
def test_a_candidate_that_crashes_ends_only_its_own_process(monkeypatch, code, expected):
    monkeypatch.setattr(search, "CHILD", (sys.executable, "-S", "-c", code))

    assert search._time_in_child(ATTENTION, [64], "pallas") == expected


def test_the_command_reports_each_candidate_and_stores_the_winners(file, h200, monkeypatch, capsys):
    take(monkeypatch, lambda tiles, _: 0.5 if tiles == MOSAIC else None)
    monkeypatch.setattr(benchmark, "time_kernels", lambda *_: [])

    with pytest.raises(SystemExit) as ended:
        main(["bench", "kernels", "--tune", "--tokens", "8", "256"])

    stored = json.loads(file.read_text())["devices"]["NVIDIA H200"]
    assert not ended.value.code
    assert [(c["sizes"], c["lines"]) for c in stored if c["tiles"]["kind"] == "MosaicAttentionTiles"] == [
        ([size], HEADS * tokens) for size in (256, 128, 64) for tokens in (64, 256)
    ]
    assert "left out, since it hung" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "cause"), [([], "no NVIDIA GPU is visible"), (["--dtype", "float32"], "leave out --dtype")]
)
def test_the_command_says_why_it_cannot_tune(file, monkeypatch, flags, cause):
    monkeypatch.setattr(gpus, "visible_gpus", list)

    with pytest.raises(SystemExit, match=cause):
        main(["bench", "kernels", "--tune", *flags])

    assert not file.exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [
        Case("attention", (16,), "bfloat16", tiles=LARGE),
        Case("attention", (16,), "float16", tiles=LARGE),
        Case("delta rule", (16, 16), "float16", tiles=DeltaTiles(SolveTiles(4), ScanTiles(16, 4, 2))),
    ],
    ids=lambda case: f"{case.operation}-{case.dtype}",
)
def test_a_right_candidate_is_checked_and_timed(monkeypatch, case):
    monkeypatch.setattr(timing, "REPEATS", 2)
    monkeypatch.setattr(timing, "LAYERS", 2)

    timed = timing.time_candidate(case, [64], "interpret")

    assert timed.problem is None
    assert list(timed.seconds) == [64]


@pytest.mark.slow
def test_the_real_child_answers_its_parent():
    timed = search._time_in_child(Case("attention", (16,), "float16", tiles=LARGE), [64], "interpret")

    assert timed.problem is None
    assert list(timed.seconds) == [64]


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "cause"), [(0, "from the XLA version"), (64, "from the built-in tiles")])
def test_a_candidate_with_wrong_values_is_not_timed(monkeypatch, fault, cause):
    """The second fault shows only at the length that is timed."""
    real = trial.attention

    def attention(query, *rest, tiles, interpret):
        return real(query, *rest, tiles=tiles, interpret=interpret) + (tiles == LARGE and fault in (0, len(query)))

    monkeypatch.setattr(trial, "attention", attention)

    timed = timing.time_candidate(Case("attention", (16,), "bfloat16", tiles=LARGE), [64], "interpret")

    assert cause in timed.problem
    assert not timed.seconds
