"""Read and write YAML and JSON. Every config file that a user gives us is read here."""

import codecs
import json
import re
from pathlib import Path
from typing import Any

import yaml

from snaplaunch.common import wording
from snaplaunch.common.errors import Refusal
from snaplaunch.common.records import Damaged, Unreadable
from snaplaunch.config.tree import Tree

MAX_BYTES = 1_000_000
MAX_DEPTH = 32
MAX_VALUES = 20_000  # with aliases expanded

_TAG = "tag:yaml.org,2002:"
_EXPONENT = re.compile(r"[-+]?(\d[\d_]*\.?[\d_]*|\.\d+)[eE][-+]?\d+$")
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # begins with UTF-16's mark, so it goes first
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


class _Loader(yaml.SafeLoader):
    """YAML whose scalars mean what they mean on the command line."""

    def construct_number(self, node: yaml.ScalarNode) -> Any:
        if ":" in node.value:
            number = self.construct_yaml_float(node)
            problem = f'YAML reads {node.value} as the number {number:g}. Write "{node.value}"'
            raise _at(node.start_mark, problem)
        if node.tag == f"{_TAG}float":
            return self.construct_yaml_float(node)
        return node.value if re.match(r"[-+]?0\d", node.value) else self.construct_yaml_int(node)

    def construct_plain_mapping(self, node: yaml.MappingNode) -> Tree:
        lines: dict[str, int] = {}
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise _at(key.start_mark, "a key must be plain text")
            if key.value in lines and key.tag != f"{_TAG}merge":
                raise _at(key.start_mark, f"{key.value} is already set on line {lines[key.value]}")
            lines[key.value] = key.start_mark.line + 1
        merged = yaml.MappingNode(node.tag, list(node.value))
        self.flatten_mapping(merged)
        return {
            self._key(key): self.construct_object(item, deep=True) for key, item in merged.value
        }

    def _key(self, node: yaml.ScalarNode) -> Any:
        return (
            int(node.value)
            if re.fullmatch(r"0|[1-9]\d*", node.value) and not node.style
            else node.value
        )


class _Dumper(getattr(yaml, "CSafeDumper", yaml.SafeDumper)):  # type: ignore[misc]
    def ignore_aliases(self, data: Any) -> bool:
        return True


for _class in (_Loader, _Dumper):
    _class.add_implicit_resolver(f"{_TAG}float", _EXPONENT, list("-+.0123456789"))
_Loader.add_constructor(f"{_TAG}int", _Loader.construct_number)
_Loader.add_constructor(f"{_TAG}float", _Loader.construct_number)
_Loader.add_constructor(f"{_TAG}map", _Loader.construct_plain_mapping)
for _name in ("timestamp", "value"):  # a date and a lone `=` stay text
    _Loader.add_constructor(f"{_TAG}{_name}", lambda loader, node: node.value)


def read_mapping(path: Path) -> Tree:
    return parse_mapping(read_text(path, MAX_BYTES), path)


def parse_mapping(text: str, path: Path) -> Tree:
    try:
        data = _parse_json(text) if path.suffix.lower() == ".json" else _parse_yaml(text)
    except json.JSONDecodeError as error:
        raise Refusal(f"{path}, line {error.lineno}: {error.msg}.") from error
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        problem = error.problem or error.context or ""
        if "'\\t'" in problem:
            problem = "YAML does not allow a tab here. Use spaces"
        raise Refusal(f"{path}, line {mark.line + 1 if mark else 1}: {problem}.") from error
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise Refusal(f"{path}, line {line}: {error.reason}.") from error
    except RecursionError as error:
        raise Refusal(f"{path} nests deeper than {MAX_DEPTH} levels.") from error
    except ValueError as error:
        raise Refusal(f"{path}: {error}.") from error
    if not isinstance(data, dict | None):
        raise Refusal(f"{path}, line 1: expected `key: value` pairs, not {str(data)[:40]!r}.")
    return data or {}


def _parse_yaml(text: str) -> Any:
    _check_limits(text)
    return yaml.load(re.sub(r"(?m)[ \t]+$", "", text), _Loader)


def _check_limits(text: str) -> None:
    """Count what the text would expand to, without expanding it."""
    total = 0
    sizes: dict[str | None, int] = {}
    opened: list[tuple[str | None, int]] = []
    try:
        for event in yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)):
            if isinstance(event, yaml.CollectionEndEvent):
                anchor, start = opened.pop()
                sizes[anchor] = total - start
            elif isinstance(event, yaml.CollectionStartEvent):
                opened.append((event.anchor, total))
                sizes[event.anchor] = MAX_VALUES  # an alias inside its own anchor never ends
            total += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
            mark: Any = event.start_mark
            if len(opened) > MAX_DEPTH:
                raise _TooMuch(problem=f"nested deeper than {MAX_DEPTH} levels", problem_mark=mark)
            if total > MAX_VALUES:
                problem = f"over {MAX_VALUES:,} keys and values, with aliases expanded"
                raise _TooMuch(problem=problem, problem_mark=mark)
    except _TooMuch:
        raise
    except yaml.YAMLError:
        pass  # the loader that follows words it better


class _TooMuch(yaml.MarkedYAMLError):
    pass


def _at(mark: Any, problem: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=mark)


def _parse_json(text: str) -> Any:
    def without_duplicates(pairs: list[tuple[str, Any]]) -> Tree:
        mapping: Tree = {}
        for key, value in pairs:
            if key in mapping:
                pattern = re.escape(json.dumps(key, ensure_ascii=False)) + r"\s*:"
                places = [match.start() for match in re.finditer(pattern, text)] or [0]
                raise json.JSONDecodeError(f"{key} is set twice", text, places[-1])
            mapping[key] = value
        return mapping

    data = json.loads(text, object_pairs_hook=without_duplicates) if text.strip() else None
    _check_limits(text.replace("\t", " "))  # JSON is YAML too
    return data


def to_yaml(tree: Tree) -> str:
    return yaml.dump(tree, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1000)


def read_frozen(path: Path, *, whole: bool = False) -> Tree:
    """A run's experiment_config.yaml. Its values are final, so `${...}` there is only text.

    A file that was cut short may still be YAML. With `whole`, it is refused all the same.
    """
    try:
        text = path.read_bytes()
        data = yaml.load(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    except (FileNotFoundError, yaml.YAMLError) as error:
        raise Damaged(f"{path} is damaged: {' '.join(str(error).split())}") from error
    except OSError as error:
        raise Unreadable(f"Cannot read {path}: {error.strerror}.") from error
    if not isinstance(data, dict) or (whole and not ("training" in data and text.endswith(b"\n"))):
        raise Damaged(f"{path} is damaged: it is empty, or was cut short.")
    return data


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
