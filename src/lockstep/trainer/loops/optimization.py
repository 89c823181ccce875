"""Lightning's step, backward and optimizer step, less the hooks that nobody listens to."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from lockstep.lightning_api import pl
from lockstep.trainer import finite, hooks
from lockstep.trainer.loops.common import call_batch_hooks, call_step, executor_of

ClosureResult = pl.loops.optimization.automatic.ClosureResult
_ZERO_GRAD = torch.optim.Optimizer.zero_grad


class Optimization(pl.loops.optimization.automatic._AutomaticOptimization):
    """Automatic optimisation. Each shortcut is taken only where no code of the user's could tell."""

    trainer: Any

    def prepare(self) -> None:
        """Call before each epoch."""
        trainer, listeners = self.trainer, executor_of(self.trainer).listeners
        plugin, strategy = trainer.precision_plugin, trainer.strategy
        methods = ("pre_backward", "post_backward", "optimizer_step")
        stock = all(hooks.is_lightnings(plugin, name) for name in methods) and getattr(plugin, "scaler", None) is None
        plain = stock and hooks.is_unprofiled(trainer) and type(strategy).__module__.startswith("lockstep.")

        def unheard(*names: str) -> bool:
            return plain and not any(listeners[name] for name in names)

        self._plain_zero_grad = unheard("on_before_zero_grad", "optimizer_zero_grad")
        self._plain_backward = unheard("on_before_backward", "on_after_backward") and hooks.is_lightnings(
            strategy, "backward"
        )
        self._plain_step = unheard("optimizer_step", "configure_gradient_clipping")

    def _make_closure(self, kwargs: Any, optimizer: Any, batch_idx: int) -> Any:
        zero_grad = self._make_zero_grad_fn(batch_idx, optimizer)
        if zero_grad and self._plain_zero_grad and getattr(optimizer.zero_grad, "__func__", None) is _ZERO_GRAD:
            zero_grad = partial(self._drop_gradients, optimizer)
        latest: list[Any] = []

        def step() -> Any:
            latest[:] = [self._step(*kwargs.values())]
            return latest[0]

        def backward(loss: Tensor) -> None:
            executor = executor_of(self.trainer)
            if self._plain_backward:
                executor.backward(loss, executor.module, optimizer)
            else:
                pl.trainer.call._call_strategy_hook(self.trainer, "backward", loss, optimizer)
            if executor.skipped:  # as if the step had returned None
                latest[0].loss = None
                executor.end_step()  # now, so that what the optimizer's hooks log is kept

        closure = pl.loops.optimization.automatic.Closure
        return closure(step, None if self._skip_backward else backward, zero_grad)

    def _step(self, *arguments: Any) -> Any:
        # Unlike Lightning's, this lets a distributed step return None: the ranks skip it together.
        output, accumulate = call_step(self.trainer, "training_step", *arguments), self.trainer.accumulate_grad_batches
        if isinstance(output, Tensor) and accumulate == 1:
            return ClosureResult(output)
        return ClosureResult.from_training_step_output(output, accumulate)

    def _drop_gradients(self, optimizer: Any) -> None:
        """torch's `zero_grad`, without its wrappers for the profiler and the compiler."""
        finite.take_gradients([each for group in optimizer.param_groups for each in group["params"]])
        progress = self.optim_progress.optimizer.zero_grad
        progress.increment_ready()
        progress.increment_started()
        progress.increment_completed()

    def _optimizer_step(self, batch_idx: int, train_step_and_backward_closure: Any) -> None:
        if not self._plain_step or self.trainer.gradient_clip_val:
            super()._optimizer_step(batch_idx, train_step_and_backward_closure)
            return
        optimizer = self.trainer.optimizers[0]

        def closure() -> Any:
            loss = train_step_and_backward_closure()
            call_batch_hooks(self.trainer, "on_before_optimizer_step", optimizer)
            return loss

        self.optim_progress.optimizer.step.increment_ready()
        optimizer.step(closure=closure)
        self.optim_progress.optimizer.step.increment_completed()
