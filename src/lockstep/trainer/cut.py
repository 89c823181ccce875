"""Runs a batch that is cut: the same step as on one device, on sharded tensors."""

import random
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from lockstep.batches.collation import Batch
from lockstep.batches.randomness import host_state
from lockstep.distributed.copies import check_round_trip
from lockstep.sharding import compiling, lifetime, steps, transport
from lockstep.sharding.accumulation import Unsummed
from lockstep.sharding.costs import Costs
from lockstep.sharding.lines import call_step
from lockstep.sharding.mesh import Mesh
from lockstep.sharding.rules.layers import add_torchvision
from lockstep.sharding.tensor import Sharded
from lockstep.sharding.weights import Weights
from lockstep.trainer import hooks, internals
from lockstep.trainer.drift import Drift
from lockstep.trainer.effects import Effects
from lockstep.trainer.runner import Runner


class CutRunner(Runner):
    """Lightning's loops and hooks run as on one device. This cuts the batch before a step, and tidies up after it."""

    mesh: Mesh
    _is_arriving = False  # between the opening of a batch and its transfer

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        layout, strategy = self.layout, self.trainer.strategy
        assert layout.mesh is not None
        self.mesh = mesh = layout.mesh
        peers = mesh.peers
        mesh.batch.model.module, mesh.batch.model.costs = self.module, Costs()
        mesh.batch.model.weights = self._weights = Weights(mesh, self._weights_by_optimizer())
        self._accumulation = self._weights.accumulation
        # Adding up in shard order, and taking back a batch that is skipped, need each batch's own gradient.
        self._defers = (
            bool(peers) and self.trainer.accumulate_grad_batches > 1 and not (mesh.ordered or self.skip_nonfinite)
        )
        if not strategy.sync_batchnorm:  # type: ignore[attr-defined]
            norms = [each for each in self.module.modules() if isinstance(each, _BatchNorm)]
            own = [each for each in norms if not isinstance(each, nn.SyncBatchNorm)]
            mesh.batch.model.per_shard_norms = {
                id(x) for each in own for x in (each.weight, each.running_mean) if x is not None
            }
        self._drift: Drift | None = Drift(self.trainer, mesh, self.group) if peers else None
        self._effects = Effects(self.trainer, mesh, self.undo)
        self.group.servers["rows"] = partial(lifetime.serve, mesh)
        self.group.servers["gradients"] = self._accumulation.all_reduce
        self.undo.callback(self.group.servers.clear)
        check_round_trip(layout.devices)
        self._layers = steps.layers_of(self.module)
        compiling.take_over(self.undo)
        add_torchvision()

    def _weights_by_optimizer(self) -> list[list[Tensor]]:
        """In the model's order, which is roughly that of their use."""
        optimizers = self.trainer.optimizers
        owners = {id(p): at for at, each in enumerate(optimizers) for g in each.param_groups for p in g["params"]}
        weights = list(self.module.parameters())
        return [[p for p in weights if owners.get(id(p), -1) == at] for at in range(-1, len(optimizers))]

    @contextmanager
    def _stepping(self) -> Iterator[None]:
        if self.mesh.batch.in_step:
            yield
            return
        with self._effects.as_on_one_device(), steps.stepping(self.mesh), steps.cutting_at(self._layers):
            yield

    def _begin(self, batch: Batch) -> Any:
        mesh = self.mesh
        mesh.batch.rows = batch.rows
        mesh.sync.reset()
        self._started, self._is_arriving = time.perf_counter(), True
        self.reseed(self._key)  # a loader may have left each rank's generators elsewhere
        self._before_hooks.enter_context(self._stepping())  # so that Lightning's transfer moves the shards
        return super()._begin(batch)

    def transferred(self, data: Any) -> Any:
        if not self._is_arriving:  # the user's own call of `batch_to_device`
            return data
        data, self._is_arriving, hook = self._cut(data), False, "on_train_batch_start"
        self._before_hooks.close()
        if self.mesh.peers and self.trainer.training and not hooks.is_lightnings(self.module, hook):
            internals.replace_method(self.module, hook, hooks.SkipTogether(self.module, self.group), self._before_hooks)
        return data

    def _cut(self, data: Any) -> Any:
        """Cut the tensors that have a row for each sample. Any others are split at their first layer."""
        done: dict[int, Tensor] = {}

        def is_wanted(x: Tensor) -> bool:
            return (type(x) is not Sharded or x.replicated is not None) and x.shape[:1] == (self.mesh.batch.rows,)

        def split(x: Tensor) -> Tensor:
            if id(x) not in done:
                done[id(x)] = steps.split(self.mesh, x, len(done)) if is_wanted(x) else x
            return done[id(x)]

        return steps.map_tensors(split, data)

    def after_start_hooks(self, hook: str) -> None:
        self._before_hooks.close()
        if not self.readers[hook]:
            return
        # On one device the step draws where the hooks left off. They may have drawn on rank 0 alone.
        on_gpu = self.device.type == "cuda"
        states = [host_state(), torch.cuda.get_rng_state(self.device).numpy().tobytes() if on_gpu else b""]
        torch_state, python_state, numpy_state, position = states[0]
        digest = zlib.crc32(torch_state + numpy_state + states[1]), hash(python_state[1]), position
        if len(set(self.group.exchange(hook, digest))) > 1:
            own = torch.get_rng_state(), random.getstate(), np.random.get_state()
            first = self.group.broadcast(hook, (*own, torch.cuda.get_rng_state(self.device) if on_gpu else None))
            torch.set_rng_state(first[0])
            random.setstate(first[1])
            np.random.set_state(first[2])
            if on_gpu:
                torch.cuda.set_rng_state(first[3], self.device)

    def _call(self, step: Callable, *arguments: Any) -> Any:
        with self._stepping(), self._effects.watching_logs():
            return call_step(step, *arguments)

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
            self.mesh.sync.begin_op()
            theirs = transport.all_reduce(
                self.mesh, [super()._probe(loss, own)[1:].sum(0, True)], "the check of the gradients"
            )
            values = torch.cat([values, theirs])
        return values

    def end_batch(self, topic: str, hook: str, save: bool = False) -> tuple[int, bool]:
        mesh = self.mesh
        if self.readers[hook]:
            self.group.exchange(hook)  # what a hook on another rank reads must be at hand until then
        while mesh.batch.hooks:
            mesh.batch.hooks.pop().release()
        mesh.batch.held = {}
        mesh.batch.model.agreed.clear()
        self._weights.forget()
        survivors = mesh.batch.held = lifetime.alive(mesh)
        drift = self._drift if self.trainer.training else None
        report = (list(survivors), self._effects.report(), drift and drift.report())
        signal, save, reports = self._agree(topic, save, report)
        names, effects, drifts = zip(*reports, strict=True)
        self._effects.check(effects)
        mesh.batch.held = {}
        lifetime.end_batch(mesh, survivors, list(names))
        if drift:
            drift.mend(drifts)
        if mesh.batch.model.costs and not mesh.batch.model.costs.add_step(time.perf_counter() - self._started):
            mesh.batch.model.costs = None
        return signal, save
