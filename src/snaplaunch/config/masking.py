"""Mask secrets in output: values from the environment, or under a name that suggests one."""

import functools
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from snaplaunch.common.records import read_if_whole
from snaplaunch.common.wording import MASK
from snaplaunch.config.tree import Tree, flatten, map_text, under
from snaplaunch.runs.failures import Failure
from snaplaunch.runs.spec import JobSpec
from snaplaunch.runs.state import Status

_VARIABLES = "env.variables"
_SHORTEST = 6  # hiding every "1" or "true" would make text unreadable and protect nothing
_SHORTEST_NAMED = 3  # for a variable that is named like a secret
_SECRET_NAME = re.compile(
    r"(^|_)(TOK|KEY|PASS|PAT|AUTH|CREDENTIALS?)(_|$)|(TOKEN|SECRET|PASSW(OR)?D|APIKEY)(_|$)",
    re.IGNORECASE,
)
# Settings use those words for much else: token_dropout, key_dim, pad_token, image_key.
_SECRET_SETTING = re.compile(
    r"(^|_)(tok|key|pass|pat|auth|credentials?)$|token$|(secret|passw(or)?d|api_?key)(_|$)"
    r"|^env_notify_command$"  # a webhook's address is its password
)
_ORDINARY_SETTING = re.compile(
    r"(^|_)((pad|[be]o[st]|unk|mask|sep|cls|start|stop|end|image|special|placeholder|per)_token"
    r"|(image|text|label|input|output|target|sort|stage|cond|cache|monitor|metric|prompt)_key"
    r"|(forward|backward|first|second|single|two|low|high)_pass)$|_(file|path|dir)$"
)
# As in `--name value`, `name=value`, `name: value` and `name = "value"`.
_ASSIGNMENT = re.compile(
    r"""(?<![\w.-])(?=(?P<name>[\w.-]+)(?P<sign>["']?(?:=|:[ \t]+|:(?=["'])| = (?=["']))|[ \t]+)"""
    r"""(?P<value>"[^"\n]*"|'[^'\n]*'|[^\s"']+))"""
)


@dataclass(frozen=True)
class Mask:
    keys: list[str] = field(default_factory=list)  # hidden whole
    secrets: list[str] = field(default_factory=list)  # hidden in any text
    spared: str = ""  # the run's own path, which is never masked

    @classmethod
    def of(cls, config: Tree, keys: list[str], recorded: Iterable[str] = ()) -> "Mask":
        """Build a run's mask.

        `keys` have values from the environment, and `recorded` are the secrets in the run's spec.
        """
        keys = [*keys, *(key for key in flatten(config) if under(key, [_VARIABLES]))]
        whole = (text for text in _texts(config, keys) if len(text) >= _SHORTEST)
        stored = stored_variables(config, keys).values()
        return cls(keys, sorted({*whole, *_long_secrets(config), *recorded, *stored}))

    def __or__(self, other: "Mask") -> "Mask":
        return Mask(sorted({*self.keys, *other.keys}), sorted({*self.secrets, *other.secrets}))

    def text(self, text: str) -> str:
        forms = {
            form for secret in self.secrets for form in (secret, repr(secret)[1:-1]) if form in text
        }
        if not forms:
            return text
        longest_first = sorted(filter(None, {*forms, self.spared}), key=len, reverse=True)
        pattern = "|".join(map(re.escape, longest_first))
        return re.sub(pattern, lambda match: match[0] if match[0] == self.spared else MASK, text)

    def value(self, key: str, value: Any) -> Any:
        if under(key, self.keys):
            return MASK
        if isinstance(value, dict):
            return {name: self.value(f"{key}.{name}", item) for name, item in value.items()}
        if _is_secret(key, value):
            return MASK
        if isinstance(value, list):
            return [
                self.value(_flag_before(before), item)
                for before, item in zip([None, *value], value, strict=False)
            ]
        return self.line(value) if isinstance(value, str) else value

    def line(self, text: str) -> str:
        """Like `text`, and also mask assignments such as `--token X` in a command or a line."""
        end = len(text)
        for _, start, stop in reversed(list(_assigned_secrets(text))):
            text, end = text[:start] + MASK + text[min(stop, end) :], start
        return self.text(text)

    def tree(self, config: Tree) -> Tree:
        return {key: self.value(key, value) for key, value in config.items()}


@functools.cache
def is_named_like_a_secret(name: str) -> bool:
    return bool(_SECRET_NAME.search(name))


def named_secrets(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """Yield the name and value of each key or flag in a config that is named like a secret."""
    if isinstance(value, dict):
        for name, item in value.items():
            yield from named_secrets(item, f"{key}.{name}")
    elif _is_secret(key, value):
        for item in value if isinstance(value, list) else [value]:
            yield _plain_name(key), str(item)
    elif isinstance(value, list):
        for before, item in zip([None, *value], value, strict=False):
            yield from named_secrets(item, _flag_before(before))
    elif isinstance(value, str):
        yield from ((name, value[start:stop]) for name, start, stop in _assigned_secrets(value))


def _long_secrets(value: Any) -> list[str]:
    """Return the named secrets that are long enough to be hidden in any text."""
    return [secret for _, secret in named_secrets(value) if len(secret) >= _SHORTEST]


def _flag_before(word: object) -> str:
    return word if isinstance(word, str) and re.fullmatch(r"--?[\w.-]+", word) else ""


def _plain_name(key: str) -> str:
    return re.sub(r"[.-]", "_", key.lstrip("+.-"))


@functools.cache
def _names_a_secret(key: str) -> bool:
    name = _plain_name(key).lower()
    return bool(_SECRET_SETTING.search(name)) and not _ORDINARY_SETTING.search(name)


def _is_secret(key: str, value: object) -> bool:
    """Whether a value is a secret, by its key.

    A boolean, a small number, a flag or an interpolation never is.
    """
    if not _names_a_secret(key):
        return False
    plain = r"|\[\]|true|false|none|null|\d{1,3}|\d\.\d+|--[\w.-]+(=.*)?|-\w|\$[{(].*|\$[A-Z_]+"
    return not re.fullmatch(plain, str(value), re.IGNORECASE)


def _assigned_secrets(text: str) -> Iterator[tuple[str, int, int]]:
    """Yield the name of each secret that a text assigns, and the span of its value."""
    for match in _ASSIGNMENT.finditer(text):
        name, (start, stop) = match["name"], match.span("value")
        if text[start] in "\"'":
            start, stop = start + 1, stop - 1
        if (name[0] == "-" or match["sign"].strip()) and _is_secret(name, text[start:stop]):
            yield _plain_name(name), start, stop


def stored_variables(config: Tree, keys: list[str]) -> dict[str, str]:
    """Return the secrets and variables whose values a config holds, by name.

    A variable counts if its value is under `keys` or, if it is named like a secret, anywhere.
    """
    given = (config.get("env") or {}).get("variables") or {}
    in_keys = "\0".join(_texts(config, [*keys, _VARIABLES]))
    texts: list[str] = []
    map_text(config, texts.append)
    anywhere = "\0".join(texts)

    def is_stored(name: str, value: str) -> bool:
        if not is_named_like_a_secret(name):
            return len(value) >= _SHORTEST and value in in_keys
        return (len(value) >= _SHORTEST_NAMED and value in in_keys) or (
            len(value) > _SHORTEST and value in anywhere
        )

    variables = {**os.environ, **{name: str(value) for name, value in given.items() if value}}
    stored = {name: value for name, value in variables.items() if is_stored(name, value)}
    named = (pair for pair in named_secrets(config) if len(pair[1]) >= _SHORTEST)
    return {name: value for name, value in named if value not in stored.values()} | stored


def callers_secrets() -> Mask:
    """Return a mask for this process's variables that are named like secrets."""
    values = (value for name, value in os.environ.items() if is_named_like_a_secret(name))
    return Mask(secrets=[value for value in values if len(value) >= _SHORTEST])


def recorded_secrets(status: Status) -> list[str]:
    spec = read_if_whole(status.run.spec_file, JobSpec)
    if spec is None:
        return []
    variables = (value for value in spec.variables.values() if len(value) >= _SHORTEST)
    return [*spec.secrets, *variables, *_long_secrets(spec.arguments)]


def masked(status: Status) -> Status:
    """Return a status with secrets masked in its failures and overrides. Never write it back."""
    history = status.history
    has_failed = status.false_start or any(attempt.failure for attempt in history.attempts)
    if not has_failed and not any(submission.overrides for submission in history.submissions):
        return status
    secrets = [*recorded_secrets(status), *callers_secrets().secrets]
    mask = Mask(secrets=secrets, spared=str(status.run.path))
    hide = mask.text

    def failure(shown: Failure) -> Failure:
        return replace(
            shown,
            message=hide(shown.message),
            traceback=hide(shown.traceback),
            details=hide(shown.details),
        )

    def override(line: str) -> str:
        key, equals, _ = line.partition("=")
        return (
            key + equals + MASK
            if equals and under(key.lstrip("+"), [_VARIABLES])
            else mask.line(line)
        )

    attempts = [
        replace(attempt, failure=attempt.failure and failure(attempt.failure))
        for attempt in history.attempts
    ]
    submissions = [
        replace(submission, overrides=list(map(override, submission.overrides)))
        for submission in history.submissions
    ]
    history = replace(history, attempts=attempts, submissions=submissions)
    return replace(
        status, history=history, false_start=status.false_start and failure(status.false_start)
    )


def _texts(config: Tree, keys: list[str]) -> list[str]:
    texts: list[str] = []
    map_text([value for key, value in flatten(config).items() if under(key, keys)], texts.append)
    return texts
