"""Let a test shorten the product's waits, in every process of a run. This is no user option."""

import os

SCALE_VARIABLE = "_SNAPLAUNCH_TIME_SCALE"


def scaled(seconds: float) -> float:
    return seconds * float(os.environ.get(SCALE_VARIABLE, "1"))
