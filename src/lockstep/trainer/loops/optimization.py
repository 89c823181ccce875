"""Automatic optimization, in which all ranks can skip a batch together."""

from collections import OrderedDict
from collections.abc import Callable

from torch import Tensor
from torch.optim import Optimizer

from lockstep.lightning_api import pl
from lockstep.trainer.installed import runner_of

_StepResult = pl.loops.optimization.automatic.ClosureResult


class Optimization(pl.loops.optimization.automatic._AutomaticOptimization):
    """The step, the backward pass and the optimizer's turn for one batch."""

    _latest: _StepResult | None = None  # of the step under way

    def run(self, optimizer: Optimizer, batch_idx: int, kwargs: OrderedDict[str, object]) -> dict[str, object]:
        trainer = self.trainer
        runner = runner_of(trainer)
        output = super().run(optimizer, batch_idx, kwargs)
        self._latest = None
        runner.end_step()
        # On every rank, although rank 0 may be the only one with a logger.
        if trainer._logger_connector.should_update_logs and (trainer.loggers or runner.group.size > 1):
            runner.finite.raise_if_found()
        return output

    def _training_step(self, kwargs: OrderedDict[str, object]) -> _StepResult:
        self._latest = super()._training_step(kwargs)
        return self._latest

    def _make_backward_fn(self, optimizer: Optimizer) -> Callable[[Tensor], None] | None:
        lightnings_backward = super()._make_backward_fn(optimizer)
        if lightnings_backward is None:
            return None
        runner = runner_of(self.trainer)

        def backward(loss: Tensor) -> None:
            lightnings_backward(loss)
            if runner.finite.skipped:
                assert self._latest is not None
                self._latest.loss = None  # as if the step had returned None
                runner.end_step()  # now, so that what the optimizer's hooks log is kept

        return backward
