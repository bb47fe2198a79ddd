"""Writes a Qwen3.5 or Llama checkpoint as a float32 GGUF file, in the environment that has torch and gguf.

Only the start of the vocabulary is kept, so that llama.cpp does not pay for logits that nobody reads.
"""

import json
import re
import sys
from pathlib import Path

import gguf
import numpy as np
from safetensors import safe_open

TOP_NAMES = {"embed_tokens.weight": "token_embd.weight", "norm.weight": "output_norm.weight"}
TOP_NAMES |= {"lm_head.weight": "output.weight"}
LAYER_NAMES = {
    "input_layernorm.weight": "attn_norm.weight",
    **{f"mlp.{name}_proj.weight": f"ffn_{name}.weight" for name in ("gate", "up", "down")},
    **{f"self_attn.{name}_proj.weight": f"attn_{name}.weight" for name in "qkv"},
    **{f"self_attn.{name}_norm.weight": f"attn_{name}_norm.weight" for name in "qk"},
    "self_attn.o_proj.weight": "attn_output.weight",
    "linear_attn.in_proj_qkv.weight": "attn_qkv.weight",
    "linear_attn.in_proj_z.weight": "attn_gate.weight",
    "linear_attn.in_proj_a.weight": "ssm_alpha.weight",
    "linear_attn.in_proj_b.weight": "ssm_beta.weight",
    "linear_attn.conv1d.weight": "ssm_conv1d.weight",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.norm.weight": "ssm_norm.weight",
    "linear_attn.out_proj.weight": "ssm_out.weight",
}


def describe(writer: gguf.GGUFWriter, config: dict, vocabulary: int) -> None:
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(vocabulary)
    writer.add_context_length(config["context"])
    writer.add_block_count(len(config["layer_types"]))
    writer.add_embedding_length(config["width"])
    writer.add_feed_forward_length(config["mlp_width"])
    writer.add_head_count(config["heads"])
    writer.add_head_count_kv(config["kv_heads"])
    writer.add_key_length(config["head_size"])
    writer.add_value_length(config["head_size"])
    writer.add_layer_norm_rms_eps(config["norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_rope_dimension_count(config["rotary_size"])
    if delta := config["delta"]:
        if delta["key_heads"] != delta["value_heads"]:
            sys.exit("llama.cpp orders grouped value heads differently, and this writer does not reorder them")
        writer.add_rope_dimension_sections([*config["mrope_section"], 0])
        writer.add_full_attention_interval(config["layer_types"].index("full_attention") + 1)
        writer.add_ssm_conv_kernel(delta["conv_width"])
        writer.add_ssm_state_size(delta["key_size"])
        writer.add_ssm_group_count(delta["key_heads"])
        writer.add_ssm_time_step_rank(delta["value_heads"])
        writer.add_ssm_inner_size(delta["value_heads"] * delta["value_size"])


def gguf_name(name: str, config: dict) -> str:
    if not (layer := re.fullmatch(r"layers\.(\d+)\.(.+)", name)):
        return TOP_NAMES[name]
    second_norm = "post_attention_norm.weight" if config["delta"] else "ffn_norm.weight"
    return f"blk.{layer[1]}.{(LAYER_NAMES | {'post_attention_layernorm.weight': second_norm})[layer[2]]}"


def gguf_values(name: str, values: np.ndarray, config: dict, vocabulary: int) -> np.ndarray:
    if name in ("embed_tokens.weight", "lm_head.weight"):
        return values[:vocabulary].copy()
    if name.endswith("A_log"):
        return -np.exp(values)
    if name.endswith("conv1d.weight"):
        return values[:, 0]
    if name.endswith("norm.weight") and "linear_attn" not in name:
        return values + config["norm_offset"]
    if name.endswith(("q_proj.weight", "k_proj.weight")) and not config["delta"]:
        # For Llama it rotates neighbouring channels, where the checkpoint pairs the two halves of a head.
        return values.reshape(-1, 2, config["head_size"] // 2, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
    return values


def main() -> None:
    folder, target, config, vocabulary = Path(sys.argv[1]), sys.argv[2], json.loads(sys.argv[3]), int(sys.argv[4])
    writer = gguf.GGUFWriter(target, "qwen35" if config["delta"] else "llama")
    describe(writer, config, vocabulary)
    for file in sorted(folder.glob("*.safetensors")):
        with safe_open(file, "pt") as reader:
            for stored in reader.keys():  # noqa: SIM118
                name = re.sub(r"^(model\.)?(language_model\.)?", "", stored)
                if not name.startswith(("visual.", "mtp.")):
                    values = gguf_values(name, reader.get_tensor(stored).float().numpy(), config, vocabulary)
                    writer.add_tensor(gguf_name(name, config), np.ascontiguousarray(values))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main()
