"""One device and one shard: Lightning's own step and backward pass, with Lockstep's seeding and non-finite handling."""

import math
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lockstep.batches.randomness import derive, seed_host
from lockstep.batches.shards import Batch, uncut_step
from lockstep.distributed import gradients
from lockstep.engine.backward import Fault
from lockstep.lightning_api import pl
from lockstep.trainer import hooks, internals
from lockstep.trainer.runner import Runner


class _Statistics:
    """A copy of BatchNorm's statistics. Evaluation must leave them alone, even if its step turns train mode on."""

    def __init__(self, module: torch.nn.Module) -> None:
        layers = [layer for layer in module.modules() if hasattr(layer, "track_running_stats")]
        self._buffers = [buffer for layer in layers for buffer in layer.buffers(False) if not buffer.is_inference()]
        self._copies = [buffer.clone() for buffer in self._buffers]
        self._versions = [buffer._version for buffer in self._buffers]

    def changed(self) -> bool:
        return self._versions != [buffer._version for buffer in self._buffers]

    def restore(self) -> None:
        for buffer, values in zip(self._buffers, self._copies, strict=True):
            buffer.copy_(values)


class UncutRunner(Runner):
    """Runs batches that are not cut. Nothing is recorded or merged, and a step's `arguments` start with the batch."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._before_step: tuple | None = None  # what a skipped step is taken back to
        self._statistics: _Statistics | None = None
        self._stock_transfer = hooks.transfers_plainly(self.trainer)
        self._keeps_seed = self.device.type == "cuda" and not self.layout.ordered and _has_rnn_dropout(self.module)

    def reseed(self, *key: object) -> int:
        if not self._keeps_seed or key[0] == "epoch":
            return super().reseed(*key)
        # A new seed makes cuDNN rebuild an RNN's dropout state, which takes longer than the step. A new offset in
        # the same sequence does not, and serves every other random draw as well.
        seed = derive(self.layout.seed, *key)
        seed_host(seed)
        torch.cuda.default_generators[self.device.index].set_offset(seed // 4 * 4)
        return seed

    def begin(self, batch: Batch, key: tuple, loader: int) -> Any:
        self.batch, self._loader, self._seed, self.skipped = batch, loader, self.reseed(key), False
        data = batch.shards[0].data
        if internals.is_batch_iterator(data):
            return data
        if self._stock_transfer:
            return self.transfer(data, loader)
        return internals.transfer_with_hooks(self.trainer, data, loader)

    def train(self, arguments: tuple, outputs_wanted: bool, last: bool) -> Any:
        self._statistics = None
        if self.skip_nonfinite and self._before_step is None:
            buffers = [(name, buffer.clone()) for name, buffer in self.module.named_buffers()]
            self._before_step = internals.results(self.trainer).copy(), self.carry.capture(everything=True), buffers
        return self._step("training_step", arguments, self._seed)

    def evaluate(self, hook: str, arguments: tuple, outputs_wanted: bool, from_all_ranks: bool = False) -> Any:
        if self._statistics is None or self._statistics.changed():
            self._statistics = _Statistics(self.module)
        self.predictions = self._step(hook, arguments, derive(self.layout.seed, self._loader))
        if self._statistics.changed():
            self._statistics.restore()
        return self.predictions

    def _step(self, hook: str, arguments: tuple, noise_seed: int) -> Any:
        state, results = vars(self.module), internals.results(self.trainer)
        quick_log = results is not None and "log" not in state and not hooks.overrides(self.module, "log")
        if quick_log:
            state["log"] = partial(results.log_in_step, self.module)
        try:
            # The samples of an iterable that we cannot cut have no true indices to draw their noise by.
            with uncut_step(self.batch.shards[0], noise_seed) if self.batch.load else nullcontext():
                return getattr(pl.strategies.Strategy, hook)(self.trainer.strategy, *arguments)
        finally:
            if quick_log:
                del state["log"]

    def backward(self, loss: Tensor, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        parameters = [p for each in self.trainer.optimizers for group in each.param_groups for p in group["params"]]
        earlier = gradients.take(parameters) if self.skip_nonfinite else []
        self.trainer.precision_plugin.backward(loss, self.module, optimizer, *args, **kwargs)
        if not self.skipped:
            self._probe(loss, parameters)
        for parameter, grad in zip(parameters, earlier, strict=False):
            if self.skipped:
                parameter.grad = grad
            elif grad is not None:
                parameter.grad = grad if parameter.grad is None else grad.add_(parameter.grad)

    def _probe(self, loss: Tensor, parameters: list[Tensor]) -> None:
        # With fp16 the scaler expects gradients to overflow, and skips those steps.
        grads = [] if self._scaler is not None else [p.grad for p in parameters if p.grad is not None]
        values = _probe_values(loss.detach(), grads)
        check = partial(self._check, values, self.trainer.global_step, self.batch.indices[0])
        if self.can_latch():
            self.latch.watch(self.trainer.optimizers[0], values, check)
        else:
            check()

    def _check(self, values: Tensor, step: int, samples: list[int]) -> None:
        loss, *sums = values.tolist()
        if not math.isfinite(loss + sum(sums)):
            self.not_finite(step, Fault("gradient" if math.isfinite(loss) else "loss", [0], samples))
            self.skipped = True

    def end_step(self) -> None:
        before, self._before_step = self._before_step, None
        if before is not None and self.skipped:
            logs, carried, buffers = before
            internals.results(self.trainer).replace(logs)
            self.carry.undo(carried)
            for name, values in buffers:
                self.module.get_buffer(name).data = values


def _probe_values(loss: Tensor, grads: list[Tensor]) -> Tensor:
    """The loss, and for each gradient a number that is finite if and only if that is, short of overflow."""
    grads = [grad._values() if grad.is_sparse else grad for grad in grads]
    grads = [grad.detach() if grad.requires_grad else grad for grad in grads]
    # On a CPU a sum is several times faster than a norm. On a GPU one kernel takes all the norms.
    sums = torch._foreach_norm(grads) if grads and not grads[0].is_cpu else [grad.sum() for grad in grads]
    values = torch.stack([loss.sum() if loss.ndim else loss, *sums])
    return values.abs() if values.is_complex() else values


def _has_rnn_dropout(module: torch.nn.Module) -> bool:
    return any(isinstance(layer, torch.nn.RNNBase) and layer.dropout for layer in module.modules())
