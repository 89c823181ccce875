"""Runs a batch that is cut: the same step as on one device, on sharded tensors. See Note [The life of a batch]."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from lockstep.batches.loaders.interface import Batch
from lockstep.distributed import debugger
from lockstep.distributed.gpus import check_round_trip, unlike_gpus
from lockstep.distributed.watchdog import Watchdog
from lockstep.lightning_api import pl
from lockstep.messages import UsageError
from lockstep.sharding import batch_state, interceptors, lifetime, splitting, steps
from lockstep.sharding.backward.accumulation import PendingGradient
from lockstep.sharding.batch_state import ModelState
from lockstep.sharding.communication import operands, transport
from lockstep.sharding.compile import compiling
from lockstep.sharding.costs.monitor import Costs
from lockstep.sharding.lines import call_step
from lockstep.sharding.mesh import Mesh
from lockstep.sharding.replicas.weights import Weights
from lockstep.sharding.rules.layers.vision import add_torchvision
from lockstep.trainer import internals
from lockstep.trainer.installed import strategy_of
from lockstep.trainer.one_program.drift import Drift, DriftReport
from lockstep.trainer.one_program.hook_sync import HookSync
from lockstep.trainer.one_program.state_sync import StateReport
from lockstep.trainer.step.effects import Effects, EffectsReport
from lockstep.trainer.step.finite_check import BatchPlace
from lockstep.trainer.step.runner import BatchEnd, BatchKey, Decision, Runner, RunSettings

T = TypeVar("T")


class _Report(NamedTuple):
    """What a rank tells the others when it closes a batch. All ranks have None in the same fields."""

    survivors: list[batch_state.Name]  # the sharded tensors that someone still holds
    effects: EffectsReport
    operands: operands.Report | None  # in a checked batch
    state: StateReport | None  # among several ranks
    drift: DriftReport | None  # among several ranks, in training


class CutRunner(Runner):
    """Lightning's loops and hooks run as on one device. This cuts the batch before a step, and tidies up after it."""

    def __init__(self, trainer: pl.Trainer, settings: RunSettings, watchdog: Watchdog, skip_nonfinite: bool) -> None:
        super().__init__(trainer, settings, watchdog, skip_nonfinite)
        mesh = settings.mesh
        assert mesh is not None
        self.mesh: Mesh = mesh
        self._weights = Weights(mesh, self.module.parameters())
        self._accumulation = self._weights.reducer.accumulation
        self._layers = splitting.layers_of(self.module)
        self._batch_counts: Counter[str | None] = Counter()  # by stage
        mesh.batch.model = ModelState(self.module, self._weights, per_shard_norms=self._per_shard_norms())
        self.undo.callback(self._detach_from_mesh)

        # Only several ranks need these.
        self._drift: Drift | None = None
        self._hook_sync: HookSync | None = None
        self._defers_all_reduce = False  # until the last batch of an accumulation
        if mesh.peers:
            self._drift = Drift(trainer, mesh, self.group)
            self._hook_sync = HookSync(trainer, self.group, self.device, self.hook_uses)
            self.undo.callback(self._hook_sync.close)
            # Adding up in shard order, and taking back a batch that is skipped, need each batch's own gradient.
            needs_each_sum = mesh.ordered or skip_nonfinite
            self._defers_all_reduce = trainer.accumulate_grad_batches > 1 and not needs_each_sum

        self._effects = Effects(trainer, mesh)
        self.group.servers["rows"] = partial(lifetime.serve, mesh)
        self.group.servers["gradients"] = self._accumulation.all_reduce
        for kind in ("rows", "gradients"):
            self.undo.callback(self.group.servers.pop, kind, None)
        if mesh.peers:
            debugger.attach(mesh, self.group, self._accumulation, self.undo)

        check_round_trip(settings.devices)
        self._unlike_gpus = unlike_gpus(self.group, self.device)
        self._costs = Costs(mesh)
        self._dynamo = compiling.Dynamo(mesh, self.undo)
        interceptors.install(self.undo)
        add_torchvision()

    def _per_shard_norms(self) -> set[int]:
        """Return the ids of the tensors of those BatchNorms that see one shard at a time."""
        ids: set[int] = set()
        if strategy_of(self.trainer).sync_batchnorm:
            return ids
        for layer in self.module.modules():
            if isinstance(layer, _BatchNorm) and not isinstance(layer, nn.SyncBatchNorm):
                ids.update(id(x) for x in (layer.weight, layer.running_mean) if x is not None)
        return ids

    def _detach_from_mesh(self) -> None:
        """Tensors and compiled code can outlive the run, and they lead to the mesh. That must not lead to the model."""
        self._weights.close()
        batch = self.mesh.batch
        batch.at_end.close()
        batch.mirrors.clear()
        batch.held = {}
        batch.operands = None
        batch.model = ModelState()

    @contextmanager
    def _stepping(self) -> Iterator[None]:
        """Wraps code that all ranks run alike, and to which rules apply: a transfer, a step or a backward pass."""
        if self.mesh.batch.in_step:
            yield
            return
        with (
            self._effects.as_on_one_device(),
            self.group.paths.followed(),
            steps.stepping(self.mesh),
            splitting.splitting_at(self._layers),
        ):
            yield

    # Opening, cutting and closing

    def _open(self, key: BatchKey, batch: Batch) -> object:
        mesh = self.mesh
        mesh.batch.rows = batch.rows
        mesh.sync.reset()
        if self._hook_sync is not None:
            self._hook_sync.begin_batch()
            self._begin_checks()
        self._dynamo.listen()
        self.reseed(key)  # already for the opening, since a loader may have left each rank's generators elsewhere
        self._transfer.enter_context(self._stepping())  # so that Lightning's transfer moves the shards
        return super()._open(key, batch)

    def _begin_checks(self) -> None:
        """Decide how closely the ranks compare this batch. See Note [Known paths]."""
        stage = self.trainer.state.stage
        self._batch_counts[stage] += 1
        is_checked = operands.is_checked(self._batch_counts[stage])
        self.mesh.batch.operands = operands.Operands(self.module.parameters()) if is_checked else None
        skips_all_reduce = self._defers_all_reduce and internals.accumulates(self.trainer)
        self.group.paths.begin_batch((stage, self._loader, skips_all_reduce), is_checked)

    def _cut(self, data: object) -> object:
        data = splitting.split_batch(self.mesh, data)
        self._costs.begin_batch(data)
        return data

    def _close(self, end: BatchEnd) -> Decision:
        mesh = self.mesh
        self._costs.end_batch()
        mesh.batch.at_end.close()
        mesh.batch.model.agreed.clear()
        self._weights.end_batch()
        survivors = lifetime.release(mesh)
        checked = mesh.batch.operands
        mesh.batch.operands = None
        hook_sync = self._hook_sync
        drift = self._drift if self.trainer.training else None

        own = _Report(
            survivors=list(survivors),
            effects=self._effects.report(),
            operands=checked.report() if checked else None,
            state=hook_sync.state.report() if hook_sync else None,
            drift=drift.report(is_checked=checked is not None) if drift else None,
        )
        decision, reports = self._agree(end.topic, end.wants_to_save, own)

        names, effects, summaries, states, drifts = zip(*reports, strict=True)
        self._effects.check(effects)
        if checked:
            checked.check(summaries)
        mesh.batch.held = {}
        lifetime.end_batch(mesh, survivors, list(names))
        if hook_sync:
            hook_sync.state.mend(states)
        if drift:
            drift.mend(drifts)
        return decision

    # Hooks may run on one rank alone

    def before_epoch_hooks(self) -> None:
        if self._hook_sync is not None:
            self._hook_sync.before_epoch_hooks()

    def after_epoch_hooks(self) -> None:
        if self._hook_sync is not None:
            self._hook_sync.after_epoch_hooks()

    def _before_start_hooks(self) -> None:
        if self._hook_sync is not None:
            self._hook_sync.before_start_hooks()

    def after_start_hooks(self, hook: str) -> None:
        if self._hook_sync is not None:
            self._hook_sync.after_start_hooks(hook)

    def _before_end_hooks(self) -> None:
        if self._hook_sync is not None:
            self._hook_sync.before_end_hooks()

    # The step and the backward pass

    def _call(self, step: Callable[..., T], *arguments: object) -> T:
        if self._hook_sync is not None:
            self._hook_sync.before_step()
        with self._stepping(), self._effects.watching_logs(), self._costs.counting():
            output = call_step(step, *arguments)
        if self._unlike_gpus and torch.cuda.default_generators[self.device.index].get_offset():
            raise UsageError(
                f"A step draws random numbers on the GPU, as dropout does, and the ranks' GPUs differ "
                f"({self._unlike_gpus}), so they would draw different ones. Use GPUs of one kind, or strategy=dp."
            )
        return output

    def backward(self, loss: Tensor, *args: object, **kwargs: object) -> None:
        if self._hook_sync is not None:
            self._hook_sync.before_backward(is_in_step=self.mesh.batch.in_step)
        super().backward(loss, *args, **kwargs)

    def _backward(self, backward: Callable[[], None]) -> None:
        with self._stepping(), ExitStack() as stack:
            if self._defers_all_reduce:
                stack.enter_context(self._accumulation.backward(last=not internals.accumulates(self.trainer)))
            if self._drift:
                stack.enter_context(self._drift.agreed_gradients())
            call_step(backward)

    # Losses and gradients that are not finite

    def _probe(self, loss: Tensor, grads: list[Tensor]) -> Tensor:
        values = super()._probe(loss, [grad for grad in grads if type(grad) is not PendingGradient])
        own_parts = [grad.own for grad in grads if type(grad) is PendingGradient]
        if not own_parts:
            return values
        of_own_parts = super()._probe(loss, own_parts)[1:]
        return torch.cat([values, self._sum_of_probes(of_own_parts)])

    def _sum_of_probes(self, values: Tensor) -> Tensor:
        """All-reduce the probes of gradients of which each rank has a part, so that all ranks find the same."""
        self.mesh.sync.begin_op()
        with self.group.paths.followed():
            return transport.all_reduce(self.mesh, [values.sum(0, True)], "the check of the gradients")

    def data_at(self, place: BatchPlace) -> object:
        self.mesh.sync.reset()
        data = super().data_at(place)
        self.reseed(place)
        with self._stepping():
            return lifetime.to_replicated(data)
