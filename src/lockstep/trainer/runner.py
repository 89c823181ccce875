"""What the loops and the strategy ask of whatever runs a batch."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lockstep.batches.randomness import derive, seed_device, seed_host
from lockstep.batches.shards import Batch
from lockstep.distributed import processes
from lockstep.distributed.group import Group
from lockstep.distributed.watchdog import Watchdog
from lockstep.engine.backward import Fault
from lockstep.lightning_api import pl
from lockstep.messages import UsageError, notice
from lockstep.trainer import internals, latch
from lockstep.trainer.hooks import Listeners
from lockstep.trainer.resume_state import ResumeState


class NotFiniteError(UsageError):
    """Training diverged."""


@dataclass
class Layout:
    """Where a run's shards run, and what seeds them."""

    group: Group
    devices: list[torch.device]  # of this process
    shard_count: int
    seed: int
    prediction_seed: int  # new for each `predict`, or sampling twice would give the same twice
    ordered: bool  # add the gradients in shard order, for results that are equal bit for bit


class Runner:
    """Runs the batches of one `fit`, `validate`, `test` or `predict`. The strategy holds it as `executor`."""

    batch: Batch
    skipped = False  # whether a backward pass of this batch was dropped for not being finite

    def __init__(self, trainer: pl.Trainer, layout: Layout, watchdog: Watchdog, skip_nonfinite: bool) -> None:
        self.trainer, self.layout, self.watchdog, self.skip_nonfinite = trainer, layout, watchdog, skip_nonfinite
        self.group, self.device = layout.group, layout.devices[0]
        self.is_cut: bool = trainer.strategy.may_cut  # type: ignore[attr-defined]
        self.module = trainer.lightning_module
        self.predictions: Any = None  # of the last batch
        self.listeners = Listeners(trainer)
        self.carry = ResumeState(self.module, self.device)
        self.disputed: set[str] = set()  # monitored keys on which the ranks have differed
        self.latch = latch.Latch()
        self._scaler = getattr(trainer.precision_plugin, "scaler", None)
        self._transfer = internals.Transfer(trainer)

    def reseed(self, *key: object) -> int:
        """Hooks draw the same random numbers on every rank, and in a resumed run."""
        seed = derive(self.layout.seed, *key)
        seed_host(seed)
        seed_device(self.device, seed)
        return seed

    def transfer(self, data: Any, loader: int) -> Any:
        """Move data to the main device, through the batch transfer hooks."""
        return self._transfer(self.module, self.device, data, loader)

    def begin(self, batch: Batch, key: tuple, loader: int) -> Any:
        """Start on the batch that `key` names. Returns it as hooks see it: this rank's rows, in the user's own type."""
        raise NotImplementedError

    def train(self, arguments: tuple, outputs_wanted: bool, last: bool) -> Any:
        """Run `training_step`. `last` says that the optimizer steps after this batch."""
        raise NotImplementedError

    def evaluate(self, hook: str, arguments: tuple, outputs_wanted: bool, from_all_ranks: bool = False) -> Any:
        """Returns this rank's outputs. With `from_all_ranks`, `predictions` then holds the whole batch's."""
        raise NotImplementedError

    def assign_gradients(self) -> None:
        """Put the last batch's gradients on the parameters, if they are not there yet."""

    def backward(self, loss: Tensor, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        """What happens between `on_before_backward` and `on_after_backward`."""
        if self.module.automatic_optimization:
            self.assign_gradients()  # the shards have run their own backward passes
        else:
            self.trainer.precision_plugin.backward(loss, self.module, optimizer, *args, **kwargs)

    def end_step(self) -> None:
        """Called once for each training batch, after the optimizer's turn."""

    def can_latch(self) -> bool:
        """Whether a training step can leave its check for later. See Note [Finite without waiting]."""
        is_plain = self.module.automatic_optimization and not self.skip_nonfinite and self._scaler is None
        return is_plain and latch.fits(self.trainer.optimizers[0])

    def check_finite(self) -> None:
        """Called before anything is logged, validated or saved."""
        self.latch.read()

    def all_gather(self, tensor: Tensor, sync_grads: bool) -> Tensor:
        return tensor if self.group.size == 1 else torch.stack(self.group.exchange("all_gather", tensor))

    def check_not_whole(self, method: str, by_rank: Tensor) -> None:
        """Warn if a collective outside a step got values that were the whole data set's already."""

    def batch_hooks(self, name: str) -> AbstractContextManager:
        """Wraps the calls of a batch hook."""
        return nullcontext()

    def take_hook_report(self) -> Any:
        """What the batch hooks did on this rank's rows, if anything."""

    def replay_hook_reports(self, reports: list[Any]) -> None:
        """Apply what `take_hook_report` gave on each rank."""

    def state(self) -> dict[str, Any]:
        """Plain values that a resumed run needs, and gives to `load_state`."""
        return {}

    def load_state(self, state: dict[str, Any]) -> None:
        """`state` is empty for a checkpoint that has none."""

    def close(self) -> None:
        """End any threads, and leave the module as it came."""
        self.latch.release()

    def agree_on_stop_and_save(self, topic: str, save: bool = False) -> tuple[int, bool]:
        """Take one decision on all ranks. Returns the stop signal that any received, and whether any wants to save."""
        self.watchdog.progress(topic)
        if self.group.size == 1:
            return processes.received, save
        own = (self.trainer.should_stop, processes.received, save, self.take_hook_report())
        stops, signals, saves, reports = zip(*self.group.exchange(topic, own), strict=True)
        self.trainer.should_stop = any(stops)
        self.replay_hook_reports([report for report in reports if report is not None])
        return max(signals), any(saves)

    def not_finite(self, step: int, fault: Fault) -> None:
        """End the run, or say that the batch is skipped."""
        what, shards, samples = fault
        problem = (
            f"The {what} is not finite at step {step} (epoch {self.trainer.current_epoch}), in "
            f"shard {', '.join(map(str, shards))}, with the training samples "
            f"{', '.join(map(str, samples[:128]))}{' and more' if len(samples) > 128 else ''}."
        )
        if not self.skip_nonfinite:
            raise NotFiniteError(
                f"{problem} The weights are unharmed. Check these samples, lower the learning rate, "
                "or set nonfinite=skip to leave such batches out."
            )
        notice(f"{problem} The batch is skipped.")
