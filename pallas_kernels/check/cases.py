"""The start-up check tries these cases."""

from typing import Literal, NamedTuple

from pallas_kernels.tiles import TunableTiles


class Case(NamedTuple):
    operation: Literal[
        "attention",
        "delta rule",
        "delta slopes",
        "convolution",
        "rotary",
        "experts",
        "product",
        "8-bit product",
        "norm",
    ]
    sizes: tuple[int, ...]
    """These are a head (and its rotated part), a key and a value, the outer and inner width, or a norm's width."""
    dtype: str
    exact: bool = False
    tiles: TunableTiles | None = None
    """Without them, the entry point chooses."""

    @property
    def name(self) -> str:
        sizes = " and ".join(map(str, dict.fromkeys(self.sizes)))
        tiles = f", {self.tiles}" if self.tiles else ""
        return f"{self.operation}{f', size {sizes}' * bool(sizes)}, {self.dtype}{', exact' * self.exact}{tiles}"


SUPPORTED_MODELS = (
    Case("attention", (256,), "bfloat16"),
    Case("attention", (256,), "bfloat16", exact=True),
    Case("attention", (128,), "bfloat16"),
    Case("attention", (64,), "bfloat16"),
    Case("attention", (72,), "float16"),
    Case("attention", (64,), "float16"),
    Case("attention", (256,), "float32"),
    Case("attention", (72,), "float32"),
    Case("attention", (64,), "float32"),
    Case("delta rule", (128, 128), "float16"),
    Case("delta rule", (128, 128), "float16", exact=True),
    Case("delta rule", (128, 128), "bfloat16"),
    Case("delta rule", (128, 128), "float32"),
    Case("delta slopes", (128, 128), "bfloat16"),
    Case("convolution", (128, 128), "float16"),
    Case("convolution", (128, 128), "bfloat16"),
    Case("convolution", (128, 128), "float32"),
    Case("rotary", (256, 64), "bfloat16"),
    Case("rotary", (72, 72), "float16"),
    Case("product", (), "bfloat16"),
    Case("product", (), "bfloat16", exact=True),
    Case("product", (), "float32", exact=True),
    Case("8-bit product", (), "bfloat16"),
    Case("norm", (2560,), "bfloat16"),
    Case("experts", (2048, 512), "bfloat16"),
    Case("experts", (2048, 512), "float32"),
)
