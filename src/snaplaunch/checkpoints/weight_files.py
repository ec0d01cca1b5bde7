"""Find and check files of weights, without torch."""

import json
from pathlib import Path

from snaplaunch.common.errors import Refusal

# As transformers and diffusers name them. Each may be split into parts, with an index.
_PUBLISHED = (
    "model.safetensors",
    "diffusion_pytorch_model.safetensors",
    "pytorch_model.bin",
    "diffusion_pytorch_model.bin",
)
INDEX = ".index.json"


def published_in(folder: Path) -> list[Path]:
    """List the weight files in a Hugging Face model folder, and their index if there is one."""
    for name in _PUBLISHED:
        if (folder / name).is_file():
            return [folder / name]
        if (index := folder / f"{name}{INDEX}").is_file():
            return [index, *_parts(index)]
    return []


def _parts(index: Path) -> list[Path]:
    try:
        names = set(json.loads(index.read_bytes())["weight_map"].values())
        parts = [index.with_name(name) for name in sorted(names)]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise Refusal(f"{index} is no index of weights: {error!r}.") from error
    if missing := [part.name for part in parts if not part.is_file()]:
        raise Refusal(f"{index} names {missing[0]}, which is missing.", "Download it.")
    return parts


def weights_damage(path: Path) -> str | None:
    """Describe how a safetensors file's length differs from its header's, or return None."""
    size = path.stat().st_size
    with path.open("rb") as file:
        header_size = int.from_bytes(file.read(8), "little")
        try:
            header = json.loads(file.read(min(header_size, size)))
            header.pop("__metadata__", None)
            ends = [int(entry["data_offsets"][1]) for entry in header.values()]
        except (ValueError, LookupError, TypeError, AttributeError):
            return "its header is missing or torn"
    expected = 8 + header_size + max(ends, default=0)
    return None if size == expected else f"it has {size} bytes, not {expected}"
