"""Images in the IDX format of MNIST and Fashion-MNIST, and their augmentation."""

import gzip
import math
import random
import struct
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional
from torch.utils.data import Dataset

from snaplaunch.runs.failures import DataError

Sample = tuple[torch.Tensor, int]


class Images(Dataset[Sample]):
    deterministic = True

    def __init__(self, folder: Path, part: str) -> None:
        self.images = read_idx(folder / f"{part}-images-idx3-ubyte")
        self.labels = read_idx(folder / f"{part}-labels-idx1-ubyte").tolist()
        if len(self.images) != len(self.labels):
            raise DataError(
                f"{folder} has {len(self.images)} {part} images but {len(self.labels)} labels."
            )

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> Sample:
        return self.images[index, None] / 255, self.labels[index]


def idx_folder(path: str) -> tuple[Images, Images]:
    return Images(Path(path), "train"), Images(Path(path), "t10k")


def read_idx(path: Path) -> torch.Tensor:
    """An array of bytes from `path`, or from `path.gz`."""
    path = path if path.exists() else path.with_name(f"{path.name}.gz")
    try:
        data = path.read_bytes()
        data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
        zeros, kind, dimensions = struct.unpack_from(">HBB", data)
        shape = struct.unpack_from(f">{dimensions}I", data, 4)
    except (OSError, EOFError, zlib.error, struct.error) as error:
        raise DataError(f"Cannot read {path}: {error}") from None
    values = np.frombuffer(data, np.uint8, offset=4 + 4 * dimensions)
    if (zeros, kind) != (0, 8) or len(values) != math.prod(shape):
        raise DataError(f"{path} is not a whole IDX file of bytes.")
    return torch.from_numpy(values.reshape(shape).copy())


@dataclass(frozen=True)
class FlipAndShift:
    pixels: int

    def __call__(self, sample: Sample) -> Sample:
        image, label = sample
        right, down = (random.randint(-self.pixels, self.pixels) for _ in range(2))
        image = functional.pad(image, (right, -right, down, -down))
        return image.flip(-1) if random.random() < 0.5 else image, label
