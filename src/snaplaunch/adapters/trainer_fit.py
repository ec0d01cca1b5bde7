"""One call of a trainer's loop. The adapters of Lightning and transformers hook theirs to it."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from snaplaunch.adapters import fit_checkpoints
from snaplaunch.adapters.fit import PEERS_SECONDS, Fit
from snaplaunch.adapters.fit_checkpoints import ResumePoint
from snaplaunch.adapters.fit_state import FitState, State
from snaplaunch.client import SAVING
from snaplaunch.ranks.group import Peers
from snaplaunch.ranks.loading.loaders import Source
from snaplaunch.ranks.patching import Call, wrapping
from snaplaunch.ranks.tracer import Tracer
from snaplaunch.runs.traces import EPOCH_END


class TrainerFit(Fit):
    """A subclass hooks its framework, and calls `prepare`, `end_set_up`, `boundary`, `finish`."""

    state: FitState
    first_weights: ResumePoint | None = None  # those of `init_from`, for set-up to take

    @abstractmethod
    def open_epoch(self, places: Sequence[State]) -> Iterator[Any]:
        """Make the framework's iterator over this epoch anew, from the saved places."""

    def _restore(self) -> None:
        self.state.restore(self.open_epoch)

    def _wrap(self, owner: Any, name: str, wrapper: Call) -> None:
        self.patches.enter_context(wrapping(owner, name, wrapper))

    def only_watch(self, reason: str) -> None:
        """Follow the steps and metrics of a set-up that we cannot save."""
        self.rank.cannot_save(reason)
        self.rank.say(f"following the steps and metrics of {self._description}.")

    def prepare(self, data: object, end: object) -> None:
        """Find the checkpoint to resume from, once the ranks have joined and the model exists."""
        rank, state = self.rank, self.state
        try:
            self._peers = Peers(PEERS_SECONDS)
            mark = fit_checkpoints.mark_of(state.framework, rank.fits, state.model(), data, end)
        except Exception as error:  # as for weights that are offloaded, or of a type of their own
            self.only_watch(f"the adapter cannot read its model or reach its ranks ({error!r})")
            return
        if self._peers.size != rank.spec.ranks:
            rank.warn(
                f"each of the {rank.spec.ranks} ranks trains by itself. Tell the trainer of them, "
                "as with Lightning's devices and num_nodes, or transformers' use_cpu."
            )
            self.only_watch(f"the trainer does not use the run's {rank.spec.ranks} ranks")
            return
        self._take_on(mark)
        self.patches.enter_context(state.resuming.watching())
        self._start_from(*self._peers.on_first(self._choose))

    def _choose(self) -> tuple[ResumePoint | None, ResumePoint | None]:
        rank, mark = self.rank, self.state.mark
        own = fit_checkpoints.choose(rank.run, mark, rank.step, rank.warn)
        return own, fit_checkpoints.given(rank.run, mark)

    def _start_from(self, own: ResumePoint | None, given: ResumePoint | None) -> None:
        rank, is_fork = self.rank, self.rank.forked
        if given and (rank.settings.init_weights_only or (given.manifest.final and not is_fork)):
            self.first_weights, given = given, None
            if not own:
                rank.say("starting at step 0, with the weights of init_from.")
        if given and not own and not is_fork:
            rank.say("going on from init_from, whose optimizer and schedule apply here too.")
        if origin := own or given:
            self.state.open(origin)

    def take_first_weights(self) -> None:
        if self.first_weights:
            self.state.take_weights(self.first_weights)

    def end_set_up(self, rebuild: Callable[[], None] = lambda: None) -> None:
        """Call this after the hooks that begin training, and before those that begin an epoch.

        In a resume, `rebuild` makes again what the framework had made since set-up.
        """
        if not self.saves:
            return
        self.state.note_set_up()
        if self.state.saved:
            rebuild()
            self.state.restore_early()
        if self.had_ended:
            self.rank.say("this training had ended in an earlier attempt, and is not repeated.")
            self.state.restore(None)
            self._count_steps()
            self.rank.beat(busy=True)

    def begin_epoch(self, loaders: Sequence[Any], places: Sequence[State] = ()) -> list[Source]:
        """Return what the framework must iterate over in place of its training loaders."""
        if self._has_begun:
            Tracer.passed(EPOCH_END)
        return self.state.resuming.loaders.begin_epoch(loaders, places)

    def fetching(self, count: int) -> None:
        """Call this as the framework takes some batches."""
        if self.saves:
            self.state.resuming.loaders.fetching(count)

    def evaluating(self, original: Call, *args: Any, **options: Any) -> Any:
        """Wrap one batch of a validation, so that a hang in it is noticed."""
        self.working()
        result = original(*args, **options)
        self.rank.beat(busy=True)
        return result

    def saving(self, original: Call, *args: Any, **options: Any) -> Any:
        """Wrap the framework's own save, so that its time counts as saving."""
        with self.rank.status_block.doing(SAVING):
            return original(*args, **options)

    def log(self, values: State) -> None:
        if self._has_begun:
            self.rank.step = self._offset + self.step
        self.rank.log(values)
