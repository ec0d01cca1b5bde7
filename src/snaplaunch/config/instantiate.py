"""Build `_target_` nodes whose values are already resolved."""

import warnings
from typing import Any

from hydra.errors import InstantiationException
from hydra.utils import instantiate

from snaplaunch.config.tree import Tree, map_text


def build(node: Tree, *, plain: bool = False, partial: bool = False) -> Any:
    """Call the node's target. With `plain`, pass lists and dicts, not OmegaConf's containers."""
    options = {"_convert_": "all" if plain else "none"}
    try:
        with warnings.catch_warnings():
            # Hydra 1.4 asks for a list of allowed targets. A run's config is the user's own code.
            warnings.filterwarnings("ignore", "(?s).*_execution_whitelist_")
            return instantiate(
                {**options, **map_text(node, _protect), **({"_partial_": True} if partial else {})}
            )
    except InstantiationException as error:
        raise error.__cause__ or error from None  # the user's own error, with its own type


def _protect(text: str) -> Any:
    """Wrap text with `${` in a target, since Hydra would resolve it again despite any escape."""
    if "${" not in text:
        return text
    return {"_target_": f"{__name__}.{join_dollars.__name__}", "_args_": text.split("$")}


def join_dollars(*parts: str) -> str:
    return "$".join(parts)
