"""Tiny checkpoints with random weights, laid out as the published ones are.

Each `write_*(folder)` returns the path to give as `--model`; an adapter's base is written beside it and named by
its files. All but Llama have one decoder shape, so that they share compiled programs.
"""

from tests.tiny.backbone import write_chat, write_llama
from tests.tiny.families import write_cua_s1, write_d3, write_omnijev, write_open_jev, write_startlux

WRITERS = {
    "chat": write_chat,
    "open-jev": write_open_jev,
    "omnijev": write_omnijev,
    "cua-s1": write_cua_s1,
    "d3": write_d3,
    "startlux": write_startlux,
}

__all__ = [
    "WRITERS",
    "write_chat",
    "write_cua_s1",
    "write_d3",
    "write_llama",
    "write_omnijev",
    "write_open_jev",
    "write_startlux",
]
