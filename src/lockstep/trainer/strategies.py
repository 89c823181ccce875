"""`dp` and `ddp`. They differ only in which devices a process holds."""

import os
import sys
import threading
from contextlib import ExitStack, suppress
from numbers import Integral
from typing import Any, Literal

import torch
from torch import Tensor, nn

from lockstep import spelling
from lockstep.distributed import group, processes, rendezvous
from lockstep.distributed.watchdog import Watchdog
from lockstep.lightning_api import LightningEnvironment, pl, rank_zero_only
from lockstep.messages import UsageError
from lockstep.sharding.mesh import Mesh
from lockstep.trainer import checks, internals, loops, metrics, notebook, process
from lockstep.trainer.checkpointing import partial_checkpoints
from lockstep.trainer.checkpointing.checkpoint_io import AtomicCheckpointIO
from lockstep.trainer.loops.common import keepers_of
from lockstep.trainer.one_program.collectives import Collectives
from lockstep.trainer.step.cut import CutRunner
from lockstep.trainer.step.runner import Layout, Runner

_AVERAGING = (pl.callbacks.StochasticWeightAveraging, pl.callbacks.WeightAveraging)


class ShardedStrategy(Collectives):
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
    mesh: Mesh | None = None  # of the current run, if its batches are cut
    cluster_environment: Any
    parallel_devices: Any

    def __init__(
        self,
        shards: int | Literal["auto"] | None = None,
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
        if nonfinite not in ("stop", "skip") or not (
            shards in (None, "auto") or (isinstance(shards, Integral) and shards > 0)
        ):
            raise UsageError(
                f"Expected shards >= 1 or 'auto', and nonfinite 'stop' or 'skip', not {shards!r} and {nonfinite!r}."
            )
        checks.admit_to_other_spelling(type(self))
        self.shards, self.timeout, self.nonfinite, self.seed = shards, timeout, nonfinite, seed
        self.sync_batchnorm, self.strict, self.rehearse = sync_batchnorm, strict, rehearse
        self.num_nodes = 1
        self.group = group.Group()
        self.watchdog = Watchdog(self.group, timeout)
        self._undo = ExitStack()
        self._undo_last = ExitStack()

    def __getstate__(self) -> dict:
        live = ("runner", "mesh", "group", "watchdog", "origins", "_undo", "_undo_last")
        return {name: value for name, value in super().__getstate__().items() if name not in live}

    def __setstate__(self, state: dict) -> None:
        super().__setstate__(state)
        self.group = group.Group()
        self._undo = ExitStack()
        self._undo_last = ExitStack()
        self.watchdog = Watchdog(self.group, self.timeout)

    @property
    def devices(self) -> list[torch.device]:
        """Those of this process."""
        raise NotImplementedError

    @property
    def root_device(self) -> torch.device:
        return self.devices[0]

    @property
    def trainer(self) -> Any:
        return self.lightning_module.trainer  # type: ignore[union-attr]

    # Starting and ending

    def setup_environment(self) -> None:
        super().setup_environment()
        checks.check_spelling(self.trainer)
        internals.note_untested_release()
        self.watchdog.stop()
        self.watchdog = Watchdog(self.group, self.timeout)
        self.watchdog.progress("the set-up")
        self.seed = self.group.broadcast("the seed", torch.initial_seed() if self.seed is None else self.seed)
        self.shard_count, self.mesh = self._count_shards(), None
        if self.shard_count > 1:
            self.mesh = Mesh(
                self.shard_count,
                self.devices,
                self.group if self.group.size > 1 else None,
                ordered=torch.are_deterministic_algorithms_enabled(),
                strict=self.strict,
                rehearse=self.rehearse,
            )
        if self._checkpoint_io is None:
            self.checkpoint_io = AtomicCheckpointIO()
        loops.install(self.trainer)
        self.become_one_program(self.trainer)

    @property
    def pinned_shards(self) -> int | None:
        shards = self.shards or getattr(self.trainer.datamodule, "shards", None)
        return int(shards) if isinstance(shards, Integral) else None

    def _count_shards(self) -> int:
        devices, pinned = len(self.devices) * self.group.size, self.pinned_shards
        if pinned and pinned < devices and torch.are_deterministic_algorithms_enabled():
            raise UsageError(
                f"{devices} devices need {devices} shards, but the number is pinned at {pinned}, and the run is "
                "deterministic. Use fewer devices, or pin more shards in a new run."
            )
        return max(pinned or 1, devices)

    def defer_signals(self) -> None:
        if self.trainer.state.fn == "fit" and threading.current_thread() is threading.main_thread():
            processes.defer_stop_signals(ctrl_c=bool(keepers_of(self.trainer)))

    def lightning_module_state_dict(self) -> dict[str, Any]:
        if hasattr(self, "runner"):
            self.runner.check_finite()  # every checkpoint comes this way
        return super().lightning_module_state_dict()

    def load_model_state_dict(self, checkpoint: Any, strict: bool = True) -> None:
        self.precision_plugin.convert_module(self.trainer.lightning_module)  # first, or float64 weights are rounded
        module = self.trainer.lightning_module
        is_fitting = self.trainer.state.fn == "fit"
        if self.is_global_zero and is_fitting:
            partial_checkpoints.prepare_to_train(module, checkpoint, self.trainer.ckpt_path)
        partial_checkpoints.load(module, checkpoint, self.trainer.ckpt_path, strict, self.is_global_zero)
        if is_fitting:
            partial_checkpoints.complete_for_averaging(module, checkpoint)
            self.seed = loops.stored_state(checkpoint).get("seed", self.seed)

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        self.watchdog.take_time()
        if self.is_global_zero:
            module = self.trainer.lightning_module
            checkpoint = partial_checkpoints.with_record(module, checkpoint, self._full_state_of(checkpoint))
        super().save_checkpoint(checkpoint, filepath, storage_options)

    def _full_state_of(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        """What its state dict was before the module left anything out. `WeightAveraging` puts its average there."""
        averages = self._averages() if partial_checkpoints.TRAINING_STATE in checkpoint else []
        return partial_checkpoints.full_state(averages[-1].module if averages else self.trainer.lightning_module)

    def model_to_device(self) -> None:
        module = self.trainer.lightning_module
        module.to(self.root_device)
        self.group.share(self._tensors_of_all_ranks())
        for average in self._averages():  # a copy from before the first rank's weights arrived
            self.group.share([*average.parameters(), *average.buffers()])

    def _averages(self) -> list[Any]:
        """The copies of the model that Lightning's callbacks for weight averaging keep during a `fit`."""
        callbacks = self.trainer.callbacks if self.trainer.state.fn == "fit" else ()
        return [each._average_model for each in callbacks if isinstance(each, _AVERAGING) and each._average_model]

    def _tensors_of_all_ranks(self) -> list[Tensor]:
        module = self.trainer.lightning_module
        named = (*module.named_parameters(), *module.named_buffers())
        tensors = {name: x for name, x in named if not nn.parameter.is_lazy(x)}
        checks.check_same_layers(tensors, self.group)
        return list(tensors.values())

    def setup(self, trainer: pl.Trainer) -> None:
        module = trainer.lightning_module
        checks.check_module(module)
        if self.is_global_zero and trainer.state.fn == "fit":
            partial_checkpoints.note_base(module)
        ordered = torch.are_deterministic_algorithms_enabled()
        prediction_seed = self.broadcast(int(torch.randint(2**62, ()))) if trainer.state.fn == "predict" else 0
        process.set_up(self._undo, len(self.parallel_devices), ordered)
        metrics.prepare(module, trainer.precision == "64-true", self._undo)
        super().setup(trainer)
        if self.group.size > 1:  # Lightning finds one rank, and would have all write the same report
            trainer.profiler.setup(trainer.state.fn, self.local_rank)  # type: ignore[attr-defined]
        for optimizer in self.optimizers:
            # Lightning cannot clip for a fused optimizer that unscales by itself.
            optimizer._step_supports_amp_scaling = False  # type: ignore[attr-defined]
        if self.nonfinite == "skip":
            internals.clip_only_gradients_that_exist(self.precision_plugin, self._undo)
        is_auto = (self.shards or getattr(trainer.datamodule, "shards", None)) == "auto"  # type: ignore[attr-defined]
        offloads = is_auto and self.root_device.type == "cuda"
        layout = Layout(self.group, self.devices, self.mesh, self.seed or 0, prediction_seed, offloads)
        kind = self.cut_runner_class if self.mesh else Runner
        self.runner = kind(trainer, layout, self.watchdog, self.nonfinite == "skip")
        self._undo.callback(self.runner.close)

    def on_exception(self, exception: BaseException) -> None:
        super().on_exception(exception)
        self.watchdog.stop()
        self._undo_last.close()
        if not processes.supervised and (why := processes.killed_loader_worker(exception)):
            exception.add_note(why)
        if self.group.size > 1 and not processes.supervised:
            if isinstance(exception, group.PeerLostError):  # one line, so that the real error stays in view
                print(exception, file=sys.stderr, flush=True)
                os._exit(1)
            exception.add_note(f"Raised on rank {self.global_rank}.")

    def teardown(self) -> None:
        self.watchdog.stop()
        self._undo.close()
        super().teardown()

    # Batches

    def process_dataloader(self, dataloader: Any) -> Any:
        checks.unsplit(dataloader, self.group, self._undo)
        return checks.with_first_ranks_length(dataloader, self.group)

    def batch_to_device(self, batch: Any, device: torch.device | None = None, dataloader_idx: int = 0) -> Any:
        data = super().batch_to_device(batch, device, dataloader_idx)
        return self.runner.transferred(data) if hasattr(self, "runner") else data

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        self.runner.after_start_hooks("on_train_batch_start")

    def training_step(self, *arguments: Any) -> Any:
        with self.runner.carry.noting_totals():
            return self.runner.train(arguments)

    def optimizer_step(self, optimizer: Any, closure: Any, model: Any = None, **kwargs: Any) -> Any:
        runner = getattr(self, "runner", None)
        if runner is not None and runner.skipped and not runner.module.automatic_optimization:
            return closure()  # an earlier backward pass of this batch was not finite
        return super().optimizer_step(optimizer, closure, model, **kwargs)

    def validation_step(self, *arguments: Any) -> Any:
        with self.runner.carry.noting_totals():
            return self.runner.evaluate("validation_step", arguments)

    def test_step(self, *arguments: Any) -> Any:
        return self.runner.evaluate("test_step", arguments)

    def predict_step(self, *arguments: Any) -> Any:
        return self.runner.evaluate("predict_step", arguments)


# Lightning accepts a compiled module only under strategies of certain classes.
pl.strategies.SingleDeviceStrategy.register(ShardedStrategy)


class DPStrategy(ShardedStrategy):
    """One process, which runs each call on every device in turn. With one device it is `strategy=single`."""

    strategy_name = "lockstep_dp"

    @property
    def devices(self) -> list[torch.device]:
        return self.parallel_devices

    def set_world_ranks(self) -> None:
        spelling.refuse_mixing(self.accelerator)
        processes_started = 1
        with suppress(KeyError):  # a SLURMEnvironment outside a job
            processes_started = self.cluster_environment.world_size()
        if self.num_nodes > 1 or processes_started > 1:
            raise UsageError("dp runs in one process, and several were started. Use ddp, or start a single task.")
        self.cluster_environment = LightningEnvironment()


class DDPStrategy(ShardedStrategy):
    """A process for each device. A script is run again for each, as under Lightning; a notebook is forked."""

    strategy_name = "lockstep_ddp"

    @property
    def devices(self) -> list[torch.device]:
        return [self.parallel_devices[self.local_rank]]

    def set_world_ranks(self) -> None:
        spelling.refuse_mixing(self.accelerator)
        per_node = len(self.parallel_devices)
        self.cluster_environment.set_global_rank(self.node_rank * per_node + self.local_rank)
        self.cluster_environment.set_world_size(self.num_nodes * per_node)
        rank_zero_only.rank = self.global_rank  # type: ignore[attr-defined]

    def _configure_launcher(self) -> None:
        cluster, devices = self.cluster_environment, len(self.parallel_devices)
        if cluster.creates_processes_externally:
            return
        if not notebook.is_interactive():
            processes.announce_as_launcher()
            self._launcher = internals.ScriptLauncher(cluster, devices, self.num_nodes)
        elif devices > 1:
            self._launcher = notebook.ForkLauncher(self)

    def setup_environment(self) -> None:
        cluster = self.cluster_environment
        self._undo_last.close()  # a run that failed in a hook for exceptions has not
        cluster.validate_settings(len(self.parallel_devices), self.num_nodes)
        if isinstance(cluster, LightningEnvironment) and self.local_rank > 0 and not processes.supervised:
            processes.die_with_launcher()
            self._undo.callback(processes.die_with_parent, 0)  # the rest of the script may outlast rank 0's
        if self.root_device.type == "cuda":
            torch.cuda.set_device(self.root_device)
        backend = "nccl" if self.root_device.type == "cuda" else "gloo"
        place = (self.global_rank, self.world_size, cluster.main_address, cluster.main_port)
        self.group = rendezvous.join(*place, backend, one_machine=self.num_nodes == 1)
        super().setup_environment()
