"""`dp` and `ddp`. They differ only in which devices a process holds; the executor is the same."""

import os
import sys
import threading
from contextlib import ExitStack
from numbers import Integral
from typing import Any, Literal

import torch
from torch import Tensor, nn

from lockstep import spelling
from lockstep.distributed import group, processes, rendezvous
from lockstep.distributed.watchdog import Watchdog
from lockstep.engine import modes
from lockstep.lightning_api import LightningEnvironment, pl, rank_zero_only
from lockstep.merging import metrics
from lockstep.messages import UsageError, notice
from lockstep.trainer import checks, hooks, internals, loops, notebook, process
from lockstep.trainer.checkpoint_io import AtomicCheckpointIO
from lockstep.trainer.collectives import Collectives
from lockstep.trainer.cut import CutRunner
from lockstep.trainer.loops.common import keepers_of
from lockstep.trainer.runner import Layout, Runner
from lockstep.trainer.uncut import UncutRunner


class ShardedStrategy(Collectives):
    """Cuts each batch into shards, and has a `Runner` run them on this process's devices.

    shards: how many parts each batch is cut into. The default is the data module's `shards`, or one per device.
        "auto" starts with one per device, and takes more when a step runs out of memory.
    timeout: seconds without progress after which the run is ended. None waits for ever.
    nonfinite: "stop" or "skip", for a batch whose loss or gradient is NaN or infinite.
    seed: for the order of samples and the steps' random numbers. The default is torch's seed at the start.
    strict: stop, instead of warning, when a value depends on how a batch is cut.
    rehearse: try each kind of step on a few rows first, to learn how the shards' results combine.
    """

    cut_runner_class: type[Runner] = CutRunner
    cluster_environment: Any
    parallel_devices: Any

    def __init__(
        self,
        shards: int | Literal["auto"] | None = None,
        timeout: float | None = 300,
        nonfinite: Literal["stop", "skip"] = "stop",
        seed: int | None = None,
        *,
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
        self.strict, self.rehearse = strict, rehearse
        self.findings: list[str] = []  # the warnings about values that depend on how a batch is cut
        self.num_nodes = 1
        self.group = group.Group()
        self.watchdog = Watchdog(self.group, timeout)
        self._warned: set[str] = set()
        self._undo = ExitStack()

    def __getstate__(self) -> dict:
        live = ("executor", "group", "watchdog", "_undo")
        return {name: value for name, value in super().__getstate__().items() if name not in live}

    def __setstate__(self, state: dict) -> None:
        super().__setstate__(state)
        self.group, self._undo = group.Group(), ExitStack()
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

    @property
    def sync_batchnorm(self) -> bool:
        """Whether the Trainer was asked for BatchNorm over the whole batch. No layer is replaced for it."""
        return self._layer_sync is not None

    # Starting and ending

    def setup_environment(self) -> None:
        super().setup_environment()
        checks.check_spelling(self.trainer)
        internals.note_untested_release()
        self.watchdog = Watchdog(self.group, self.timeout)
        self.seed = self.group.broadcast("the seed", torch.initial_seed() if self.seed is None else self.seed)
        self.shard_count = self._count_shards()
        if self._checkpoint_io is None:
            self.checkpoint_io = AtomicCheckpointIO()
        loops.install(self.trainer)

    @property
    def pinned_shards(self) -> int | None:
        shards = self.shards or getattr(self.trainer.datamodule, "shards", None)
        return int(shards) if isinstance(shards, Integral) else None

    @property
    def auto_shards(self) -> bool:
        """Whether `shard_count` may grow during the run."""
        return (self.shards or getattr(self.trainer.datamodule, "shards", None)) == "auto"

    @property
    def may_cut(self) -> bool:
        return self.shard_count > 1 or self.auto_shards

    def _count_shards(self) -> int:
        devices, pinned = len(self.devices) * self.group.size, self.pinned_shards
        if pinned and pinned < devices:
            problem = f"{devices} devices need {devices} shards, but the number is pinned at {pinned}"
            if torch.are_deterministic_algorithms_enabled():
                raise UsageError(
                    f"{problem}, and the run is deterministic. Use fewer devices, or pin more shards in a new run."
                )
            self._once(f"{problem}. With {devices}, dropout, BatchNorm and rounding give other results.")
        return max(pinned or 1, devices)

    def _once(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            notice(text)

    def defer_signals(self) -> None:
        if self.trainer.state.fn == "fit" and threading.current_thread() is threading.main_thread():
            processes.defer_stop_signals(ctrl_c=bool(keepers_of(self.trainer)))

    def lightning_module_state_dict(self) -> dict[str, Any]:
        if hasattr(self, "executor"):
            self.executor.check_finite()  # every checkpoint comes this way
        return super().lightning_module_state_dict()

    def load_model_state_dict(self, checkpoint: Any, strict: bool = True) -> None:
        self.precision_plugin.convert_module(self.trainer.lightning_module)  # first, or float64 weights are rounded
        super().load_model_state_dict(checkpoint, strict)
        if self.trainer.state.fn == "fit":
            stored = loops.stored_state(checkpoint)
            self.seed = stored.get("seed", self.seed)
            if self.auto_shards:
                self.shard_count = max(self.shard_count, stored.get("grown_shards", 1))

    def model_to_device(self) -> None:
        module = self.trainer.lightning_module
        module.to(self.root_device)
        self.group.share([*module.parameters(), *module.buffers()])

    def setup(self, trainer: pl.Trainer) -> None:
        module, fitting = trainer.lightning_module, trainer.state.fn == "fit"
        checks.check_module(module, self.may_cut)
        ordered = torch.are_deterministic_algorithms_enabled()
        prediction_seed = self.broadcast(int(torch.randint(2**62, ()))) if trainer.state.fn == "predict" else 0
        process.set_up(self._undo, len(self.parallel_devices), ordered)
        if fitting and any(not part.training or type(part).train is not nn.Module.train for part in module.modules()):
            modes.start_training(module)
        metrics.prepare(module, double=trainer.precision == "64-true")
        super().setup(trainer)
        for optimizer in self.optimizers:
            # Lightning cannot clip for a fused optimizer that unscales by itself.
            optimizer._step_supports_amp_scaling = False  # type: ignore[attr-defined]
        if self.nonfinite == "skip":
            internals.clip_only_gradients_that_exist(self.precision_plugin, self._undo)
        layout = Layout(self.group, self.devices, self.shard_count, self.seed or 0, prediction_seed, ordered)
        if self.may_cut:
            internals.bind_compiled_steps(module, self._undo)
        runner = self.cut_runner_class if self.may_cut else UncutRunner
        self.executor = runner(trainer, layout, self.watchdog, self.nonfinite == "skip")
        self._undo.callback(self.executor.close)

    def on_exception(self, exception: BaseException) -> None:
        super().on_exception(exception)
        self.watchdog.stop()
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

    def look_for_listeners(self) -> None:
        """Call before a loop's first batch. A tuner, for one, swaps the callbacks."""
        self.executor.listeners.clear()
        self._reads = {stage: bool(hooks.readers(self.trainer, stage)) for stage in ("train", "validation", "test")}

    def _for_runner(self, arguments: tuple) -> tuple:
        return arguments[1:] if self.executor.is_cut else arguments  # each shard brings its own batch

    def training_step(self, *arguments: Any) -> Any:
        with self.executor.carry.noting_totals():
            return self.executor.train(
                self._for_runner(arguments), self._reads["train"], loops.optimizer_steps_next(self.trainer)
            )

    def backward(self, closure_loss: Tensor, optimizer: Any, *args: Any, **kwargs: Any) -> Tensor:
        self.pre_backward(closure_loss)
        closure_loss = self.precision_plugin.pre_backward(closure_loss, self.executor.module)
        self.executor.backward(closure_loss, optimizer, *args, **kwargs)
        closure_loss = self.precision_plugin.post_backward(closure_loss, self.executor.module)
        self.post_backward(closure_loss)
        return closure_loss

    def optimizer_step(self, optimizer: Any, closure: Any, model: Any = None, **kwargs: Any) -> Any:
        executor = getattr(self, "executor", None)
        if executor is not None and executor.skipped and not executor.module.automatic_optimization:
            return closure()  # an earlier backward pass of this batch was not finite
        return super().optimizer_step(optimizer, closure, model, **kwargs)

    def validation_step(self, *arguments: Any) -> Any:
        with self.executor.carry.noting_totals():
            return self.executor.evaluate("validation_step", self._for_runner(arguments), self._reads["validation"])

    def test_step(self, *arguments: Any) -> Any:
        return self.executor.evaluate("test_step", self._for_runner(arguments), self._reads["test"])

    def predict_step(self, *arguments: Any) -> Any:
        wanted = self.trainer.predict_loop.return_predictions or bool(hooks.writers(self.trainer))
        return self.executor.evaluate("predict_step", self._for_runner(arguments), True, wanted)


# Lightning accepts a compiled module only under strategies of certain classes.
pl.strategies.SingleDeviceStrategy.register(ShardedStrategy)


class DPStrategy(ShardedStrategy):
    """One process, with a replica and a thread for each device. With one device it is `strategy=single`."""

    strategy_name = "lockstep_dp"

    @property
    def devices(self) -> list[torch.device]:
        return self.parallel_devices

    def set_world_ranks(self) -> None:
        spelling.refuse_mixing(self.accelerator)
        if self.num_nodes > 1 or self.cluster_environment.world_size() > 1:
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
