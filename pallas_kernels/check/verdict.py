"""Find out whether the kernels compile, and give the right values, on this machine's GPU."""

import json
import logging
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec
from platformdirs import user_cache_path

from pallas_kernels.check.cases import SUPPORTED_MODELS, Case
from pallas_kernels.check.child import brief, run_child
from pallas_kernels.check.gpus import Gpu, compiler_versions, visible_gpus
from pallas_kernels.choice import Kernels
from pallas_kernels.fingerprint import fingerprint
from pallas_kernels.tiles import generation_of, has_mosaic
from pallas_kernels.tuned import stored_choices, tiles_path

logger = logging.getLogger(__name__)

CHILD = (sys.executable, "-P", "-m", "pallas_kernels.check.trial")
TIMEOUT_SECONDS = 600
CUDA_13 = 13_000
OLDEST_GPU = (8, 0)
RECORD_VERSION = 1


class Finding(NamedTuple):
    case: str
    error: float | None = None
    """The kernel differed from the XLA version by this much at most."""
    problem: str | None = None


class Verdict(NamedTuple):
    kernels: Kernels
    reason: str | None = None
    findings: tuple[Finding, ...] = ()


def usable_kernels(requested: Kernels, cases: Sequence[Case] | None = None) -> tuple[Kernels, str | None]:
    """Say what to run, and why if it is not what was asked for. Call it before jax claims the GPU's memory.

    Without `cases`, it tries what all the supported models use.
    """
    if requested == "interpret":
        return requested, None
    kernels, reason, _ = examine(requested, cases or SUPPORTED_MODELS, trust_record=True)
    return kernels, reason


def examine(requested: Kernels, cases: Sequence[Case] = SUPPORTED_MODELS, *, trust_record: bool) -> Verdict:
    """With `trust_record`, an earlier pass on the same devices and versions stands."""
    if requested == "xla":
        return Verdict("xla")
    if requested == "interpret":
        return _judge(requested, _run_child("interpret", cases))
    gpus = visible_gpus()
    if not gpus and requested == "auto":
        return Verdict("xla")
    if why := unusable_because(gpus):
        return _refuse(why)
    versions = compiler_versions()
    tried: Kernels = "triton" if requested == "triton" else "pallas"
    record = _record_path(gpus, versions, cases, tried)
    if trust_record and os.path.exists(record):  # noqa: PTH110 (Path.exists raises on a closed folder)
        return Verdict(requested)
    logger.info("checking the kernels on the %s, once for this model and these versions", gpus[0].name)
    verdict = _judge(requested, _run_child(tried, cases))
    with suppress(OSError):  # With a read-only home, every start checks.
        record.unlink(missing_ok=True)
        if not verdict.reason:
            record.parent.mkdir(parents=True, exist_ok=True)
            record.write_text(json.dumps({"version": RECORD_VERSION, "gpus": gpus, "packages": versions}))
    if verdict.reason and tried == "pallas" and has_mosaic(generation_of(gpus[0].name)):
        older = examine("triton", cases, trust_record=trust_record)
        why = f"running on the Triton kernels alone: with Mosaic's, {_failure(verdict.findings)}"
        return older if older.reason else Verdict("triton", why, verdict.findings)
    return verdict


def unusable_because(gpus: Sequence[Gpu]) -> str | None:
    if not gpus:
        return "no NVIDIA GPU is visible"
    if old := next((gpu for gpu in gpus if gpu.compute_capability < OLDEST_GPU), None):
        return "the {} has compute capability {}.{}, below 8.0".format(old.name, *old.compute_capability)
    if not any(name.startswith("jax-cuda") for name in compiler_versions()):
        extra = "cuda" if gpus[0].driver >= CUDA_13 else "cuda12"
        return f"jax cannot use the {gpus[0].name} without its CUDA plugin; install omnijax[{extra}]"
    return None


def _refuse(why: str, findings: tuple[Finding, ...] = ()) -> Verdict:
    return Verdict("xla", f"running on XLA, without the Pallas kernels: {why}", findings)


def _judge(requested: Kernels, findings: tuple[Finding, ...]) -> Verdict:
    why = _failure(findings)
    return _refuse(why, findings) if why else Verdict(requested, None, findings)


def _failure(findings: tuple[Finding, ...]) -> str | None:
    if not (failed := next((finding for finding in findings if finding.problem), None)):
        return None
    why = f"they failed their check ({failed.case}): {failed.problem}"
    if stored_choices(tiles_path()):
        why += f"; if the tuned tiles are the cause, tune them again or delete {tiles_path()}"
    return why


def _run_child(kernels: Kernels, cases: Sequence[Case]) -> tuple[Finding, ...]:
    lines, ending = run_child([*CHILD, kernels, msgspec.json.encode(cases).decode()], TIMEOUT_SECONDS)
    latest = {}
    for line in lines:
        with suppress(ValueError, TypeError):  # A library may print too.
            finding = Finding(**json.loads(line))
            latest[finding.case] = finding._replace(problem=finding.problem and brief(finding.problem))
    unfinished = next((case for case, *result in latest.values() if result == [None, None]), None)
    if ending or unfinished or not latest:
        case = unfinished or ("ending" if latest else "starting")
        latest[case] = Finding(case, problem=ending or "its process ended early")
    return tuple(latest.values())


def _record_path(gpus: list[Gpu], versions: dict[str, str], cases: Sequence[Case], tried: Kernels = "pallas") -> Path:
    """The record is named by all that a pass depends on, the kernels' own source included."""
    name = fingerprint((RECORD_VERSION, gpus, versions, list(cases), tried, os.environ.get("XLA_FLAGS")))
    return user_cache_path("omnijax") / "kernel-checks" / f"{name[:32]}.json"
