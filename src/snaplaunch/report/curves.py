"""A run's metrics as curves, thinned without hiding spikes."""

import math
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from snaplaunch.runs.metrics.rows import Row

_PLOTTED = (float, int, type(None))  # None was logged for a value that was not finite


@dataclass(frozen=True)
class Curve:
    steps: "array[int]" = field(default_factory=lambda: array("q"))
    values: "array[float]" = field(default_factory=lambda: array("d"))  # NaN where not finite

    def best(self, mode: str) -> float | None:
        return (min if mode == "min" else max)(filter(math.isfinite, self.values), default=None)

    @property
    def last(self) -> float | None:
        return next(filter(math.isfinite, self.values[-1:]), None)

    def thinned(self, buckets: int) -> "Curve":
        """Keep the ends, and each bucket's lowest, highest and first missing value."""
        total, values = len(self.values), self.values
        if total <= 2 * buckets:
            return self
        kept = {0, total - 1}
        for bucket in range(buckets):
            start, end = bucket * total // buckets, (bucket + 1) * total // buckets
            kept.update(start + at for at in _notable(values[start:end].tolist()))
        order = sorted(kept)
        return Curve(
            array("q", (self.steps[at] for at in order)), array("d", (values[at] for at in order))
        )


def _notable(values: list[float]) -> Iterator[int]:
    """Yield the positions of the lowest, the highest and the first missing value."""
    finite = list(filter(math.isfinite, values))
    if finite:
        yield values.index(min(finite))
        yield values.index(max(finite))
    if len(finite) < len(values):
        yield next(at for at, value in enumerate(values) if math.isnan(value))


def read_curves(rows: Iterable[Row], buckets: int | None) -> dict[str, Curve]:
    """Return a curve for each metric. Thinning to `buckets` keeps its best and last values."""
    curves: dict[str, Curve] = defaultdict(Curve)
    for row in rows:
        step = row["step"]
        for name, value in row.items():
            if name != "step" and isinstance(value, _PLOTTED):
                curve = curves[name]
                curve.steps.append(step)
                curve.values.append(
                    value if value is not None and math.isfinite(value) else math.nan
                )
    return {name: curve.thinned(buckets) if buckets else curve for name, curve in curves.items()}
