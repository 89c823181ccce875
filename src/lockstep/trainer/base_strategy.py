"""What all of Lockstep's strategies do: set a run up, pass its batches to a `Runner`, and undo it all afterwards.

One strategy can serve several runs in a row. Whatever a run changes is noted in one of two stacks: `_undo` is closed
when Lightning tears the strategy down, and `_undo_last` after the hooks that follow that.
"""

import os
import sys
import threading
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lockstep.distributed import children, group, stop_signals
from lockstep.distributed.connections import PeerLostError
from lockstep.distributed.watchdog import Watchdog
from lockstep.lightning_api import datamodule_of, pl, profiler_of
from lockstep.messages import UsageError
from lockstep.sharding.mesh import Mesh
from lockstep.trainer import checks, internals, loops, metrics, process, shard_count, user_loaders
from lockstep.trainer.checkpointing import partial_checkpoints
from lockstep.trainer.checkpointing.checkpoint_io import AtomicCheckpointIO
from lockstep.trainer.checkpointing.strategy import Checkpointing
from lockstep.trainer.loops.stopping import resumable_checkpoints
from lockstep.trainer.shard_count import Shards
from lockstep.trainer.step.cut import CutRunner
from lockstep.trainer.step.runner import Runner, RunSettings

_Strategy = pl.strategies.Strategy
_StepOutput = pl.utilities.types.STEP_OUTPUT

# What belongs to this process or to a run, and is left out when a Trainer is pickled.
_NOT_PICKLED = ("runner", "mesh", "group", "watchdog", "origins", "_undo", "_undo_last")


class ShardedStrategy(Checkpointing):
    """Cuts each batch into shards, and has a `Runner` run them on this process's devices.

    shards: how many parts each batch is cut into. The default is the data module's `shards`, or one per device.
        With "auto", activations that would not fit go to host memory.
    timeout: seconds in which no rank works, after which the run is ended. None waits for ever.
    nonfinite: "stop" or "skip", for a batch whose loss or gradient is NaN or infinite.
    seed: for the order of samples and the steps' random numbers. The default is torch's seed at the start.
    sync_batchnorm: False gives BatchNorm one shard at a time, which is quicker and depends on their number.
    strict: stop, instead of running it whole, at a function that `per_shard` cannot run on shards.
    rehearse: check such a function on a few rows at its first call.
    """

    cut_runner_class: type[Runner] = CutRunner
    shard_count: int  # of the current run
    mesh: Mesh | None = None  # of the current run, if its batches are cut
    # The Trainer sets these, so they are never None in a run.
    cluster_environment: pl.plugins.ClusterEnvironment
    parallel_devices: list[torch.device]

    def __init__(
        self,
        shards: Shards = None,
        timeout: float | None = 300,
        nonfinite: Literal["stop", "skip"] = "stop",
        seed: int | None = None,
        *,
        sync_batchnorm: bool = True,
        strict: bool = False,
        rehearse: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if nonfinite not in ("stop", "skip") or not shard_count.is_valid(shards):
            raise UsageError(
                f"Expected shards >= 1 or 'auto', and nonfinite 'stop' or 'skip', not {shards!r} and {nonfinite!r}."
            )
        checks.admit_to_other_spelling(type(self))
        self.shards = shards
        self.timeout = timeout
        self.nonfinite = nonfinite
        self.seed = seed
        self.sync_batchnorm = sync_batchnorm
        self.strict = strict
        self.rehearse = rehearse
        self.num_nodes = 1
        self._init_unpickled_state()

    def _init_unpickled_state(self) -> None:
        """Make what a pickle leaves out, for a new strategy and for a copy."""
        self.group = group.Group()
        self.watchdog = Watchdog(self.group, self.timeout)
        self._undo = ExitStack()
        self._undo_last = ExitStack()

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in super().__getstate__().items() if name not in _NOT_PICKLED}

    def __setstate__(self, state: dict[str, object]) -> None:
        super().__setstate__(state)
        self._init_unpickled_state()

    @property
    def devices(self) -> list[torch.device]:
        """Those of this process."""
        raise NotImplementedError

    @property
    def root_device(self) -> torch.device:
        return self.devices[0]

    @property
    def requested_shards(self) -> Shards:
        return shard_count.requested(self.shards, datamodule_of(self.trainer))

    @property
    def pinned_shards(self) -> int | None:
        return shard_count.pinned(self.requested_shards)

    # Starting and ending, in the order of Lightning's calls

    def setup_environment(self) -> None:
        """The first call of a run, before any hook."""
        super().setup_environment()
        checks.check_spelling(self.trainer)
        internals.note_untested_release()
        self.watchdog.stop()
        self.watchdog = Watchdog(self.group, self.timeout)
        self.watchdog.progress("the set-up")
        own_seed = torch.initial_seed() if self.seed is None else self.seed
        self.seed = self.group.broadcast("the seed", own_seed)
        self._make_mesh()
        if self._checkpoint_io is None:
            self.checkpoint_io = AtomicCheckpointIO()
        loops.install(self.trainer)
        self.become_one_program(self.trainer)

    def _make_mesh(self) -> None:
        deterministic = torch.are_deterministic_algorithms_enabled()
        all_devices = len(self.devices) * self.group.size
        self.shard_count = shard_count.resolve(self.requested_shards, all_devices, deterministic=deterministic)
        self.mesh = None
        if self.shard_count > 1:
            peers = self.group if self.group.size > 1 else None
            self.mesh = Mesh(
                self.shard_count, self.devices, peers, ordered=deterministic, strict=self.strict, rehearse=self.rehearse
            )

    def setup(self, trainer: pl.Trainer) -> None:
        """Called after the `setup` hooks, and after a checkpoint's weights are loaded."""
        module = trainer.lightning_module
        checks.check_module(module)
        if self.is_global_zero and trainer.state.fn == "fit":
            partial_checkpoints.note_base(module)
        prediction_seed = 0
        if trainer.state.fn == "predict":  # drawn before `set_up`, which puts the generators back after the run
            prediction_seed = self.broadcast(int(torch.randint(2**62, ())))
        process.set_up(self._undo, len(self.parallel_devices), torch.are_deterministic_algorithms_enabled())
        metrics.prepare(module, trainer.precision == "64-true", self._undo)
        super().setup(trainer)
        if self.group.size > 1:  # Lightning finds one rank, and would have all write the same report
            assert trainer.state.fn is not None
            profiler_of(trainer).setup(trainer.state.fn, self.local_rank)
        for optimizer in self.optimizers:
            # Lightning cannot clip for a fused optimizer that unscales by itself.
            optimizer._step_supports_amp_scaling = False  # type: ignore[attr-defined]
        if self.nonfinite == "skip":
            internals.clip_only_gradients_that_exist(self.precision_plugin, self._undo)
        self._make_runner(trainer, prediction_seed)

    def _make_runner(self, trainer: pl.Trainer, prediction_seed: int) -> None:
        offloads = shard_count.offloads(self.requested_shards) and self.root_device.type == "cuda"
        settings = RunSettings(self.group, self.devices, self.mesh, self.seed or 0, prediction_seed, offloads)
        runner_class = self.cut_runner_class if self.mesh else Runner
        self.runner = runner_class(trainer, settings, self.watchdog, self.nonfinite == "skip")
        self._undo.callback(self.runner.close)

    def model_to_device(self) -> None:
        """Move the module, and give every rank rank 0's weights and buffers."""
        self.trainer.lightning_module.to(self.root_device)
        self.group.broadcast_tensors(self._tensors_of_all_ranks())
        for average in self._averages():  # a copy from before the first rank's weights arrived
            self.group.broadcast_tensors([*average.parameters(), *average.buffers()])

    def _tensors_of_all_ranks(self) -> list[Tensor]:
        """Return the module's weights and buffers, after checking that every rank has the same ones."""
        module = self.trainer.lightning_module
        named = (*module.named_parameters(), *module.named_buffers())
        tensors = {name: x for name, x in named if not nn.parameter.is_lazy(x)}
        checks.check_same_layers(tensors, self.group)
        return list(tensors.values())

    def defer_signals(self) -> None:
        """Have a stop signal wait for the end of a training batch, and Ctrl-C too if the run can be saved."""
        if self.trainer.state.fn == "fit" and threading.current_thread() is threading.main_thread():
            stop_signals.defer_stop_signals(ctrl_c=bool(resumable_checkpoints(self.trainer)))

    def on_exception(self, exception: BaseException) -> None:
        super().on_exception(exception)
        self.watchdog.stop()
        self._undo_last.close()
        if stop_signals.supervised:  # the launcher explains the failure
            return
        killed_worker = children.killed_loader_worker(exception)
        if killed_worker:
            exception.add_note(killed_worker)
        if self.group.size > 1:
            if isinstance(exception, PeerLostError):  # one line, so that the real error stays in view
                print(exception, file=sys.stderr, flush=True)
                os._exit(1)
            exception.add_note(f"Raised on rank {self.global_rank}.")

    def teardown(self) -> None:
        self.watchdog.stop()
        self._undo.close()
        super().teardown()

    # Batches. See Note [The life of a batch].

    def process_dataloader(self, dataloader: Any) -> Iterable[object]:
        user_loaders.unsplit(dataloader, self.group, self._undo)
        return user_loaders.with_first_ranks_length(dataloader, self.group)

    def batch_to_device(self, batch: object, device: torch.device | None = None, dataloader_idx: int = 0) -> object:
        data = super().batch_to_device(batch, device, dataloader_idx)
        if not hasattr(self, "runner"):  # the user's own call, before the first run
            return data
        return self.runner.finish_transfer(data)

    def on_train_batch_start(self, batch: object, batch_idx: int) -> None:
        """Lightning calls this after the callbacks' hook and the module's."""
        self.runner.after_start_hooks("on_train_batch_start")

    def training_step(self, *arguments: object) -> _StepOutput:
        with self.runner.module_state.noting_totals():
            return self.runner.train(arguments)

    def optimizer_step(
        self,
        optimizer: Optimizer,
        closure: Callable[[], object],
        model: nn.Module | None = None,
        **kwargs: object,
    ) -> object:
        if hasattr(self, "runner") and self.runner.finite.skipped and not self.runner.module.automatic_optimization:
            return closure()  # an earlier backward pass of this batch was not finite
        return super().optimizer_step(optimizer, closure, model, **kwargs)

    def validation_step(self, *arguments: object) -> _StepOutput:
        with self.runner.module_state.noting_totals():
            return self.runner.evaluate(_Strategy.validation_step, "on_validation_batch_start", arguments)

    def test_step(self, *arguments: object) -> _StepOutput:
        return self.runner.evaluate(_Strategy.test_step, "on_test_batch_start", arguments)

    def predict_step(self, *arguments: object) -> object:
        return self.runner.evaluate(_Strategy.predict_step, "on_predict_batch_start", arguments)


# Lightning accepts a compiled module only under strategies of certain classes.
pl.strategies.SingleDeviceStrategy.register(ShardedStrategy)
