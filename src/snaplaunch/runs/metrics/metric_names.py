"""What a metric's name says: which end of it is good, and whether it is one to judge a run by."""

import re
from collections.abc import Iterable
from typing import Literal

Mode = Literal["min", "max"]

# Only names that mean one thing everywhere. `score`, `top5` and `distance` do not.
_LOW = r"loss|err(or)?s?|nll|ppl|perplexity|bp[bcd]|[wc]er|r?mse|mae|mape|fid|lpips|regret"
_HIGH = (
    r"[bm]?acc|accuracy|f1|fscore|auroc|(roc|pr)?auc|auprc|m?iou|jaccard|dice|(sacre)?bleu|chrf"
    r"|rouge(_?l|_?lsum)?|rew|rewards?|returns?|precision|recall|m?ap|ndcg|mrr|psnr|ssim|r2|mcc"
    r"|exact_match|(success|win)_rate|pearsonr?|spearmanr?"
)
_HELD_OUT = r"val|valid|validation|eval|dev"
_QUALIFIER = (  # may follow a name without changing what it means
    rf"{_HELD_OUT}|train|training|test|epoch|step|mean|avg|total|macro|micro|weighted|ema"
    r"|score|rate|top|at|dataloader_idx|\d"
)
_REVERSING = (
    r"neg|negative|negated|minus|inv|inverse|delta|diff|drop|gap|change|gain|std|var"
    r"|to|until|till|before|since|for|without|forget\w*|lost|degradation|decrease|improvement"
)
_OF_THE_CLOCK = r"runtime|second|time|epoch|lr|rate"


def _words(name: str) -> str:
    """Return the name in lower case, with `_` between its words."""
    spaced = re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", name)
    return "_".join(re.findall(r"[a-z0-9]+", spaced.lower()))


def _has(name: str, words: str) -> bool:
    return bool(re.search(rf"(^|_)({words})\d*(_|$)", _words(name)))


def _ends_in(name: str, words: str) -> bool:
    return bool(re.search(rf"(^|_)({words})(_?({_QUALIFIER}))*$", _words(name)))


def mode_of(name: str) -> Mode | None:
    """Return the good end of a metric, or None unless its name leaves no doubt."""
    if _has(name, _REVERSING) or re.search(r"(^|/)1? ?-", name):
        return None
    if _ends_in(name, _LOW):
        return "min"
    return "max" if _ends_in(name, _HIGH) and not _has(name, _LOW) else None


def preferred(names: Iterable[str]) -> str | None:
    """Choose the metric to show or rank by: prefer one of validation, and then a loss."""

    def rank(name: str) -> tuple[bool, ...]:
        is_known = mode_of(name) is not None
        is_result = is_known or "loss" in name.lower() or not _has(name, _OF_THE_CLOCK)
        wanted = (is_result, _has(name, _HELD_OUT), _has(name, "test"), is_known)
        return (*wanted, "loss" in name.lower(), name == "train/loss", not name.endswith("_step"))

    return max((name for name in names if name != "step"), key=rank, default=None)
