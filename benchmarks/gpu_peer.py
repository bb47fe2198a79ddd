"""Time what omnijax is set against on a GPU: one row through transformers with FLA, and the products alone.

    python benchmarks/gpu_peer.py FOLDER -o peer.json

Run it in an environment of its own, with torch, transformers and flash-linear-attention. It reads only the Qwen3.5
`config.json` in FOLDER, and draws the weights at random, in bfloat16. No time includes HTTP, tokenising or logits.
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from pathlib import Path

import torch
import transformers
from fla.modules.causal_conv1d import causal_conv1d
from fla.ops.gated_delta_rule import chunk_gated_delta_rule
from transformers.models.qwen3_5 import modeling_qwen3_5

VERSION = 1
LENGTHS = (64, 128, 256, 512, 1024, 2048, 4096, 16384)
WAYS = ("limit", "delta-rule", "installed", "tuned")
UNTIMED = 2
LAST_PROJECTIONS = ("o_proj", "out_proj", "down_proj")

Work = Callable[[], object]


def joined_matrices(decoder: torch.nn.Module) -> list[torch.Tensor]:
    """Each mixer and each MLP has one matrix for all that reads its input, and one for its output."""
    matrices = []
    for part in (part for layer in decoder.layers for part in layer.children()):
        weights = {name: child.weight for name, child in part.named_children() if isinstance(child, torch.nn.Linear)}
        if last := [weights.pop(name) for name in LAST_PROJECTIONS if name in weights]:
            matrices += [torch.cat(list(weights.values())), *last]
    return matrices


def products(matrices: list[torch.Tensor], tokens: int) -> Work:
    lines = {matrix.shape[1]: matrix.new_empty(tokens, matrix.shape[1]).normal_() for matrix in matrices}

    def multiply() -> None:
        for matrix in matrices:
            torch.mm(lines[matrix.shape[1]], matrix.T)

    return multiply


def forward(decoder: torch.nn.Module, tokens: int) -> Work:
    ids = torch.randint(decoder.config.vocab_size, (1, tokens), device="cuda")
    # Building the masks reads from the GPU, which a CUDA graph cannot hold. With none, attention is causal.
    return partial(decoder, ids, attention_mask=dict.fromkeys(decoder.config.layer_types), use_cache=False)


def delta_rule(config: transformers.PretrainedConfig, tokens: int) -> Work:
    """Run FLA's kernels alone, once for each of the model's delta layers."""
    draw = partial(torch.randn, 1, tokens, device="cuda", dtype=torch.bfloat16)
    keys = (draw(config.linear_num_key_heads, config.linear_key_head_dim) for _ in range(2))
    query, key = (torch.nn.functional.normalize(part, dim=-1) for part in keys)
    value = draw(config.linear_num_value_heads, config.linear_value_head_dim)
    beta, decay = value[..., 0].sigmoid(), -value[..., 1].float().abs() / 16
    layers = config.layer_types.count("linear_attention")
    return lambda: [chunk_gated_delta_rule(query, key, value, g=decay, beta=beta) for _ in range(layers)]


def tune(decoder: torch.nn.Module) -> None:
    """Compile all that lies between the kernels of transformers and FLA, and use FLA's convolution."""
    for kind in {type(module) for module in decoder.modules()}:
        if kind.__module__ == modeling_qwen3_5.__name__ and ("Norm" in kind.__name__ or "MLP" in kind.__name__):
            kind.forward = torch.compile(kind.forward, dynamic=True)
    modeling_qwen3_5.apply_rotary_pos_emb = torch.compile(modeling_qwen3_5.apply_rotary_pos_emb, dynamic=True)
    modeling_qwen3_5.causal_conv1d_fn = _channels_first_convolution


def _channels_first_convolution(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, activation: str, **_: object
) -> torch.Tensor:
    output, _ = causal_conv1d(x.mT, weight, bias, activation=activation)
    return output.mT


def recorded(work: Work) -> Work:
    """Record `work` in a CUDA graph, once its kernels are compiled and tuned."""
    work()
    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return graph.replay


def median_milliseconds(work: Work, rounds: int) -> float:
    ends = []
    for _ in range(UNTIMED + rounds):
        work()
        torch.cuda.synchronize()
        ends.append(1000 * time.perf_counter())
    return statistics.median(ends[turn] - ends[turn - 1] for turn in range(UNTIMED, len(ends)))


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("-o", "--output", type=Path, required=True)
    parser.add_argument("--lengths", nargs="+", type=int, default=LENGTHS)
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=WAYS)
    parser.add_argument("--rounds", type=int, default=9)
    flags = parser.parse_args()
    config = transformers.AutoConfig.from_pretrained(flags.folder).get_text_config()
    with torch.device("cuda"):
        decoder = transformers.AutoModel.from_config(config, dtype=torch.bfloat16).eval()
    packages = {name: version(name) for name in ("torch", "transformers", "fla-core")}
    result = {"version": VERSION, "device": torch.cuda.get_device_name(), "packages": packages, "milliseconds": {}}
    print(result["device"], packages, flush=True)
    # Tuning changes the model for good, so the ways keep their order.
    for way in (way for way in WAYS if way in flags.ways):
        make = partial(products, joined_matrices(decoder)) if way == "limit" else partial(forward, decoder)
        if way == "delta-rule":
            make = partial(delta_rule, config)
        if way == "tuned":
            tune(decoder)
        times = result["milliseconds"][way] = {}
        for tokens in flags.lengths:
            work = make(tokens)
            times[tokens] = median_milliseconds(work if way == "installed" else recorded(work), flags.rounds)
            print(f"{way}, {tokens} tokens: {times[tokens]:.2f} ms", flush=True)
        flags.output.write_text(json.dumps(result, indent=1) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
