"""Runs a batch that is cut: the same step as on one device, on sharded tensors."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from lockstep.batches.loaders.collation import Batch
from lockstep.distributed import debugger
from lockstep.distributed.gpus import check_round_trip, unlike_gpus
from lockstep.distributed.watchdog import Watchdog
from lockstep.lightning_api import pl
from lockstep.messages import UsageError
from lockstep.sharding import lifetime, patches, steps
from lockstep.sharding.backward.accumulation import Unsummed
from lockstep.sharding.batch_state import ModelState
from lockstep.sharding.communication import transport
from lockstep.sharding.communication.operands import Operands, is_checked
from lockstep.sharding.compile import compiling
from lockstep.sharding.costs import Costs
from lockstep.sharding.lines import call_step
from lockstep.sharding.mesh import Mesh
from lockstep.sharding.replicas.weights import Weights
from lockstep.sharding.rules.layers import add_torchvision
from lockstep.trainer import hooks, internals
from lockstep.trainer.one_program.drift import Drift
from lockstep.trainer.one_program.module_state import ModuleState
from lockstep.trainer.step.effects import Effects
from lockstep.trainer.step.runner import Layout, Runner

_Stage = pl.trainer.states.RunningStage
_IN_HOOK_NAMES: dict[object, str] = {
    _Stage.SANITY_CHECKING: "validation",
    _Stage.VALIDATING: "validation",
    _Stage.TESTING: "test",
    _Stage.PREDICTING: "predict",
}


class CutRunner(Runner):
    """Lightning's loops and hooks run as on one device. This cuts the batch before a step, and tidies up after it."""

    mesh: Mesh
    _is_arriving = False  # between the opening of a batch and its transfer
    _has_met = False  # the ranks have had an exchange for this batch's hooks or its backward pass
    _has_stepped = False  # in this batch

    def __init__(self, trainer: pl.Trainer, layout: Layout, watchdog: Watchdog, skip_nonfinite: bool) -> None:
        super().__init__(trainer, layout, watchdog, skip_nonfinite)
        assert layout.mesh is not None
        self.mesh = mesh = layout.mesh
        self._weights = Weights(mesh, self.module.parameters())
        self._accumulation = self._weights.reducer.accumulation
        self._layers = steps.layers_of(self.module)
        mesh.batch.model = ModelState(self.module, self._weights, per_shard_norms=self._local_norms())
        self.undo.callback(self._let_go)

        # Adding up in shard order, and taking back a batch that is skipped, need each batch's own gradient.
        needs_each_sum = mesh.ordered or skip_nonfinite
        self._defers = mesh.peers is not None and trainer.accumulate_grad_batches > 1 and not needs_each_sum
        self._drift: Drift | None = Drift(trainer, mesh, self.group) if mesh.peers else None
        self._state = ModuleState(trainer, self.group, self.device) if mesh.peers else None
        self._batches: Counter[object] = Counter()  # by stage
        self._effects = Effects(trainer, mesh, self.undo)
        self.group.servers["rows"] = partial(lifetime.serve, mesh)
        self.group.servers["gradients"] = self._accumulation.all_reduce
        for kind in ("rows", "gradients"):
            self.undo.callback(self.group.servers.pop, kind, None)
        if mesh.peers:
            debugger.attach(mesh, self.group, self._accumulation, self.undo)

        check_round_trip(layout.devices)
        self._unlike_gpus = unlike_gpus(self.group, self.device)
        self._costs = Costs(mesh)
        self._dynamo = compiling.Dynamo(mesh, self.undo)
        patches.install(self.undo)
        add_torchvision()

    def _local_norms(self) -> set[int]:
        """See `ModelState.per_shard_norms`."""
        if self.trainer.strategy.sync_batchnorm:  # type: ignore[attr-defined]
            return set()
        norms = [each for each in self.module.modules() if isinstance(each, _BatchNorm)]
        norms = [each for each in norms if not isinstance(each, nn.SyncBatchNorm)]
        return {id(x) for each in norms for x in (each.weight, each.running_mean) if x is not None}

    def _let_go(self) -> None:
        """Tensors and compiled code can outlive the run, and they lead to the mesh. That must not lead to the model."""
        self._before_hooks.close()
        self._weights.close()
        batch = self.mesh.batch
        batch.at_end.close()
        batch.mirrors.clear()
        batch.held = {}
        batch.operands = None
        batch.model = ModelState()

    @contextmanager
    def _stepping(self) -> Iterator[None]:
        if self.mesh.batch.in_step:
            yield
            return
        with (
            self._effects.as_on_one_device(),
            self.group.paths.followed(),
            steps.stepping(self.mesh),
            steps.cutting_at(self._layers),
        ):
            yield

    def _begin(self, batch: Batch) -> Any:
        mesh = self.mesh
        mesh.batch.rows = batch.rows
        mesh.sync.reset()
        stage = self.trainer.state.stage
        self._batches[stage] += 1
        if mesh.peers:
            checks = is_checked(self._batches[stage])
            mesh.batch.operands = Operands(self.module.parameters()) if checks else None
            self.group.paths.begin_batch(
                (stage, self._loader, self._defers and internals.accumulates(self.trainer)), checks
            )
        self._dynamo.listen()
        self._is_arriving = True
        self._has_met = False
        self._has_stepped = False
        self.reseed(self._key)  # a loader may have left each rank's generators elsewhere
        self._before_hooks.enter_context(self._stepping())  # so that Lightning's transfer moves the shards
        return super()._begin(batch)

    def transferred(self, data: Any) -> Any:
        if not self._is_arriving:  # the user's own call of `batch_to_device`
            return data
        data = steps.split_batch(self.mesh, data)
        self._costs.begin_batch(data)
        self._is_arriving = False
        hook = "on_train_batch_start"
        self._before_hooks.close()
        self._before_batch_hooks("start")
        if self.mesh.peers and self.trainer.training and not hooks.is_lightnings(self.module, hook):
            together = hooks.SkipTogether(self.module, partial(self._meet_after_start, hook))
            internals.replace_method(self.module, hook, together, self._before_hooks)
        return data

    # Hooks may run on one rank alone

    def before_epoch_hooks(self) -> None:
        if self._state is not None:
            self._state.watch(thorough=True)

    def after_epoch_hooks(self) -> None:
        if self._state is not None and self._state.is_watching:
            self._state.mend(self.group.all_gather_object("the end of the hooks", self._state.report()))

    def _before_batch_hooks(self, when: str) -> None:
        stage = _IN_HOOK_NAMES.get(self.trainer.state.stage, "train")
        if self._state is not None and self.uses[f"on_{stage}_batch_{when}"].writes:
            self._state.watch(thorough=False)

    def after_start_hooks(self, hook: str) -> None:
        self._before_hooks.close()
        if self._state is not None and not self._has_met and self.uses[hook].reads:
            self._meet_after_start(hook)

    def _meet_after_start(self, hook: str, skips: bool = False) -> bool:
        """Returns whether any rank wants to skip the batch."""
        assert self._state is not None
        self._before_hooks.close()
        skipping, states = zip(*self.group.all_gather_object(hook, (skips, self._state.report())), strict=True)
        self._state.mend(states)
        self._has_met = True
        return any(skipping)

    def evaluate(self, hook: str, arguments: tuple) -> Any:
        output = super().evaluate(hook, arguments)
        self._before_batch_hooks("end")
        return output

    def end_step(self) -> None:
        super().end_step()
        self._before_batch_hooks("end")

    # The step

    def _call(self, step: Callable, *arguments: Any) -> Any:
        if self._has_stepped or (self.trainer.training and self.uses["optimizer_step"].writes):
            self.group.paths.doubt()  # the user's code has run since the last exchange
        self._has_stepped = True
        with self._stepping(), self._effects.watching_logs(), self._costs.counting():
            output = call_step(step, *arguments)
        if self._unlike_gpus and torch.cuda.default_generators[self.device.index].get_offset():
            raise UsageError(
                f"A step draws random numbers on the GPU, as dropout does, and the ranks' GPUs differ "
                f"({self._unlike_gpus}), so they would draw different ones. Use GPUs of one kind, or strategy=dp."
            )
        return output

    def backward(self, *args: Any, **kwargs: Any) -> None:
        if self.mesh.peers and (self._follows_hooks() or not self._has_met):
            self.group.paths.doubt()
        self._has_met = True
        super().backward(*args, **kwargs)

    def _follows_hooks(self) -> bool:
        """Whether the user's code may have run on some ranks between the step and this backward pass."""
        if self.mesh.batch.in_step:
            return False
        uses = self.uses
        return (
            uses["on_before_zero_grad"].reads or uses["optimizer_zero_grad"].writes or uses["on_before_backward"].reads
        )

    def _backward(self, backward: Callable[[], None]) -> None:
        with self._stepping(), ExitStack() as stack:
            if self._defers:
                stack.enter_context(self._accumulation.backward(last=not internals.accumulates(self.trainer)))
            if self._drift:
                stack.enter_context(self._drift.agreed_gradients())
            call_step(backward)

    def data_at(self, place: tuple[int, int]) -> Any:
        self.mesh.sync.reset()
        data = super().data_at(place)
        self.reseed(place)
        with self._stepping():
            return lifetime.to_replicated(data)

    def _probe(self, loss: Tensor, grads: list[Tensor]) -> Tensor:
        values = super()._probe(loss, [grad for grad in grads if type(grad) is not Unsummed])
        if own := [grad.own for grad in grads if type(grad) is Unsummed]:
            values = torch.cat([values, self._sum_of_probes(super()._probe(loss, own)[1:])])
        return values

    def _sum_of_probes(self, values: Tensor) -> Tensor:
        """For gradients of which each rank has a part. All ranks must find the same."""
        self.mesh.sync.begin_op()
        with self.group.paths.followed():
            return transport.all_reduce(self.mesh, [values.sum(0, True)], "the check of the gradients")

    def end_batch(self, topic: str, save: bool = False) -> tuple[int, bool]:
        mesh = self.mesh
        self._costs.end_batch()
        mesh.batch.at_end.close()
        mesh.batch.model.agreed.clear()
        self._weights.end_batch()
        survivors = lifetime.release(mesh)
        drift = self._drift if self.trainer.training else None
        operands = mesh.batch.operands
        mesh.batch.operands = None
        report = (
            list(survivors),
            self._effects.report(),
            operands and operands.report(),
            self._state and self._state.report(),
            drift and drift.report(is_checked=operands is not None),
        )
        signal, save, reports = self._agree(topic, save, report)
        names, effects, summaries, states, drifts = zip(*reports, strict=True)
        self._effects.check(effects)
        if operands:
            operands.check(summaries)
        mesh.batch.held = {}
        lifetime.end_batch(mesh, survivors, list(names))
        if self._state:
            self._state.mend(states)
        if drift:
            drift.mend(drifts)
        return signal, save
