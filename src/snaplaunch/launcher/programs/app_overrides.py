"""Find the sweeps among a Hydra application's overrides, and refuse overrides put before `--`."""

import shlex
from collections.abc import Sequence

from hydra.core.override_parser import types

from snaplaunch.common.errors import Refusal
from snaplaunch.common.wording import some
from snaplaunch.config import schema
from snaplaunch.config.compose import Composer, Composition
from snaplaunch.config.flags import ARGS
from snaplaunch.config.overrides import APP, Override, key_of, parse_line
from snaplaunch.config.resolve import references
from snaplaunch.config.tree import under
from snaplaunch.launcher.programs.hydra_app import Application, checked_out, params_of, split_flags

# The keys of `training` that apply to any program.
_NOT_OF_THE_LOOP = (
    *("checkpoint_minutes", "checkpoint_every", "milestone_every", "keep_checkpoints"),
    *("deterministic", "monitor", "monitor_mode", "num_workers", "on_mismatch"),
)


def split_sweeps(
    words: Sequence[str], composition: Composition | None, multirun: bool, trials: int | None
) -> tuple[list[str], list[str]]:
    """Return the arguments that all trials share, and the sweep lines, with those in its YAML."""
    flags, overrides = split_flags(words)
    if composition and (multirun or trials):
        overrides += _from_yaml(composition, flags, overrides, trials)
    swept = [word for word in overrides if parse_line(word).is_sweep_override()]
    lines = [f"-- {_without_glob(word, composition, flags)}" for word in swept]
    return [*flags, *(word for word in overrides if word not in swept)], lines


def _in_checkout(composition: Composition, flags: list[str]) -> Application:
    app, source, interpreter = checked_out(composition)
    return app.application(source, app.program(source, interpreter, lambda _: None), flags)


def _from_yaml(
    composition: Composition, flags: list[str], words: list[str], trials: int | None
) -> list[str]:
    fixed = [word for word in words if not parse_line(word).is_sweep_override()]
    try:
        reply = _in_checkout(composition, flags).compose(fixed)
    except Refusal:
        if trials and fixed == words:  # the space can only be in the YAML
            raise
        reply = None  # a swept value may be what it lacks, and each trial reports any other error
    params = params_of(reply) if reply else {}
    lines = [line for key, line in params.items() if key not in map(key_of, words)]
    if reply and lines and not trials and "BasicSweeper" not in reply["sweeper"]["_target_"]:
        raise Refusal(
            "The application's own sweeper runs only from its own command line, "
            "with hydra/launcher=snaplaunch.",
            "For a random search of the same space, add: "
            f"sweep.trials={reply['sweeper'].get('n_trials', 20)}",
        )
    return lines


def _without_glob(word: str, composition: Composition | None, flags: list[str]) -> str:
    parsed = parse_line(word)
    if not isinstance(pattern := parsed.value(), types.Glob):
        return word
    if composition is None:
        raise Refusal(f"To add to a sweep, list the options in place of {word}.")
    if not (
        options := pattern.filter(_in_checkout(composition, flags).options(parsed.key_or_group))
    ):
        raise Refusal(f"{word} has no values.")
    return f"{parsed.get_key_element()}=choice({','.join(options)})"


def check_side(typed: Sequence[Override], composer: Composer) -> None:
    """Refuse keys before `--` that only the application could have a use for."""
    groups = composer.groups(typed)
    if composer.theirs and groups.file(groups.primary) and not groups.foreign_config:
        return  # the project's configs extend ours, and may pass the keys on
    if lost := unpassed_keys(typed):
        raise Refusal(
            f"{some([override.key for override in lost])} would not reach the application.",
            f"Put its overrides after --, like this: -- {shlex.join(map(str, lost))}",
        )


def unpassed_keys(typed: Sequence[Override]) -> list[Override]:
    """Return the overrides that snaplaunch ignores for a user's program, and that none reads."""
    values = [override.value for override in typed]

    def is_used(override: Override) -> bool:
        key = override.key
        is_ours = key in schema.KEYS or under(key, (*schema.OPEN, *schema.CLOSED))
        if key in ("model", "dataset") or under(key, ["training"]):
            is_ours = key.removeprefix("training.") in _NOT_OF_THE_LOOP
        return (
            is_ours
            or override.is_for_hydra
            or key.startswith((APP, ARGS))
            or references(values, [key])
        )

    return [override for override in typed if not is_used(override)]
