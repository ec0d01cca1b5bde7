"""Plan the next submission of a run that exists."""

import os
import shlex
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from snaplaunch.checkpoints.manifest import has_saved_a_loop
from snaplaunch.common.errors import Refusal, Warn, nearest
from snaplaunch.common.paths import with_paths_moved
from snaplaunch.common.records import Damaged, Unreadable, read_if_whole
from snaplaunch.common.wording import some
from snaplaunch.config.compose import Composer, Composition, Config
from snaplaunch.config.masking import stored_variables
from snaplaunch.config.overrides import ARGUMENTS, Override, as_word, value_of
from snaplaunch.config.schema import LAUNCH_KEYS, SITE, Settings
from snaplaunch.config.shown import NAMING
from snaplaunch.config.stored import NeedsFork, StoredConfig, profile_changes, typed_changes
from snaplaunch.config.tree import differences, lookup, map_text, under
from snaplaunch.environments.packages import Interpreter
from snaplaunch.job.runner.mismatches import needs_todays_packages
from snaplaunch.job.runner.preflight import check_checkpoints, check_own_output, check_release
from snaplaunch.launcher.command import read_command
from snaplaunch.launcher.job_spec import JobPlanner
from snaplaunch.launcher.plan import Plan, PlannedRun
from snaplaunch.launcher.programs.entry_point import Start
from snaplaunch.launcher.request import Request
from snaplaunch.launcher.slurm_requests import SlurmRequests
from snaplaunch.launcher.sources import interpreters
from snaplaunch.launcher.sources.code import FrozenRelease
from snaplaunch.launcher.sources.contents import link_changes
from snaplaunch.release.manifest import changed_files, read_release
from snaplaunch.runs import advice, catalog
from snaplaunch.runs.folder import META, Run
from snaplaunch.runs.history import Identity
from snaplaunch.runs.output import Output
from snaplaunch.runs.spec import JobSpec
from snaplaunch.runs.state import LIVE, State, Status, status_of
from snaplaunch.slurm.bad_nodes import excluded_nodes
from snaplaunch.slurm.leftovers import held_jobs
from snaplaunch.slurm.observer import Observer

T = TypeVar("T")

_MAX_STEPS = "training.max_steps"
_NOT_FOR_A_FORK = ("resume", "overwrite", "code_from", "series", "sweep", "init_from", *NAMING)


def find_latest(request: Request, composition: Composition) -> tuple[Run | None, list[str]]:
    keys = ("experiment_name", "experiments_dir", "project_release_dir")
    name, experiments_dir, folder = map(str, composition.values(*keys).values())
    planned = Run(Path(folder))
    candidates = {*catalog.entries(Path(experiments_dir)), planned}
    known = {
        run: _identity(run, name if run == planned else None)
        for run in candidates
        if run.may_exist()
    }
    matches = [
        run
        for run, identity in sorted(known.items(), key=lambda item: -item[1].created)
        if identity.experiment_name == name and (identity.is_sweep or not request.is_sweep)
    ]
    if not matches:
        near = nearest(name, (identity.experiment_name for identity in known.values()), cutoff=0.4)
        others = f" The nearest names are {', '.join(near)}." if near else ""
        return None, [f"There is no run of {name} in {experiments_dir}, so one is started.{others}"]
    older = [run.path.name for run in matches[1:]]
    others = f" Older runs of this experiment: {some(older)}." if older else ""
    return Run(matches[0].path.resolve()), [f"Resuming {matches[0].path.name}.{others}"]


def _identity(run: Run, experiment_name: str | None) -> Identity:
    """Read a run's identity.

    If that is damaged, guess it from the folder, so that `latest` still finds the run.
    """
    name = run.path.name
    return read_if_whole(run.identity_file, Identity) or Identity(
        name,
        experiment_name or name.rpartition("-")[0],
        created=run.code.lstat().st_mtime if os.path.lexists(run.code) else 0,
        is_sweep=os.path.isdir(run.trials),
    )


def plan_resumed_run(request: Request, run: Run, warn: Warn) -> Plan:
    name = run.path.name
    if request.is_sweep:
        raise Refusal(f"{name} is a single run, so it cannot be resumed as a sweep.")
    observer = Observer()
    status = status_of(run, observer)
    if not status.identity.has_config:
        way_on = f"Go on with the whole sweep: {advice.resume(run.release_root())}"
        raise Refusal(catalog.without_config(run), way_on)
    resumption = Resumption(status, request.overrides, request.project.composer, warn)
    if resumption.is_wanted:
        planned = resumption.plan(SlurmRequests(run.path, request.launch.print_only, warn))
        notes = [*resumption.notes, *checkout_note(run, resumption.has_read_profile)]
        return Plan(run, request.launch, [planned], notes=notes)

    unapplied = f"Not applied: {some(resumption.changed)}." if resumption.changed else ""
    if status.state == State.FINISHED:
        at = f", at step {status.step}" if status.step else ""
        hint = "To train on, raise training.max_steps." if resumption.can_extend else ""
        if not run.spec().built_in:
            hint = f"To train on, give it a later end after: {advice.command('fork', run)} --"
        note = " ".join(filter(None, [f"Already finished{at}.", unapplied, hint]))
        return Plan(run, request.launch, [], notes=[note])
    where = f"{name} is {status.whereabouts}, so nothing was started."
    if status.state == State.UNKNOWN:
        way_out = f"If you know that it has ended: {advice.command('cancel --force', run)}"
        raise Refusal(where, advice.if_not_ours(run) or way_out)
    if unapplied or not status.history.submission.on_slurm:
        raise Refusal(where, unapplied, f"To stop it first: {advice.command('cancel', run)}")
    held = held_jobs(status, observer)
    return Plan(run, request.launch, [], held_jobs=held, notes=[] if held else [where])


class Resumption:
    """A run to resume, and its config after the typed overrides. Refuses disallowed changes."""

    def __init__(
        self, status: Status, typed: Sequence[Override], composer: Composer, warn: Warn
    ) -> None:
        if status.problem:
            raise (Damaged if status.is_damaged else Unreadable)(status.problem)
        self.status, self.run = status, status.run
        self.notes: list[str] = []
        self._warn = warn
        history = status.history
        stored = StoredConfig.of(self.run, history)
        self._recipe, self._home = stored.recipe, stored.tree["project_release_dir"]
        has_moved = os.path.realpath(self._home) != os.path.realpath(self.run.path)
        self._moves = {self._home: str(self.run.path)} if has_moved else {}
        stored = replace(stored, tree=map_text(stored.tree, self._moved))
        self._before, pinned = Config(stored.tree), set(stored.pinned)

        self._typed = [override for override in typed if not self._undoes_extension(override)]
        if value_of("resume", typed) in ("latest", True, None):
            self._typed = [
                override for override in self._typed if not self._repeats_site(override, pinned)
            ]
        # A resume that never started may have written the config, but not the derived files.
        self._pending_keys = [] if history.current_attempts else history.submission.keys
        self._source = FrozenRelease.of(self.run, self._recipe)
        code = self._source.composer.context  # today's profiles may be read, but not today's code
        context = replace(composer.context, import_roots=code.import_roots, hooks=code.hooks)
        composer = replace(composer, context=context, profile=None)
        self._cwd = composer.context.cwd
        from_profile = self._reread_profile(composer, pinned)
        self.has_read_profile = bool(from_profile)
        try:
            self._changes = [*from_profile, *typed_changes(self._typed, self._recipe, composer)]
            self.config = stored.resumed(self._changes, composer)
        except NeedsFork as refusal:
            command = _fork_command(self.run, self._typed)
            raise Refusal(str(refusal), f"Go on in a new run with: {command}") from refusal
        self.changed = [
            key for key in differences(stored.tree, self.config.tree) if not under(key, LAUNCH_KEYS)
        ]
        if reread := [
            key for key in self.changed if under(key, [override.key for override in from_profile])
        ]:
            self.notes.append(f"The profile was read again, and changes {some(reread)}.")
        self._note_config_file(composer)

    def _moved(self, text: str) -> str:
        """Rewrite the run's old path, so that a moved or copied run does not write there."""
        return with_paths_moved(text, self._moves)

    def _undoes_extension(self, override: Override) -> bool:
        """Whether this only repeats the launch's max_steps, which a later resume has raised.

        It is then ignored, so that repeating the original command works.
        """
        now = self._before.settings.training.max_steps
        is_repeat = override.key == _MAX_STEPS and any(
            map(override.same_as, self._recipe.overrides)
        )
        if is_repeat and isinstance(override.value, int | float) and override.value < now:
            self.notes.append(f"{_MAX_STEPS} stays at {now}, to which the run was extended.")
            return True
        return False

    def _repeats_site(self, override: Override, pinned: set[str]) -> bool:
        """Whether this only repeats a site key of the launch.

        It is then ignored: it could undo a later fix, or resolve a path from another folder.
        """
        key = override.key
        if not under(key, SITE) or not any(map(override.same_as, self._recipe.overrides)):
            return False
        if key in pinned:
            self.notes.append(f"{key} stays as a resume set it. To set it back, use resume=RUN.")
        return True

    def _reread_profile(self, composer: Composer, pinned: set[str]) -> list[Override]:
        """Reread a typed `env=NAME` after a failure, since the fix is often in the profile."""
        typed = [
            override
            for override in self._typed
            if override.key == "env" and isinstance(override.value, str)
        ]
        if not typed or self.status.state != State.FAILED:
            return []
        try:
            changes = profile_changes(self._recipe, typed[-1], composer)
            return [override for override in changes if not under(override.key, pinned - {"env"})]
        except Refusal as refusal:
            self._warn(f"{typed[-1]} was not read again. {refusal}")
            return []

    def _note_config_file(self, composer: Composer) -> None:
        name = value_of("config_file", self._typed)
        if name and name == value_of("config_file", self._recipe.overrides):
            try:
                is_same = composer.read_config_file(name) == self._recipe.from_file
            except Refusal:
                is_same = False
            if not is_same:
                self.notes.append(f"{name} has changed since the launch. The run keeps its config.")

    @property
    def is_wanted(self) -> bool:
        """Whether there is anything to start."""
        extended = (
            self.config.settings.training.max_steps > self._before.settings.training.max_steps
        )
        state = self.status.state
        return state not in LIVE and (state != State.FINISHED or extended)

    @property
    def can_extend(self) -> bool:
        """Whether it was training.max_steps that ended the run."""
        return self.status.step == self._before.settings.training.max_steps

    def plan(self, requests: SlurmRequests) -> PlannedRun:
        self._check()
        run, settings, job = self.run, self.config.settings, JobPlanner(self.config)
        old = self._read_if_whole(run.spec)
        interpreter = self._interpreter(old)
        if self._touches("logger", *interpreters.KEYS):
            job.check_interpreter(interpreters.probed(interpreter, settings.env))
        from_environment = [change.key for change in self._changes if "oc.env:" in str(change)]
        variables = stored_variables(self.config.tree, from_environment)
        secrets = [*(old.secrets if old else []), *variables.values()]
        spec = job.spec(interpreter, self._start(old, interpreter), secrets, requests)
        spec = replace(spec, pruning=old.pruning if old else None)
        interpreters.warn_about(interpreter, self._warn)
        history = self.status.history.submitted(
            on_slurm=settings.slurm,
            max_steps=spec.max_steps,
            overrides=self._effective_overrides(),
            folder=run.path,
        )
        if "training.micro_batch_size" in self.changed:
            history = replace(history, micro_batch_cap=None)
        exclude = excluded_nodes(history, spec.slurm) if spec.slurm else None
        release, script = read_release(run), self._read_if_whole(lambda: read_command(run))
        linked = (config.settings.env.symlinks_to_create for config in (self._before, self.config))
        return PlannedRun(
            run,
            self.config,
            spec,
            history,
            exclude=exclude,
            variables={k: v for k, v in variables.items() if not old or v not in old.secrets},
            links=link_changes(run, Path(release.project), *linked),
            rewrites_command=script is None or self._touches("env.before_train_commands"),
            code=self._source.code,
        )

    def _read_if_whole(self, read: Callable[[], T]) -> T | None:
        """Read a file that is derived from the config. Return None if it must be rewritten."""
        try:
            return read()
        except Damaged as damage:
            self.notes.append(f"{damage} It is written anew.")
            return None

    def _touches(self, *keys: str) -> bool:
        """Whether this resume changes one of the keys, or one that was cut short may have."""
        return any(key in self.changed or under(key, self._pending_keys) for key in keys)

    def _check(self) -> None:
        run, settings = self.run, self.config.settings
        check_checkpoints(run, self.status.history)
        places = [submission.folder for submission in self.status.history.submissions]
        check_own_output(run, [self._home, *places])
        JobPlanner(self.config).check(resuming=True)
        changes = {key: lookup(self.config.tree, key) for key in self.changed}
        self._source.code.check_settings(changes, run.path.name)
        saved, last = Output(run.output).newest_step(), settings.training.max_steps
        if saved and "script_adapter" in self.changed and not _can_resume(run, settings):
            raise Refusal(f"Without its adapter, the script could not go on from step {saved}.")
        # A hand-written loop may have been given it as its number of epochs.
        if _MAX_STEPS in self.changed and last < saved and not has_saved_a_loop(Output(run.output)):
            raise Refusal(f"{_MAX_STEPS}={last} is behind the run, which has saved step {saved}.")
        if not settings.allow_changed_release and run.release_root() == run:
            check_release(run)  # a sweep's trials check this when an attempt starts

    def _effective_overrides(self) -> list[str]:
        """Return the typed overrides that changed something, directly or by a group or a file."""
        indirect = ("config_file", *self._recipe.hydra["runtime"]["choices"])
        return [
            str(override)
            for override in self._typed
            if any(under(key, [override.key]) for key in self.changed)
            or override.key
            == "training.checkpoint_every"  # an adapter follows it only if it is set
            or (
                self.changed and override.key in indirect and override not in self._recipe.overrides
            )
        ]

    def _interpreter(self, old: JobSpec | None) -> Interpreter:
        """Keep the run's interpreter, unless a key chooses another or the default one is gone."""
        settings = self.config.settings
        chosen = settings.env.python_bin
        follows_setup = self._touches("env.before_train_commands") and os.sep not in (chosen or "")
        is_named = old and old.clone and not old.clone.is_optional
        if is_named and not settings.env.container and not self._touches("env.python_bin"):
            follows_setup = False
        if old is None or follows_setup or self._touches(*interpreters.KEYS):
            return interpreters.interpreter_of(settings, self._cwd)
        attempts = self.status.history.attempts
        anew = self._source.code.checks_packages and needs_todays_packages(attempts)
        return interpreters.kept_interpreter(old, settings, self._cwd, self.notes.append, anew=anew)

    def _start(self, old: JobSpec | None, interpreter: Interpreter) -> Start:
        if old and "script_args" not in self.changed and not self._pending_keys:
            words, script = list(map(self._moved, old.arguments)), old.script
            return Start(words, script.folder, script.shell, None, script.tasks, script.has_header)
        return JobPlanner(self.config).entry_point.start(self._source, interpreter, lambda _: None)


def _fork_command(run: Run, typed: Sequence[Override]) -> str:
    kept = (item for item in typed if not (under(item.key, _NOT_FOR_A_FORK) or item.is_for_hydra))
    words = [as_word(override.prefix + override.key, override.value) for override in kept]
    words += ["--", *arguments] if (arguments := value_of(ARGUMENTS, typed)) else []
    return " ".join([advice.command("fork", run), *map(shlex.quote, words)])


def _can_resume(run: Run, settings: Settings) -> bool:
    """Whether `script_adapter` still covers the loop that has saved the run."""
    if has_saved_a_loop(Output(run.output)):
        return settings.script_adapter == "loop"
    return bool(settings.script_adapter)


def checkout_note(run: Run, has_read_profile: bool = False) -> list[str]:
    release = read_release(run)
    hashes = {name: value for name, value in release.hashes.items() if not name.startswith(META)}
    if has_read_profile:
        hashes = {name: value for name, value in hashes.items() if "configs/env/" not in name}
    project = Path(release.project)
    if not project.is_dir() or not (changed := changed_files(project, hashes)):
        return []
    return [
        f"The checkout differs from the run's frozen code: {some(changed, 3)}. "
        f"To go on with today's code: {advice.command('fork', run)}"
    ]
