"""Lightning's step, backward and optimizer step, less the hooks that nobody listens to."""

from functools import partial
from typing import Any

from pytorch_lightning.loops.optimization.automatic import ClosureResult, _AutomaticOptimization
from pytorch_lightning.profilers import PassThroughProfiler
from torch import Tensor

from lockstep.distributed import gradients
from lockstep.trainer.loops.common import call_step, executor_of


class Optimization(_AutomaticOptimization):
    trainer: Any

    def prepare(self) -> None:
        """Call before each epoch."""
        trainer, listeners = self.trainer, executor_of(self.trainer).listeners
        plugin = trainer.precision_plugin
        stock = type(plugin).__module__.startswith("pytorch_lightning.") and getattr(plugin, "scaler", None) is None
        plain = stock and isinstance(trainer.profiler, PassThroughProfiler)

        def unheard(*hooks: str) -> bool:
            return plain and not any(listeners[hook] for hook in hooks)

        self._plain_zero_grad = unheard("on_before_zero_grad", "optimizer_zero_grad")
        self._plain_backward = unheard("on_before_backward", "on_after_backward")
        self._plain_step = unheard("optimizer_step", "on_before_optimizer_step", "configure_gradient_clipping")

    def _make_step_fn(self, kwargs: Any) -> Any:
        return partial(self._step, *kwargs.values())

    def _step(self, *arguments: Any) -> ClosureResult:
        trainer = self.trainer
        if self._plain_zero_grad and trainer.fit_loop.epoch_loop.batch_idx % trainer.accumulate_grad_batches == 0:
            # Now, to save memory: Lightning drops the old gradients only once the new ones exist.
            gradients.take([each for group in trainer.optimizers[0].param_groups for each in group["params"]])
        # Unlike Lightning's, this lets a distributed step return None: the ranks skip it together.
        output = call_step(trainer, "training_step", *arguments)
        if isinstance(output, Tensor) and trainer.accumulate_grad_batches == 1:
            return ClosureResult(output)
        return ClosureResult.from_training_step_output(output, trainer.accumulate_grad_batches)

    def _make_zero_grad_fn(self, batch_idx: int, optimizer: Any) -> Any:
        return None if self._plain_zero_grad else super()._make_zero_grad_fn(batch_idx, optimizer)

    def _make_backward_fn(self, optimizer: Any) -> Any:
        if self._plain_backward:
            return lambda _loss: executor_of(self.trainer).assign_gradients()
        return super()._make_backward_fn(optimizer)

    def _optimizer_step(self, batch_idx: int, train_step_and_backward_closure: Any) -> None:
        if not self._plain_step or self.trainer.gradient_clip_val:
            super()._optimizer_step(batch_idx, train_step_and_backward_closure)
            return
        self.optim_progress.optimizer.step.increment_ready()
        self.trainer.optimizers[0].step(closure=train_step_and_backward_closure)
        self.optim_progress.optimizer.step.increment_completed()
