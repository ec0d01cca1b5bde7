"""Text as characters, for predicting the next one."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import Dataset

from snaplaunch.common.errors import Refusal
from snaplaunch.config.files import read_text
from snaplaunch.runs.failures import DataError


class Windows(Dataset[tuple[torch.Tensor, torch.Tensor]]):
    deterministic = True

    def __init__(
        self, tokens: torch.Tensor, starts: Sequence[int], context: int, alphabet: str
    ) -> None:
        self.tokens, self.starts, self.context, self.alphabet = tokens, starts, context, alphabet

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        start = self.starts[index]
        window = self.tokens[start : start + self.context + 1]
        return window[:-1], window[1:]


def characters(context: int, held_out: float, path: str | None = None) -> tuple[Windows, Windows]:
    """A text file, or Python's own documentation, with its end held out for validation."""
    if path is None:
        from pydoc_data.topics import topics

        text = "\n".join(topics[name] for name in sorted(topics))
    else:
        try:
            text = read_text(Path(path))
        except Refusal as error:
            raise DataError(str(error)) from None
    points, codes = np.unique(
        np.frombuffer(text.encode("utf-32-le"), np.uint32), return_inverse=True
    )
    alphabet, tokens = "".join(map(chr, points)), torch.from_numpy(codes).long()
    split = int(len(tokens) * (1 - held_out))
    if min(split, len(tokens) - split) <= context:
        raise DataError(
            f"{path or 'The text'} has {len(tokens)} characters, too few for a window of {context} "
            "in both the training part and the held-out part."
        )
    # Validation windows lie end to end. The last is moved back to end with the text.
    last = len(tokens) - context - 1
    return (
        Windows(tokens, range(split - context), context, alphabet),
        Windows(tokens, [*range(split, last, context), last], context, alphabet),
    )
