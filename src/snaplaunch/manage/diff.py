"""`snaplaunch diff`: what differs in config, code and package versions."""

import difflib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from snaplaunch.common.errors import Refusal
from snaplaunch.common.records import read_if_whole, read_record
from snaplaunch.common.wording import show
from snaplaunch.config.compose import Config, Recipe
from snaplaunch.config.flags import ARGS
from snaplaunch.config.masking import Mask, recorded_secrets
from snaplaunch.config.monitor import decided_config
from snaplaunch.config.overrides import APP
from snaplaunch.config.resolve import masked_keys
from snaplaunch.config.shown import NAMING, shown_config, with_app_config, with_flags
from snaplaunch.config.tree import Tree, differences
from snaplaunch.environments import packages
from snaplaunch.launcher.programs.hydra_app import app_config_today
from snaplaunch.launcher.request import Project
from snaplaunch.launcher.sources.contents import contents_of
from snaplaunch.launcher.sources.interpreters import today_of
from snaplaunch.release.manifest import file_hash, read_release
from snaplaunch.runs.folder import Run
from snaplaunch.runs.state import Status

_LARGEST_SHOWN = 1_000_000  # bytes


@dataclass(frozen=True)
class Side:
    name: str
    config: Tree
    mask: Mask
    root: Path
    hashes: dict[str, str | None]
    packages: packages.Packages | None
    problem: str = ""  # why `config` could not be composed

    @classmethod
    def of_run(cls, status: Status) -> "Side":
        run = status.run
        config, root = shown_config(status), run.release_root()
        hashes = read_release(run).users_hashes
        installed = read_if_whole(root.packages_file, packages.Packages)
        return cls(
            status.identity.name,
            config,
            Mask.of(config, status.masked, recorded_secrets(status)),
            root.path,
            dict(hashes),
            installed,
        )

    def checkout(self, run: Run) -> "Side":
        """Return what the command that launched `run` would freeze and compose now."""
        recipe, release = read_record(run.launch_file, Recipe), read_release(run)
        config, mask, problem = self.config, self.mask, ""
        settings = Config(config).settings
        composer = Project(Path(recipe.cwd), Path(release.project)).composer
        composer = replace(
            composer, context=replace(composer.context, time=recipe.time), profile=None
        )
        try:
            today = composer.compose(recipe.overrides)
            decided = decided_config(today)
            config, settings = decided.tree, decided.settings
            mask = Mask.of(config, masked_keys(today.recipe.raw))
            if settings.hydra_app:
                choices = {key: value for key, value in self.config.items() if key.startswith(APP)}
                config = with_app_config(config, app_config_today(today)) | choices
            elif settings.script:
                config = with_flags(config)
        except Refusal as refusal:
            problem = str(refusal)
        installed = self.packages and today_of(self.packages)
        contents = contents_of(settings, installed)
        hashes = {
            prefix + name: file_hash(tree.root / name)
            for prefix, tree in contents.trees.items()
            for name in tree.files
        }
        return Side("checkout", config, mask, contents.project.root, hashes, installed, problem)


def diff(a: Side, b: Side) -> Iterator[str]:
    mask = a.mask | b.mask
    known = (
        a.packages and b.packages and packages.differences(a.packages, b.packages, with_ours=True)
    )
    sections = {
        "Config": [f"cannot be composed: {b.problem}"] if b.problem else list(_config(a, b)),
        "Packages": ["not on record yet"] if known is None else known or [],
        "Code": list(_code(a, b)),
    }
    yield f"{a.name} -> {b.name}"
    for title, lines in sections.items():
        yield f"\n{title}:" + ("" if lines else " the same")
        yield from (
            f"  {mask.line(line) if title == 'Code' else mask.text(line)}" for line in lines
        )


def _config(a: Side, b: Side) -> Iterator[str]:
    for key, (old, new) in differences(a.config, b.config).items():
        is_hidden = key.startswith(ARGS) and "script_args" in (*a.mask.keys, *b.mask.keys)
        if key not in NAMING and not is_hidden:
            yield f"{key}: {show(a.mask.value(key, old))} -> {show(b.mask.value(key, new))}"


def _code(a: Side, b: Side) -> Iterator[str]:
    for name in sorted({*a.hashes, *b.hashes}):
        if a.hashes.get(name) == b.hashes.get(name):
            continue
        old, new = (_lines(side.root / name) if name in side.hashes else [] for side in (a, b))
        labels = [
            f"{letter}/{name}" if name in side.hashes else "/dev/null"
            for letter, side in (("a", a), ("b", b))
        ]
        changes = (
            []
            if old is None or new is None
            else list(difflib.unified_diff(old, new, labels[0], labels[1], lineterm=""))
        )
        yield from changes or [f"{labels[0]} and {labels[1]} differ"]


def _lines(path: Path) -> list[str] | None:
    try:
        return (
            path.read_text(encoding="utf-8").splitlines()
            if path.stat().st_size < _LARGEST_SHOWN
            else None
        )
    except (OSError, UnicodeDecodeError):
        return None
