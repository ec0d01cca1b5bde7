"""Hide the values that came from the environment, wherever a config is shown to others."""

import re
from dataclasses import dataclass
from typing import Any

from snaplaunch.config.tree import Tree, flatten, map_text, under
from snaplaunch.runs.wording import MASK

_SHORTEST_SECRET = 6  # hiding every "1" or "true" would make text unreadable and protect nothing


@dataclass(frozen=True)
class Mask:
    keys: list[str]
    secrets: list[str]

    @classmethod
    def of(cls, config: Tree, keys: list[str]) -> "Mask":
        secrets: list[str] = []
        map_text(
            [value for key, value in flatten(config).items() if under(key, keys)], secrets.append
        )
        long_enough = {each for each in secrets if len(each) >= _SHORTEST_SECRET}
        return cls(keys, sorted(long_enough, key=len, reverse=True))

    def __or__(self, other: "Mask") -> "Mask":
        secrets = sorted({*self.secrets, *other.secrets}, key=len, reverse=True)
        return Mask(sorted({*self.keys, *other.keys}), secrets)

    def text(self, text: str) -> str:
        return re.sub("|".join(map(re.escape, self.secrets)), MASK, text) if self.secrets else text

    def value(self, key: str, value: Any) -> Any:
        if under(key, self.keys):
            return MASK
        if isinstance(value, dict):
            return {name: self.value(f"{key}.{name}", item) for name, item in value.items()}
        return map_text(value, self.text)

    def tree(self, config: Tree) -> Tree:
        return {key: self.value(key, value) for key, value in config.items()}
