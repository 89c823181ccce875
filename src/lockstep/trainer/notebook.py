"""ddp in a notebook, where there is no script to run again for each rank."""

from __future__ import annotations

import os
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from lockstep.distributed import children
from lockstep.lightning_api import callbacks_of, pl
from lockstep.messages import UsageError
from lockstep.trainer.checkpointing.large_files import Checkpoint
from lockstep.trainer.checkpointing.resume_state import ResumeState, StoredState

if TYPE_CHECKING:
    from lockstep.trainer.strategies import DDPStrategy

CPU = torch.device("cpu")


class _Outcome(NamedTuple):
    """What rank 0 brings back to the notebook."""

    returned: object  # by the call of the Trainer
    weights: dict[str, Tensor]
    module_state: StoredState
    callbacks: dict[str, Checkpoint]  # their states, by `state_key`
    callback_metrics: dict[str, Tensor]
    progress: Checkpoint  # the fit loop's state
    trainer_state: pl.trainer.states.TrainerState


def is_interactive() -> bool:
    return hasattr(sys, "ps1") or bool(sys.flags.interactive)


class ForkLauncher(pl.strategies.launchers.launcher._Launcher):
    """Forks the ranks for each call of the Trainer, and brings rank 0's results back to the notebook.

    Lightning's own cannot return predictions or fit twice, and loses all state of the callbacks but one path.
    """

    def __init__(self, strategy: DDPStrategy) -> None:
        self.strategy = strategy
        self._ranks: list[BaseProcess] = []

    @property
    def is_interactive_compatible(self) -> bool:
        return True

    def launch(
        self, function: Callable[..., object], *args: object, trainer: pl.Trainer | None = None, **kwargs: object
    ) -> object:
        assert trainer is not None
        if torch.cuda.is_initialized():
            raise UsageError(
                "ddp cannot start from this notebook, which has already used CUDA. Restart its kernel and leave "
                "the GPUs to the Trainer, or use lockstep.DPStrategy()."
            )
        _ = self.strategy.cluster_environment.main_port  # chosen once, before the ranks would each choose their own
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            self._run_ranks(folder, trainer, partial(function, *args, **kwargs))
            outcome: _Outcome = torch.load(folder / "results", map_location=CPU, weights_only=False)
            _take_over(trainer, outcome)
            return outcome.returned

    def kill(self, signum: int) -> None:
        """Kill the ranks, whatever the signal."""
        while self._ranks:
            rank = self._ranks.pop()
            rank.kill()
            rank.join()

    def _run_ranks(self, folder: Path, trainer: pl.Trainer, call: Callable[[], object]) -> None:
        """Fork the ranks, and wait for them. They leave their results or their refusals in `folder`."""
        count = len(self.strategy.parallel_devices)
        tempfile.tempdir = str(folder)  # torch unpickles a rank's error from there, and others could write to /tmp
        ranks = torch.multiprocessing.start_processes(
            self._run_rank, (folder, trainer, call), count, join=False, start_method="fork"
        )
        tempfile.tempdir = str(folder.parent)
        self._ranks = ranks.processes
        try:
            while not ranks.join():
                pass
        except (torch.multiprocessing.ProcessRaisedException, torch.multiprocessing.ProcessExitedException):
            refusals = sorted(folder.glob("refusal *"))
            if refusals:
                raise UsageError(refusals[0].read_text()) from None
            raise
        finally:
            self.kill(0)

    def _run_rank(self, rank: int, folder: Path, trainer: pl.Trainer, call: Callable[[], object]) -> None:
        children.die_with_parent()
        children.announce_as_launcher()  # the notebook's cells have run before there were ranks
        tempfile.tempdir = str(folder.parent)
        torch.set_num_threads(1)  # OpenMP hangs in a forked process if its parent has used it
        os.environ["LOCAL_RANK"] = str(rank)
        self.strategy.set_world_ranks()
        try:
            returned = call()
        except UsageError as error:
            (folder / f"refusal {rank}").write_text(str(error))
            raise
        if rank == 0:
            module_state = self.strategy.runner.module_state
            outcome = _Outcome(
                returned=returned,
                weights=trainer.lightning_module.state_dict(),
                module_state=module_state.for_checkpoint(module_state.capture(everything=True)),
                callbacks={callback.state_key: callback.state_dict() for callback in callbacks_of(trainer)},
                callback_metrics=trainer.callback_metrics,
                progress=trainer.fit_loop.state_dict(),
                trainer_state=trainer.state,
            )
            torch.save(outcome, folder / "results")


def _take_over(trainer: pl.Trainer, outcome: _Outcome) -> None:
    """Make the notebook's Trainer and module as rank 0's were at its end."""
    module = trainer.lightning_module
    trainer.precision_plugin.convert_module(module)
    module.load_state_dict(outcome.weights, strict=False)  # layers that `setup` made exist only in the ranks
    ResumeState(module, CPU).load(outcome.module_state)

    for callback in callbacks_of(trainer):
        state = outcome.callbacks.get(callback.state_key)
        if not state:
            continue
        if isinstance(callback, pl.callbacks.ModelCheckpoint):
            callback.dirpath = state["dirpath"]  # which it must have to accept the state, and finds in `setup`
        callback.load_state_dict(state)
    trainer.callback_metrics.update(outcome.callback_metrics)

    fit_loop = trainer.fit_loop
    fit_loop.load_state_dict(outcome.progress)
    for loop in (fit_loop, fit_loop.epoch_loop, fit_loop.epoch_loop.val_loop):
        loop.on_iteration_done()  # another `fit` goes on from here, and is no resume
    trainer.state = outcome.trainer_state
