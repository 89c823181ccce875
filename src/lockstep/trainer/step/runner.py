"""Runs a batch: opens it, seeds it, lets Lightning call the hooks and the step, and closes it.

Note [The life of a batch]
A loop fetches a `Batch`, which names the samples and is not yet their data. Training, evaluation and prediction all
give it to `Runner.run_batch`, together with a function that does Lightning's work on it. Then:

1. Open (`_open`). All ranks call `Batch.open` together, since each may hold only its own rows. The random numbers are
   seeded by the batch's key, so they are the same on every rank and in a resumed run.
2. Transfer. Lightning converts the precision, and calls `on_before_batch_transfer`, `transfer_batch_to_device` and
   `on_after_batch_transfer`. These count as part of the step: all ranks run them alike, and rows stay in their shards.
3. Cut (`finish_transfer`, which the strategy's `batch_to_device` calls). With several shards, each tensor that has a
   row for each sample, and has not arrived in shards, becomes `Sharded`. This comes last, to cut what those hooks made.
4. Step. Lightning calls the start hooks, the step (`train` or `evaluate`), `backward`, the optimizer and the end hooks.
   A hook may run on one rank alone: see Note [Outside a step].
5. Close (`_close`). Lightning has let go of the data and the outputs. In one exchange the ranks agree on whether to
   stop or save, and on the tensors that someone still holds, which become plain ones. After an error there is none.

A step that takes `dataloader_iter` fetches by itself, as often as it likes. It runs as a batch of no rows, which has no
transfer, and `Feed` opens what the step fetches.

`Runner` is all that one shard needs. `CutRunner` extends each stage for several.
"""

from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from lockstep.batches.loaders.interface import Batch
from lockstep.batches.randomness import derive, seed_device, seed_host
from lockstep.distributed import stop_signals
from lockstep.distributed.group import Group
from lockstep.distributed.watchdog import Watchdog
from lockstep.lightning_api import pl
from lockstep.patches import patch
from lockstep.sharding import batch_state
from lockstep.sharding.draws import rnn_dropout
from lockstep.sharding.mesh import Mesh
from lockstep.trainer import hooks
from lockstep.trainer.checkpointing.resume_state import ResumeState
from lockstep.trainer.installed import fit_loop_of, results_of
from lockstep.trainer.modes import Modes
from lockstep.trainer.running_stats import RunningStats
from lockstep.trainer.step import finite
from lockstep.trainer.step.finite_check import BatchPlace, FiniteCheck
from lockstep.trainer.step.offload import offloading

T = TypeVar("T")

# What seeds a batch: ("train", epoch, index), ("evaluate", loader, index) or (prediction seed, loader, index).
# Results depend on its `repr`, so it stays a plain tuple.
BatchKey = tuple[str | int, int, int]

_NO_ROWS = Batch([], lambda: None, numbered=False)


@dataclass
class RunSettings:
    """Where a run's shards run, and what seeds them."""

    group: Group
    devices: list[torch.device]  # of this process
    mesh: Mesh | None  # if batches are cut
    seed: int
    prediction_seed: int  # new for each `predict`, or sampling twice would give the same twice
    offloads: bool  # activations that do not fit go to host memory


class Opened:
    """A batch's data on its way to Lightning. It is taken once, so that we keep nothing alive that a hook replaces."""

    def __init__(self, data: object) -> None:
        self._data = data

    def take(self) -> object:
        data = self._data
        self._data = None
        return data


class BatchEnd(NamedTuple):
    """What a loop says when Lightning has finished with a batch."""

    topic: str  # of the ranks' exchange, such as "the end of step 3"
    wants_to_save: bool = False


class Decision(NamedTuple):
    """What all ranks do next."""

    signal: int  # the stop signal that any rank has received, or 0
    save: bool  # whether any rank wants to save


class Runner:
    """Runs the batches of one `fit`, `validate`, `test` or `predict`. The strategy holds it as `runner`."""

    batch: Batch  # the latest

    def __init__(self, trainer: pl.Trainer, settings: RunSettings, watchdog: Watchdog, skip_nonfinite: bool) -> None:
        self.trainer = trainer
        self.module = trainer.lightning_module
        self.settings = settings
        self.group = settings.group
        self.device = settings.devices[0]
        self.watchdog = watchdog
        self.undo = ExitStack()  # closed when the run ends
        self.hook_uses = hooks.Uses(trainer)
        self.module_state = ResumeState(self.module, self.device)
        self.finite = FiniteCheck(trainer, self.module_state, skip_nonfinite, self._probe, self._report)
        self.undo.callback(self.finite.close)
        self.modes = Modes(self.module, trainer.optimizers, self.undo) if trainer.state.fn == "fit" else None
        self.disputed: set[str] = set()  # monitored keys on which the ranks have differed
        self._running_stats: RunningStats | None = None

        # Of the latest batch
        self._place: BatchPlace = (0, 0)
        self._loader = 0
        self._seed = 0
        self._transfer = ExitStack()  # open from stage 1 to stage 3
        self._is_in_transfer = False

        self._plugin_backward: Callable[..., None] = trainer.precision_plugin.backward
        patch(trainer.precision_plugin, "backward", self.backward, self.undo)
        hooks.skip_empty_hooks(trainer, self.undo)
        if self.device.type == "cuda":
            self.undo.enter_context(rnn_dropout.in_layers())

    def close(self) -> None:
        """End the run, and leave the module as it came."""
        self.undo.close()

    def reseed(self, *key: object) -> int:
        """Seed the global generators from the run's seed and `key`, and return the seed that they got."""
        seed = derive(self.settings.seed, *key)
        seed_host(seed)
        seed_device(self.device, seed)
        return seed

    # See Note [The life of a batch]

    def run_batch(self, key: BatchKey, loader: int, fetched: object, work: Callable[[Opened], BatchEnd]) -> Decision:
        """Take a batch from its opening to its close. All ranks call this together.

        loader: the batch's `dataloader_idx`.
        fetched: a `Batch`. For a step that fetches by itself, any other value, which `work` gets as it is.
        work: Lightning's part, from the transfer to the end hooks.
        """
        self._place = key[1:]
        self._loader = loader
        self.finite.skipped = False
        self.after_epoch_hooks()
        self._is_in_transfer = True
        try:
            if type(fetched) is Batch:
                opened = Opened(self._open(key, fetched))
            else:
                self.finish_transfer(self._open(key, _NO_ROWS))
                opened = Opened(fetched)
            end = work(opened)
        finally:
            self._leave_transfer()  # which an error may have cut short
        return self._close(end)

    def _open(self, key: BatchKey, batch: Batch) -> object:
        self.batch = batch
        data = batch.open()
        self._seed = self.reseed(key)
        self._weigh_logs(batch.rows or 1)
        return data

    def finish_transfer(self, data: object) -> object:
        """Return the data as the start hooks and the step get it. It is on the device by now."""
        if not self._is_in_transfer:  # the user's own call of `batch_to_device`
            return data
        data = self._cut(data)
        self._leave_transfer()
        self._before_start_hooks()
        return data

    def _cut(self, data: object) -> object:
        return data

    def _leave_transfer(self) -> None:
        if self._is_in_transfer:
            self._is_in_transfer = False
            self._transfer.close()

    def _close(self, end: BatchEnd) -> Decision:
        return self._agree(end.topic, end.wants_to_save, None)[0]

    def _weigh_logs(self, rows: int) -> None:
        """Logged values count by their batch's rows. Between batches there are none."""
        results = results_of(self.trainer)
        if results is not None:  # prediction logs nothing
            results.rows = rows

    # Steps

    def train(self, arguments: tuple[object, ...]) -> pl.utilities.types.STEP_OUTPUT:
        """Call `training_step`."""
        self._running_stats = None
        self.finite.before_step()
        step: Callable[..., pl.utilities.types.STEP_OUTPUT] = pl.strategies.Strategy.training_step
        if self.finite.tracer is not None:
            step = partial(self.finite.tracer.run, step)
        assert self.modes is not None
        with self.modes.watching(), offloading() if self.settings.offloads else nullcontext():
            output = self._step(step, arguments, self._seed)
        if not self.module.automatic_optimization:
            self.end_step()
        return output

    def evaluate(self, step: Callable[..., T], start_hook: str, arguments: tuple[object, ...]) -> T:
        """Call a step of validation, test or prediction, which is a method of Lightning's `Strategy`."""
        self.after_start_hooks(start_hook)
        if self._running_stats is None or self._running_stats.changed():
            self._running_stats = RunningStats(self.module)
        output = self._step(step, arguments, derive(self.settings.seed, self._loader))
        if self._running_stats.changed():
            self._running_stats.restore()
        self._before_end_hooks()
        return output

    def _step(self, step: Callable[..., T], arguments: tuple[object, ...], noise_seed: int) -> T:
        batch_state.samples = batch_state.Samples(self.batch.indices, noise_seed) if self.batch.numbered else None
        try:
            return self._call(step, self.trainer.strategy, *arguments)
        finally:
            batch_state.samples = None

    def _call(self, step: Callable[..., T], *arguments: object) -> T:
        return step(*arguments)

    def backward(self, loss: Tensor, *args: object, **kwargs: object) -> None:
        """Takes the place of the precision plugin's, between `on_before_backward` and `on_after_backward`."""
        backward = partial(self._backward, partial(self._plugin_backward, loss, *args, **kwargs))
        self.finite.check_backward(backward, loss, self._place, self.batch.indices)

    def _backward(self, backward: Callable[[], None]) -> None:
        backward()

    def end_step(self) -> None:
        """Called for each training batch, after the optimizer's turn."""
        self.finite.after_step()
        self._before_end_hooks()

    # Around hooks, several ranks have to be kept together. One has nothing to do.

    def before_epoch_hooks(self) -> None:
        """Called before hooks that belong to no batch."""

    def after_epoch_hooks(self) -> None:
        """Called after those, before the next batch and at the end of training. A second call does nothing."""

    def _before_start_hooks(self) -> None:
        """Called before `on_train_batch_start` and its kin."""

    def after_start_hooks(self, hook: str) -> None:
        """Called after those, before the step."""

    def _before_end_hooks(self) -> None:
        """Called before `on_train_batch_end` and its kin."""

    # Decisions

    def agree_on_stop_and_save(self, topic: str, save: bool = False) -> tuple[int, bool]:
        """Take one decision on all ranks, between batches. Returns a `Decision`."""
        return self._agree(topic, save, None)[0]

    def _agree(self, topic: str, save: bool, report: T) -> tuple[Decision, tuple[T, ...]]:
        """Return the decision, and every rank's `report`, which travels in the same exchange."""
        self.watchdog.progress(topic)
        self._weigh_logs(0)
        own = (self.trainer.should_stop, stop_signals.received, save, report)
        stops, signals, saves, reports = zip(*self.group.all_gather_object(topic, own), strict=True)
        self.trainer.should_stop = any(stops)
        return Decision(max(signals), any(saves)), reports

    # The parts of `FiniteCheck` that depend on where the gradients and the rows are

    def _probe(self, loss: Tensor, grads: list[Tensor]) -> Tensor:
        return finite.probe(loss, grads, self.device)

    def _report(self, loss: float, step: int, place: BatchPlace, samples: list[int]) -> None:
        self.finite.stop_or_skip(loss, step, place, samples)

    def data_at(self, place: BatchPlace) -> object:
        """Return a training batch's data, or None if the loader cannot go back to it. All ranks call this together."""
        feed = fit_loop_of(self.trainer).feed
        assert feed is not None
        batch = feed.load_again(*place)
        if batch is not None:
            return batch.open()
        if place == self._place:
            return self.batch.open()
        return None
