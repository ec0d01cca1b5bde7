"""What is different about the run folders of earlier versions of snaplaunch.

A run keeps the snaplaunch that launched it, so today's launcher must write only what that code can
read. Other modules ask `Run.frozen_code` what it can do, and never for a version.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from snaplaunch.client import Heartbeat, Role
from snaplaunch.common.errors import Refusal
from snaplaunch.common.records import read_if_whole

REVIEW_JOB = "snaplaunch-review"  # 0.2 queues it beside a chain that avoids a node


@dataclass(frozen=True)
class FrozenCode:
    """What the snaplaunch in a release can do. The defaults describe today's."""

    version: str = "today"
    is_reusable: bool = True  # by `code_from`, whose new run otherwise gets today's
    prepares: bool = True  # its job has commands beside `runner`, and builds a trial's tree
    prunes: bool = True
    replays_resolvers: bool = True  # of a Hydra application
    checks_packages: bool = True  # it knows mismatches, and packages that a resume has accepted
    infers_monitor_mode: bool = True  # otherwise the default was `min`, and null is an error
    unknown_settings: tuple[str, ...] = ()  # each a key, or `key=value`
    old_defaults: dict[str, Any] = field(default_factory=dict)  # where it cannot read today's

    @property
    def in_a_copy(self) -> "FrozenCode":
        """The code that a run gets which is launched with `code_from` on this release."""
        return self if self.is_reusable else TODAY

    def check_settings(self, settings: dict[str, Any], run_name: str) -> None:
        """Refuse any of these values, by dotted key, that the code would ignore or reject."""
        given = {form for key, value in settings.items() for form in (key, f"{key}={value}")}
        for setting in (setting for setting in self.unknown_settings if setting in given):
            raise Refusal(
                f"The version of snaplaunch that is frozen in {run_name} lacks {setting}.",
                f"Do without it, or go on with today's: snaplaunch fork {run_name}",
            )

    def readable(self, config: dict[str, Any]) -> dict[str, Any]:
        """Return a new run's resolved config in a form that the code accepts."""
        if self.infers_monitor_mode or config["training"]["monitor_mode"]:
            return config
        return config | {"training": config["training"] | {"monitor_mode": "min"}}

    def may_be_default_mode(self, launch_file: Path) -> bool:
        """Whether a stored `training.monitor_mode: min` may be one that the user never chose."""
        if self.infers_monitor_mode:
            return False
        launch = read_if_whole(launch_file, _Launch) or _Launch()
        given = {item.key: item.value for item in (*launch.from_file, *launch.overrides)}
        return not given.get("training.monitor_mode")


TODAY = FrozenCode()
_VERSION_0_2 = FrozenCode(
    "0.2.0",
    replays_resolvers=False,
    checks_packages=False,
    infers_monitor_mode=False,
    unknown_settings=(
        *("env.freeze_packages=auto", "script_adapter=loop", "{after_dir}"),
        *("script_metrics_file", "script_rank_variables"),
        *("sweep.per_gpu", "sweep.per_job", "sweep.sampler=tpe", "env.notify_command"),
    ),
    old_defaults={"env.freeze_packages": False},
)
_VERSION_0_1 = FrozenCode(
    "0.1.0",
    is_reusable=False,
    prepares=False,
    prunes=False,
    replays_resolvers=False,
    checks_packages=False,
    infers_monitor_mode=False,
    unknown_settings=(
        *("script_adapter", "script_checkpoint", "script_resume_args", "script_metrics"),
        *("script_metrics_file", "script_rank_variables"),
        *("sweep.per_gpu", "sweep.per_job", "sweep.sampler=tpe", "env.notify_command"),
        *("training.strategy", "training.activation_checkpointing"),
        *("training.blocks", "training.build_on_meta"),
        *("env.freeze_packages", "env.container", "env.container_args"),
    ),
)


def frozen_code(release_file: Path, archive: Path) -> FrozenCode:
    """Identify a release's snaplaunch. 0.1 did not zip its code, and 0.2 recorded no version."""
    release = read_if_whole(release_file, _Release)
    if release and release.version:
        return TODAY
    return _VERSION_0_2 if archive.exists() else _VERSION_0_1


def is_checkpoint_manifest(content: Any) -> bool:
    """Whether parsed JSON is our manifest. Before 0.3, a checkpoint had no other mark of ours."""
    return {"format", "step", "ranks", "threads", "crc32"} <= {*content}


def is_of_a_session(heartbeat: Heartbeat) -> bool:
    """Whether a session sent this heartbeat before 0.3, when none stated its role."""
    return heartbeat.role == Role.PLAIN and (heartbeat.busy or heartbeat.training)


# The few fields of release.json and launch.json that are read here.
@dataclass(frozen=True)
class _Release:
    version: str | None = None


@dataclass(frozen=True)
class _Override:
    key: str
    value: Any


@dataclass(frozen=True)
class _Launch:
    overrides: list[_Override] = field(default_factory=list)
    from_file: list[_Override] = field(default_factory=list)
