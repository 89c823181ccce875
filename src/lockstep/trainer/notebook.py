"""ddp in a notebook, where there is no script to run again for each rank."""

import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from lockstep.distributed import processes
from lockstep.lightning_api import pl
from lockstep.messages import UsageError
from lockstep.trainer.checkpointing.resume_state import ResumeState

CPU = torch.device("cpu")


def is_interactive() -> bool:
    return hasattr(sys, "ps1") or bool(sys.flags.interactive)


class ForkLauncher(pl.strategies.launchers.launcher._Launcher):
    """Forks the ranks for each call of the Trainer, and brings rank 0's results back to the notebook.

    Lightning's own cannot return predictions or fit twice, and loses all state of the callbacks but one path.
    """

    def __init__(self, strategy: Any) -> None:
        self.strategy = strategy
        self._ranks: list[Any] = []

    @property
    def is_interactive_compatible(self) -> bool:
        return True

    def launch(self, function: Callable, *args: Any, trainer: Any = None, **kwargs: Any) -> Any:
        if torch.cuda.is_initialized():
            raise UsageError(
                "ddp cannot start from this notebook, which has already used CUDA. Restart its kernel and leave "
                "the GPUs to the Trainer, or use lockstep.DPStrategy()."
            )
        _ = self.strategy.cluster_environment.main_port  # chosen once, before the ranks would each choose their own
        with tempfile.TemporaryDirectory() as name:
            folder, count = Path(name), len(self.strategy.parallel_devices)
            job = (folder, trainer, lambda: function(*args, **kwargs))
            tempfile.tempdir = name  # torch unpickles a rank's error from there, and others could write to /tmp
            ranks: Any = torch.multiprocessing.start_processes(self._run, job, count, join=False, start_method="fork")
            tempfile.tempdir = str(folder.parent)
            self._ranks = ranks.processes
            try:
                while not ranks.join():
                    pass
            except (torch.multiprocessing.ProcessRaisedException, torch.multiprocessing.ProcessExitedException):
                if refusals := sorted(folder.glob("refusal *")):
                    raise UsageError(refusals[0].read_text()) from None
                raise
            finally:
                self.kill(0)
            return _take_over(trainer, torch.load(folder / "results", map_location=CPU, weights_only=False))

    def kill(self, signum: Any) -> None:
        while self._ranks:
            rank = self._ranks.pop()
            rank.kill()
            rank.join()

    def _run(self, rank: int, folder: Path, trainer: Any, call: Callable) -> None:
        processes.die_with_parent()
        processes.announce_as_launcher()  # the notebook's cells have run before there were ranks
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
            carry = self.strategy.runner.carry
            results = {
                "returned": returned,
                "weights": trainer.lightning_module.state_dict(),
                "carried": carry.for_checkpoint(carry.capture(everything=True)),
                "callbacks": {callback.state_key: callback.state_dict() for callback in trainer.callbacks},
                "values": trainer.callback_metrics,
                "progress": trainer.fit_loop.state_dict(),
                "state": trainer.state,
            }
            torch.save(results, folder / "results")


def _take_over(trainer: Any, results: dict[str, Any]) -> Any:
    module, loop = trainer.lightning_module, trainer.fit_loop
    trainer.precision_plugin.convert_module(module)
    module.load_state_dict(results["weights"], strict=False)  # layers that `setup` made exist only in the ranks
    ResumeState(module, CPU).load(results["carried"])
    for callback in trainer.callbacks:
        if state := results["callbacks"].get(callback.state_key):
            if isinstance(callback, pl.callbacks.ModelCheckpoint):
                callback.dirpath = state["dirpath"]  # which it must have to accept the state, and finds in `setup`
            callback.load_state_dict(state)
    trainer.callback_metrics.update(results["values"])
    loop.load_state_dict(results["progress"])
    for each in (loop, loop.epoch_loop, loop.epoch_loop.val_loop):
        each.on_iteration_done()  # another `fit` goes on from here, and is no resume
    trainer.state = results["state"]
    return results["returned"]
