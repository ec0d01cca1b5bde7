"""Text files as people save them."""

import codecs
from pathlib import Path

from snaplaunch.common import wording
from snaplaunch.common.errors import Refusal

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # begins with UTF-16's mark, so it goes first
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def read_text(path: Path, max_bytes: int | None = None) -> str:
    """Read UTF-8, UTF-16 or UTF-32, with or without a mark, and with any line ends."""
    try:
        with path.open("rb") as file:
            data = file.read(-1 if max_bytes is None else max_bytes + 1)
    except OSError as error:
        raise Refusal(f"Cannot read {path}: {error.strerror}.") from error
    if max_bytes is not None and len(data) > max_bytes:
        raise Refusal(f"{path} is larger than {wording.size(max_bytes)}, the limit for a config.")
    encoding = _encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(encoding, "replace").count("\n") + 1
        raise Refusal(
            f"{path}, line {line}: byte {error.object[error.start]:#x} is not {encoding.upper()}.",
            "Save the file as UTF-8.",
        ) from error
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n").removesuffix("\x1a")


def _encoding(data: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if data.startswith(mark):
            return encoding
    even, odd = data[0:200:2], data[1:200:2]
    if odd.count(0) > len(odd) / 2:
        return "utf-16-le"
    return "utf-16-be" if even.count(0) > len(even) / 2 else "utf-8"
