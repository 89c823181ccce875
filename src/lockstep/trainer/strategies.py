"""`dp` and `ddp`. They differ only in which devices a process holds. All else is in `ShardedStrategy`."""

from contextlib import suppress

import torch

from lockstep import spelling
from lockstep.distributed import children, rendezvous, stop_signals
from lockstep.lightning_api import LightningEnvironment, rank_zero_only
from lockstep.messages import UsageError
from lockstep.trainer import internals, notebook
from lockstep.trainer.base_strategy import ShardedStrategy
from lockstep.trainer.one_program import collectives


class DPStrategy(ShardedStrategy):
    """One process, which runs each call on every device in turn. With one device it is `strategy=single`."""

    strategy_name = "lockstep_dp"

    @property
    def devices(self) -> list[torch.device]:
        return self.parallel_devices

    def set_world_ranks(self) -> None:
        """The Trainer calls this when it is built."""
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

    def _init_unpickled_state(self) -> None:
        super()._init_unpickled_state()
        collectives.world_size_patch.keep_while_alive(self)

    @property
    def devices(self) -> list[torch.device]:
        return [self.parallel_devices[self.local_rank]]

    def set_world_ranks(self) -> None:
        """The Trainer calls this when it is built."""
        spelling.refuse_mixing(self.accelerator)
        per_node = len(self.parallel_devices)
        self.cluster_environment.set_global_rank(self.node_rank * per_node + self.local_rank)
        self.cluster_environment.set_world_size(self.num_nodes * per_node)
        rank_zero_only.rank = self.global_rank  # type: ignore[attr-defined]

    def _configure_launcher(self) -> None:
        cluster = self.cluster_environment
        per_node = len(self.parallel_devices)
        if cluster.creates_processes_externally:
            return
        if not notebook.is_interactive():
            children.announce_as_launcher()
            self._launcher = internals.ScriptLauncher(cluster, per_node, self.num_nodes)
        elif per_node > 1:
            self._launcher = notebook.ForkLauncher(self)

    def setup_environment(self) -> None:
        """Meet the other ranks, and then set the run up."""
        cluster = self.cluster_environment
        self._undo_last.close()  # still open if the last run failed inside an `on_exception` hook
        cluster.validate_settings(len(self.parallel_devices), self.num_nodes)
        if isinstance(cluster, LightningEnvironment) and self.local_rank > 0 and not stop_signals.supervised:
            children.die_with_launcher()
            self._undo.callback(children.die_with_parent, 0)  # the rest of the script may outlast rank 0's
        backend = "gloo"
        if self.root_device.type == "cuda":
            backend = "nccl"
            torch.cuda.set_device(self.root_device)
        self.group = rendezvous.join(
            self.global_rank,
            self.world_size,
            cluster.main_address,
            cluster.main_port,
            backend,
            one_machine=self.num_nodes == 1,
        )
        super().setup_environment()
