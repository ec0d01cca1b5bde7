"""The metrics that follow-ups add to their parents, in columns that each hold one evaluation."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from snaplaunch.common.errors import Refusal
from snaplaunch.common.records import read_if_whole
from snaplaunch.config.files import read_frozen
from snaplaunch.config.shown import NAMING, NOT_OF_THE_RESULT, formulas_of
from snaplaunch.config.tree import ABSENT, Tree, flatten, under
from snaplaunch.release.manifest import file_hash
from snaplaunch.runs.folder import Run
from snaplaunch.runs.follow_ups import follow_ups_in
from snaplaunch.runs.history import History, Outcome
from snaplaunch.runs.metrics.rows import Row
from snaplaunch.runs.output import Output
from snaplaunch.runs.state import Status

_IGNORED = (*NAMING, *NOT_OF_THE_RESULT, "git_hash", "recovery")
_INHERITED = "(as its parent)"


@dataclass(frozen=True)
class FollowUp:
    run: Run
    config: Tree
    label: str  # of its evaluation
    columns: dict[str, str]  # by the names that it logged. Empty until it has finished
    only_adds: bool  # whether it logs nothing that its parent does

    def rows(self) -> Iterator[Row]:
        """Yield its rows, with each metric named as its column."""
        for row in Output(self.run.output).rows() if self.columns else ():
            yield {"step": row["step"]} | {
                column: row[n] for n, column in self.columns.items() if n in row
            }


@dataclass(frozen=True)
class _Procedure:
    """What a follow-up did to its parent: its script, and the ways to describe each setting."""

    script: str | None  # a hash
    settings: dict[str, set[str]]

    @classmethod
    def of(cls, run: Run, config: Tree, parent: Run) -> "_Procedure":
        formulas = formulas_of(run)
        own, parents = flatten(config), flatten(_config_of(parent))
        settings = {}
        for key in (key for key in {**own, **parents} if not under(key, _IGNORED)):
            value, parents_value = own.get(key, ABSENT), parents.get(key, ABSENT)
            if key == "script_args" and config.get("hydra_app") and isinstance(value, list):
                before = parents_value if isinstance(parents_value, list) else []
                value = [word for word in value if word not in before]  # each is compared as a key
            text = repr(value).replace(str(run.path), "RUN").replace(str(parent.path), "PARENT")
            settings[key] = {text.replace(parent.identity().name, "PARENT")}
            if value == parents_value:
                settings[key].add(_INHERITED)
            if "${" in (formula := str(formulas.get(key))) and "${oc.env" not in formula:
                settings[key].add(formula)  # the keys that it reads are compared by themselves
        script = config.get("script") or config.get("hydra_app")
        return cls(file_hash(run.release_root().path / str(script)), settings)

    def matches(self, other: "_Procedure") -> bool:
        absent = {repr(ABSENT), _INHERITED}
        return self.script == other.script and all(
            self.settings.get(key, absent) & other.settings.get(key, absent)
            for key in {*self.settings, *other.settings}
        )


@dataclass(frozen=True)
class _Evaluation:
    label: str
    members: dict[Run, _Procedure] = field(default_factory=dict)  # by parent

    def takes(self, parent: Run, procedure: _Procedure) -> bool:
        return parent not in self.members and all(map(procedure.matches, self._samples()))

    def _samples(self) -> list[_Procedure]:
        """Return a few members to compare with, or a large sweep would take quadratic time."""
        return [procedure for _, procedure in zip(range(8), self.members.values(), strict=False)]


def follow_ups_of(statuses: Sequence[Status]) -> dict[Run, list[FollowUp]]:
    """Return the follow-ups of these runs, by each parent's resolved folder.

    The newest evaluation to log a name gets it as its column, unless one of the runs has logged it
    itself. Any other column is called LABEL:NAME.
    """
    parents = {Run(status.run.path.resolve()): status.history for status in statuses}
    homes = {status.run.release_root().path.parent for status in statuses}
    pairs = [
        (run, parent)
        for home in homes
        for parent, followers in follow_ups_in(home).items()
        for run in followers
        if parent in parents and not _is_outdated(run, parents[parent])
    ]
    if not pairs:
        return {}
    pairs.sort(key=lambda pair: pair[0].identity().created, reverse=True)
    followers = {run for run, _ in pairs}
    logged = {run: _names_logged(run) for run in {*parents, *followers}}
    owners: dict[str, str | None] = {
        name: None for run in parents.keys() - followers for name in logged[run]
    }
    evaluations: list[_Evaluation] = []
    found: dict[Run, list[FollowUp]] = {}
    for run, parent in pairs:
        config, label, columns = _config_of(run), "", {}
        attempts = _history_of(run).attempts
        if attempts and attempts[-1].outcome == Outcome.FINISHED:  # or it saw only part of the data
            label = _join(evaluations, run, parent, _Procedure.of(run, config, parent)).label
            columns = {
                name: name if owners.setdefault(name, label) == label else f"{label}:{name}"
                for name in logged[run]
            }
        only_adds = set(logged[run]).isdisjoint(logged[parent])
        found.setdefault(parent, []).append(FollowUp(run, config, label, columns, only_adds))
    return found


def _join(
    evaluations: list[_Evaluation], run: Run, parent: Run, procedure: _Procedure
) -> _Evaluation:
    """Add a follow-up to the evaluation that it is part of, or start one that is named after it."""
    evaluation = next((known for known in evaluations if known.takes(parent, procedure)), None)
    if evaluation is None:
        label = run.release_root().identity().experiment_name
        is_taken = any(known.label == label for known in evaluations)
        evaluations.append(evaluation := _Evaluation(run.identity().name if is_taken else label))
    evaluation.members[parent] = procedure
    return evaluation


def _is_outdated(run: Run, parent: History) -> bool:
    """Whether the parent was trained further after this follow-up started."""
    attempts = _history_of(run).attempts
    return bool(attempts and parent.attempts and parent.attempts[-1].started > attempts[0].started)


def _history_of(run: Run) -> History:
    return read_if_whole(run.history_file, History) or History()


def _config_of(run: Run) -> Tree:
    try:
        return read_frozen(run.config)
    except Refusal:
        return {}


def _names_logged(run: Run) -> list[str]:
    return list({name: None for row in Output(run.output).rows() for name in row if name != "step"})
