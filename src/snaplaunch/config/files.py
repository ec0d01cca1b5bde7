"""Read and write YAML and JSON. Every config file that a user gives us is read here."""

import io
import json
import re
from pathlib import Path
from typing import Any

import yaml

from snaplaunch.common.errors import Refusal
from snaplaunch.common.records import Damaged, Unreadable
from snaplaunch.common.wording import size
from snaplaunch.config.tree import Tree
from snaplaunch.release.own_code import opened

MAX_BYTES = 1_000_000
MAX_DEPTH = 32
MAX_VALUES = 20_000  # with aliases expanded

_TOO_DEEP = f"nested deeper than {MAX_DEPTH} levels"
_TOO_MANY = f"over {MAX_VALUES:,} keys and values"
_TAG = "tag:yaml.org,2002:"
_EXPONENT = re.compile(r"[-+]?(\d[\d_]*\.?[\d_]*|\.\d+)[eE][-+]?\d+$")

# PyYAML has its faster classes only where it was built with libyaml.
_SafeLoader: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_SafeDumper: Any = getattr(yaml, "CSafeDumper", yaml.SafeDumper)


class _Loader(_SafeLoader):  # type: ignore[misc]
    """A YAML loader that reads scalars as the command line does."""

    def construct_number(self, node: yaml.ScalarNode) -> Any:
        if ":" in node.value:
            number = self.construct_yaml_float(node)
            problem = f'YAML reads {node.value} as the number {number:g}. Write "{node.value}"'
            raise _at(node.start_mark, problem)
        if node.tag == f"{_TAG}float":
            return self.construct_yaml_float(node)
        return node.value if re.match(r"[-+]?0\d", node.value) else self.construct_yaml_int(node)

    def construct_checked_mapping(self, node: yaml.MappingNode) -> Any:
        lines: dict[str, int] = {}
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise _at(key.start_mark, "a key must be a plain value")
            if key.value in lines and key.tag != f"{_TAG}merge":
                raise _at(key.start_mark, f"{key.value} is already set on line {lines[key.value]}")
            lines[key.value] = key.start_mark.line + 1
        # Merging `<<` mutates the node, which an alias may refer to again, so copy it.
        return self.construct_mapping(yaml.MappingNode(node.tag, list(node.value)), deep=True)


class _Dumper(_SafeDumper):  # type: ignore[misc]
    def ignore_aliases(self, data: Any) -> bool:
        return True


for _class in (_Loader, _Dumper):
    _class.add_implicit_resolver(f"{_TAG}float", _EXPONENT, list("-+.0123456789"))
_Loader.add_constructor(f"{_TAG}int", _Loader.construct_number)
_Loader.add_constructor(f"{_TAG}float", _Loader.construct_number)
_Loader.add_constructor(f"{_TAG}map", _Loader.construct_checked_mapping)
for _name in ("timestamp", "value"):  # a date and a lone `=` stay text
    _Loader.add_constructor(f"{_TAG}{_name}", lambda loader, node: node.value)


def read_text(path: Path, max_bytes: int | None = None) -> str:
    """Read UTF-8, UTF-16 or UTF-32, with or without a byte order mark, and any line ends."""
    try:
        with opened(path).open("rb") as file:
            data = file.read(-1 if max_bytes is None else max_bytes + 1)
        if max_bytes is not None and len(data) > max_bytes:
            raise Refusal(f"{path} is larger than {size(max_bytes)}, the limit for a config.")
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except OSError as error:
        raise Refusal(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        byte, encoding = error.object[error.start], error.encoding.upper()
        raise Refusal(
            f"{path}, line {line}: byte {byte:#x} is not {encoding}.", "Save the file as UTF-8."
        ) from error


def read_mapping(path: Path) -> Tree:
    data = parse_text(read_text(path, MAX_BYTES), path)
    if not isinstance(data, dict):
        raise Refusal(f"{path}, line 1: expected `key: value` pairs, not a list.")
    return data


def parse_text(text: str, path: Path) -> Tree | list[Any]:
    """Parse the text of a YAML or JSON file into a mapping or a list."""
    try:
        data = _parse_json(text) if path.suffix.lower() == ".json" else _parse_yaml(text)
    except json.JSONDecodeError as error:
        raise Refusal(f"{path}, line {error.lineno}: {error.msg}.") from error
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        line, problem = mark.line if mark else 0, error.problem or error.context
        if mark and text[mark.index :].startswith("\t"):
            problem = "YAML does not allow a tab here. Use spaces"
        if "nesting depth" in str(problem):  # libyaml's own limit, hit as it reads ahead
            problem = _TOO_DEEP
        raise Refusal(f"{path}, line {line + 1}: {problem}.") from error
    except yaml.reader.ReaderError as error:
        line = text.encode().count(b"\n", 0, error.position) + 1
        raise Refusal(f"{path}, line {line}: {error.reason}.") from error
    except RecursionError as error:
        raise Refusal(f"{path}: {_TOO_DEEP}.") from error
    except ValueError as error:
        raise Refusal(f"{path}: {error}.") from error
    if not isinstance(data, dict | list | None):
        raise Refusal(f"{path}, line 1: expected `key: value` pairs, not {str(data)[:40]!r}.")
    return {} if data is None else data


def _parse_yaml(text: str) -> Any:
    """Parse YAML, after checking that its depth and expanded size are within the limits."""
    total = 0
    sizes: dict[str | None, int] = {}
    inside: list[tuple[str | None, int]] = []
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.CollectionEndEvent):
            anchor, start = inside.pop()
            sizes[anchor] = total - start
        elif isinstance(event, yaml.CollectionStartEvent):
            inside.append((event.anchor, total))
            sizes[event.anchor] = MAX_VALUES  # an alias inside its own anchor never ends
        total += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if len(inside) > MAX_DEPTH:
            raise _at(event.start_mark, _TOO_DEEP)
        if total > MAX_VALUES:
            raise _at(event.start_mark, f"{_TOO_MANY}, with aliases expanded")
    return yaml.load(text, _Loader)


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

    def count(value: Any, depth: int) -> int:
        if not isinstance(value, dict | list):
            return 1
        if depth > MAX_DEPTH:
            raise ValueError(_TOO_DEEP)
        inner = [*value, *value.values()] if isinstance(value, dict) else value
        return 1 + sum(count(item, depth + 1) for item in inner)

    data = json.loads(text, object_pairs_hook=without_duplicates) if text.strip() else None
    if count(data, 1) > MAX_VALUES:
        raise ValueError(_TOO_MANY)
    return data


def _at(mark: Any, problem: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=mark)


def to_yaml(tree: Tree) -> str:
    return yaml.dump(tree, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1000)


def read_frozen(path: Path, *, whole: bool = False) -> Tree:
    """Read a run's experiment_config.yaml. Its values are final, so `${...}` is only text.

    A truncated file may still be valid YAML. With `whole`, that raises Damaged too.
    """
    try:
        text = path.read_bytes()
        data = yaml.load(text, _SafeLoader)
    except (FileNotFoundError, yaml.YAMLError) as error:
        raise Damaged(f"{path} is damaged: {' '.join(str(error).split())}") from error
    except OSError as error:
        raise Unreadable(f"Cannot read {path}: {error.strerror}.") from error
    if not isinstance(data, dict) or (whole and not ("training" in data and text.endswith(b"\n"))):
        raise Damaged(f"{path} is damaged: it is empty, or was cut short.")
    return data
