"""A record that outlives a process is named by a digest of the code that it came from."""

import hashlib
from pathlib import Path

from pallas_kernels.tuned import stored_choices, tiles_path


def fingerprint(facts: object, *packages: Path) -> str:
    """Digest the kernels' source, their tuned tiles, the source in `packages`, and the `repr` of `facts`."""
    digest = hashlib.sha256(repr((facts, stored_choices(tiles_path()))).encode())
    for folder in (Path(__file__).parent, *packages):
        for source in sorted(folder.rglob("*.py")):
            digest.update(source.read_bytes())
    return digest.hexdigest()
