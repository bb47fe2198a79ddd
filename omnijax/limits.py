"""How large a request may be."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Limits:
    """Set above real use. A model's own limits (26 letters, its context) apply too."""

    body_bytes: int = 64 * 2**20
    """Bytes in a request body, before and after inflating it."""
    json_depth: int = 64
    """Levels of nesting in a request."""
    json_values: int = 1_000_000
    """Values in a request, counted by its commas and opening brackets outside strings."""
    questions: int = 4096
    """Questions in a request."""
    options: int = 255
    """Options or levels in a question."""
    images: int = 16
    """Images in a request."""
    pixels: int = 50_000_000
    """Pixels in an image, as sent."""
    total_pixels: int = 200_000_000
    """Pixels in all images of a request."""
    row_tokens: int = 32_768
    """Tokens in one row: the state, one question and the prompt around them."""
    asked_tokens: int = 16_000_000
    """Tokens in all rows of a request, before sharing."""
    computed_tokens: int = 262_144
    """Tokens in a request that remain after sharing."""

    def describe(self, name: str) -> str:
        """One limit as an error names it, with the flag that raises it."""
        return f"the limit of {getattr(self, name):,} (--max-{name.replace('_', '-')})"
